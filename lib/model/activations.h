/* The buffers that a model computes in: what each holds, and its shape. activations.c says which share memory.

   N = rows x length, the tokens in a micro-batch; C = width, H = heads, K = KV heads, D = head size,
   V = vocabulary; M = MLP width, and U = M, or 2 M under SwiGLU. All are device pointers. `void *` points to the
   device's dtype. A buffer that the config does not need is NULL. Those marked "operand" hold an FP8 operand
   when a pass uses_fp8. */
#pragma once

#include "model/arena.h"

/* What the forward pass of one block leaves for its backward pass, in the order in which it is written. Under
   --recompute the blocks share all of these but residual_in, so block_recompute in forward.c must write them again. */
typedef struct {
    void *residual_in;      /* (N, C) the residual stream as it enters the block */
    float *attention_stats; /* (N, 2) the mean and rstd of residual_in */
    void *attention_in;     /* (N, C) norm(residual_in); operand */
    void *qkv;              /* (N, H + 2 K, D) q, k and v, after RoPE, QK-norm, and the value residual and embedding */
    float *qk_scales;       /* N x (H + K): what QK-norm multiplied each query and key by */
    void *qk_normed;        /* N x (H + K) x D: q and k before the gains of --qk-norm-gain */
    float *logsumexp;       /* (rows, H, length) of each query's scores */
    void *heads_out;        /* (N, H, D) softmax(q k^T) v, before the output projection */
    void *heads_out_fp8;    /* operand */
    void *residual_mid;     /* (N, C) residual_in + attention_out */
    float *mlp_stats;       /* (N, 2) the mean and rstd of residual_mid */
    void *mlp_in;           /* (N, C) norm(residual_mid); operand */
    void *pre_activation;   /* (N, U) the up projection of mlp_in; under SwiGLU, the value and then the gate */
    void *hidden;           /* (N, M) activation(pre_activation), after dropout; operand */

    void *kv_cache; /* (2 x ModelUse.cache x K x D) keys and values, laid out as the device likes; it outlives a pass */
} BlockActivations;

/* What the forward pass writes outside the blocks' own buffers. */
typedef struct {
    void *unsmeared;        /* (N, C) the embedding before --smear */
    void *previous;         /* (N, C) the previous token's row of the token table */
    void *gated_previous;   /* (N, C) the same under the smear's gate */
    void *embedded;         /* (N, C) the embedding before --embedding-norm */
    float *embedding_stats; /* (N, 2) the mean and rstd of embedded */
    void *first_residual;   /* (N, C) a copy of block 0's residual_in, for --embedding-shortcut */
    void *first_v;          /* (N, K, D) a copy of block 0's v, for --value-residual */
    void *value_embeddings; /* (N, blocks that have one, K, D) each token's row of their table */
    void *middle_residual;  /* (N, C) a copy of the middle block's residual_in, for --backout */

    /* Every block overwrites these two, and the next norm adds them to the residual stream. No backward pass may read
       them. Under --no-projection, heads_out is added and attention_out is not written. */
    void *attention_out; /* (N, C) the output projection of heads_out */
    void *mlp_out;       /* (N, C) the down projection of hidden */

    void *residual_final; /* (N, C) the residual stream after the last block */
    float *final_stats;   /* (N, 2) the mean and rstd of residual_final */
    void *final_out;      /* (N, C) norm(residual_final), which the head turns into logits */
    float *losses;        /* (N) */
    float *hits;          /* (N) as in HeadLoss */

    void *picked;  /* (picks, C) the rows of final_out that a DecodeBatch asks for */
    float *logits; /* (ModelUse.logit_rows, V) of those rows */
} Activations;

/* The gradient of the loss by each activation: d_x has the shape of x. One set serves every block in turn. */
typedef struct {
    void *d_residual; /* of the residual stream, wherever the backward pass has got to; each norm adds to it */
    void *d_final_out;

    /* Of mlp_out or attention_out, whichever is next. Without dropout or FP8, d_residual is that gradient already. */
    void *d_addend; /* operand */

    void *d_hidden;         /* only under SwiGLU; the other activations' derivatives are fused into a GEMM */
    void *d_pre_activation; /* operand */
    void *d_mlp_in;

    void *d_heads_out;
    void *d_qkv;
    void *d_qkv_fp8; /* operand */
    void *d_attention_in;

    void *d_first_residual, *d_first_v; /* summed over the blocks */
    void *d_value_embeddings, *d_middle_residual;
    void *d_embedded, *d_gated_previous, *d_previous;
    void *d_scaled_residual; /* what --residual-scale adds to the gradient of a block's input */
    float *gate_scratch;     /* (N, K) as in GateGrad */
} ActivationGrads;

/* The device's copy of a Batch or a DecodeBatch, whose headers describe the fields. */
typedef struct {
    int32_t *ids, *targets;
    float *target_weights;
    int32_t *positions, *slots, *picks;
    Sequence *sequences;
    int32_t *previous_ids; /* for --smear; at position 0 it is any id */
} ModelInputs;

struct Model;

/* Gives all of the model's buffers above their memory. It is a part of model_lay_out. */
void activations_lay_out(struct Model *model, Arena *arena);
