#include "model/layers.h"

#include "base/random.h"
#include "model/operands.h"

#include <math.h>

static const struct {
    ParamKind weight, bias;
} MODULES[] = {
    [EMBEDDING_NORM] = {.weight = EMBEDDING_NORM_WEIGHT, .bias = EMBEDDING_NORM_BIAS},
    [ATTENTION_NORM] = {.weight = ATTENTION_NORM_WEIGHT, .bias = ATTENTION_NORM_BIAS},
    [QKV] = {.weight = QKV_WEIGHT, .bias = QKV_BIAS},
    [PROJECT] = {.weight = PROJECT_WEIGHT, .bias = PROJECT_BIAS},
    [MLP_NORM] = {.weight = MLP_NORM_WEIGHT, .bias = MLP_NORM_BIAS},
    [UP] = {.weight = UP_WEIGHT, .bias = UP_BIAS},
    [DOWN] = {.weight = DOWN_WEIGHT, .bias = DOWN_BIAS},
    [FINAL_NORM] = {.weight = FINAL_NORM_WEIGHT, .bias = FINAL_NORM_BIAS},
};

bool uses_fp8(const Pass *pass) { return pass->model->device->fp8 && pass->mode == PASS_TRAIN; }

/* A mask depends on the step, the place in the model and the row's number in the whole step, and on nothing else. */
static Dropout dropout_at(const Pass *pass, DropPlace place, int64_t layer) {
    if (pass->mode != PASS_TRAIN) return (Dropout){.rate = 0};
    const StepDropout *step = pass->dropout;
    const int64_t streams_per_row = place == DROP_ATTENTION ? pass->model->config.heads : pass->length;
    return (Dropout){.rate = (float)step->rates[place],
                     .key = random_bits(step->key, (uint64_t)(layer * DROP_PLACES + place)),
                     .first = step->first_row * streams_per_row};
}

/* The embedding */

static Embed embed_op(const Pass *pass, void *out) {
    const Model *model = pass->model;
    const Dropout none = {.rate = 0};
    return (Embed){.out = out,
                   .ids = model->inputs.ids,
                   .token_table = weight_of(model, TOKEN_TABLE, NO_LAYER),
                   .position_table = weight_of(model, POSITION_TABLE, NO_LAYER),
                   .rows = pass->rows,
                   .length = pass->length,
                   .width = model->config.width,
                   .positions = positions_of(pass),
                   .dropout = model->config.embedding_norm ? none : dropout_at(pass, DROP_EMBEDDING, 0)};
}

void embedding(const Pass *pass, void *out) {
    Device *device = pass->model->device;
    const Embed op = embed_op(pass, out);
    device->ops->embed(device, &op);
}

void embedding_backward(const Pass *pass, const void *d_out) {
    const Model *model = pass->model;
    const Embed op = embed_op(pass, NULL);
    const EmbedGrad grad = {.d_token_table = gradient_of(model, TOKEN_TABLE, NO_LAYER),
                            .d_position_table = gradient_of(model, POSITION_TABLE, NO_LAYER),
                            .d_out = d_out};
    model->device->ops->embed_backward(model->device, &op, &grad);
}

void embedding_dropout(const Pass *pass, void *x) {
    const Model *model = pass->model;
    const Drop op = {.out = x,
                     .in = x,
                     .tokens = tokens_of(pass),
                     .width = model->config.width,
                     .dropout = dropout_at(pass, DROP_EMBEDDING, 0)};
    if (op.dropout.rate != 0) model->device->ops->drop(model->device, &op);
}

/* Norms */

static Norm norm_op(const Pass *pass, Module module, int64_t layer, NormArgs args) {
    const Model *model = pass->model;
    return (Norm){.out = args.out,
                  .stats = args.stats,
                  .in = args.in,
                  .weight = weight_of(model, MODULES[module].weight, layer),
                  .bias = weight_of(model, MODULES[module].bias, layer),
                  .tokens = tokens_of(pass),
                  .width = model->config.width,
                  .epsilon = (float)model->config.norm_epsilon,
                  .rms = model->config.norm == NORM_RMS,
                  .fp8 = uses_fp8(pass) && layer != NO_LAYER};
}

static Norm with_branch(const Pass *pass, Norm op, Branch branch) {
    const Model *model = pass->model;
    op.dropout = dropout_at(pass, branch.kind == MLP_BRANCH ? DROP_MLP_OUT : DROP_ATTENTION_OUT, branch.layer);
    if (branch.kind == MLP_BRANCH && model->config.embedding_shortcut) {
        op.shortcut = model->acts.first_residual;
        op.shortcut_gain = weight_of(model, SHORTCUT_GAIN, branch.layer);
    }
    if (branch.kind == ATTENTION_BRANCH && model->config.residual_scale) {
        op.shortcut = model->blocks[branch.layer].residual_in;
        op.shortcut_gain = weight_of(model, RESIDUAL_GAIN, branch.layer);
    }
    return op;
}

void norm(const Pass *pass, Module module, int64_t layer, NormArgs args) {
    Device *device = pass->model->device;
    const Norm op = norm_op(pass, module, layer, args);
    device->ops->norm(device, &op);
}

void add_and_norm(const Pass *pass, Module module, int64_t layer, AddNormArgs args) {
    Device *device = pass->model->device;
    const NormArgs plain = {.out = args.out, .stats = args.stats, .in = args.in};
    Norm op = with_branch(pass, norm_op(pass, module, layer, plain), args.branch);
    op.residual = args.residual;
    op.addend = args.addend;
    device->ops->norm(device, &op);
}

static NormGrad norm_grad(const Pass *pass, Module module, int64_t layer, NormGradArgs args) {
    return (NormGrad){.d_residual = args.d_in,
                      .d_weight = gradient_of(pass->model, MODULES[module].weight, layer),
                      .d_bias = gradient_of(pass->model, MODULES[module].bias, layer),
                      .d_out = args.d_out};
}

void norm_backward(const Pass *pass, Module module, int64_t layer, NormGradArgs args) {
    Device *device = pass->model->device;
    const Norm op = norm_op(pass, module, layer, (NormArgs){.stats = args.stats, .in = args.in});
    const NormGrad grad = norm_grad(pass, module, layer, args);
    device->ops->norm_backward(device, &op, &grad);
}

const void *add_and_norm_backward(const Pass *pass, Module module, int64_t layer, Branch branch, NormGradArgs args) {
    const Model *model = pass->model;
    const bool is_mlp = branch.kind == MLP_BRANCH;
    const NormArgs plain = {.stats = args.stats, .in = args.in};
    const Norm op = with_branch(pass, norm_op(pass, module, layer, plain), branch);
    NormGrad grad = norm_grad(pass, module, layer, args);
    grad.fp8 = uses_fp8(pass) && (is_mlp || !model->config.no_projection);
    if (grad.fp8 || op.dropout.rate != 0) grad.d_addend = model->grads.d_addend;
    grad.d_addend_bias = gradient_of(model, is_mlp ? DOWN_BIAS : PROJECT_BIAS, branch.layer);
    if (op.shortcut) {
        grad.d_shortcut = is_mlp ? model->grads.d_first_residual : model->grads.d_scaled_residual;
        grad.d_shortcut_gain = gradient_of(model, is_mlp ? SHORTCUT_GAIN : RESIDUAL_GAIN, branch.layer);
    }
    model->device->ops->norm_backward(model->device, &op, &grad);
    return grad.d_addend ? grad.d_addend : args.d_in;
}

/* Linear layers and their activations */

static Dropout dropout_after(const Pass *pass, Activation activation, int64_t layer) {
    return activation == ACTIVATION_NONE ? (Dropout){.rate = 0} : dropout_at(pass, DROP_ACTIVATION, layer);
}

static Linear linear_op(const Pass *pass, Module module, int64_t layer, LinearArgs args) {
    const Model *model = pass->model;
    const Param *matrix = params_find(&model->params, MODULES[module].weight, layer);
    return (Linear){.out = args.out,
                    .pre_activation = args.pre_activation,
                    .in = args.in,
                    .weight = model_weight(model, matrix),
                    .bias = weight_of(model, MODULES[module].bias, layer),
                    .tokens = tokens_of(pass),
                    .inputs = matrix->shape[1],
                    .outputs = matrix->shape[0],
                    .activation = args.activation,
                    .dropout = dropout_after(pass, args.activation, layer),
                    .fp8 = uses_fp8(pass)};
}

void linear(const Pass *pass, Module module, int64_t layer, LinearArgs args) {
    Device *device = pass->model->device;
    const Linear op = linear_op(pass, module, layer, args);
    device->ops->linear(device, &op);
}

/* A bias's gradient is left to the operation that makes d_out, where that can sum it on the way: a norm's backward
   pass, or whatever makes an FP8 operand. */
void linear_backward(const Pass *pass, Module module, int64_t layer, LinearGradArgs args) {
    const Model *model = pass->model;
    const Linear op = linear_op(pass, module, layer, (LinearArgs){.in = args.in});
    const bool has_source = args.in_activation != ACTIVATION_NONE;
    const bool sums_bias = !op.fp8 && (module == QKV || module == UP);
    const Linear source = {.pre_activation = args.in_pre_activation,
                           .activation = args.in_activation,
                           .dropout = dropout_after(pass, args.in_activation, layer)};
    const LinearGrad grad = {.d_in = args.d_in,
                             .d_weight = gradient_of(model, MODULES[module].weight, layer),
                             .d_bias = sums_bias ? gradient_of(model, MODULES[module].bias, layer) : NULL,
                             .d_out = args.d_out,
                             .source = has_source ? &source : NULL,
                             .d_source_bias = has_source && op.fp8 ? gradient_of(model, UP_BIAS, layer) : NULL};
    model->device->ops->linear_backward(model->device, &op, &grad);
}

Activation fused_activation(const ModelConfig *config) {
    switch (config->activation) {
    case MLP_GELU_TANH: return ACTIVATION_GELU_TANH;
    case MLP_GELU: return ACTIVATION_GELU;
    case MLP_RELU_SQUARED: return ACTIVATION_RELU_SQUARED;
    case MLP_SWIGLU: break;
    }
    return ACTIVATION_NONE;
}

static Swiglu swiglu_op(const Pass *pass, int64_t layer) {
    const BlockActivations *block = &pass->model->blocks[layer];
    return (Swiglu){.out = block->hidden,
                    .in = block->pre_activation,
                    .tokens = tokens_of(pass),
                    .width = pass->model->config.mlp_width,
                    .dropout = dropout_at(pass, DROP_ACTIVATION, layer),
                    .fp8 = uses_fp8(pass)};
}

void swiglu(const Pass *pass, int64_t layer) {
    Device *device = pass->model->device;
    const Swiglu op = swiglu_op(pass, layer);
    device->ops->swiglu(device, &op);
}

void swiglu_backward(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const Swiglu op = swiglu_op(pass, layer);
    const SwigluGrad grad = {.d_in = model->grads.d_pre_activation,
                             .d_out = model->grads.d_hidden,
                             .d_source_bias = op.fp8 ? gradient_of(model, UP_BIAS, layer) : NULL};
    model->device->ops->swiglu_backward(model->device, &op, &grad);
}

/* Attention */

static bool has_steps(const PrepareQkv *op) { return op->cos_sin || op->scales || op->first_v; }

static PrepareQkv prepare_qkv_op(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const ModelConfig *config = &model->config;
    const BlockActivations *block = &model->blocks[layer];
    return (PrepareQkv){.qkv = block->qkv,
                        .rows = pass->rows,
                        .length = pass->length,
                        .heads = config->heads,
                        .kv_heads = model_kv_heads(config),
                        .head_size = model_head_size(config),
                        .cos_sin = model->rope_cos_sin,
                        .positions = positions_of(pass),
                        .scales = block->qk_scales,
                        .x_hat = block->qk_normed,
                        .q_gain = weight_of(model, Q_NORM_WEIGHT, layer),
                        .k_gain = weight_of(model, K_NORM_WEIGHT, layer),
                        .epsilon = (float)config->norm_epsilon,
                        .first_v = model->acts.first_v,
                        .value_gain = weight_of(model, VALUE_GAIN, layer),
                        .is_first = layer == 0};
}

void prepare_qkv(const Pass *pass, int64_t layer) {
    Device *device = pass->model->device;
    const PrepareQkv op = prepare_qkv_op(pass, layer);
    if (has_steps(&op)) device->ops->prepare_qkv(device, &op);
}

void prepare_qkv_backward(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const PrepareQkv op = prepare_qkv_op(pass, layer);
    const PrepareQkvGrad grad = {.d_qkv = model->grads.d_qkv,
                                 .d_q_gain = gradient_of(model, Q_NORM_WEIGHT, layer),
                                 .d_k_gain = gradient_of(model, K_NORM_WEIGHT, layer),
                                 .d_value_gain = gradient_of(model, VALUE_GAIN, layer),
                                 .d_first_v = model->grads.d_first_v};
    if (has_steps(&op)) model->device->ops->prepare_qkv_backward(model->device, &op, &grad);
}

void heads_out_to_fp8(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const ToFp8 op = {.to = model->blocks[layer].heads_out_fp8,
                      .from = model->blocks[layer].heads_out,
                      .tokens = tokens_of(pass),
                      .width = model_q_width(&model->config),
                      .format = FP8_E4M3};
    model->device->ops->to_fp8(model->device, &op);
}

void d_qkv_to_fp8(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const ToFp8 op = {.to = model->grads.d_qkv_fp8,
                      .from = model->grads.d_qkv,
                      .tokens = tokens_of(pass),
                      .width = model_qkv_width(&model->config),
                      .format = FP8_E5M2,
                      .d_bias = gradient_of(model, QKV_BIAS, layer)};
    model->device->ops->to_fp8(model->device, &op);
}

static Attention attention_op(const Pass *pass, int64_t layer) {
    const ModelConfig *config = &pass->model->config;
    const BlockActivations *block = &pass->model->blocks[layer];
    const Qkv qkv = split_qkv(pass, block->qkv);
    float scale = 1 / sqrtf((float)model_head_size(config));
    if (config->scale_by_layer) scale /= (float)(layer + 1);
    return (Attention){.out = block->heads_out,
                       .logsumexp = block->logsumexp,
                       .q = qkv.q,
                       .k = qkv.k,
                       .v = qkv.v,
                       .rows = pass->rows,
                       .length = pass->length,
                       .heads = config->heads,
                       .kv_heads = model_kv_heads(config),
                       .head_size = model_head_size(config),
                       .window = model_window(config, layer),
                       .positions = positions_of(pass),
                       .scale = scale,
                       .dropout = dropout_at(pass, DROP_ATTENTION, layer)};
}

void attention(const Pass *pass, int64_t layer) {
    Device *device = pass->model->device;
    const Attention op = attention_op(pass, layer);
    device->ops->attention(device, &op);
}

void attention_backward(const Pass *pass, int64_t layer, AttentionGradArgs args) {
    Device *device = pass->model->device;
    const Attention op = attention_op(pass, layer);
    const Qkv d_qkv = split_qkv(pass, args.d_qkv);
    const AttentionGrad grad = {.d_q = d_qkv.q, .d_k = d_qkv.k, .d_v = d_qkv.v, .d_out = args.d_out};
    device->ops->attention_backward(device, &op, &grad);
}

void attention_with_kv_cache(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const Attention op = attention_op(pass, layer);
    const KVCache cache = {.entries = model->blocks[layer].kv_cache,
                           .capacity = model->use.cache,
                           .slots = model->inputs.slots,
                           .sequences = model->inputs.sequences,
                           .sequence_count = pass->decode->sequence_count,
                           .longest = pass->decode->longest};
    model->device->ops->attention_cached(model->device, &op, &cache);
}

/* The head */

static ParamKind head_kind(const Model *model) { return model->config.untied_head ? HEAD_WEIGHT : TOKEN_TABLE; }

static Head head_op(const Model *model, const void *in, int64_t tokens) {
    return (Head){.in = in,
                  .weight = weight_of(model, head_kind(model), NO_LAYER),
                  .tokens = tokens,
                  .width = model->config.width,
                  .vocab = model->config.vocab,
                  .cap = (float)model->config.soft_cap};
}

void head_loss(const Model *model, HeadLossArgs args) {
    const Head op = head_op(model, args.in, args.tokens);
    const HeadLoss loss = {.losses = model->acts.losses,
                           .targets = model->inputs.targets,
                           .weights = model->inputs.target_weights,
                           .d_in = args.d_in,
                           .d_weight = args.d_in ? gradient_of(model, head_kind(model), NO_LAYER) : NULL,
                           .hits = args.hits};
    model->device->ops->head_loss(model->device, &op, &loss);
}

void head_logits(const Model *model, const void *in, int64_t tokens) {
    const Head op = head_op(model, in, tokens);
    model->device->ops->head_logits(model->device, &op, model->acts.logits);
}
