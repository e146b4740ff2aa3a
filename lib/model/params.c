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

typedef enum { NONE, WIDTH, QKV_WIDTH, MLP_WIDTH, CONTEXT, VOCAB } Dimension;

/* RESIDUAL is NORMAL, shrunk so that the stream's variance does not grow with depth. */
typedef enum { ZEROS, ONES, NORMAL, RESIDUAL } Init;

static const struct {
    const char *name;
    Dimension rows, columns;
    Init init;
} KINDS[PARAM_KINDS] = {
    [TOKEN_TABLE] = {"tokens.weight", VOCAB, WIDTH, NORMAL},
    [POSITION_TABLE] = {"positions.weight", CONTEXT, WIDTH, NORMAL},
    [ATTENTION_NORM_WEIGHT] = {"attention.norm.weight", WIDTH, NONE, ONES},
    [ATTENTION_NORM_BIAS] = {"attention.norm.bias", WIDTH, NONE, ZEROS},
    [QKV_WEIGHT] = {"attention.qkv.weight", QKV_WIDTH, WIDTH, NORMAL},
    [QKV_BIAS] = {"attention.qkv.bias", QKV_WIDTH, NONE, ZEROS},
    [PROJECT_WEIGHT] = {"attention.project.weight", WIDTH, WIDTH, RESIDUAL},
    [PROJECT_BIAS] = {"attention.project.bias", WIDTH, NONE, ZEROS},
    [MLP_NORM_WEIGHT] = {"mlp.norm.weight", WIDTH, NONE, ONES},
    [MLP_NORM_BIAS] = {"mlp.norm.bias", WIDTH, NONE, ZEROS},
    [EXPAND_WEIGHT] = {"mlp.expand.weight", MLP_WIDTH, WIDTH, NORMAL},
    [EXPAND_BIAS] = {"mlp.expand.bias", MLP_WIDTH, NONE, ZEROS},
    [CONTRACT_WEIGHT] = {"mlp.contract.weight", WIDTH, MLP_WIDTH, RESIDUAL},
    [CONTRACT_BIAS] = {"mlp.contract.bias", WIDTH, NONE, ZEROS},
    [FINAL_NORM_WEIGHT] = {"norm.weight", WIDTH, NONE, ONES},
    [FINAL_NORM_BIAS] = {"norm.bias", WIDTH, NONE, ZEROS},
};

enum { BLOCK_BEGIN = ATTENTION_NORM_WEIGHT, BLOCK_END = FINAL_NORM_WEIGHT, BLOCK_KINDS = BLOCK_END - BLOCK_BEGIN };

static void add(ParamTable *table, const ModelConfig *config, ParamKind kind, int64_t layer) {
    const int64_t sizes[] = {1, config->width, 3 * config->width, config->mlp_width, config->context, config->vocab};
    const double deviations[] = {0, 0, 0.02, 0.02 / sqrt(2.0 * (double)config->layers)};
    const int64_t rows = sizes[KINDS[kind].rows], columns = sizes[KINDS[kind].columns];
    const bool matrix = KINDS[kind].columns != NONE;
    Param *param = &table->items[table->count++];
    *param = (Param){.kind = kind,
                     .layer = layer,
                     .rank = matrix ? 2 : 1,
                     .shape = {rows, columns},
                     .count = rows * columns,
                     .offset = table->floats,
                     .mean = KINDS[kind].init == ONES,
                     .deviation = deviations[KINDS[kind].init],
                     .decays = matrix};
    if (layer == NO_LAYER) {
        snprintf(param->name, sizeof param->name, "%s", KINDS[kind].name);
    } else {
        snprintf(param->name, sizeof param->name, "blocks.%lld.%s", (long long)layer, KINDS[kind].name);
    }
    int64_t padded_rows = KINDS[kind].rows == VOCAB ? round_up(rows, VOCAB_MULTIPLE) : rows;
    table->floats += round_up(padded_rows * columns, DEVICE_ALIGNMENT / 2); /* aligned for 16-bit reals too */
    table->parameters += param->count;
    table->largest = max64(table->largest, param->count);
}

bool params_new(ParamTable *table, const ModelConfig *config, Error *err) {
    *table =
        (ParamTable){.items = memory_new((size_t)(PARAM_KINDS + config->layers * BLOCK_KINDS), sizeof(Param), err)};
    if (!table->items) return false;
    for (int kind = 0; kind < BLOCK_BEGIN; kind++) add(table, config, kind, NO_LAYER);
    for (int64_t layer = 0; layer < config->layers; layer++) {
        for (int kind = BLOCK_BEGIN; kind < BLOCK_END; kind++) add(table, config, kind, layer);
    }
    for (int kind = BLOCK_END; kind < PARAM_KINDS; kind++) add(table, config, kind, NO_LAYER);
    return true;
}

const Param *params_find(const ParamTable *table, ParamKind kind, int64_t layer) {
    int index = (int)kind;
    if (index >= BLOCK_END) return &table->items[table->count - (PARAM_KINDS - index)];
    return &table->items[index + (index < BLOCK_BEGIN ? 0 : layer * BLOCK_KINDS)];
}

void param_initial_values(const Param *param, uint64_t seed, float *values) {
    uint64_t key = random_bits(random_bits(seed, RANDOM_WEIGHTS), checksum(param->name, strlen(param->name), 0));
    if (param->deviation > 0) random_normals(key, param->deviation, values, param->count);
    for (int64_t i = 0; param->deviation == 0 && i < param->count; i++) values[i] = (float)param->mean;
}

void params_free(ParamTable *table) {
    free(table->items);
    *table = (ParamTable){0};
}
