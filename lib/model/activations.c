/* Gives each buffer of activations.h its memory. Buffers that are never alive at the same time share it. */
#include "model/activations.h"

#include "base/arith.h"
#include "model/model.h"

/* (N, width) of the device's dtype. */
static void *dtype_buffer(const Model *model, Arena *arena, int64_t width) {
    return arena_take(arena, FOR_ACTIVATIONS, model->use.tokens * width, model->device->dtype_size);
}

static bool trains_in_fp8(const Model *model) { return model->device->fp8 && model->use.role == MODEL_TRAINS; }

/* The same, or with room for an FP8 operand, which takes a little more. */
static void *operand_buffer(const Model *model, Arena *arena, int64_t width) {
    if (!trains_in_fp8(model)) return dtype_buffer(model, arena, width);
    return arena_take(arena, FOR_ACTIVATIONS, fp8_operand_bytes(model->use.tokens, width), 1);
}

static float *float_buffer(const Model *model, Arena *arena, int64_t width) {
    return arena_take(arena, FOR_ACTIVATIONS, model->use.tokens * width, sizeof(float));
}

static int32_t *index_buffer(const Model *model, Arena *arena) {
    return arena_take(arena, FOR_ACTIVATIONS, model->use.tokens, sizeof(int32_t));
}

static void lay_out_inputs(Model *model, Arena *arena) {
    ModelInputs *inputs = &model->inputs;
    inputs->ids = index_buffer(model, arena);
    inputs->targets = index_buffer(model, arena);
    inputs->target_weights = float_buffer(model, arena, 1);
    inputs->positions = index_buffer(model, arena);
    if (model->config.smear) inputs->previous_ids = index_buffer(model, arena);
    if (model->use.cache > 0) {
        inputs->slots = index_buffer(model, arena);
        inputs->picks = index_buffer(model, arena);
        inputs->sequences = arena_take(arena, FOR_ACTIVATIONS, model->use.tokens, sizeof(Sequence));
    }
}

static BlockActivations new_block(const Model *model, Arena *arena) {
    const ModelConfig *config = &model->config;
    const bool trains = model->use.role == MODEL_TRAINS;
    BlockActivations block = {0};
    block.residual_in = dtype_buffer(model, arena, config->width);
    block.attention_stats = float_buffer(model, arena, 2);
    block.attention_in = operand_buffer(model, arena, config->width);
    block.qkv = dtype_buffer(model, arena, model_qkv_width(config));
    const int64_t qk_heads = config->heads + model_kv_heads(config);
    if (config->qk_norm) block.qk_scales = float_buffer(model, arena, qk_heads);
    if (config->qk_norm_gain && trains)
        block.qk_normed = dtype_buffer(model, arena, qk_heads * model_head_size(config));
    block.logsumexp = float_buffer(model, arena, config->heads);
    block.heads_out = dtype_buffer(model, arena, model_q_width(config));
    if (trains_in_fp8(model) && !config->no_projection)
        block.heads_out_fp8 = operand_buffer(model, arena, model_q_width(config));

    /* With no backward pass to read them, the residual stream is updated in place and the norms share their output. */
    block.residual_mid = trains ? dtype_buffer(model, arena, config->width) : block.residual_in;
    block.mlp_stats = float_buffer(model, arena, 2);
    block.mlp_in = trains ? operand_buffer(model, arena, config->width) : block.attention_in;

    /* Every activation but SwiGLU is fused into the up projection, so only a backward pass reads its input. */
    if (trains || config->activation == MLP_SWIGLU)
        block.pre_activation = dtype_buffer(model, arena, model_up_width(config));
    block.hidden = operand_buffer(model, arena, config->mlp_width);
    return block;
}

/* Training gives each block its own buffers. Inference runs every block in those of block 0, and so does --recompute,
   which keeps only the input from which a block can be run again. */
static void lay_out_blocks(Model *model, Arena *arena) {
    const ModelUse *use = &model->use;
    const int64_t width = model->config.width;
    const int64_t cache_elements = 2 * use->cache * model_kv_width(&model->config);
    const bool keeps_all = use->role == MODEL_TRAINS && !use->recomputes;
    for (int64_t layer = 0; layer < model->config.layers; layer++) {
        BlockActivations *block = &model->blocks[layer];
        if (layer == 0 || keeps_all) {
            *block = new_block(model, arena);
        } else {
            *block = model->blocks[0];
            if (use->recomputes) block->residual_in = dtype_buffer(model, arena, width);
        }
        if (use->cache > 0)
            block->kv_cache = arena_take(arena, FOR_ACTIVATIONS, cache_elements, model->device->dtype_size);
    }
}

static void lay_out_forward(Model *model, Arena *arena, void *scratch) {
    const ModelConfig *config = &model->config;
    Activations *acts = &model->acts;
    if (config->smear) {
        acts->unsmeared = dtype_buffer(model, arena, config->width);
        acts->previous = dtype_buffer(model, arena, config->width);
        acts->gated_previous = dtype_buffer(model, arena, config->width);
    }
    if (config->embedding_norm) {
        acts->embedded = dtype_buffer(model, arena, config->width);
        acts->embedding_stats = float_buffer(model, arena, 2);
    }
    if (config->embedding_shortcut) acts->first_residual = dtype_buffer(model, arena, config->width);
    if (config->value_residual) acts->first_v = dtype_buffer(model, arena, model_kv_width(config));
    if (config->value_embeddings) acts->value_embeddings = dtype_buffer(model, arena, model_value_table_width(config));
    if (config->backout) acts->middle_residual = dtype_buffer(model, arena, config->width);
    acts->attention_out = scratch;
    acts->mlp_out = scratch;
    acts->residual_final = dtype_buffer(model, arena, config->width);
    acts->final_stats = float_buffer(model, arena, 2);
    acts->final_out = dtype_buffer(model, arena, config->width);
    acts->losses = float_buffer(model, arena, 1);
    acts->hits = float_buffer(model, arena, 1);
    if (model->use.cache > 0) {
        acts->picked = scratch;
        acts->logits = arena_take(arena, FOR_ACTIVATIONS, model->use.logit_rows * config->vocab, sizeof(float));
    }
}

static void lay_out_backward(Model *model, Arena *arena, void *scratch) {
    const ModelConfig *config = &model->config;
    ActivationGrads *grads = &model->grads;
    grads->d_residual = dtype_buffer(model, arena, config->width);
    grads->d_final_out = scratch;
    grads->d_mlp_in = scratch;
    grads->d_heads_out = scratch;
    grads->d_attention_in = scratch;
    if (config->embedding_norm) grads->d_embedded = scratch;

    grads->d_addend = operand_buffer(model, arena, config->width);

    /* A block's MLP is done with this before its attention begins. */
    void *wide = operand_buffer(model, arena, max64(model_qkv_width(config), model_up_width(config)));
    grads->d_pre_activation = wide;
    grads->d_qkv = wide;
    if (trains_in_fp8(model)) grads->d_qkv_fp8 = operand_buffer(model, arena, model_qkv_width(config));

    if (config->activation == MLP_SWIGLU) grads->d_hidden = dtype_buffer(model, arena, config->mlp_width);
    if (config->embedding_shortcut) grads->d_first_residual = dtype_buffer(model, arena, config->width);
    if (config->value_residual) grads->d_first_v = dtype_buffer(model, arena, model_kv_width(config));
    if (config->backout) grads->d_middle_residual = dtype_buffer(model, arena, config->width);
    if (config->residual_scale) grads->d_scaled_residual = dtype_buffer(model, arena, config->width);
    if (config->smear) grads->d_gated_previous = dtype_buffer(model, arena, config->width);
    if (config->smear || config->value_gate) grads->gate_scratch = float_buffer(model, arena, model_kv_heads(config));

    /* Each embedding has been read for the last time, even under --recompute, when its gradient is written. */
    grads->d_previous = model->acts.previous;
    grads->d_value_embeddings = model->acts.value_embeddings;
}

void activations_lay_out(Model *model, Arena *arena) {
    lay_out_inputs(model, arena);
    lay_out_blocks(model, arena);

    /* One buffer serves all those that have been read for the last time before the next one is written. */
    void *scratch = dtype_buffer(model, arena, max64(model->config.width, model_q_width(&model->config)));
    lay_out_forward(model, arena, scratch);
    if (model->use.role == MODEL_TRAINS) lay_out_backward(model, arena, scratch);
}
