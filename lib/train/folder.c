/* The run folder: whose it is, and what train keeps in it. */
#include "train/run.h"

#include "base/progress.h"
#include "base/tool.h"
#include "ckpt/run_folder.h"
#include "train/metrics.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CONFIG_NAME "resolved.conf"

static bool check_resumed(const Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    bool same_data = !options->shards.count || run->resumed->data_digest == run->data.digest;
    if (same_data ? train_options_agree(options, run->resumed->training, err)
                  : fail(err, "it was trained on other data than %s%s", options->shards.items[0],
                         options->shards.count > 1 ? " and the rest now give" : " now holds"))
        return true;
    fail_at(err, "%s holds a different run: ", options->ckpt);
    return fail_more(err,
                     ". Resume it with its own data and options (see %s), or choose another --ckpt; --init %s starts "
                     "that from these weights",
                     path_join(options->ckpt, CONFIG_NAME).text, options->ckpt);
}

/* A run that died before its first checkpoint starts again, but only as itself. */
static bool check_unsaved(const Run *run, Error *err) {
    const char *folder = run->options.ckpt;
    struct stat metrics;
    if (stat(path_join(folder, METRICS_NAME).text, &metrics) != 0 || !metrics.st_size) return true;
    Path path = path_join(folder, CONFIG_NAME);
    Settings settings = {0};
    TrainOptions before = TRAIN_DEFAULTS;
    bool ok = settings_from_file(&settings, TRAIN_OPTIONS, path.text, err) && settings_apply(&settings, &before, err);
    Json *saved = train_options_json(&before);
    ok = ok && train_options_agree(&run->options, saved, err);
    json_free(saved);
    settings_free(&settings);
    if (ok) return warning("%s has metrics but no checkpoint, so the run starts again from step 0", folder), true;
    err->kind = ERROR_FAILURE;
    fail_at(err, "%s holds the metrics of a different run: ", folder);
    return fail_more(err, ". Remove it, or choose another --ckpt");
}

bool run_check_folder(const Run *run, Error *err) {
    return run->resumed ? check_resumed(run, err) : !run->options.ckpt || check_unsaved(run, err);
}

static bool remove_partial(void *unused, const char *folder, const char *name, Error *err) {
    if (fnmatch("step_*.bin.partial", name, 0) == 0) unlink(path_join(folder, name).text);
    return true;
}

/* Any checkpoint past the one resumed is damaged. It is renamed, so that no save overwrites it. */
static bool set_damaged_aside(const Run *run, Error *err) {
    StepList list;
    bool ok = run_folder_list(run->options.ckpt, &list, err);
    for (int64_t i = 0; ok && i < list.count; i++) {
        Path from = run_folder_checkpoint(run->options.ckpt, list.steps[i]), to = path_of("%s.damaged", from.text);
        if (list.steps[i] < run->first_step || (run->resumed && strcmp(from.text, run->resumed->path.text) == 0))
            continue;
        ok = rename(from.text, to.text) == 0 || fail_system(err, "cannot rename %s", from.text);
        if (ok) warning("kept the damaged checkpoint as %s", to.text);
    }
    free(list.steps);
    return ok;
}

static bool save_config(const Run *run, Error *err) {
    Json *values = train_options_json(&run->options);
    Buffer text = {0};
    bool ok =
        buffer_printf(&text, err, "# Every option of this run, written by train (lmpipe %s). --config reads it.\n",
                      LMPIPE_VERSION) &&
        settings_format(values, &text, err) &&
        file_save(path_join(run->options.ckpt, CONFIG_NAME).text, text.data, text.size, err);
    buffer_free(&text);
    json_free(values);
    return ok;
}

bool run_open_folder(Run *run, Error *err) {
    const char *folder = run->options.ckpt;
    return (run->lock.fd >= 0 || (folder_create(folder, err) && folder_lock(&run->lock, folder, err))) &&
           folder_each(folder, remove_partial, NULL, err) && (!run->resumed || set_damaged_aside(run, err)) &&
           save_config(run, err) && metrics_open(&run->metrics, folder, run->first_step, err);
}

bool run_save(Run *run, int64_t step, Error *err) {
    Checkpoint checkpoint = {
        .model = run->trainer.model,
        .vocab = dataset_vocab(&run->data),
        .step = step,
        .training = train_options_json(&run->options),
        .data_digest = run->data.digest,
        .arrays = run->trainer.arrays,
        .array_count = TRAINER_ARRAYS,
    };
    /* The metrics go to disk first, so that a checkpoint is never ahead of them. */
    bool ok = file_sync(&run->metrics, err) &&
              checkpoint_save(&checkpoint, run_folder_checkpoint(run->options.ckpt, step).text, err);
    json_free(checkpoint.training);
    return ok;
}
