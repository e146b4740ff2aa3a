/* The table of parameters. It drives allocation, initial values, weight decay, checkpoints and inspection.

   Weights and gradients are flat arrays with the same layout, in the order of the forward pass, unless ZeRO divides
   them among ranks. The gaps that align tensors and pad the vocabulary hold zeros, and are in no count or file. */
#pragma once

#include "model/config.h"

/* In the order of the forward pass, which is also their order in memory and in checkpoints. */
typedef enum {
    TOKEN_TABLE,
    POSITION_TABLE,
    VALUE_TABLE,
    VALUE_GATES,
    SMEAR_GATE,
    SMEAR_GAIN,
    EMBEDDING_NORM_WEIGHT,
    EMBEDDING_NORM_BIAS,
    ATTENTION_NORM_WEIGHT,
    ATTENTION_NORM_BIAS,
    QKV_WEIGHT,
    QKV_BIAS,
    Q_NORM_WEIGHT,
    K_NORM_WEIGHT,
    VALUE_GAIN,
    PROJECT_WEIGHT,
    PROJECT_BIAS,
    RESIDUAL_GAIN,
    MLP_NORM_WEIGHT,
    MLP_NORM_BIAS,
    UP_WEIGHT,
    UP_BIAS,
    DOWN_WEIGHT,
    DOWN_BIAS,
    SHORTCUT_GAIN,
    FINAL_NORM_WEIGHT,
    FINAL_NORM_BIAS,
    BACKOUT_GAIN, /* It acts before the final norm, but that marks the end of the blocks. */
    HEAD_WEIGHT,  /* without it, the output layer uses TOKEN_TABLE */
    PARAM_KINDS,
} ParamKind;

enum { NO_LAYER = -1 };

/* Weights and gradients travel between ranks in buckets. Bucket L is block L. This one holds all that comes before the
   blocks, and bucket `layers` all that follows them. */
enum { EMBEDDING_BUCKET = -1 };

typedef struct {
    char name[64];
    ParamKind kind;
    int64_t layer;
    int rank;         /* 1 for a vector, 2 for a matrix */
    int64_t shape[2]; /* a linear layer's is (outputs, inputs) */
    int64_t count;    /* of elements */
    int64_t offset;   /* of its first element in a flat array */
} Param;

typedef struct {
    Param *items;
    int64_t count;
    const Param **by_kind; /* (layers, PARAM_KINDS) */
    int64_t parameters;    /* the model's size, as people quote it */
    int64_t floats;        /* the length of a flat array */
    int64_t largest;       /* the largest tensor's count */
} ParamTable;

/* Call params_free whether or not this succeeds. */
bool params_new(ParamTable *table, const ModelConfig *config, Error *err);

/* These are what Muon updates. */
static inline bool param_is_block_matrix(const Param *param) { return param->rank == 2 && param->layer != NO_LAYER; }

/* NULL if the model has none. */
const Param *params_find(const ParamTable *table, ParamKind kind, int64_t layer);

/* Some tensors are several stacked by rows: q, k and v, or SwiGLU's value and gate. Any other is a single part. */
enum { MAX_PARAM_PARTS = 3 };

typedef struct {
    int count;
    struct {
        int64_t first_row, rows;
    } items[MAX_PARAM_PARTS];
} ParamParts;

ParamParts param_parts(const Param *param, const ModelConfig *config);

typedef enum { INIT_GPT2, INIT_MYLLM, INIT_PLAIN } InitScheme;
#define INIT_CHOICES "gpt2|myllm|plain"

typedef struct {
    int64_t seed;
    InitScheme scheme;
    bool mlp_by_depth; /* the MLP's down projection is also divided by sqrt(layers) */
    bool zero;         /* the matrices that add to the residual stream, and an untied head, start at zero */
} InitRules;

/* Some of a tensor's values. */
typedef struct {
    int64_t first, count;
} TensorRange;

/* Sets a range of `values`, which is the whole tensor. The range starts at an even index. Initial values depend on the
   rules, the model's size and the tensor's name alone. */
void param_initial_values(const Param *param, const ModelConfig *config, const InitRules *rules, TensorRange range,
                          float *values);

void params_free(ParamTable *table);
