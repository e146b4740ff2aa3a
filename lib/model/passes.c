/* The forward and backward passes. Each operation is described once, by block_of and its neighbours, and both passes
   use that description. A residual addition is done by the norm that follows it. */
#include "model/model.h"

#include "base/arith.h"

#include <math.h>

typedef struct {
    Model *model;
    int64_t rows, length, past;
} Pass;

typedef struct {
    Norm attention_norm;
    Linear qkv;
    Attention attention;
    Linear project;
    Norm mlp_norm;
    Linear expand, contract;
} Block;

static const void *weight(const Model *model, ParamKind kind, int64_t layer) {
    return (const char *)model->working +
           (size_t)params_find(&model->params, kind, layer)->offset * model->device->real_size;
}

static float *gradient(const Model *model, ParamKind kind, int64_t layer) {
    return model->gradients + params_find(&model->params, kind, layer)->offset;
}

/* In the next four, `kind` is a weight, and its bias is the kind after it. */

static Norm norm_of(const Pass *pass, ParamKind kind, int64_t layer, const void *stream, void *sum, void *out,
                    float *stats) {
    const Model *model = pass->model;
    return (Norm){.out = out,
                  .sum = sum,
                  .stats = stats,
                  .in = stream ? stream : sum,
                  .branch = stream ? model->branch : NULL,
                  .weight = weight(model, kind, layer),
                  .bias = weight(model, kind + 1, layer),
                  .tokens = pass->rows * pass->length,
                  .width = model->config.width,
                  .epsilon = (float)model->config.norm_epsilon};
}

static Linear linear_of(const Pass *pass, ParamKind kind, int64_t layer, const void *in, void *out) {
    const int64_t *shape = params_find(&pass->model->params, kind, layer)->shape;
    return (Linear){.out = out,
                    .in = in,
                    .weight = weight(pass->model, kind, layer),
                    .bias = weight(pass->model, kind + 1, layer),
                    .tokens = pass->rows * pass->length,
                    .inputs = shape[1],
                    .outputs = shape[0]};
}

static void norm_backward(const Model *model, const Norm *norm, ParamKind kind, int64_t layer, const void *d_out) {
    NormGrad grad = {model->d_stream, gradient(model, kind, layer), gradient(model, kind + 1, layer), d_out};
    model->device->ops->norm_backward(model->device, norm, &grad);
}

static void linear_backward(const Model *model, const Linear *linear, ParamKind kind, int64_t layer, LinearGrad grad) {
    grad.d_weight = gradient(model, kind, layer);
    grad.d_bias = gradient(model, kind + 1, layer);
    model->device->ops->linear_backward(model->device, linear, &grad);
}

static Embed embed_of(const Pass *pass) {
    const Model *model = pass->model;
    return (Embed){model->blocks[0].attention_stream,
                   model->ids,
                   weight(model, TOKEN_TABLE, NO_LAYER),
                   weight(model, POSITION_TABLE, NO_LAYER),
                   pass->rows,
                   pass->length,
                   model->config.width,
                   pass->past};
}

static Block block_of(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const BlockMemory *at = &model->blocks[layer];
    const void *before = layer ? at[-1].mlp_stream : NULL; /* the first block's stream is the embedding itself */
    const int64_t heads = model->config.heads, head_size = model->config.width / heads;
    Block block = {
        .attention_norm = norm_of(pass, ATTENTION_NORM_WEIGHT, layer, before, at->attention_stream, at->attention_in,
                                  at->attention_stats),
        .qkv = linear_of(pass, QKV_WEIGHT, layer, at->attention_in, at->qkv),
        .attention = {at->attended, at->log_sums, at->qkv, pass->rows, pass->length, heads, head_size,
                      1 / sqrtf((float)head_size)},
        .project = linear_of(pass, PROJECT_WEIGHT, layer, at->attended, model->branch),
        .mlp_norm =
            norm_of(pass, MLP_NORM_WEIGHT, layer, at->attention_stream, at->mlp_stream, at->mlp_in, at->mlp_stats),
        .expand = linear_of(pass, EXPAND_WEIGHT, layer, at->mlp_in, at->activated),
        .contract = linear_of(pass, CONTRACT_WEIGHT, layer, at->activated, model->branch),
    };
    block.expand.activation = ACTIVATION_GELU_TANH;
    block.expand.before = at->expanded;
    return block;
}

static Norm final_norm_of(const Pass *pass) {
    const Model *model = pass->model;
    const void *stream = model->blocks[model->config.layers - 1].mlp_stream;
    return norm_of(pass, FINAL_NORM_WEIGHT, NO_LAYER, stream, model->final_stream, model->final_out,
                   model->final_stats);
}

static Head head_of(const Model *model, int64_t first_token, int64_t tokens) {
    const char *in =
        (const char *)model->final_out + (size_t)(first_token * model->config.width) * model->device->real_size;
    return (Head){in, weight(model, TOKEN_TABLE, NO_LAYER), tokens, model->config.width, model->config.vocab};
}

/* From model->ids to model->final_out. */
static void forward(const Pass *pass) {
    Model *model = pass->model;
    Device *device = model->device;
    const DeviceOps *ops = device->ops;
    const Embed embed = embed_of(pass);
    const Norm final_norm = final_norm_of(pass);

    device->workspace = model->workspace;
    ops->embed(device, &embed);
    for (int64_t layer = 0; layer < model->config.layers; layer++) {
        const Block block = block_of(pass, layer);
        const KeyValueCache cache = {model->blocks[layer].cache, model->use.length, pass->past};
        ops->norm(device, &block.attention_norm);
        ops->linear(device, &block.qkv);
        cache.entries ? ops->attention_cached(device, &block.attention, &cache)
                      : ops->attention(device, &block.attention);
        ops->linear(device, &block.project);
        ops->norm(device, &block.mlp_norm);
        ops->linear(device, &block.expand);
        ops->linear(device, &block.contract);
    }
    ops->norm(device, &final_norm);
}

/* From the gradient of model->final_out, in `d_narrow`, to that of every parameter. */
static void backward(const Pass *pass, void *d_narrow) {
    const Model *model = pass->model;
    Device *device = model->device;
    void *d_stream = model->d_stream, *d_wide = model->d_wide;
    const Embed embed = embed_of(pass);
    const Norm final_norm = final_norm_of(pass);

    device->ops->zero(device, d_stream, (size_t)(pass->rows * pass->length * model->config.width) * device->real_size);
    norm_backward(model, &final_norm, FINAL_NORM_WEIGHT, NO_LAYER, d_narrow);
    for (int64_t layer = model->config.layers - 1; layer >= 0; layer--) {
        const Block block = block_of(pass, layer);
        linear_backward(model, &block.contract, CONTRACT_WEIGHT, layer,
                        (LinearGrad){.d_out = d_stream, .d_in = d_wide, .source = &block.expand});
        linear_backward(model, &block.expand, EXPAND_WEIGHT, layer, (LinearGrad){.d_out = d_wide, .d_in = d_narrow});
        norm_backward(model, &block.mlp_norm, MLP_NORM_WEIGHT, layer, d_narrow);
        linear_backward(model, &block.project, PROJECT_WEIGHT, layer,
                        (LinearGrad){.d_out = d_stream, .d_in = d_narrow});
        device->ops->attention_backward(device, &block.attention, &(AttentionGrad){.d_out = d_narrow, .d_qkv = d_wide});
        linear_backward(model, &block.qkv, QKV_WEIGHT, layer, (LinearGrad){.d_out = d_wide, .d_in = d_narrow});
        norm_backward(model, &block.attention_norm, ATTENTION_NORM_WEIGHT, layer, d_narrow);
    }
    EmbedGrad grad = {gradient(model, TOKEN_TABLE, NO_LAYER), gradient(model, POSITION_TABLE, NO_LAYER), d_stream};
    device->ops->embed_backward(device, &embed, &grad);
}

void model_stage(Model *model, const Batch *batch) {
    Device *device = model->device;
    const size_t tokens = (size_t)(batch->rows * batch->length);
    device->ops->upload(device, model->ids, batch->ids, tokens * sizeof *batch->ids);
    device->ops->upload(device, model->targets, batch->targets, tokens * sizeof *batch->targets);
    device->ops->upload(device, model->target_weights, batch->weights, tokens * sizeof *batch->weights);
    model->staged = batch;
}

static void score(Model *model, const Batch *batch, float *losses, bool with_gradients) {
    Device *device = model->device;
    const Pass pass = {model, batch->rows, batch->length, 0};
    const size_t tokens = (size_t)(batch->rows * batch->length);
    const Head head = head_of(model, 0, (int64_t)tokens);
    HeadLoss loss = {.losses = model->losses, .targets = model->targets, .weights = model->target_weights};
    if (with_gradients) {
        loss.d_in = model->branch; /* free once the forward pass is over */
        loss.d_weight = gradient(model, TOKEN_TABLE, NO_LAYER);
    }
    if (model->staged != batch) model_stage(model, batch);
    model->staged = NULL;
    forward(&pass);
    device->ops->head_loss(device, &head, &loss);
    device->ops->download(device, losses, model->losses, tokens * sizeof *losses);
    if (with_gradients) backward(&pass, loss.d_in);
}

void model_score(Model *model, const Batch *batch, float *losses) { score(model, batch, losses, false); }

void model_accumulate(Model *model, const Batch *batch, float *losses) { score(model, batch, losses, true); }

void model_decode(Model *model, const int32_t *ids, int64_t count, int64_t past, float *logits) {
    Device *device = model->device;
    int64_t piece = 0;
    for (int64_t done = 0; done < count; done += piece) {
        piece = min64(model->use.tokens, count - done);
        device->ops->upload(device, model->ids, ids + done, (size_t)piece * sizeof *ids);
        forward(&(Pass){model, 1, piece, past + done});
    }
    const Head head = head_of(model, piece - 1, 1);
    device->ops->head_logits(device, &head, model->logits);
    device->ops->download(device, logits, model->logits, (size_t)model->config.vocab * sizeof *logits);
}
