/* The layers that forward.c, backward.c and decode.c are written in, much as torch.nn.functional is to a PyTorch model.
   Each one looks up its parameters and sizes, and makes one call to kernels/ops.h. The caller names the buffers:

       linear(pass, QKV, layer, (LinearArgs){.in = block->attention_in, .out = block->qkv});

   The shapes are those of activations.h. A backward layer adds to its parameters' gradients, and overwrites `d_in`
   unless it says otherwise. Only lib/model includes this. */
#pragma once

#include "model/model.h"

typedef enum {
    PASS_TRAIN, /* dropout acts, and a backward pass follows */
    PASS_EVAL,
    PASS_DECODE, /* attention goes through the KV cache */
} PassMode;

/* One run of the model over model->inputs: a forward pass, and in training its backward pass. */
typedef struct {
    Model *model;
    PassMode mode;
    int64_t rows, length;       /* N = rows x length; a DecodeBatch is one row */
    bool has_positions;         /* model->inputs.positions holds them; otherwise they count from each row's start */
    const StepDropout *dropout; /* for PASS_TRAIN */
    const DecodeBatch *decode;  /* for PASS_DECODE */
} Pass;

/* The norms and linear layers of the model. Each has a weight, and a bias if the config gives it one. */
typedef enum { EMBEDDING_NORM, ATTENTION_NORM, QKV, PROJECT, MLP_NORM, UP, DOWN, FINAL_NORM } Module;

/* Under --precision fp8, the blocks' linear layers take FP8 operands in training. The norms and activations before them
   then write those, in the same buffers; activations.h marks which. */
bool uses_fp8(const Pass *pass);

/* out = the embedding of each id, plus that of its position under --positions learned. Dropout follows, unless
   --embedding-norm is to come first. */
void embedding(const Pass *pass, void *out);
void embedding_backward(const Pass *pass, const void *d_out);

/* x += smear_gain * gate(x) * the previous token's embedding. The backward layer turns d_x into the gradient of the x
   that was given. */
void smear(const Pass *pass, void *x);
void smear_backward(const Pass *pass, void *d_x);

/* acts.value_embeddings = each id's row of the table of --value-embeddings. */
void value_embeddings(const Pass *pass);
void value_embeddings_backward(const Pass *pass);

/* Adds a block's part of those to its v, under gates that its residual_in sets if the model has those. The backward
   layer takes the gradient from d_qkv, and adds the gates' to d_residual. */
void add_value_embedding(const Pass *pass, int64_t layer);
void add_value_embedding_backward(const Pass *pass, int64_t layer);

/* LayerNorm or RMSNorm, as the config says. */
typedef struct {
    void *out;
    float *stats;
    const void *in;
} NormArgs;
void norm(const Pass *pass, Module module, int64_t layer, NormArgs args);

/* What one block's attention, or its MLP, adds to the residual stream. */
typedef struct {
    enum { ATTENTION_BRANCH, MLP_BRANCH } kind;
    int64_t layer;
} Branch;

/* residual = in + dropout(addend); out = norm(residual). Under --embedding-shortcut, an MLP's branch also adds
   gain * first_residual, and under --residual-scale, attention's adds gain * in.
   Fusing all this saves reading the residual stream again. */
typedef struct {
    void *out, *residual;
    float *stats;
    const void *in, *addend;
    Branch branch; /* whose output the addend is */
} AddNormArgs;
void add_and_norm(const Pass *pass, Module module, int64_t layer, AddNormArgs args);

/* `in` is what was normalised, and its gradient is added to d_in, which is usually d_residual. Any other d_in needs
   zero_buffer first. */
typedef struct {
    void *d_in;
    const void *d_out, *in;
    float *stats;
} NormGradArgs;
void norm_backward(const Pass *pass, Module module, int64_t layer, NormGradArgs args);

/* The same, and it goes on into the branch as far as the bias of its last layer. It returns the addend's gradient,
   which is d_in itself if there is neither dropout nor FP8. */
const void *add_and_norm_backward(const Pass *pass, Module module, int64_t layer, Branch branch, NormGradArgs args);

/* out = dropout(activation(in weight^T + bias)). Without an activation, leave out the last two. */
typedef struct {
    void *out;
    const void *in;
    Activation activation;
    void *pre_activation;
} LinearArgs;
void linear(const Pass *pass, Module module, int64_t layer, LinearArgs args);

/* If `in` is in_activation(in_pre_activation), the derivative is fused in, and d_in is the pre-activation's gradient.
 */
typedef struct {
    void *d_in;
    const void *d_out, *in;
    Activation in_activation;
    void *in_pre_activation;
} LinearGradArgs;
void linear_backward(const Pass *pass, Module module, int64_t layer, LinearGradArgs args);

/* The activation that the up projection applies itself. SwiGLU is a layer of its own, so it gives ACTIVATION_NONE. */
Activation fused_activation(const ModelConfig *config);

/* Between a block's pre_activation and its hidden, with dropout. */
void swiglu(const Pass *pass, int64_t layer);
void swiglu_backward(const Pass *pass, int64_t layer);

/* RoPE, QK-norm and the value residual, as far as the config has them, in place on the block's qkv or on d_qkv. */
void prepare_qkv(const Pass *pass, int64_t layer);
void prepare_qkv_backward(const Pass *pass, int64_t layer);

/* Attention makes no FP8 operands, so these two do: heads_out_fp8 from heads_out, and d_qkv_fp8 from d_qkv. */
void heads_out_to_fp8(const Pass *pass, int64_t layer);
void d_qkv_to_fp8(const Pass *pass, int64_t layer);

/* Causal attention, from the block's qkv to its heads_out. */
void attention(const Pass *pass, int64_t layer);

typedef struct {
    void *d_qkv;
    const void *d_out;
} AttentionGradArgs;
void attention_backward(const Pass *pass, int64_t layer, AttentionGradArgs args);

/* Appends each token's k and v to the block's KV cache, and then attends to its sequence there. Each back end
   does the writing in its kernel fill_kv_cache. */
void attention_with_kv_cache(const Pass *pass, int64_t layer);

/* The dropout after --embedding-norm. It makes the same mask each time, so on a gradient it is its own backward pass.
 */
void embedding_dropout(const Pass *pass, void *x);

/* to = from, and to += from, on (N, C) buffers. */
typedef struct {
    void *to;
    const void *from;
} ResidualArgs;
void residual_copy(const Pass *pass, ResidualArgs args);
void residual_add(const Pass *pass, ResidualArgs args);

/* x += backout_gain * middle_residual. The backward layer adds to d_middle_residual. */
void backout(const Pass *pass, void *x);
void backout_backward(const Pass *pass, const void *d_x);

/* Sets an (N, width) buffer to zero. */
void zero_buffer(const Pass *pass, void *buffer, int64_t width);

/* The head and the cross-entropy with model->inputs.targets, fused so that whole logits never exist. It writes
   model->acts.losses. With a d_in it is its own backward pass too. */
typedef struct {
    const void *in; /* (tokens, C) */
    int64_t tokens;
    float *hits; /* or NULL */
    void *d_in;  /* or NULL */
} HeadLossArgs;
void head_loss(const Model *model, HeadLossArgs args);

/* The head alone, from (tokens, C) to model->acts.logits. */
void head_logits(const Model *model, const void *in, int64_t tokens);
