#include "model/config.h"

#include "base/arith.h"
#include "text/vocab.h"

#include <stddef.h>

static const struct Size {
    const char *key;
    size_t offset;
    int64_t max;
} SIZES[] = {
    {"layers", offsetof(ModelConfig, layers), MAX_LAYERS},
    {"heads", offsetof(ModelConfig, heads), MAX_WIDTH},
    {"width", offsetof(ModelConfig, width), MAX_WIDTH},
    {"mlp-width", offsetof(ModelConfig, mlp_width), MAX_MLP_WIDTH},
    {"context", offsetof(ModelConfig, context), MAX_CONTEXT},
    {"vocab-size", offsetof(ModelConfig, vocab), VOCAB_MAX_SIZE},
};

static int64_t *field(const ModelConfig *config, const struct Size *size) {
    return (int64_t *)((char *)config + size->offset);
}

ModelConfig model_config_gpt2(int64_t layers, int64_t heads, int64_t width, int64_t context, int64_t vocab) {
    return (ModelConfig){layers, heads, width, 4 * width, context, vocab, 1e-5};
}

bool model_config_check(const ModelConfig *config, Error *err) {
    for (const struct Size *size = SIZES; size < SIZES + COUNT_OF(SIZES); size++) {
        int64_t value = *field(config, size);
        if (value < 1 || value > size->max) {
            return fail(err, "%s is %s, but must be from 1 to %s", size->key, label_count(value).text,
                        label_count(size->max).text);
        }
    }
    if (!(config->norm_epsilon > 0 && config->norm_epsilon < 1))
        return fail(err, "norm-epsilon must be between 0 and 1");
    return config->width % config->heads == 0 ||
           fail(err, "the width, %lld, is not a multiple of the number of heads, %lld", (long long)config->width,
                (long long)config->heads);
}

void model_config_put(const ModelConfig *config, Json *object) {
    for (const struct Size *size = SIZES; size < SIZES + COUNT_OF(SIZES); size++)
        json_put_int(object, size->key, *field(config, size));
    json_put_real(object, "norm-epsilon", config->norm_epsilon);
}

bool model_config_get(ModelConfig *config, const Json *object, Error *err) {
    *config = (ModelConfig){0}; /* so the check names whatever is missing */
    for (const struct Size *size = SIZES; size < SIZES + COUNT_OF(SIZES); size++) {
        json_get_int(object, size->key, INT64_MIN, INT64_MAX, field(config, size));
    }
    json_get_real(object, "norm-epsilon", &config->norm_epsilon);
    return model_config_check(config, err);
}
