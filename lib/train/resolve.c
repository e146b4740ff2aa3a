#include "train/resolve.h"

#include "base/arith.h"
#include "train/depth.h"

#include <math.h>
#include <string.h>

/* Applies one source over the earlier ones. Some options stand for others, and replace those too: a length replaces
   any earlier length, --decay-last an earlier --decay-from, and --dropout every earlier rate. */
static bool apply(const Settings *settings, TrainOptions *options, Error *err) {
    const int lengths =
        settings_has(settings, "steps") + settings_has(settings, "epochs") + settings_has(settings, "tokens");
    if (lengths > 1) return fail_usage(err, "--steps, --tokens and --epochs each set the length; give one");
    if (lengths == 1) {
        options->epochs = 0;
        options->tokens = 0;
    }
    if (settings_has(settings, "decay-last")) options->schedule.decay_from = DECAY_FROM_UNSET;
    if (!settings_apply(settings, options, err)) return false;
    if (!settings_has(settings, "dropout")) return true;

    for (DropPlace place = 0; place < DROP_PLACES; place++) options->dropout_rates[place] = options->dropout;
    options->dropout_rates[DROP_ACTIVATION] = 0;
    return settings_apply(settings, options, err); /* This source's rates for single places go over its --dropout. */
}

static bool apply_files_and_command_line(const OptionSources *sources, TrainOptions *options, Error *err) {
    for (int i = 0; i < sources->file_count; i++) {
        if (!apply(&sources->files[i], options, err)) return false;
    }
    return apply(sources->command_line, options, err);
}

bool sources_read(OptionSources *sources, const Settings *command_line, TrainOptions *options, Error *err) {
    *sources = (OptionSources){.command_line = command_line};
    *options = TRAIN_DEFAULTS;
    if (!settings_apply(command_line, options, err)) return false;
    for (int i = 0; i < options->config_files.count; i++) {
        Settings *file = &sources->files[sources->file_count++];
        if (!settings_from_file(file, TRAIN_OPTIONS, options->config_files.items[i], err)) return false;
        if (settings_has(file, "config"))
            return fail_usage(err, "%s names another config file; repeat --config instead", file->source);
    }
    return apply_files_and_command_line(sources, options, err);
}

bool sources_inherit(OptionSources *sources, const Json *saved, TrainOptions *options, Error *err) {
    const char *preset = json_get_text(saved, "preset");
    const bool keeps_preset = !options->preset || (preset && strcmp(options->preset, preset) == 0);
    Json *values = json_object_new_object();
    json_object_iter entry;
    json_object_object_foreachC(saved, entry) {
        if (keeps_preset || strcmp(entry.key, "shards") == 0) json_put(values, entry.key, json_object_get(entry.val));
    }
    json_object_object_del(values, "micro-batch"); /* As on resuming, it is kept only where it fits. */

    Buffer text = {0};
    bool ok = buffer_printf(&text, err, "\n") && settings_format(values, &text, err);
    ok = ok && settings_from_text(&sources->inherited, TRAIN_OPTIONS, "the checkpoint's options", text.data, err);
    buffer_free(&text);
    json_free(values);
    if (!ok) return false;
    *options = TRAIN_DEFAULTS;
    return apply(&sources->inherited, options, err) && apply_files_and_command_line(sources, options, err);
}

bool sources_follow_parent(const OptionSources *sources) { return settings_has(&sources->inherited, "preset"); }

bool sources_set(const OptionSources *sources, const char *name) {
    for (int i = 0; i < sources->file_count; i++) {
        if (settings_has(&sources->files[i], name)) return true;
    }
    return settings_has(sources->command_line, name);
}

/* Only a table of learnt positions ties a model to its context. */
static bool may_differ_from_init(const Option *option, const ModelConfig *init) {
    if (strcmp(option->name, "context") == 0) return init->positions == POSITIONS_ROPE;
    return option->flags & OPTION_KEEPS_TENSORS;
}

static bool copy_option(const Option *option, const TrainOptions *from, TrainOptions *to, Error *err) {
    Json *value = option_json(option, from);
    const bool ok = option_store(option, json_object_get_string(value), to, err);
    json_free(value);
    return ok;
}

/* The values are compared with their zeros spelled out, so that --kv-heads may repeat a number that the model implies.
 */
static bool check_fits_init(const Option *option, TrainOptions changed, TrainOptions of_init, Error *err) {
    changed.model = model_config_spelled_out(&changed.model);
    of_init.model = model_config_spelled_out(&of_init.model);
    if (option_is_same(option, &changed, &of_init)) return true;
    Json *ours = option_json(option, &changed);
    Json *theirs = option_json(option, &of_init);
    fail_usage(err, "--%s is %s, but that of the --init model is %s", option->name, json_line(ours), json_line(theirs));
    if (strcmp(option->name, "context") == 0) fail_more(err, "; --seq-len gives shorter rows");
    json_free(ours);
    json_free(theirs);
    return false;
}

/* The --init model's shape replaces the preset's. What the user has asked for must agree with it, unless the model's
   tensors serve either way. */
static bool take_shape(const OptionSources *sources, const ModelConfig *init, TrainOptions *options, Error *err) {
    const TrainOptions asked = *options;
    options->model = *init;
    for (const Option *option = TRAIN_OPTIONS; option->name; option++) {
        if (!(option->flags & OPTION_SHAPES_MODEL) || !sources_set(sources, option->name)) continue;
        const TrainOptions before = *options;
        if (!copy_option(option, &asked, options, err)) return false;
        if (!may_differ_from_init(option, init) && !check_fits_init(option, *options, before, err)) return false;
    }
    return true;
}

static int64_t default_original_context(const ModelConfig *model, const ModelConfig *init) {
    if (init) return init->context;
    return max64(1, llround((double)model->context / fmax(1, model->rope.factor)));
}

static bool fit_shape(const OptionSources *sources, const ModelConfig *init, TrainOptions *options, Error *err) {
    ModelConfig *model = &options->model;
    if (init && !take_shape(sources, init, options, err)) return false;
    if (!model->layers || !model->heads || !model->width || !model->context)
        return fail_usage(err, "the preset %s has no shape of its own; give --init MODEL", options->preset);

    const int64_t vocab_until_known = 1;
    const ModelConfig gpt2 =
        model_config_gpt2(model->layers, model->heads, model->width, model->context, vocab_until_known);
    if (!model->mlp_width) model->mlp_width = gpt2.mlp_width;
    if (!init) model->vocab = gpt2.vocab;
    if (!model->rope.original_context) model->rope.original_context = default_original_context(model, init);
    model_config_simplify(model);
    if (model_config_check(model, err)) return true;
    err->kind = ERROR_USAGE;
    return false;
}

/* Packed rows set --seq-len, and a context that is left to the preset grows to hold them. */
static bool fit_packed_rows(const OptionSources *sources, TrainOptions *options, Error *err) {
    const long long length = sources->row_length;
    if (sources_set(sources, "seq-len") && options->seq_len != length)
        return fail_usage(err, "the data's rows were packed to %lld tokens, so leave --seq-len out", length);
    options->seq_len = length;

    ModelConfig *model = &options->model;
    if (!options->init && !sources_set(sources, "context")) model->context = max64(model->context, length);
    if (length > model->context)
        return fail_usage(
            err, "the data's rows have %lld tokens, but the model's context is %lld; pack them with that --seq-len",
            length, (long long)model->context);
    return true;
}

/* The preset `chat` gives only the longest row. One that holds a few of the longest conversation is nearly full. */
static void fit_conversations(const OptionSources *sources, TrainOptions *options) {
    enum { SHORTEST_ROW = 256, LONGEST_IN_A_ROW = 4 };
    if (sources_set(sources, "seq-len") || sources_follow_parent(sources)) return;
    int64_t length = SHORTEST_ROW;
    while (length < LONGEST_IN_A_ROW * sources->conversations.longest) length *= 2;
    options->seq_len = min64(options->seq_len, options->model.context);
    if (sources->conversations.count > 0) options->seq_len = min64(options->seq_len, length);
}

static bool fit_seq_len(const OptionSources *sources, TrainOptions *options, Error *err) {
    if (sources->row_length) return fit_packed_rows(sources, options, err);
    if (!options->seq_len) options->seq_len = options->model.context;
    if (strcmp(options->preset, CHAT_PRESET) == 0) fit_conversations(sources, options);
    if (options->seq_len > options->model.context)
        return fail_usage(err, "--seq-len %lld is longer than the model's context, %lld", (long long)options->seq_len,
                          (long long)options->model.context);
    return true;
}

static const char *name_of_batch_unit(const OptionSources *sources, const TrainOptions *options) {
    if (sources->row_pairs) return "an ICL row and an LM row";
    return options->seq_len == options->model.context ? "the context" : "--seq-len";
}

/* A preset's batch is rounded up to whole rows. The user's must be exact. */
static bool fit_batch(const OptionSources *sources, TrainOptions *options, Error *err) {
    const long long asked = options->batch_tokens;
    const long long unit = options->seq_len * (sources->row_pairs ? 2 : 1);
    const long long above = round_up(asked, unit);
    options->batch_tokens = above;
    if (above == asked || !sources_set(sources, "batch-tokens")) return true;

    fail_usage(err, "--batch-tokens %lld is not a multiple of %s, %lld; the nearest ", asked,
               name_of_batch_unit(sources, options), unit);
    if (above == unit) return fail_more(err, "is %lld", above);
    return fail_more(err, "are %lld and %lld", above - unit, above);
}

/* A model with fewer layers than its preset has windows takes the last ones, which end with the longest. */
static void fit_presets_windows(CountList *windows, int64_t layers) {
    if (layers < 1 || windows->count <= layers) return;
    const int64_t dropped = windows->count - layers;
    windows->count = (int)layers;
    for (int i = 0; i < windows->count; i++) windows->items[i] = windows->items[i + dropped];
}

bool sources_resolve(OptionSources *sources, const char *preset, const ModelConfig *init, TrainOptions *options,
                     Error *err) {
    if (!preset_read(&sources->preset, options->preset ? options->preset : preset, err)) return false;
    *options = TRAIN_DEFAULTS;
    for (int i = MAX_BASES - 1; i >= 0; i--) {
        if (!apply(&sources->preset.bases[i], options, err)) return false;
    }
    if (!apply(&sources->preset.own, options, err)) return false;
    if (!apply(&sources->inherited, options, err)) return false;
    options->preset = sources->preset.own.source;
    sources->preset_options = *options;

    if (!apply_files_and_command_line(sources, options, err)) return false;
    sources->asked_micro_batch = options->micro_batch;
    if (options->decay_all && options->decay_matrices_only)
        return fail_usage(err, "--decay-all and --decay-matrices-only contradict each other; set one of them to false");
    const bool has_dial = options->depth > 0 && !sources_follow_parent(sources);
    if (has_dial && !depth_set_shape(sources, options, err)) return false;
    if (!sources_set(sources, "window")) fit_presets_windows(&options->model.windows, options->model.layers);
    if (!fit_shape(sources, init, options, err)) return false;
    if (!fit_seq_len(sources, options, err)) return false;
    if (has_dial && !depth_set_training(sources, options, err)) return false;
    return fit_batch(sources, options, err);
}

/* Turns a length in epochs or tokens into steps. */
static bool fit_steps(int64_t rows, TrainOptions *options, Error *err) {
    double tokens = (double)options->tokens;
    if (options->epochs != 0) {
        if (!options->shards.count) return fail_usage(err, "a length in epochs needs --shards");
        tokens = options->epochs * (double)(rows * options->seq_len);
    }
    if (options->epochs != 0 || options->tokens != 0)
        options->schedule.steps = (int64_t)fmax(1, fmin(MAX_STEPS, round(tokens / (double)options->batch_tokens)));
    if (options->schedule.steps == 0)
        return fail_usage(err, "the preset %s has no length of its own; give --steps, --tokens or --epochs",
                          options->preset);
    return true;
}

/* The length that the preset's warm-ups were meant for. One without a number of steps warms up for at most a tenth of
   the run. */
static int64_t planned_steps(const Schedule *preset) { return preset->steps ? preset->steps : 10 * preset->warmup; }

static int64_t decay_start(const TrainOptions *options) {
    if (options->decay_last == 0) return options->schedule.warmup;
    return llround((1 - options->decay_last) * (double)options->schedule.steps);
}

/* A preset's ratio is a whole number, and rounding it keeps the result a round one. A parent's may be any. */
static double min_lr_in_proportion(const OptionSources *sources, double lr) {
    const Schedule *preset = &sources->preset_options.schedule;
    if (preset->min_lr == 0) return 0;
    const double ratio = preset->lr / preset->min_lr;
    return lr / (sources_follow_parent(sources) ? ratio : round(ratio));
}

/* What the user leaves to the preset keeps its proportion to what they have changed. */
TrainOptions sources_unasked(const OptionSources *sources, const TrainOptions *options) {
    const Schedule *preset = &sources->preset_options.schedule;
    const Schedule *own = &options->schedule;
    const int64_t planned = planned_steps(preset);
    TrainOptions unasked = sources->preset_options;
    if (own->steps < planned && !sources_follow_parent(sources)) {
        unasked.schedule.warmup = llround((double)preset->warmup * (double)own->steps / (double)planned);
        unasked.momentum_warmup = unasked.momentum_warmup * own->steps / planned;
    }
    fit_presets_windows(&unasked.model.windows, options->model.layers);
    if (own->lr != preset->lr) unasked.schedule.min_lr = min_lr_in_proportion(sources, own->lr);
    if (preset->decay_from == DECAY_FROM_UNSET) unasked.schedule.decay_from = decay_start(options);
    return unasked;
}

bool sources_fit_schedule(const OptionSources *sources, int64_t rows, TrainOptions *options, Error *err) {
    if (!fit_steps(rows, options, err)) return false;
    Schedule *schedule = &options->schedule;
    const TrainOptions unasked = sources_unasked(sources, options);
    if (!sources_set(sources, "warmup")) schedule->warmup = unasked.schedule.warmup;
    if (!sources_set(sources, "momentum-warmup")) options->momentum_warmup = unasked.momentum_warmup;
    if (!sources_set(sources, "min-lr")) schedule->min_lr = unasked.schedule.min_lr;
    if (schedule->decay_from == DECAY_FROM_UNSET) schedule->decay_from = decay_start(options);
    if (schedule->min_lr > schedule->lr)
        return fail_usage(err, "--min-lr %g is above --lr %g", schedule->min_lr, schedule->lr);
    return true;
}

void sources_free(OptionSources *sources) {
    preset_free(&sources->preset);
    settings_free(&sources->inherited);
    for (int i = 0; i < sources->file_count; i++) settings_free(&sources->files[i]);
}
