#include "model/config.h"

#include "base/arith.h"
#include "text/vocab.h"

#include <math.h>
#include <stddef.h>

static const Option FIELDS[] = {
    MODEL_OPTIONS(ModelConfig, ),
    OPTION(ModelConfig, COUNT, vocab, "vocab-size", "N", "", .min = 1, .max = VOCAB_MAX_SIZE),
    {0},
};

ModelConfig model_config_gpt2(int64_t layers, int64_t heads, int64_t width, int64_t context, int64_t vocab) {
    return (ModelConfig){.layers = layers,
                         .heads = heads,
                         .width = width,
                         .mlp_width = 4 * width,
                         .context = context,
                         .vocab = vocab,
                         .norm_epsilon = GPT2_NORM_EPSILON};
}

RopeConfig rope_with_defaults(RopeConfig rope) {
    const bool is_yarn = rope.scaling == ROPE_YARN;
    if (rope.base == 0) rope.base = 10000;
    if (rope.factor == 0) rope.factor = 1;
    if (rope.beta_slow == 0) rope.beta_slow = 1;
    if (rope.beta_fast == 0) rope.beta_fast = is_yarn ? 32 : 4;
    if (rope.attention_factor == 0) rope.attention_factor = is_yarn ? 1 + 0.1 * log(rope.factor) : 1;
    return rope;
}

ModelConfig model_config_spelled_out(const ModelConfig *config) {
    ModelConfig spelled = *config;
    spelled.kv_heads = model_kv_heads(config);
    spelled.head_size = model_head_size(config);
    spelled.rope = rope_with_defaults(config->rope);
    return spelled;
}

static double unless_usual(double value, double usual) { return value == usual ? 0 : value; }

static RopeConfig simplest_rope(RopeConfig rope) {
    const RopeConfig usual = rope_with_defaults((RopeConfig){.scaling = rope.scaling, .factor = rope.factor});
    RopeConfig simple = {.base = unless_usual(rope.base, usual.base), .scaling = rope.scaling};
    if (rope.scaling == ROPE_UNSCALED) return simple;
    simple.factor = rope.factor;
    if (rope.scaling == ROPE_LINEAR) return simple;
    simple.original_context = rope.original_context;
    simple.beta_slow = unless_usual(rope.beta_slow, usual.beta_slow);
    simple.beta_fast = unless_usual(rope.beta_fast, usual.beta_fast);
    if (rope.scaling == ROPE_YARN)
        simple.attention_factor = unless_usual(rope.attention_factor, usual.attention_factor);
    return simple;
}

static bool windows_repeat_every(const ModelConfig *config, int period) {
    for (int64_t layer = period; layer < config->layers; layer++) {
        if (model_window(config, layer) != model_window(config, layer % period)) return false;
    }
    return true;
}

/* A list that is longer than the layers is left for model_config_check to refuse. */
static void simplify_windows(ModelConfig *config) {
    if (config->windows.count == 0 || config->windows.count > config->layers) return;
    int period = 1;
    while (!windows_repeat_every(config, period)) period++;
    config->windows.count = period == 1 && config->windows.items[0] == 0 ? 0 : period;
}

void model_config_simplify(ModelConfig *config) {
    if (config->kv_heads == config->heads) config->kv_heads = 0;
    if (config->heads * config->head_size == config->width) config->head_size = 0;
    if (config->qkv_bias) config->no_bias = true;
    if (config->qk_norm_gain) config->qk_norm = true;
    if (config->value_gate) config->value_embeddings = true;
    config->rope = config->positions == POSITIONS_ROPE ? simplest_rope(config->rope) : (RopeConfig){0};
    simplify_windows(config);
}

int64_t model_shortest_reach(const ModelConfig *config) {
    int64_t reach = config->context;
    for (int i = 0; i < config->windows.count; i++) {
        if (config->windows.items[i] > 0) reach = min64(reach, config->windows.items[i]);
    }
    return reach;
}

static bool check_counts(const ModelConfig *config, Error *err) {
    for (const Option *field = FIELDS; field->name; field++) {
        if (field->type != OPTION_COUNT) continue;
        const int64_t value = *(const int64_t *)((const char *)config + field->offset);
        const int64_t max = (int64_t)field->max;
        if (value < (int64_t)field->min || value > max)
            return fail(err, "%s is %s, but must be from 1 to %s", field->name, label_count(value).text,
                        label_count(max).text);
    }
    return true;
}

static bool check_attention(const ModelConfig *config, Error *err) {
    const long long heads = config->heads;
    const long long width = config->width;
    const long long q_width = model_q_width(config);
    if (!config->head_size && width % heads)
        return fail(err, "--width %lld is not a multiple of --heads %lld", width, heads);
    if (heads % model_kv_heads(config))
        return fail(err, "--heads %lld is not a multiple of --kv-heads %lld", heads, (long long)config->kv_heads);
    if (q_width > MAX_WIDTH)
        return fail(err, "--heads times --head-size is %s, but must be at most %s", label_count(q_width).text,
                    label_count(MAX_WIDTH).text);
    if (config->no_projection && q_width != width)
        return fail(err, "under --no-projection, --heads times --head-size must be the width, %lld, but is %lld", width,
                    q_width);
    if (config->windows.count > config->layers)
        return fail(err, "--window lists %d windows for %s", config->windows.count,
                    label_counted(config->layers, "layer").text);
    return true;
}

static bool check_rope(const ModelConfig *config, Error *err) {
    const RopeConfig rope = rope_with_defaults(config->rope);
    if (model_head_size(config) % 2 != 0)
        return fail(err, "RoPE turns pairs, but a head has %lld elements; change %s",
                    (long long)model_head_size(config), config->head_size ? "--head-size" : "--width or --heads");
    if (!(rope.base > 1)) return fail(err, "--rope-base must be above 1");
    if (rope.scaling == ROPE_UNSCALED) return true;
    if (!(config->rope.factor >= 1)) return fail(err, "--rope-scaling needs a --rope-factor of at least 1");
    if (rope.scaling == ROPE_LINEAR) return true;
    if (rope.original_context < 1) return fail(err, "this --rope-scaling needs a --rope-original-context");
    if (!(rope.beta_slow < rope.beta_fast))
        return fail(err, "--rope-beta-slow, %g, must be below --rope-beta-fast, %g", rope.beta_slow, rope.beta_fast);
    return true;
}

bool model_config_check(const ModelConfig *config, Error *err) {
    if (!check_counts(config, err)) return false;
    if (!(config->norm_epsilon > 0 && config->norm_epsilon < 1))
        return fail(err, "norm-epsilon must be between 0 and 1");
    if (config->soft_cap != 0 && config->soft_cap < 1) return fail(err, "--soft-cap must be 0, or at least 1");
    if (!check_attention(config, err)) return false;
    return config->positions != POSITIONS_ROPE || check_rope(config, err);
}

bool model_config_expresses(const ModelConfig *nearest, const ModelConfig *config, const char *target, Error *err) {
    Error list = {0};
    for (const Option *field = FIELDS; field->name; field++) {
        if (option_is_same(field, config, nearest)) continue;
        Json *ours = option_json(field, config);
        fail_more(&list, "%s--%s%s%s", *list.message ? ", " : "", field->name, field->value ? " " : "",
                  field->value ? json_object_get_string(ours) : "");
        json_free(ours);
    }
    if (*list.message) return fail(err, "%s cannot express this model's %s", target, list.message);
    return true;
}

void model_config_put(const ModelConfig *config, Json *object) {
    static const ModelConfig UNSET;
    for (const Option *field = FIELDS; field->name; field++) {
        const bool is_omitted = field->flags & OPTION_STORED_IF_SET && option_is_same(field, config, &UNSET);
        if (!is_omitted) json_put(object, field->name, option_json(field, config));
    }
}

bool model_config_get(ModelConfig *config, const Json *object, Error *err) {
    *config = (ModelConfig){0}; /* so the check names whatever is missing */
    if (!options_get(FIELDS, config, object, err)) return fail_at(err, "its model may need a newer lmpipe: ");
    model_config_simplify(config);
    return model_config_check(config, err);
}
