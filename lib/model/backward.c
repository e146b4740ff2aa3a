/* The backward pass: forward.c, read from the bottom up.

   grads->d_residual is the gradient of the residual stream. A residual addition passes it on unchanged, and each norm
   adds its own input's gradient to it. Additions are fused into norms here too, so a norm gives the gradient of what
   attention or the MLP added before it. The gradients of parameters are added to, so that micro-batches accumulate. */
#include "model/forward.h"

/* These two tell whoever moves weights and gradients between ranks (lib/dist/zero.c) where the pass has got to. */
static void bucket_begins(const Model *model, int64_t bucket) {
    const BucketPlan *plan = model->use.plan;
    if (plan) plan->on_bucket_begin(plan->context, bucket);
}

static void bucket_ready(const Model *model, int64_t bucket) {
    const BucketPlan *plan = model->use.plan;
    if (plan) plan->on_bucket_ready(plan->context, bucket);
}

/* d_mlp_out (N, C) -> d_pre_activation (N, U) -> d_mlp_in (N, C) */
static void mlp_backward(const Pass *pass, int64_t layer, const void *d_mlp_out) {
    const ModelConfig *config = &pass->model->config;
    const ActivationGrads *grads = &pass->model->grads;
    const BlockActivations *block = &pass->model->blocks[layer];

    if (config->activation == MLP_SWIGLU) {
        linear_backward(pass, DOWN, layer,
                        (LinearGradArgs){.d_out = d_mlp_out, .in = block->hidden, .d_in = grads->d_hidden});
        swiglu_backward(pass, layer);
    } else {
        /* The activation's derivative is fused into this GEMM. */
        linear_backward(pass, DOWN, layer,
                        (LinearGradArgs){.d_out = d_mlp_out,
                                         .in = block->hidden,
                                         .in_activation = fused_activation(config),
                                         .in_pre_activation = block->pre_activation,
                                         .d_in = grads->d_pre_activation});
    }
    linear_backward(pass, UP, layer,
                    (LinearGradArgs){.d_out = grads->d_pre_activation, .in = block->mlp_in, .d_in = grads->d_mlp_in});
}

/* d_attention_out (N, C) -> d_heads_out (N, H, D) -> d_qkv (N, H + 2 K, D) -> d_attention_in (N, C) */
static void self_attention_backward(const Pass *pass, int64_t layer, const void *d_attention_out) {
    const ModelConfig *config = &pass->model->config;
    const ActivationGrads *grads = &pass->model->grads;
    const BlockActivations *block = &pass->model->blocks[layer];

    const void *d_heads_out = d_attention_out;
    if (!config->no_projection) {
        const void *heads_out = uses_fp8(pass) ? block->heads_out_fp8 : block->heads_out;
        linear_backward(pass, PROJECT, layer,
                        (LinearGradArgs){.d_out = d_attention_out, .in = heads_out, .d_in = grads->d_heads_out});
        d_heads_out = grads->d_heads_out;
    }

    attention_backward(pass, layer, (AttentionGradArgs){.d_out = d_heads_out, .d_qkv = grads->d_qkv});
    if (model_has_value_embedding(config, layer)) add_value_embedding_backward(pass, layer);
    prepare_qkv_backward(pass, layer);

    if (uses_fp8(pass)) d_qkv_to_fp8(pass, layer);
    const void *d_qkv = uses_fp8(pass) ? grads->d_qkv_fp8 : grads->d_qkv;
    linear_backward(pass, QKV, layer,
                    (LinearGradArgs){.d_out = d_qkv, .in = block->attention_in, .d_in = grads->d_attention_in});
}

/* The backward pass of the norm after a block, which added its MLP's output. Returns that output's gradient. */
static const void *norm_after_block_backward(const Pass *pass, int64_t layer, Module norm, NormGradArgs args) {
    const Branch mlp = {.kind = MLP_BRANCH, .layer = layer};
    bucket_begins(pass->model, layer);
    return add_and_norm_backward(pass, norm, norm == FINAL_NORM ? NO_LAYER : layer + 1, mlp, args);
}

/* Turns d_residual from the gradient of the block's output into that of its input. It takes the gradient of its own
   mlp_out, and returns that of the block's before it, or NULL. */
static const void *block_backward(const Pass *pass, int64_t layer, const void *d_mlp_out) {
    const ModelConfig *config = &pass->model->config;
    const ActivationGrads *grads = &pass->model->grads;
    const BlockActivations *block = &pass->model->blocks[layer];
    const Branch attention = {.kind = ATTENTION_BRANCH, .layer = layer};
    const NormGradArgs mlp_norm = {
        .d_out = grads->d_mlp_in, .in = block->residual_mid, .stats = block->mlp_stats, .d_in = grads->d_residual};
    const NormGradArgs attention_norm = {.d_out = grads->d_attention_in,
                                         .in = block->residual_in,
                                         .stats = block->attention_stats,
                                         .d_in = grads->d_residual};

    mlp_backward(pass, layer, d_mlp_out);
    if (config->residual_scale) zero_buffer(pass, grads->d_scaled_residual, config->width);
    const void *d_attention_out = add_and_norm_backward(pass, MLP_NORM, layer, attention, mlp_norm);
    self_attention_backward(pass, layer, d_attention_out);
    if (config->residual_scale)
        residual_add(pass, (ResidualArgs){.to = grads->d_residual, .from = grads->d_scaled_residual});
    if (model_backs_out(config, layer))
        residual_add(pass, (ResidualArgs){.to = grads->d_residual, .from = grads->d_middle_residual});
    if (layer > 0) return norm_after_block_backward(pass, layer - 1, ATTENTION_NORM, attention_norm);
    norm_backward(pass, ATTENTION_NORM, layer, attention_norm);
    return NULL;
}

/* d_residual (N, C) -> the gradients of the embedding tables */
static void input_backward(const Pass *pass) {
    const ModelConfig *config = &pass->model->config;
    const Activations *acts = &pass->model->acts;
    const ActivationGrads *grads = &pass->model->grads;

    if (config->value_embeddings) value_embeddings_backward(pass);
    if (config->embedding_shortcut)
        residual_add(pass, (ResidualArgs){.to = grads->d_residual, .from = grads->d_first_residual});
    void *d_embedded = config->embedding_norm ? grads->d_embedded : grads->d_residual;
    if (config->embedding_norm) {
        embedding_dropout(pass, grads->d_residual);
        zero_buffer(pass, grads->d_embedded, config->width); /* a norm adds to its d_in */
        norm_backward(pass, EMBEDDING_NORM, NO_LAYER,
                      (NormGradArgs){.d_out = grads->d_residual,
                                     .in = acts->embedded,
                                     .stats = acts->embedding_stats,
                                     .d_in = grads->d_embedded});
    }
    if (config->smear) smear_backward(pass, d_embedded);
    embedding_backward(pass, d_embedded);
}

/* From d_final_out (N, C) to the gradient of every parameter below the head. */
void backward(const Pass *pass) {
    const Model *model = pass->model;
    const ModelConfig *config = &model->config;
    const ActivationGrads *grads = &model->grads;
    const int64_t last = config->layers - 1;

    zero_buffer(pass, grads->d_residual, config->width);
    if (config->embedding_shortcut) zero_buffer(pass, grads->d_first_residual, config->width);
    if (config->value_residual) zero_buffer(pass, grads->d_first_v, model_kv_width(config));
    if (config->backout) zero_buffer(pass, grads->d_middle_residual, config->width);

    const NormGradArgs final_norm = {.d_out = grads->d_final_out,
                                     .in = model->acts.residual_final,
                                     .stats = model->acts.final_stats,
                                     .d_in = grads->d_residual};
    const void *d_mlp_out = norm_after_block_backward(pass, last, FINAL_NORM, final_norm);
    if (config->backout) backout_backward(pass, grads->d_residual);
    bucket_ready(model, config->layers); /* the backout, the final norm and the head */

    for (int64_t layer = last; layer >= 0; layer--) {
        /* The last block's activations are still those that the forward pass left. */
        if (model->use.recomputes && layer != last) block_recompute(pass, layer);
        d_mlp_out = block_backward(pass, layer, d_mlp_out);
        bucket_ready(model, layer);
    }

    input_backward(pass);
    bucket_ready(model, EMBEDDING_BUCKET);
}

void model_forward_backward(Model *model, const Batch *batch, const StepDropout *step_dropout, float *losses) {
    Device *device = model->device;
    const Pass pass = {.model = model,
                       .mode = PASS_TRAIN,
                       .rows = batch->rows,
                       .length = batch->length,
                       .has_positions = batch->masks_documents,
                       .dropout = step_dropout};
    const int64_t tokens = batch->rows * batch->length;

    take_batch(model, batch);
    forward(&pass);
    head_loss(model, (HeadLossArgs){.in = model->acts.final_out, .tokens = tokens, .d_in = model->grads.d_final_out});
    device->ops->download(device, losses, model->acts.losses, (size_t)tokens * sizeof *losses);
    backward(&pass);
}
