/* The forward pass of a pre-norm transformer. With GPT-2's options it is

       x = embedding(ids)
       for each block:
           x = x + attention(norm(x))
           x = x + mlp(norm(x))
       logits = head(norm(x))

   Each of those additions, with its dropout, is fused into the norm that follows it. So a block leaves its MLP's output
   in acts->mlp_out for the next block, or the final norm, to add. activations.h has the buffers and the letters of the
   shapes. */
#include "model/forward.h"

/* These three tell whoever all-gathers the weights (lib/dist/zero.c) where the pass has got to. */
static void forward_begins(const Model *model) {
    const BucketPlan *plan = model->use.plan;
    if (plan) plan->on_forward_begin(plan->context);
}

static void prefetch_weights(const Model *model, int64_t bucket) {
    const BucketPlan *plan = model->use.plan;
    if (plan) plan->prefetch_weights(plan->context, bucket);
}

static void await_weights(const Model *model) {
    const BucketPlan *plan = model->use.plan;
    if (plan) plan->await_weights(plan->context);
}

/* ids (N) -> the first block's residual_in (N, C) */
static void input_forward(const Pass *pass) {
    const ModelConfig *config = &pass->model->config;
    const Activations *acts = &pass->model->acts;
    void *x = pass->model->blocks[0].residual_in;
    void *embedded = config->embedding_norm ? acts->embedded : x;

    await_weights(pass->model);
    prefetch_weights(pass->model, 0);
    embedding(pass, embedded);
    if (config->smear) smear(pass, embedded);
    if (config->embedding_norm) {
        norm(pass, EMBEDDING_NORM, NO_LAYER, (NormArgs){.in = embedded, .out = x, .stats = acts->embedding_stats});
        embedding_dropout(pass, x);
    }
    if (config->embedding_shortcut) residual_copy(pass, (ResidualArgs){.to = acts->first_residual, .from = x});
    if (config->value_embeddings) value_embeddings(pass);
}

/* attention_in (N, C) -> what attention adds to the residual stream (N, C), which it returns */
static const void *self_attention_forward(const Pass *pass, int64_t layer) {
    const ModelConfig *config = &pass->model->config;
    const Activations *acts = &pass->model->acts;
    const BlockActivations *block = &pass->model->blocks[layer];

    /* (N, C) -> (N, H + 2 K, D), and then RoPE, QK-norm and the value residual */
    linear(pass, QKV, layer, (LinearArgs){.in = block->attention_in, .out = block->qkv});
    prepare_qkv(pass, layer);
    if (model_has_value_embedding(config, layer)) add_value_embedding(pass, layer);

    /* (N, H + 2 K, D) -> heads_out (N, H, D). This is where prefill and decode fill the KV cache. */
    if (pass->mode == PASS_DECODE) {
        attention_with_kv_cache(pass, layer);
    } else {
        attention(pass, layer);
    }

    /* (N, H, D) -> (N, C) */
    if (config->no_projection) return block->heads_out;
    if (uses_fp8(pass)) heads_out_to_fp8(pass, layer);
    const void *heads_out = uses_fp8(pass) ? block->heads_out_fp8 : block->heads_out;
    linear(pass, PROJECT, layer, (LinearArgs){.in = heads_out, .out = acts->attention_out});
    return acts->attention_out;
}

/* mlp_in (N, C) -> pre_activation (N, U) -> hidden (N, M) */
static void mlp_up_forward(const Pass *pass, int64_t layer) {
    const ModelConfig *config = &pass->model->config;
    const BlockActivations *block = &pass->model->blocks[layer];

    if (config->activation == MLP_SWIGLU) {
        linear(pass, UP, layer, (LinearArgs){.in = block->mlp_in, .out = block->pre_activation});
        swiglu(pass, layer);
    } else {
        linear(pass, UP, layer,
               (LinearArgs){.in = block->mlp_in,
                            .pre_activation = block->pre_activation,
                            .activation = fused_activation(config),
                            .out = block->hidden});
    }
}

/* hidden (N, M) -> mlp_out (N, C). block_recompute leaves this out, so it must write nothing in BlockActivations. */
static void mlp_down_forward(const Pass *pass, int64_t layer) {
    const BlockActivations *block = &pass->model->blocks[layer];
    linear(pass, DOWN, layer, (LinearArgs){.in = block->hidden, .out = pass->model->acts.mlp_out});
}

/* attention_in = norm(residual_in) */
static void attention_norm_forward(const Pass *pass, int64_t layer) {
    const BlockActivations *block = &pass->model->blocks[layer];
    norm(pass, ATTENTION_NORM, layer,
         (NormArgs){.in = block->residual_in, .out = block->attention_in, .stats = block->attention_stats});
}

/* residual_in = the previous block's residual_mid + its mlp_out; attention_in = norm(residual_in) */
static void add_and_attention_norm_forward(const Pass *pass, int64_t layer) {
    const BlockActivations *block = &pass->model->blocks[layer];
    const BlockActivations *previous = &pass->model->blocks[layer - 1];
    add_and_norm(pass, ATTENTION_NORM, layer,
                 (AddNormArgs){.in = previous->residual_mid,
                               .addend = pass->model->acts.mlp_out,
                               .branch = {.kind = MLP_BRANCH, .layer = layer - 1},
                               .residual = block->residual_in,
                               .out = block->attention_in,
                               .stats = block->attention_stats});
}

/* residual_mid = residual_in + attention_out; mlp_in = norm(residual_mid) */
static void add_and_mlp_norm_forward(const Pass *pass, int64_t layer, const void *attention_out) {
    const BlockActivations *block = &pass->model->blocks[layer];
    add_and_norm(pass, MLP_NORM, layer,
                 (AddNormArgs){.in = block->residual_in,
                               .addend = attention_out,
                               .branch = {.kind = ATTENTION_BRANCH, .layer = layer},
                               .residual = block->residual_mid,
                               .out = block->mlp_in,
                               .stats = block->mlp_stats});
}

/* residual_final = the last block's residual_mid + its mlp_out; final_out = norm(residual_final) */
static void add_and_final_norm_forward(const Pass *pass) {
    const Activations *acts = &pass->model->acts;
    const int64_t last = pass->model->config.layers - 1;
    const void *x = pass->model->blocks[last].residual_mid;

    /* The backward pass reads residual_mid, so the backout goes into a copy. */
    if (pass->model->config.backout) {
        residual_copy(pass, (ResidualArgs){.to = acts->residual_final, .from = x});
        backout(pass, acts->residual_final);
        x = acts->residual_final;
    }
    add_and_norm(pass, FINAL_NORM, NO_LAYER,
                 (AddNormArgs){.in = x,
                               .addend = acts->mlp_out,
                               .branch = {.kind = MLP_BRANCH, .layer = last},
                               .residual = acts->residual_final,
                               .out = acts->final_out,
                               .stats = acts->final_stats});
}

/* From attention_in to hidden: all that the block's backward pass reads. */
static void block_body_forward(const Pass *pass, int64_t layer) {
    const void *attention_out = self_attention_forward(pass, layer);
    add_and_mlp_norm_forward(pass, layer, attention_out);
    mlp_up_forward(pass, layer);
}

static void block_forward(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    await_weights(model);
    if (layer == 0) {
        attention_norm_forward(pass, layer); /* its residual_in is the embedding, so there is nothing to add */
    } else {
        add_and_attention_norm_forward(pass, layer);
    }
    prefetch_weights(model, layer + 1); /* no sooner, since that norm may read a gain of the block before */
    if (model_backs_out(&model->config, layer))
        residual_copy(pass,
                      (ResidualArgs){.to = model->acts.middle_residual, .from = model->blocks[layer].residual_in});
    block_body_forward(pass, layer);
    mlp_down_forward(pass, layer);
}

/* Activation checkpointing, for --recompute: writes the block's BlockActivations again from its residual_in. That
   already includes the previous block's mlp_out, so nothing is added. No backward pass reads this block's mlp_out, so
   the down projection is left out. */
void block_recompute(const Pass *pass, int64_t layer) {
    attention_norm_forward(pass, layer);
    block_body_forward(pass, layer);
}

void forward(const Pass *pass) {
    const Model *model = pass->model;
    model->device->workspace = model->workspace; /* several models may share the device */
    forward_begins(model);
    prefetch_weights(model, EMBEDDING_BUCKET);
    input_forward(pass);
    for (int64_t layer = 0; layer < model->config.layers; layer++) block_forward(pass, layer);
    await_weights(model);
    add_and_final_norm_forward(pass);
}

void model_prefetch(Model *model, const Batch *batch) {
    Device *device = model->device;
    const size_t tokens = (size_t)(batch->rows * batch->length);
    device->ops->upload(device, model->inputs.ids, batch->ids, tokens * sizeof *batch->ids);
    device->ops->upload(device, model->inputs.targets, batch->targets, tokens * sizeof *batch->targets);
    device->ops->upload(device, model->inputs.target_weights, batch->weights, tokens * sizeof *batch->weights);
    if (model->config.smear && tokens > 1)
        device->ops->upload(device, model->inputs.previous_ids + 1, batch->ids, (tokens - 1) * sizeof *batch->ids);
    if (batch->masks_documents)
        device->ops->upload(device, model->inputs.positions, batch->positions, tokens * sizeof *batch->positions);
    model->staged = batch;
}

void take_batch(Model *model, const Batch *batch) {
    if (model->staged != batch) model_prefetch(model, batch);
    model->staged = NULL;
}

void model_score(Model *model, const Batch *batch, float *losses, float *hits) {
    Device *device = model->device;
    const Activations *acts = &model->acts;
    const Pass pass = {.model = model,
                       .mode = PASS_EVAL,
                       .rows = batch->rows,
                       .length = batch->length,
                       .has_positions = batch->masks_documents};
    const int64_t tokens = batch->rows * batch->length;

    take_batch(model, batch);
    forward(&pass);
    head_loss(model, (HeadLossArgs){.in = acts->final_out, .tokens = tokens, .hits = hits ? acts->hits : NULL});
    device->ops->download(device, losses, acts->losses, (size_t)tokens * sizeof *losses);
    if (hits) device->ops->download(device, hits, acts->hits, (size_t)tokens * sizeof *hits);
}
