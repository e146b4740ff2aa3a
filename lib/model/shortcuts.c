/* The layers of layers.h that carry an earlier activation or an embedding to a later place. */
#include "model/operands.h"

/* Copies and sums */

typedef enum { ADD_TO, OVERWRITE } Write;

static void shortcut(const Pass *pass, ResidualArgs args, Write write) {
    const Model *model = pass->model;
    const int64_t width = model->config.width;
    const Shortcut op = {.to = args.to,
                         .from = args.from,
                         .tokens = tokens_of(pass),
                         .width = width,
                         .to_stride = width,
                         .from_stride = width,
                         .overwrites = write == OVERWRITE};
    model->device->ops->shortcut(model->device, &op);
}

void residual_copy(const Pass *pass, ResidualArgs args) { shortcut(pass, args, OVERWRITE); }
void residual_add(const Pass *pass, ResidualArgs args) { shortcut(pass, args, ADD_TO); }

/* to += gain * from, for a gain outside the blocks */
static Shortcut gain_op(const Pass *pass, ResidualArgs args, ParamKind gain) {
    const int64_t width = pass->model->config.width;
    return (Shortcut){.to = args.to,
                      .from = args.from,
                      .gain = weight_of(pass->model, gain, NO_LAYER),
                      .tokens = tokens_of(pass),
                      .width = width,
                      .to_stride = width,
                      .from_stride = width};
}

void zero_buffer(const Pass *pass, void *buffer, int64_t width) {
    Device *device = pass->model->device;
    device->ops->zero(device, buffer, (size_t)(tokens_of(pass) * width) * device->dtype_size);
}

/* Value embeddings */

static Embed value_embed_op(const Pass *pass) {
    const Model *model = pass->model;
    return (Embed){.out = model->acts.value_embeddings,
                   .ids = model->inputs.ids,
                   .token_table = weight_of(model, VALUE_TABLE, NO_LAYER),
                   .rows = pass->rows,
                   .length = pass->length,
                   .width = model_value_table_width(&model->config)};
}

void value_embeddings(const Pass *pass) {
    Device *device = pass->model->device;
    const Embed op = value_embed_op(pass);
    device->ops->embed(device, &op);
}

void value_embeddings_backward(const Pass *pass) {
    const Model *model = pass->model;
    const Embed op = value_embed_op(pass);
    const EmbedGrad grad = {.d_token_table = gradient_of(model, VALUE_TABLE, NO_LAYER),
                            .d_out = model->grads.d_value_embeddings};
    model->device->ops->embed_backward(model->device, &op, &grad);
}

/* A block's part of the value embeddings, or of their gradient. */
static Heads own_value_embedding(const Pass *pass, void *all, int64_t layer) {
    const ModelConfig *config = &pass->model->config;
    return (Heads){.data = element_at(pass, all, layer / 2 * model_kv_width(config)),
                   .stride = model_value_table_width(config)};
}

static void move_values(const Pass *pass, Heads to, Heads from, Write write) {
    const Model *model = pass->model;
    const Shortcut op = {.to = to.data,
                         .from = from.data,
                         .tokens = tokens_of(pass),
                         .width = model_kv_width(&model->config),
                         .to_stride = to.stride,
                         .from_stride = from.stride,
                         .overwrites = write == OVERWRITE};
    model->device->ops->shortcut(model->device, &op);
}

/* Where a block's gates start among those of all blocks. */
static int64_t first_gate_weight(const ModelConfig *config, int64_t layer) {
    return layer / 2 * model_kv_heads(config) * gate_inputs(config->width);
}

static Gate value_gate_op(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const ModelConfig *config = &model->config;
    void *weights = model_weight(model, params_find(&model->params, VALUE_GATES, NO_LAYER));
    return (Gate){.to = split_qkv(pass, model->blocks[layer].qkv).v,
                  .from = own_value_embedding(pass, model->acts.value_embeddings, layer),
                  .in = model->blocks[layer].residual_in,
                  .weight = element_at(pass, weights, first_gate_weight(config, layer)),
                  .rows = pass->rows,
                  .length = pass->length,
                  .width = config->width,
                  .groups = model_kv_heads(config),
                  .size = model_head_size(config)};
}

void add_value_embedding(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    if (model->config.value_gate) {
        const Gate op = value_gate_op(pass, layer);
        model->device->ops->gate(model->device, &op);
    } else {
        const Heads v = split_qkv(pass, model->blocks[layer].qkv).v;
        move_values(pass, v, own_value_embedding(pass, model->acts.value_embeddings, layer), ADD_TO);
    }
}

/* Attention's backward pass has read d_residual for the last time, so the gate may add to it. */
void add_value_embedding_backward(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const ActivationGrads *grads = &model->grads;
    const Heads d_v = split_qkv(pass, grads->d_qkv).v;
    const Heads d_embedding = own_value_embedding(pass, grads->d_value_embeddings, layer);
    if (model->config.value_gate) {
        const Gate op = value_gate_op(pass, layer);
        const GateGrad grad = {.d_from = d_embedding.data,
                               .d_in = grads->d_residual,
                               .d_weight =
                                   gradient_of(model, VALUE_GATES, NO_LAYER) + first_gate_weight(&model->config, layer),
                               .d_to = d_v.data,
                               .scratch = grads->gate_scratch};
        model->device->ops->gate_backward(model->device, &op, &grad);
    } else {
        move_values(pass, d_embedding, d_v, OVERWRITE);
    }
}

/* The backout */

void backout(const Pass *pass, void *x) {
    Device *device = pass->model->device;
    const Shortcut op = gain_op(pass, (ResidualArgs){.to = x, .from = pass->model->acts.middle_residual}, BACKOUT_GAIN);
    device->ops->shortcut(device, &op);
}

void backout_backward(const Pass *pass, const void *d_x) {
    const Model *model = pass->model;
    const Shortcut op = gain_op(pass, (ResidualArgs){.from = model->acts.middle_residual}, BACKOUT_GAIN);
    const ShortcutGrad grad = {
        .d_from = model->grads.d_middle_residual, .d_gain = gradient_of(model, BACKOUT_GAIN, NO_LAYER), .d_to = d_x};
    model->device->ops->shortcut_backward(model->device, &op, &grad);
}

/* The smear */

static Embed previous_embed_op(const Pass *pass) {
    const Model *model = pass->model;
    return (Embed){.out = model->acts.previous,
                   .ids = model->inputs.previous_ids,
                   .token_table = weight_of(model, TOKEN_TABLE, NO_LAYER),
                   .rows = pass->rows,
                   .length = pass->length,
                   .width = model->config.width};
}

static Gate smear_gate_op(const Pass *pass) {
    const Model *model = pass->model;
    const int64_t width = model->config.width;
    return (Gate){.to = {.data = model->acts.gated_previous, .stride = width},
                  .from = {.data = model->acts.previous, .stride = width},
                  .in = model->acts.unsmeared,
                  .weight = weight_of(model, SMEAR_GATE, NO_LAYER),
                  .rows = pass->rows,
                  .length = pass->length,
                  .width = width,
                  .groups = 1,
                  .size = width,
                  .shuts_at_start = true,
                  .positions = positions_of(pass)};
}

void smear(const Pass *pass, void *x) {
    const Model *model = pass->model;
    Device *device = model->device;
    const Embed previous = previous_embed_op(pass);
    const Gate gate = smear_gate_op(pass);
    const Shortcut sum = gain_op(pass, (ResidualArgs){.to = x, .from = model->acts.gated_previous}, SMEAR_GAIN);
    residual_copy(pass, (ResidualArgs){.to = model->acts.unsmeared, .from = x});
    zero_buffer(pass, model->acts.gated_previous, model->config.width);
    device->ops->embed(device, &previous);
    device->ops->gate(device, &gate);
    device->ops->shortcut(device, &sum);
}

void smear_backward(const Pass *pass, void *d_x) {
    const Model *model = pass->model;
    const ActivationGrads *grads = &model->grads;
    Device *device = model->device;
    const Shortcut sum = gain_op(pass, (ResidualArgs){.from = model->acts.gated_previous}, SMEAR_GAIN);
    const ShortcutGrad d_sum = {
        .d_from = grads->d_gated_previous, .d_gain = gradient_of(model, SMEAR_GAIN, NO_LAYER), .d_to = d_x};
    zero_buffer(pass, grads->d_gated_previous, model->config.width);
    device->ops->shortcut_backward(device, &sum, &d_sum);

    const Gate gate = smear_gate_op(pass);
    const GateGrad d_gate = {.d_from = grads->d_previous,
                             .d_in = d_x,
                             .d_weight = gradient_of(model, SMEAR_GATE, NO_LAYER),
                             .d_to = grads->d_gated_previous,
                             .scratch = grads->gate_scratch};
    device->ops->gate_backward(device, &gate, &d_gate);

    const Embed previous = previous_embed_op(pass);
    const EmbedGrad d_previous = {.d_token_table = gradient_of(model, TOKEN_TABLE, NO_LAYER),
                                  .d_out = grads->d_previous};
    device->ops->embed_backward(device, &previous, &d_previous);
}
