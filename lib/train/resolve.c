#include "train/resolve.h"

#include "base/arith.h"
#include "base/embedded.h"

#include <math.h>
#include <string.h>

extern const EmbeddedFile PRESET_FILES[];

static bool apply(const Settings *settings, TrainOptions *options, Error *err) {
    bool steps = settings_has(settings, "steps");
    if (steps && settings_has(settings, "epochs"))
        return fail_usage(err, "--steps and --epochs both set the length; give one");
    if (steps) options->epochs = 0;
    return settings_apply(settings, options, err);
}

static bool apply_users(const OptionSources *sources, TrainOptions *options, Error *err) {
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
    return apply_users(sources, options, err);
}

bool sources_set(const OptionSources *sources, const char *name) {
    bool set = settings_has(sources->command_line, name);
    for (int i = 0; i < sources->file_count; i++) set = set || settings_has(&sources->files[i], name);
    return set;
}

static bool read_preset(Settings *preset, const char *name, Error *err) {
    for (const EmbeddedFile *file = PRESET_FILES; file->name; file++) {
        if (strcmp(file->name, name) == 0)
            return settings_from_text(preset, TRAIN_OPTIONS, file->name, file->text, err);
    }
    fail_usage(err, "there is no preset '%s'; the presets are", name);
    for (const EmbeddedFile *file = PRESET_FILES; file->name; file++)
        fail_more(err, "%s %s", file == PRESET_FILES ? "" : ",", file->name);
    return false;
}

static bool fit_shape(const OptionSources *sources, const ModelConfig *init, TrainOptions *options, Error *err) {
    const char *const names[] = {"layers", "heads", "width", "context"};
    int64_t *const fields[] = {&options->layers, &options->heads, &options->width, &options->context};
    for (int i = 0; i < COUNT_OF(names); i++) {
        if (init) {
            const int64_t theirs[] = {init->layers, init->heads, init->width, init->context};
            if (sources_set(sources, names[i]) && *fields[i] != theirs[i]) {
                return fail_usage(err, "--%s is %lld, but that of the --init model is %lld%s", names[i],
                                  (long long)*fields[i], (long long)theirs[i],
                                  fields[i] == &options->context ? "; --seq-len gives shorter rows" : "");
            }
            *fields[i] = theirs[i];
        }
        if (!*fields[i])
            return fail_usage(err, "the preset %s has no shape of its own; give --init MODEL", options->preset);
    }
    if (options->width % options->heads) {
        return fail_usage(err, "--width %lld is not a multiple of --heads %lld", (long long)options->width,
                          (long long)options->heads);
    }
    if (!options->seq_len) options->seq_len = options->context;
    return options->seq_len <= options->context ||
           fail_usage(err, "--seq-len %lld is longer than the model's context, %lld", (long long)options->seq_len,
                      (long long)options->context);
}

/* A preset's batch is rounded up to whole rows; the user's must be exact. */
static bool fit_batch(const OptionSources *sources, TrainOptions *options, Error *err) {
    const long long tokens = options->batch_tokens, length = options->seq_len, above = round_up(tokens, length);
    options->batch_tokens = above;
    if (above == tokens || !sources_set(sources, "batch-tokens")) return true;
    fail_usage(err, "--batch-tokens %lld is not a multiple of %s, %lld; the nearest ", tokens,
               length == options->context ? "the context" : "--seq-len", length);
    return above == length ? fail_more(err, "is %lld", above)
                           : fail_more(err, "are %lld and %lld", above - length, above);
}

/* What the user left to the preset keeps its proportion to what they changed. */
static bool fit_schedule(const OptionSources *sources, const Schedule *preset, int64_t train_tokens,
                         TrainOptions *options, Error *err) {
    Schedule *schedule = &options->schedule;
    if (options->epochs) {
        if (!train_tokens) return fail_usage(err, "a length in epochs needs --shards");
        int64_t pass_tokens = (train_tokens - 1) / options->seq_len * options->seq_len;
        schedule->steps = (int64_t)fmax(
            1, fmin(INT32_MAX, round(options->epochs * (double)pass_tokens / (double)options->batch_tokens)));
    }
    int64_t planned = preset->steps ? preset->steps : 10 * preset->warmup; /* a preset in epochs: at most a tenth */
    if (!sources_set(sources, "warmup") && schedule->steps < planned) {
        schedule->warmup = llround((double)preset->warmup * (double)schedule->steps / (double)planned);
    }
    if (schedule->decay_from < 0) schedule->decay_from = schedule->warmup;
    if (!sources_set(sources, "min-lr") && schedule->lr != preset->lr)
        schedule->min_lr = schedule->lr / round(preset->lr / preset->min_lr);
    return schedule->min_lr <= schedule->lr ||
           fail_usage(err, "--min-lr %g is above --lr %g", schedule->min_lr, schedule->lr);
}

bool sources_resolve(OptionSources *sources, const Circumstances *given, TrainOptions *options, Error *err) {
    const char *name = options->preset ? options->preset : given->preset;
    *options = TRAIN_DEFAULTS;
    if (!read_preset(&sources->preset, name, err) || !apply(&sources->preset, options, err)) return false;
    const Schedule preset = options->schedule;
    options->preset = sources->preset.source;
    return apply_users(sources, options, err) && fit_shape(sources, given->init, options, err) &&
           fit_batch(sources, options, err) && fit_schedule(sources, &preset, given->train_tokens, options, err);
}

void sources_free(OptionSources *sources) {
    settings_free(&sources->preset);
    for (int i = 0; i < sources->file_count; i++) settings_free(&sources->files[i]);
}
