/* The shape of a model: everything that its weights need in order to mean something. */
#pragma once

#include "base/json.h"

/* Far above any real model, and low enough that no size overflows 64 bits. */
enum { MAX_LAYERS = 1024, MAX_WIDTH = 1 << 16, MAX_MLP_WIDTH = 1 << 19, MAX_CONTEXT = 1 << 20 };

typedef struct {
    int64_t layers, heads, width, mlp_width, context, vocab;
    double norm_epsilon;
} ModelConfig;

/* GPT-2's choices for what is not named here. */
ModelConfig model_config_gpt2(int64_t layers, int64_t heads, int64_t width, int64_t context, int64_t vocab);
bool model_config_check(const ModelConfig *config, Error *err);

/* Adds the config's keys to an object. */
void model_config_put(const ModelConfig *config, Json *object);
bool model_config_get(ModelConfig *config, const Json *object, Error *err);
