/* The one interface between the model and a device.

   Pointers in these structs are device pointers: the caller may offset them, but never reads through them. `void *`
   points to the device's dtype, which is that of activations and working weights and takes Device.dtype_size bytes.
   Gradients of parameters, optimizer state and statistics are always float. Arrays are row-major and dense, and every
   parameter and activation starts on a multiple of DEVICE_ALIGNMENT bytes. N is the number of tokens, rows x length.

   Gradients of parameters are added to, so that micro-batches accumulate. Gradients of activations are overwritten,
   unless a field says that it is added to. A backward operation takes the struct of its forward one, of which only
   attention reads `out`.

   Calls take effect in order, but may return before they have run. They cannot fail on the spot: a fault surfaces in
   the next wait. The same calls on the same device must give the same bits, unless DeviceRequest.any_order is set. */
#pragma once

#include "base/error.h"
#include "kernels/dropout.h"
#include "kernels/fp8.h"
#include "kernels/muon.h"

#include <stddef.h>
#include <stdint.h>

enum { DEVICE_ALIGNMENT = 256 };

typedef struct Device Device;

/* The dtype has 16 bits under BF16 and FP16. Otherwise it is float, which TF32 rounds for GEMMs only. Sums are never
   narrower than float. FP8 is only ever asked for: it gives a BF16 device that also has Device.fp8. */
typedef enum {
    PRECISION_AUTO,
    PRECISION_FP32,
    PRECISION_TF32,
    PRECISION_BF16,
    PRECISION_FP16,
    PRECISION_FP8
} Precision;
#define PRECISION_CHOICES "auto|fp32|tf32|bf16|fp16"
#define TRAINING_PRECISION_CHOICES PRECISION_CHOICES "|fp8"

/* An FP8 operand holds (N, width) values, rounded to FP8 under the one scale that fp8_scale gives for them. It is laid
   out as the device likes, in this many bytes: a GPU keeps the scale, the values, and their transpose. Only a linear
   layer reads one. The width is a multiple of FP8_MULTIPLE, and no `fp8` below is set unless Device.fp8 is. */
static inline int64_t fp8_operand_bytes(int64_t tokens, int64_t width) {
    return DEVICE_ALIGNMENT + 2 * ((tokens + FP8_MULTIPLE - 1) / FP8_MULTIPLE * FP8_MULTIPLE) * width;
}

/* Makes an FP8 operand of an array that no other operation can make one of. */
typedef struct {
    void *to;
    const void *from; /* (N, width) */
    int64_t tokens, width;
    Fp8Format format;
    float *d_bias; /* (width), or NULL: the sum of `from` over the tokens is added to it */
} ToFp8;

/* out = dropout(token_table[id] + position_table[position]). Each Dropout outside attention is applied as Drop is. */
typedef struct {
    void *out;                  /* (N, width) */
    const int32_t *ids;         /* (N) */
    const void *token_table;    /* (vocabulary, width) */
    const void *position_table; /* (context, width), or NULL */
    int64_t rows, length, width;
    const int32_t *positions; /* (N); NULL means each token's place in its row */
    Dropout dropout;
} Embed;

typedef struct {
    float *d_token_table, *d_position_table;
    const void *d_out;
} EmbedGrad;

/* residual = in + dropout(addend) + shortcut_gain * shortcut; out = LayerNorm(residual), or RMSNorm(residual).
   If addend is NULL, `in` itself is normalised and residual is not written. The backward pass reads no addend, so it
   may be given the residual as `in`, with the same dropout and shortcut. */
typedef struct {
    void *out, *residual;      /* (N, width); residual may be in */
    float *stats;              /* (N, 2): the mean and rstd (1 / deviation), kept for the backward pass */
    const void *in, *addend;   /* (N, width) */
    const void *weight, *bias; /* (width); bias, and then d_bias, may be NULL */
    int64_t tokens, width;
    float epsilon;
    bool rms; /* the mean is taken to be 0 */
    Dropout dropout;
    const void *shortcut;      /* (N, width), or NULL; it may be `in` */
    const void *shortcut_gain; /* (width) */
    bool fp8;                  /* out is an E4M3 operand */
} Norm;

/* Once the norm has added to it, d_residual is the gradient of `in`, and the other terms' gradients follow from it. */
typedef struct {
    void *d_residual; /* added to */
    float *d_weight, *d_bias;
    const void *d_out;
    void *d_addend;       /* dropout(d_residual); without dropout or fp8 it is NULL, and d_residual serves */
    float *d_addend_bias; /* or NULL: of the layer that made the addend, so the sum of its gradient over the tokens */
    void *d_shortcut;     /* added to */
    float *d_shortcut_gain;
    bool fp8; /* d_addend is an E5M2 operand */
} NormGrad;

/* How many times each pass reads or writes an array of (N, width). */
static inline int norm_sweeps(const Norm *op) { return 2 + (op->addend ? 2 : 0) + (op->shortcut ? 1 : 0); }
static inline int norm_backward_sweeps(const Norm *op, const NormGrad *grad) {
    return 4 + (grad->d_addend ? 1 : 0) + (op->shortcut ? 3 : 0);
}

typedef enum { ACTIVATION_NONE, ACTIVATION_GELU_TANH, ACTIVATION_GELU, ACTIVATION_RELU_SQUARED } Activation;

/* The tanh form: GELU(x) = x (1 + tanh u) / 2 = x sigmoid(2u), where 2u = x (GELU_LINEAR + GELU_CUBIC x^2). */
#define GELU_LINEAR 1.59576912F
#define GELU_CUBIC (GELU_LINEAR * 0.044715F)

/* out = dropout(activation(in weight^T + bias)). There is no dropout without an activation.

   Under `fp8` the weight is rounded to E4M3, `in` is an E4M3 operand and d_out an E5M2 one. With an activation, `out`
   is an E4M3 operand too, and pre_activation is needed. d_bias is NULL, since whatever makes d_out sums that. */
typedef struct {
    void *out;            /* (N, outputs) */
    void *pre_activation; /* (N, outputs): the activation's input, kept for the backward pass; or NULL */
    const void *in;       /* (N, inputs) */
    const void *weight;   /* (outputs, inputs) */
    const void *bias;     /* (outputs), or NULL */
    int64_t tokens, inputs, outputs;
    Activation activation;
    Dropout dropout;
    bool fp8;
} Linear;

/* An activation's derivative is applied by the layer after it, as the epilogue of that layer's GEMM. So d_out is always
   the gradient of this layer's pre-activation, and with a `source`, d_in is the gradient of that layer's. */
typedef struct {
    void *d_in;
    float *d_weight, *d_bias; /* d_bias may be NULL */
    const void *d_out;
    const Linear *source; /* a host pointer, or NULL: the activation, pre_activation and dropout that made `in` */
    float *d_source_bias; /* or NULL. Only under fp8, where a source makes d_in an E5M2 operand. */
} LinearGrad;

/* out = dropout(value * SiLU(gate)), where each token's `in` is its value and then its gate */
typedef struct {
    void *out;      /* (N, width) */
    const void *in; /* (N, 2, width) */
    int64_t tokens, width;
    Dropout dropout;
    bool fp8; /* out is an E4M3 operand, and d_in an E5M2 one */
} Swiglu;

typedef struct {
    void *d_in;
    const void *d_out;
    float *d_source_bias; /* as in LinearGrad */
} SwigluGrad;

/* out = dropout(in), with a random stream for each token. The same call on a gradient is its backward pass. */
typedef struct {
    void *out; /* (N, width); may be in */
    const void *in;
    int64_t tokens, width;
    Dropout dropout;
} Drop;

/* A view of (N, heads, head_size) elements, such as the q, k or v of a wider array. A token's heads are dense, and
   start `stride` elements after those of the token before. The start and the stride are both a whole number of heads.
 */
typedef struct {
    void *data;
    int64_t stride;
} Heads;

/* RoPE: rotates each head in place, pairing its element i with element i + head_size / 2. */
typedef struct {
    Heads x;
    const float *cos_sin; /* (position, 2, head_size / 2): the cosines, then the sines */
    int64_t rows, length, heads, head_size;
    const int32_t *positions; /* as in Embed */
    bool backward;            /* rotate the other way, which on a gradient is the backward pass */
} Rope;

/* QK-norm, in place: x = gain * x_hat, where x_hat is each head divided by its root mean square.
   The backward pass reads x_hat. If the forward pass was not asked to save that, it must have had no gain, and x must
   be as it left it. */
typedef struct {
    Heads x;
    float *scales;    /* (N, heads), kept for the backward pass */
    void *x_hat;      /* (N, heads, head_size), or NULL */
    const void *gain; /* (head_size); NULL means 1 */
    int64_t tokens, heads, head_size;
    float epsilon;
} QkNorm;

typedef struct {
    Heads d_x;     /* the gradient of the output, which becomes that of the input */
    float *d_gain; /* NULL without a gain */
} QkNormGrad;

/* to += gain * from, over (N, width) elements. Each token starts a stride after the one before, so `to` or `from` can
   be the last columns of a wider array, as v is of a qkv. */
typedef struct {
    void *to;
    const void *from;
    const void *gain; /* (width); NULL means 1, and has no backward pass */
    int64_t tokens, width, to_stride, from_stride;
    bool overwrites; /* to = gain * from */
} Shortcut;

typedef struct {
    void *d_from; /* added to */
    float *d_gain;
    const void *d_to;
} ShortcutGrad;

/* to += gate * from, where each token has a gate for each of its groups of values, such as its heads:

       gate = 2 sigmoid(weight x_hat)

   x_hat is the token's first gate_inputs(width) elements of `in`, divided by their own root mean square. */
typedef struct {
    Heads to, from;     /* (N, groups, size) */
    const void *in;     /* (N, width) */
    const void *weight; /* (groups, gate_inputs(width)), aligned only as its elements are */
    int64_t rows, length, width, groups, size;
    bool shuts_at_start;      /* the gate is 0 at position 0 */
    const int32_t *positions; /* as in Embed */
} Gate;

typedef struct {
    void *d_from; /* with the stride of `from`, which it may be */
    void *d_in;   /* added to */
    float *d_weight;
    const void *d_to; /* with the stride of `to` */
    float *scratch;   /* (N, groups) */
} GateGrad;

enum { GATE_INPUTS = 16 };
#define GATE_EPSILON 1e-5F
static inline int64_t gate_inputs(int64_t width) { return width < GATE_INPUTS ? width : (int64_t)GATE_INPUTS; }

/* All that comes between the qkv projection and attention, in place. Each step is left out if its first array is NULL.

       q, k = QK-norm(q, k)    here if it has gains
       q, k = RoPE(q, k)
       q, k = QK-norm(q, k)    here if it has none, so that the backward pass can read x_hat in qkv
       v += value_gain * first_v

   A rotation changes no norm, so without gains the order matters only to YaRN's attention factor. */
typedef struct {
    void *qkv; /* (N, heads + 2 kv_heads, head_size) */
    int64_t rows, length, heads, kv_heads, head_size;

    const float *cos_sin; /* as in Rope */
    const int32_t *positions;

    /* QK-norm keeps these two for the backward pass, each in an order of the device's own. */
    float *scales;               /* N x (heads + kv_heads) */
    void *x_hat;                 /* N x (heads + kv_heads) x head_size; needed only with gains and a backward pass */
    const void *q_gain, *k_gain; /* (head_size); both or neither */
    float epsilon;

    void *first_v;          /* (N, kv_heads, head_size) */
    const void *value_gain; /* (kv_heads, head_size) */
    bool is_first;          /* first_v is set to v beforehand */
} PrepareQkv;

typedef struct {
    void *d_qkv; /* the gradient of the output, which becomes that of the input */
    float *d_q_gain, *d_k_gain, *d_value_gain;
    void *d_first_v; /* added to; under is_first, it is then added to v's gradient */
} PrepareQkvGrad;

/* How many elements each pass reads or writes. */
static inline int64_t prepare_qkv_traffic(const PrepareQkv *op, bool backward) {
    int64_t qk_sweeps = op->cos_sin || op->scales ? 2 : 0;
    if (backward ? op->scales != NULL : op->x_hat != NULL) qk_sweeps++;
    const int64_t v_sweeps = backward ? 4 + op->is_first : 3;
    const int64_t heads = qk_sweeps * (op->heads + op->kv_heads) + (op->first_v ? v_sweeps * op->kv_heads : 0);
    return op->rows * op->length * heads * op->head_size;
}

/* Causal attention within each row: out = dropout(softmax(scale q k^T)) v.

   Each key and value head serves a group of heads / kv_heads neighbouring query heads. A query sees its own key, and
   those before it that lie both in its window and in its document. Tiles of keys that no query sees are skipped. */
typedef struct {
    void *out;        /* (N, heads, head_size) */
    float *logsumexp; /* (rows, heads, length): of each query's scores, kept for the backward pass */
    Heads q, k, v;
    int64_t rows, length, heads, kv_heads, head_size;
    int64_t window; /* the most keys that a query sees; 0 is no limit */

    /* (N): each token's place in its document. That is 0 where a row or a document begins, and otherwise one more than
       the token's before it. NULL makes each row one document. */
    const int32_t *positions;
    float scale;
    Dropout dropout; /* a random stream for each row and head; not applied with a KV cache */
} Attention;

typedef struct {
    Heads d_q, d_k, d_v;
    const void *d_out;
} AttentionGrad;

/* The pairs of a query and a key in one head of one row, if no document ends in it. */
static inline int64_t attention_pairs(const Attention *op) {
    const int64_t most_keys = op->window > 0 && op->window < op->length ? op->window : op->length;
    return most_keys * (most_keys + 1) / 2 + (op->length - most_keys) * most_keys;
}

enum { SEQUENCE_SPANS = 3 };

/* The `count` tokens from index `first` on, which continue one sequence. That sequence's keys and values are the spans
   of the KV cache, end to end. Other sequences may share any span, and the last one ends with these tokens' own. */
typedef struct {
    int32_t first, count;
    struct {
        int32_t slot, count;
    } spans[SEQUENCE_SPANS];
} Sequence;

/* One layer's KV cache, and how the tokens of one prefill or decode use it. */
typedef struct {
    void *entries;        /* 2 x capacity x kv_heads x head_size elements, laid out as the device likes */
    int64_t capacity;     /* in slots; a slot holds one token's keys and values */
    const int32_t *slots; /* (N): where each token's keys and values go */
    const Sequence *sequences;
    int64_t sequence_count;
    int64_t longest; /* the largest Sequence.count */
} KVCache;

/* The output layer: logits = in weight^T. Rows of `weight` past `vocab` are padding: zero, and never scored. */
typedef struct {
    const void *in;     /* (N, width) */
    const void *weight; /* (vocab rounded up to VOCAB_MULTIPLE, width) */
    int64_t tokens, width, vocab;
    float cap; /* unless it is 0, logits become cap tanh(logit / cap) */
} Head;

enum { VOCAB_MULTIPLE = 128 };

/* Cross-entropy of each token, and the gradient of sum(weights * losses). Whole logits never exist.
   With the gradient, logits may be rounded to the dtype; for the losses alone they stay floats. */
typedef struct {
    float *losses;          /* (N), not weighted; 0 where the weight is 0 */
    const int32_t *targets; /* (N); ignored where the weight is 0 */
    const float *weights;   /* (N) */
    void *d_in;             /* (N, width); it and d_weight are both NULL for the losses alone */
    float *d_weight;
    float *hits; /* (N): 1 where no logit is above the target's and the weight is not 0, and otherwise 0; or NULL */
} HeadLoss;

/* to += from. Both are aligned to DEVICE_ALIGNMENT, and the count is a multiple of 128. */
typedef struct {
    float *to;
    const void *from;
    int64_t count;
    bool from_dtype; /* `from` is in the device's dtype, and not float */
    bool overwrites; /* to = from, and not to += from */
} Accumulate;

static inline int64_t accumulate_bytes(const Accumulate *op, size_t dtype_size) {
    const size_t from_size = op->from_dtype ? dtype_size : sizeof(float);
    const size_t to_sweeps = op->overwrites ? 1 : 2;
    return op->count * (int64_t)(from_size + to_sweeps * sizeof(float));
}

/* Neighbouring parameters that have the same weight decay. */
typedef struct {
    float *weights, *gradients, *first_moment, *second_moment;
    void *working; /* gets the new weights in the dtype; may be `weights` if the dtype is float */
    int64_t count;
    float weight_decay;
} AdamSpan;

/* One AdamW update. The gradient is divided by `loss_scale`, then its norm is clipped to `clip` and each element to
   `clip_value`; any of the three may be 0 for none. The gradients are zero afterwards.
   If the norm is not finite, nothing else changes. */
typedef struct {
    const double *grad_squares; /* the squared norm of the whole gradient, which may be more than the spans' */
    const AdamSpan *spans;      /* a host pointer */
    int64_t span_count;
    int64_t update; /* counted from 1, for the bias correction */
    double lr, beta1, beta2, epsilon, clip, clip_value, loss_scale;
    bool cautious; /* A weight decays only where the update also moves it toward 0. */
} AdamW;

typedef struct {
    float *weights, *gradients, *momentum; /* (rows, columns), aligned only as floats are */
    void *working;                         /* as in AdamSpan */
    int64_t rows, columns;
    float *second_moment; /* (max(rows, columns)) under NorMuon, and otherwise unused */
} MuonMatrix;

/* One Muon update. The gradient is multiplied by `gradient_scale`, and each element clipped to `clip_value`, unless
   that is 0. Its Nesterov momentum X is scaled to norm 1, made nearly orthogonal by the iteration of muon.h,
   and multiplied by sqrt(max(1, rows / columns)). The gradients are zero afterwards.

   Under NorMuon (Li et al. 2025, arXiv 2510.05491), a neuron is a row, or in a wide matrix a column. Its second moment
   is a running mean of the mean square of its part of the orthogonal X. Each neuron is divided by the root of that,
   and X is then scaled back to the norm that it had. */
typedef struct {
    const MuonMatrix *matrices; /* a host pointer */
    int64_t count;
    double lr, momentum, weight_decay, gradient_scale, clip_value;
    bool polar_express, normuon;
    double normuon_beta; /* the decay rate of the second moment */
    bool cautious;       /* A weight does not decay where the update moves it away from 0. */
} Muon;

enum { COMM_ID_BYTES = 128 };

/* The ranks that work together, each with a device of the same kind, as in NCCL and MPI. */
typedef struct {
    int rank, world_size;
    char id[COMM_ID_BYTES];
    bool (*given_up)(void); /* says when to stop waiting for the other ranks */
} Communicator;

typedef enum {
    ALL_REDUCE_FLOATS,
    ALL_REDUCE_DOUBLES,
    ALL_REDUCE_BF16,
    REDUCE_SCATTER_FLOATS,
    REDUCE_SCATTER_BF16,
    ALL_GATHER_BYTES,
    BROADCAST_BYTES,
    SEND_BYTES,
    RECEIVE_BYTES
} CollectiveKind;

/* One collective, in place. A sum of bf16 may be rounded after each rank's term.

   all-reduce      every rank gets the sum
   reduce-scatter  `data` holds world_size shards of `bytes` each. This rank's own, at data + rank * bytes, gets the sum
                   over the ranks, and the rest is left undefined.
   all-gather      `data` gets world_size shards of `bytes` each, of which this rank gives the one at `from`
   broadcast       the other ranks get the root's data
   send, receive   to and from the rank `root`, which may be this one if both are started together. Those between two
                   ranks match in order, and must agree in size. */
typedef struct {
    CollectiveKind kind;
    int root;
    void *data;
    int64_t bytes;
    const void *from; /* only for an all-gather: data + rank * bytes, or outside `data` */
} Collective;

static inline bool is_point_to_point(CollectiveKind kind) { return kind == SEND_BYTES || kind == RECEIVE_BYTES; }

/* The largest sizes that the operations will be given. */
typedef struct {
    int64_t tokens, length, width;
    int64_t heads, kv_heads, head_size;
    int64_t mlp_width; /* it counts both halves of a SwiGLU */
    int64_t vocab;
    bool backward, muon;
} Extent;

/* The most inputs or outputs that a block's linear layer has. Its other side is the width. */
static inline int64_t widest_layer(const Extent *extent) {
    const int64_t qkv_width = (extent->heads + 2 * extent->kv_heads) * extent->head_size;
    const int64_t wider = qkv_width > extent->mlp_width ? qkv_width : extent->mlp_width;
    return wider > extent->width ? wider : extent->width;
}

typedef struct {
    void (*close)(Device *);

    /* Zeroed device memory. `release` is told the size again. */
    void *(*reserve)(Device *, size_t bytes, Error *err);
    void (*release)(Device *, void *memory, size_t bytes);

    /* How large Device.workspace must be. */
    size_t (*workspace_bytes)(const Device *, const Extent *);

    /* The host's bytes may be reused as soon as upload returns. Those of a download are there after the next wait. */
    void (*upload)(Device *, void *to, const void *host, size_t bytes);
    void (*download)(Device *, void *host, const void *from, size_t bytes);
    bool (*wait)(Device *, Error *err);
    void (*zero)(Device *, void *memory, size_t bytes);
    void (*to_dtype)(Device *, void *to, const float *floats, int64_t count);
    void (*to_fp8)(Device *, const ToFp8 *);

    void (*embed)(Device *, const Embed *);
    void (*embed_backward)(Device *, const Embed *, const EmbedGrad *);
    void (*norm)(Device *, const Norm *);
    void (*norm_backward)(Device *, const Norm *, const NormGrad *);
    void (*linear)(Device *, const Linear *);
    void (*linear_backward)(Device *, const Linear *, const LinearGrad *);
    void (*swiglu)(Device *, const Swiglu *);
    void (*swiglu_backward)(Device *, const Swiglu *, const SwigluGrad *);
    void (*drop)(Device *, const Drop *);
    void (*rope)(Device *, const Rope *);
    void (*qk_norm)(Device *, const QkNorm *);
    void (*qk_norm_backward)(Device *, const QkNorm *, const QkNormGrad *);
    void (*shortcut)(Device *, const Shortcut *);
    void (*shortcut_backward)(Device *, const Shortcut *, const ShortcutGrad *);
    void (*gate)(Device *, const Gate *);
    void (*gate_backward)(Device *, const Gate *, const GateGrad *);
    void (*prepare_qkv)(Device *, const PrepareQkv *);
    void (*prepare_qkv_backward)(Device *, const PrepareQkv *, const PrepareQkvGrad *);
    void (*attention)(Device *, const Attention *);
    void (*attention_backward)(Device *, const Attention *, const AttentionGrad *);

    /* Prefill and decode, over one row that holds the sequences end to end. Every token's key and value go into the KV
       cache, and then each token attends to its own sequence there. It writes no logsumexp. */
    void (*attention_cached)(Device *, const Attention *, const KVCache *);

    void (*head_loss)(Device *, const Head *, const HeadLoss *);
    void (*head_logits)(Device *, const Head *, float *logits /* (N, vocab) */);

    void (*accumulate)(Device *, const Accumulate *);
    void (*sum_squares)(Device *, double *sum, const float *values, int64_t count);
    void (*adamw)(Device *, const AdamW *);
    void (*muon)(Device *, const Muon *);

    /* A device may capture the calls between these two once, as a CUDA graph, and replay them from then on. So graphs
       of one `name` must make the same calls with the same arguments. Only a Dropout's key and first, the numbers in an
       AdamW or a Muon, and the host's side of a copy may change. Graphs do not nest, and hold no wait. */
    void (*begin_graph)(Device *, uint64_t name);
    void (*end_graph)(Device *);

    /* Between these two, each operation times the algorithms that it has, and what it writes means nothing. end_tuning
       gives the winners as a line of ASCII that the device owns, which is empty if there was nothing to choose. */
    void (*begin_tuning)(Device *);
    const char *(*end_tuning)(Device *);

    /* Replaces the device's choices with a line from end_tuning, or an empty one. Returns false if the line is from
       another card, precision or library. */
    bool (*adopt_tuning)(Device *, const char *choices);

    /* As in NCCL: rank 0 makes the unique id, the caller takes it to the other ranks, and then all call comm_init. */
    bool (*comm_unique_id)(Device *, Communicator *, Error *err);
    bool (*comm_init)(Device *, const Communicator *, Error *err);

    /* Every rank starts the same collectives in the same order; only the addresses may differ. They run after all
       earlier calls, and overlap later ones, `wait` included. Calls after await_collectives run after them again.

       Those of one call run in no fixed order, so none may write what another uses. A call holds only sends and
       receives, or none. Only the ranks concerned take part in these, and the count may be 0. Whatever two ranks send
       each other in one call, they receive in that call, and then no order deadlocks. */
    void (*start_collectives)(Device *, const Collective *, int64_t count);
    void (*await_collectives)(Device *);

    /* With `together`, every rank makes this call, after await_collectives and wait. Without it this rank aborts, and
       drops its unfinished collectives. */
    void (*comm_destroy)(Device *, bool together);

    /* Measures what Device.peak_flops and peak_bandwidth would say. It is NULL if those are known already. */
    void (*measure_peaks)(Device *, double *flops, double *bandwidth);
} DeviceOps;

struct Device {
    const DeviceOps *ops;
    char description[160]; /* for people: "CPU (AVX2, 2 threads)" */
    char versions[160];    /* of its driver and libraries, for reports of faults; or "" */
    Precision precision;   /* never AUTO or FP8 */
    bool fp8;              /* It takes FP8 operands, and training is to use them. */
    size_t dtype_size;
    double peak_flops;     /* of GEMMs in this precision; 0 if unknown */
    double peak_bandwidth; /* of its memory, in bytes a second; 0 if unknown */
    int64_t memory_bytes;  /* the most that `reserve` could give */
    bool uses_host_memory;
    int host_threads;    /* how many it computes on, if the host may also write to its memory; otherwise 0 */
    int64_t pass_tokens; /* a micro-batch of more tokens than this is no faster per token */

    int64_t launches; /* of kernels and graphs so far, on a device that has them */

    /* Scratch memory for the operations. The caller provides it, so that one plan covers all memory. */
    void *workspace;
};

typedef struct {
    int threads; /* 0: as many as the process may use */
    Precision precision;

    /* Tells the user something, for as long as the device is open. */
    void (*warn)(const char *format, ...) PRINTF_LIKE(1);

    int index;      /* which of this machine's GPUs, if it shows several */
    bool no_graphs; /* capture no CUDA graphs */
    bool any_order; /* sums may be made in no fixed order, where that is faster */
} DeviceRequest;

/* A back end that is loaded with dlopen exports one DeviceModule under this name. */
#define DEVICE_MODULE_SYMBOL "lmpipe_device_module"
enum { DEVICE_MODULE_VERSION = 11 }; /* rises with every change to the types in this file */

typedef struct {
    int version;
    Device *(*open)(const DeviceRequest *, Error *err);

    /* How many devices could share a communicator here. If that is fewer than are visible, `why` says why. */
    int (*count)(Error *why);
} DeviceModule;
