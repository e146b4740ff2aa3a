#include "train/depth.h"

#include "base/arith.h"

#include <math.h>

enum { WIDTH_PER_LAYER = 64, HEAD_SIZE = 128, TOKENS_PER_WEIGHT = 12 };

/* The best batch grows as this power of the run's tokens (Bergsma et al. 2025, arXiv 2505.13738). */
static const double BATCH_EXPONENT = 0.383;
static const double DECAYING_SHARE = 0.65;

bool depth_set_shape(const OptionSources *sources, TrainOptions *options, Error *err) {
    ModelConfig *model = &options->model;
    const ModelConfig *of_preset = &sources->preset_options.model;
    if (options->init) return fail_usage(err, "--depth and --init each give the model's shape; give one");
    if (!of_preset->layers)
        return fail_usage(err, "the preset %s has no shape of its own for --depth to scale", options->preset);
    if (sources_set(sources, "layers") && model->layers != options->depth)
        return fail_usage(err, "--depth %lld is the number of layers, but --layers is %lld; give one",
                          (long long)options->depth, (long long)model->layers);

    const int64_t head_size = model->head_size ? model->head_size : HEAD_SIZE;
    model->layers = options->depth;
    if (!sources_set(sources, "width")) model->width = round_up(WIDTH_PER_LAYER * options->depth, head_size);
    if (!sources_set(sources, "heads")) model->heads = max64(1, model->width / head_size);
    if (!sources_set(sources, "mlp-width")) model->mlp_width = of_preset->mlp_width * model->width / of_preset->width;
    return true;
}

/* The tokens that suit a model. The head counts even if it is tied, and the embeddings do not. */
static bool count_tokens(ModelConfig model, int64_t vocab_size, double *tokens, Error *err) {
    model.vocab = vocab_size;
    if (!model.mlp_width)
        model.mlp_width =
            model_config_gpt2(model.layers, model.heads, model.width, model.context, vocab_size).mlp_width;
    ParamTable params;
    const bool ok = params_new(&params, &model, err);
    double weights = (double)vocab_size * (double)model.width;
    for (int64_t i = 0; ok && i < params.count; i++) {
        const Param *param = &params.items[i];
        if (param->layer != NO_LAYER && param->rank == 2) weights += (double)param->count;
    }
    params_free(&params);
    *tokens = TOKENS_PER_WEIGHT * weights;
    return ok;
}

static void set_length_and_schedule(const OptionSources *sources, double tokens, TrainOptions *options) {
    if (!sources_set(sources, "steps") && !sources_set(sources, "tokens") && !sources_set(sources, "epochs")) {
        options->tokens = (int64_t)tokens;
        options->epochs = 0;
    }
    if (!sources_set(sources, "schedule")) options->schedule.shape = DECAY_LINEAR;
    if (!sources_set(sources, "decay-from") && !sources_set(sources, "decay-last")) {
        options->decay_last = DECAYING_SHARE;
        options->schedule.decay_from = DECAY_FROM_UNSET;
    }
}

/* `growth` is the tokens that suit this model over those that suit the preset's. The weight decay keeps the time over
   which it forgets, batch / (lr * decay), the same share of the run. */
static void set_rates(const OptionSources *sources, double growth, TrainOptions *options) {
    const TrainOptions *preset = &sources->preset_options;
    const double for_batch = sqrt((double)options->batch_tokens / (double)preset->batch_tokens);
    const double for_width = sqrt((double)preset->model.width / (double)options->model.width);
    if (!sources_set(sources, "lr")) options->schedule.lr *= for_batch;
    if (!sources_set(sources, "lr-scale-embedding")) options->lr_scales[GROUP_EMBEDDING] *= for_width;
    if (!sources_set(sources, "lr-scale-head") && options->model.untied_head)
        options->lr_scales[GROUP_HEAD] *= for_width;
    if (!sources_set(sources, "weight-decay")) options->weight_decay *= for_batch / growth;
}

bool depth_set_training(const OptionSources *sources, TrainOptions *options, Error *err) {
    const TrainOptions *preset = &sources->preset_options;
    double tokens;
    double preset_tokens;
    if (!count_tokens(options->model, sources->vocab_size, &tokens, err)) return false;
    if (!count_tokens(preset->model, sources->vocab_size, &preset_tokens, err)) return false;
    const double growth = tokens / preset_tokens;

    if (!sources_set(sources, "batch-tokens")) {
        const double batch = exp2(round(log2((double)preset->batch_tokens * pow(growth, BATCH_EXPONENT))));
        options->batch_tokens = round_up((int64_t)fmax(1, fmin(MAX_BATCH_TOKENS, batch)), options->seq_len);
    }
    set_length_and_schedule(sources, tokens, options);
    set_rates(sources, growth, options);
    return true;
}
