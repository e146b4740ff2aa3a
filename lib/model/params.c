#include "model/params.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "base/memory.h"
#include "base/random.h"
#include "kernels/ops.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    NONE,
    WIDTH,
    HEAD_SIZE,
    Q_WIDTH,
    KV_WIDTH,
    QKV_WIDTH,
    VALUE_TABLE_WIDTH,
    ONE_GATE,
    ALL_VALUE_GATES,
    MLP_WIDTH,
    UP_WIDTH,
    CONTEXT,
    VOCAB
} Dimension;

/* RESIDUAL is NORMAL, shrunk so that the residual stream's variance does not grow with depth. */
typedef enum { ZEROS, ONES, MINUS_A_FIFTH, NORMAL, RESIDUAL } Init;

/* The names are those in checkpoints, and never change. A block's get "blocks.N." in front. "expand" and
   "contract" are the MLP's up and down projections. */
static const struct {
    const char *name;
    Dimension rows, columns;
    Init init;
} KINDS[PARAM_KINDS] = {
    [TOKEN_TABLE] = {"tokens.weight", VOCAB, WIDTH, NORMAL},
    [POSITION_TABLE] = {"positions.weight", CONTEXT, WIDTH, NORMAL},
    [VALUE_TABLE] = {"value_embeddings.weight", VOCAB, VALUE_TABLE_WIDTH, NORMAL},
    [VALUE_GATES] = {"value_gates", ALL_VALUE_GATES, NONE, ZEROS},
    [SMEAR_GATE] = {"smear_gate", ONE_GATE, NONE, ZEROS},
    [SMEAR_GAIN] = {"smear_gain", WIDTH, NONE, ZEROS},
    [EMBEDDING_NORM_WEIGHT] = {"embedding.norm.weight", WIDTH, NONE, ONES},
    [EMBEDDING_NORM_BIAS] = {"embedding.norm.bias", WIDTH, NONE, ZEROS},
    [ATTENTION_NORM_WEIGHT] = {"attention.norm.weight", WIDTH, NONE, ONES},
    [ATTENTION_NORM_BIAS] = {"attention.norm.bias", WIDTH, NONE, ZEROS},
    [QKV_WEIGHT] = {"attention.qkv.weight", QKV_WIDTH, WIDTH, NORMAL},
    [QKV_BIAS] = {"attention.qkv.bias", QKV_WIDTH, NONE, ZEROS},
    [Q_NORM_WEIGHT] = {"attention.q_norm.weight", HEAD_SIZE, NONE, ONES},
    [K_NORM_WEIGHT] = {"attention.k_norm.weight", HEAD_SIZE, NONE, ONES},
    [VALUE_GAIN] = {"attention.value_gain", KV_WIDTH, NONE, ONES},
    [PROJECT_WEIGHT] = {"attention.project.weight", WIDTH, Q_WIDTH, RESIDUAL},
    [PROJECT_BIAS] = {"attention.project.bias", WIDTH, NONE, ZEROS},
    [RESIDUAL_GAIN] = {"residual_gain", WIDTH, NONE, ZEROS},
    [MLP_NORM_WEIGHT] = {"mlp.norm.weight", WIDTH, NONE, ONES},
    [MLP_NORM_BIAS] = {"mlp.norm.bias", WIDTH, NONE, ZEROS},
    [UP_WEIGHT] = {"mlp.expand.weight", UP_WIDTH, WIDTH, NORMAL},
    [UP_BIAS] = {"mlp.expand.bias", UP_WIDTH, NONE, ZEROS},
    [DOWN_WEIGHT] = {"mlp.contract.weight", WIDTH, MLP_WIDTH, RESIDUAL},
    [DOWN_BIAS] = {"mlp.contract.bias", WIDTH, NONE, ZEROS},
    [SHORTCUT_GAIN] = {"shortcut_gain", WIDTH, NONE, ZEROS},
    [FINAL_NORM_WEIGHT] = {"norm.weight", WIDTH, NONE, ONES},
    [FINAL_NORM_BIAS] = {"norm.bias", WIDTH, NONE, ZEROS},
    [BACKOUT_GAIN] = {"backout_gain", WIDTH, NONE, MINUS_A_FIFTH},
    [HEAD_WEIGHT] = {"head.weight", VOCAB, WIDTH, NORMAL},
};

/* The kinds from BLOCK_BEGIN up to, but not including, BLOCK_END exist once in every block. */
enum { BLOCK_BEGIN = ATTENTION_NORM_WEIGHT, BLOCK_END = FINAL_NORM_WEIGHT };

/* Whether a model of this config has such a tensor. Every model has the kinds that are not listed. */
static bool has_kind(const ModelConfig *config, ParamKind kind) {
    switch (kind) {
    case POSITION_TABLE: return config->positions == POSITIONS_LEARNED;
    case EMBEDDING_NORM_WEIGHT: return config->embedding_norm;
    case EMBEDDING_NORM_BIAS: return config->embedding_norm && config->norm == NORM_LAYER;
    case VALUE_TABLE: return config->value_embeddings;
    case VALUE_GATES: return config->value_gate;
    case SMEAR_GATE:
    case SMEAR_GAIN: return config->smear;
    case RESIDUAL_GAIN: return config->residual_scale;
    case BACKOUT_GAIN: return config->backout;
    case VALUE_GAIN: return config->value_residual;
    case SHORTCUT_GAIN: return config->embedding_shortcut;
    case ATTENTION_NORM_BIAS:
    case MLP_NORM_BIAS:
    case FINAL_NORM_BIAS: return config->norm == NORM_LAYER;
    case Q_NORM_WEIGHT:
    case K_NORM_WEIGHT: return config->qk_norm_gain;
    case QKV_BIAS: return !config->no_bias || config->qkv_bias;
    case UP_BIAS:
    case DOWN_BIAS: return !config->no_bias;
    case PROJECT_WEIGHT: return !config->no_projection;
    case PROJECT_BIAS: return !config->no_projection && !config->no_bias;
    case HEAD_WEIGHT: return config->untied_head;
    default: return true;
    }
}

static int64_t place_of(ParamKind kind, int64_t layer) { return max64(0, layer) * PARAM_KINDS + kind; }

static void add(ParamTable *table, const ModelConfig *config, ParamKind kind, int64_t layer) {
    if (!has_kind(config, kind)) return;
    const int64_t sizes[] = {
        [NONE] = 1,
        [WIDTH] = config->width,
        [HEAD_SIZE] = model_head_size(config),
        [Q_WIDTH] = model_q_width(config),
        [KV_WIDTH] = model_kv_width(config),
        [QKV_WIDTH] = model_qkv_width(config),
        [VALUE_TABLE_WIDTH] = model_value_table_width(config),
        [ONE_GATE] = gate_inputs(config->width),
        [ALL_VALUE_GATES] = model_value_table_width(config) / model_head_size(config) * gate_inputs(config->width),
        [MLP_WIDTH] = config->mlp_width,
        [UP_WIDTH] = model_up_width(config),
        [CONTEXT] = config->context,
        [VOCAB] = config->vocab,
    };
    const int64_t rows = sizes[KINDS[kind].rows];
    const int64_t columns = sizes[KINDS[kind].columns];
    Param *param = &table->items[table->count++];
    table->by_kind[place_of(kind, layer)] = param;
    *param = (Param){.kind = kind,
                     .layer = layer,
                     .rank = KINDS[kind].columns == NONE ? 1 : 2,
                     .shape = {rows, columns},
                     .count = rows * columns,
                     .offset = table->floats};
    if (layer == NO_LAYER) {
        snprintf(param->name, sizeof param->name, "%s", KINDS[kind].name);
    } else {
        snprintf(param->name, sizeof param->name, "blocks.%lld.%s", (long long)layer, KINDS[kind].name);
    }
    int64_t padded_rows = KINDS[kind].rows == VOCAB ? round_up(rows, VOCAB_MULTIPLE) : rows;
    table->floats += round_up(padded_rows * columns, DEVICE_ALIGNMENT / 2); /* aligned for a 16-bit dtype too */
    table->parameters += param->count;
    table->largest = max64(table->largest, param->count);
}

bool params_new(ParamTable *table, const ModelConfig *config, Error *err) {
    const size_t most = (size_t)(config->layers * PARAM_KINDS);
    *table =
        (ParamTable){.items = memory_new(most, sizeof(Param), err), .by_kind = memory_new(most, sizeof(Param *), err)};
    if (!table->items || !table->by_kind) return false;
    for (int kind = 0; kind < BLOCK_BEGIN; kind++) add(table, config, kind, NO_LAYER);
    for (int64_t layer = 0; layer < config->layers; layer++) {
        for (int kind = BLOCK_BEGIN; kind < BLOCK_END; kind++) add(table, config, kind, layer);
    }
    for (int kind = BLOCK_END; kind < PARAM_KINDS; kind++) add(table, config, kind, NO_LAYER);
    return true;
}

const Param *params_find(const ParamTable *table, ParamKind kind, int64_t layer) {
    return table->by_kind[place_of(kind, layer)];
}

ParamParts param_parts(const Param *param, const ModelConfig *config) {
    const Dimension rows = KINDS[param->kind].rows;
    ParamParts parts = {.count = 1, .items = {{.rows = param->shape[0]}}};
    if (rows == QKV_WIDTH) {
        const int64_t kv_width = model_kv_width(config);
        parts = (ParamParts){.count = 3,
                             .items = {{.rows = model_q_width(config)}, {.rows = kv_width}, {.rows = kv_width}}};
    } else if (rows == UP_WIDTH && config->activation == MLP_SWIGLU) {
        parts = (ParamParts){.count = 2, .items = {{.rows = config->mlp_width}, {.rows = config->mlp_width}}};
    }
    for (int i = 1; i < parts.count; i++)
        parts.items[i].first_row = parts.items[i - 1].first_row + parts.items[i - 1].rows;
    return parts;
}

static Init init_of(const Param *param, const InitRules *rules) {
    const Init init = KINDS[param->kind].init;
    if (rules->zero && (init == RESIDUAL || param->kind == HEAD_WEIGHT)) return ZEROS;
    return init;
}

/* The standard deviation of a NORMAL or RESIDUAL tensor. */
static double deviation_of(Init init, const ModelConfig *config, InitScheme scheme) {
    const double layers = (double)config->layers;
    const double width = (double)config->width;
    switch (scheme) {
    case INIT_GPT2: return init == RESIDUAL ? 0.02 / sqrt(2 * layers) : 0.02;
    case INIT_MYLLM: return init == RESIDUAL ? 1 / (layers * sqrt(width)) : sqrt(2 / (5 * width));
    case INIT_PLAIN: break;
    }
    return 0.02;
}

void param_initial_values(const Param *param, const ModelConfig *config, const InitRules *rules, TensorRange range,
                          float *values) {
    const int64_t end = range.first + range.count;
    const Init init = init_of(param, rules);
    static const float CONSTANTS[] = {[ZEROS] = 0, [ONES] = 1, [MINUS_A_FIFTH] = -0.2F};
    if (init != NORMAL && init != RESIDUAL) {
        for (int64_t i = range.first; i < end; i++) values[i] = CONSTANTS[init];
        return;
    }
    double deviation = deviation_of(init, config, rules->scheme);
    if (rules->mlp_by_depth && param->kind == DOWN_WEIGHT) deviation /= sqrt((double)config->layers);
    const uint64_t weights_key = random_bits((uint64_t)rules->seed, RANDOM_WEIGHTS);
    const uint64_t tensor_key = random_bits(weights_key, checksum(param->name, strlen(param->name), 0));
    random_normals_between(tensor_key, deviation, values, range.first, end);
}

void params_free(ParamTable *table) {
    free(table->items);
    free(table->by_kind);
    *table = (ParamTable){0};
}
