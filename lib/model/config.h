/* The shape of a model: everything that its weights need in order to mean something. */
#pragma once

#include "base/options.h"

/* Far above any real model, and low enough that no size overflows 64 bits. */
enum { MAX_LAYERS = 1024, MAX_WIDTH = 1 << 16, MAX_MLP_WIDTH = 1 << 19, MAX_CONTEXT = 1 << 20 };

typedef enum { NORM_LAYER, NORM_RMS } NormKind;
typedef enum { POSITIONS_LEARNED, POSITIONS_ROPE } PositionKind;
typedef enum { MLP_GELU_TANH, MLP_GELU, MLP_SWIGLU, MLP_RELU_SQUARED } MlpKind;
typedef enum { ROPE_UNSCALED, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } RopeScaling;
#define ROPE_SCALING_CHOICES "none|linear|llama3|yarn"

/* rope_table.c says how these give RoPE's frequencies. rope_with_defaults replaces the zeros. */
typedef struct {
    double base;
    RopeScaling scaling;
    double factor;
    int64_t original_context;    /* for llama3 and yarn, as are the betas */
    double beta_slow, beta_fast; /* Llama 3 calls them low_freq_factor and high_freq_factor */
    double attention_factor;     /* for yarn */
} RopeConfig;

/* For each field after norm_epsilon, zero is GPT-2's choice, or the usual value. A checkpoint that lacks a field's key
   gets zero. Read kv_heads, head_size and windows through the functions below. */
typedef struct {
    int64_t layers, heads, width, mlp_width, context, vocab;
    double norm_epsilon;
    NormKind norm;
    PositionKind positions;
    MlpKind activation;
    bool no_bias, untied_head, no_projection, scale_by_layer;
    bool qk_norm, embedding_norm, value_residual, embedding_shortcut;
    double soft_cap;
    int64_t kv_heads, head_size;
    CountList windows; /* They repeat through the layers, and 0 is no window. */
    bool qkv_bias, qk_norm_gain, value_embeddings, value_gate, residual_scale, smear, backout;
    RopeConfig rope;
} ModelConfig;

#define GPT2_NORM_EPSILON 1e-5

/* The fields that users choose, as rows for the option table of a Struct. `in` is the path from the Struct to its
   ModelConfig, such as `model.`, or is empty for a ModelConfig itself. */
#define MODEL_OPTION(Struct, in, type, field, ...)                                                                     \
    OPTION(Struct, type, in field, __VA_ARGS__, .flags = OPTION_DEFINES_RUN | OPTION_SHAPES_MODEL)

/* An option that is added from now on is one of these two. Only the first may change a tensor. */
#define LATER_OPTION(Struct, in, more_flags, type, field, ...)                                                         \
    OPTION(Struct, type, in field, __VA_ARGS__, .flags = OPTION_DEFINES_RUN | OPTION_SHAPES_MODEL | (more_flags))
#define TENSOR_OPTION(Struct, in, ...) LATER_OPTION(Struct, in, OPTION_STORED_IF_SET, __VA_ARGS__)
#define POSITION_OPTION(Struct, in, ...)                                                                               \
    LATER_OPTION(Struct, in, OPTION_STORED_IF_SET | OPTION_KEEPS_TENSORS, __VA_ARGS__)
// clang-format off
#define MODEL_OPTIONS(...) \
    MODEL_OPTION(__VA_ARGS__, COUNT, layers, "layers", "N", "transformer blocks", .min = 1, .max = MAX_LAYERS), \
    MODEL_OPTION(__VA_ARGS__, COUNT, heads, "heads", "N", "attention heads", \
                 .min = 1, .max = MAX_WIDTH), \
    MODEL_OPTION(__VA_ARGS__, COUNT, width, "width", "N", "size of the residual stream", .min = 1, .max = MAX_WIDTH), \
    MODEL_OPTION(__VA_ARGS__, COUNT, mlp_width, "mlp-width", "N", "hidden size of the MLP (default: 4 x width)", \
                 .min = 1, .max = MAX_MLP_WIDTH), \
    MODEL_OPTION(__VA_ARGS__, COUNT, context, "context", "N", "the longest sequence that the model takes", \
                 .min = 1, .max = MAX_CONTEXT), \
    MODEL_OPTION(__VA_ARGS__, CHOICE, norm, "norm", "layer|rms", "LayerNorm or RMSNorm (default: layer)"), \
    MODEL_OPTION(__VA_ARGS__, CHOICE, positions, "positions", "learned|rope", "a learnt table, or RoPE (default: learned)"), \
    MODEL_OPTION(__VA_ARGS__, CHOICE, activation, "activation", "gelu-tanh|gelu|swiglu|relu2", \
                 "the MLP's activation (default: gelu-tanh)"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, no_bias, "no-bias", NULL, "linear layers have no biases"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, untied_head, "untied-head", NULL, "the output layer has weights of its own"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, no_projection, "no-projection", NULL, "attention has no output projection"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, scale_by_layer, "scale-by-layer", NULL, "attention's scores are divided by layer + 1"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, qk_norm, "qk-norm", NULL, "each query and key is divided by its root mean square"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, embedding_norm, "embedding-norm", NULL, "a norm follows the embedding"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, value_residual, "value-residual", NULL, "each block adds the first one's values"), \
    MODEL_OPTION(__VA_ARGS__, FLAG, embedding_shortcut, "embedding-shortcut", NULL, "each block adds the embedding"), \
    MODEL_OPTION(__VA_ARGS__, REAL, soft_cap, "soft-cap", "X", "logits become X tanh(logit / X) (default: 0, no cap)", \
                 .max = 1e4), \
    MODEL_OPTION(__VA_ARGS__, REAL, norm_epsilon, "norm-epsilon", "X", "added to every norm's variance (default: 1e-5)"), \
    TENSOR_OPTION(__VA_ARGS__, COUNT, kv_heads, "kv-heads", "N", \
                  "key and value heads, each for a group of heads (default: 0, one each)", .max = MAX_WIDTH), \
    TENSOR_OPTION(__VA_ARGS__, COUNT, head_size, "head-size", "N", "elements of a head (default: 0, width / heads)", \
                  .max = MAX_WIDTH), \
    TENSOR_OPTION(__VA_ARGS__, FLAG, qkv_bias, "qkv-bias", NULL, "of the linear layers, only q, k and v have biases"), \
    TENSOR_OPTION(__VA_ARGS__, FLAG, qk_norm_gain, "qk-norm-gain", NULL, "QK-norm with learnt gains, before RoPE"), \
    TENSOR_OPTION(__VA_ARGS__, FLAG, value_embeddings, "value-embeddings", NULL, \
                  "every other block adds an embedding of its own to the values"), \
    TENSOR_OPTION(__VA_ARGS__, FLAG, value_gate, "value-gate", NULL, "value embeddings, with a gate for each head"), \
    TENSOR_OPTION(__VA_ARGS__, FLAG, residual_scale, "residual-scale", NULL, \
                  "each block multiplies the residual stream by a learned scale"), \
    TENSOR_OPTION(__VA_ARGS__, FLAG, smear, "smear", NULL, "a gated share of the previous token's embedding is added"), \
    TENSOR_OPTION(__VA_ARGS__, FLAG, backout, "backout", NULL, \
                  "a share of the middle block's input is subtracted before the head"), \
    POSITION_OPTION(__VA_ARGS__, COUNTS, windows, "window", "N,...", \
                    "the most tokens that each layer attends to, in turn (default: 0, all)", .max = MAX_CONTEXT), \
    POSITION_OPTION(__VA_ARGS__, REAL, rope.base, "rope-base", "X", "RoPE's theta (default: 0, which is 10000)"), \
    POSITION_OPTION(__VA_ARGS__, CHOICE, rope.scaling, "rope-scaling", ROPE_SCALING_CHOICES, \
                    "how RoPE is stretched to a longer context (default: none)"), \
    POSITION_OPTION(__VA_ARGS__, REAL, rope.factor, "rope-factor", "X", "by how much it is stretched"), \
    POSITION_OPTION(__VA_ARGS__, COUNT, rope.original_context, "rope-original-context", "N", \
                    "the context before that (default: that of --init, or context / factor)", .max = MAX_CONTEXT), \
    POSITION_OPTION(__VA_ARGS__, REAL, rope.beta_slow, "rope-beta-slow", "X", \
                    "pairs with fewer rotations in it are fully stretched (default: 0, which is 1)"), \
    POSITION_OPTION(__VA_ARGS__, REAL, rope.beta_fast, "rope-beta-fast", "X", \
                    "pairs with more are not stretched (default: 0, which is 4, or 32 for yarn)"), \
    POSITION_OPTION(__VA_ARGS__, REAL, rope.attention_factor, "rope-attention-factor", "X", \
                    "yarn's factor on q and k (default: 0, which is 1 + 0.1 ln factor)")
// clang-format on

/* A model of these sizes, with GPT-2's choice for everything else. */
ModelConfig model_config_gpt2(int64_t layers, int64_t heads, int64_t width, int64_t context, int64_t vocab);

/* Sets to zero whatever has its usual value or cannot act, so that equal models have equal configs. */
void model_config_simplify(ModelConfig *config);

/* The same model, with the values that those zeros stand for. */
ModelConfig model_config_spelled_out(const ModelConfig *config);
RopeConfig rope_with_defaults(RopeConfig rope);

bool model_config_check(const ModelConfig *config, Error *err);

static inline int64_t model_head_size(const ModelConfig *config) {
    return config->head_size ? config->head_size : config->width / config->heads;
}

static inline int64_t model_kv_heads(const ModelConfig *config) {
    return config->kv_heads ? config->kv_heads : config->heads;
}

/* The elements of one token's q; of its k, or its v; and of all three. */
static inline int64_t model_q_width(const ModelConfig *config) { return config->heads * model_head_size(config); }
static inline int64_t model_kv_width(const ModelConfig *config) {
    return model_kv_heads(config) * model_head_size(config);
}
static inline int64_t model_qkv_width(const ModelConfig *config) {
    return model_q_width(config) + 2 * model_kv_width(config);
}

/* Under --value-embeddings, the last block has one, and so does every second block before it. A token's embeddings lie
   side by side in one row of the table, and block L has number L / 2. */
static inline bool model_has_value_embedding(const ModelConfig *config, int64_t layer) {
    return config->value_embeddings && layer % 2 == (config->layers - 1) % 2;
}
static inline int64_t model_value_table_width(const ModelConfig *config) {
    return (config->layers + 1) / 2 * model_kv_width(config);
}

/* Whether this is the block whose input --backout takes from the final residual stream. */
static inline bool model_backs_out(const ModelConfig *config, int64_t layer) {
    return config->backout && layer == config->layers / 2;
}

/* The most tokens that a token attends to in this layer, itself included; or 0 for all. */
static inline int64_t model_window(const ModelConfig *config, int64_t layer) {
    return config->windows.count ? config->windows.items[layer % config->windows.count] : 0;
}

/* The smallest window of any layer, or the context if that is smaller. */
int64_t model_shortest_reach(const ModelConfig *config);

/* The outputs of the MLP's up projection. Under SwiGLU it makes the gate too. */
static inline int64_t model_up_width(const ModelConfig *config) {
    return config->mlp_width * (config->activation == MLP_SWIGLU ? 2 : 1);
}

/* For exports. `nearest` is the closest model to `config` that the `target` format can hold. Unless the two are the
   same, this fails and names each option in which they differ. */
bool model_config_expresses(const ModelConfig *nearest, const ModelConfig *config, const char *target, Error *err);

/* Adds the config's keys to an object. */
void model_config_put(const ModelConfig *config, Json *object);

/* A key that is unknown is refused, since it would change what the weights mean. */
bool model_config_get(ModelConfig *config, const Json *object, Error *err);
