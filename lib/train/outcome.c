#include "train/outcome.h"

#include "base/arith.h"
#include "base/progress.h"
#include "ckpt/checkpoint.h"
#include "ckpt/run_folder.h"
#include "model/costs.h"
#include "train/run.h"

#include <math.h>
#include <stdlib.h>

static bool read_options(Outcome *outcome, Error *err) {
    const char *folder = outcome->folder;
    if (!path_exists(folder)) return fail_to_open(folder, err);
    if (!path_is_folder(folder)) return fail(err, "%s is not a folder; name the --ckpt folder of a run", folder);
    outcome->config_path = path_join(folder, CONFIG_NAME);
    if (!path_exists(outcome->config_path.text))
        return fail(err, "%s has no " CONFIG_NAME ", so it is not the folder of a run of train's", folder);

    /* If an option is newer than the run, the run had its default. */
    outcome->options = TRAIN_DEFAULTS;
    if (settings_from_file(&outcome->settings, TRAIN_OPTIONS, outcome->config_path.text, err) &&
        settings_apply(&outcome->settings, &outcome->options, err))
        return true;
    err->kind = ERROR_FAILURE; /* The fault is in a file that train wrote, and not in this command line. */
    return false;
}

static bool has(const Json *line, const char *key) { return json_object_object_get_ex(line, key, NULL); }

/* The metrics have null for a number that is not finite. */
static double real_or_nan(const Json *line, const char *key) {
    double value = NAN;
    json_get_real(line, key, &value);
    return value;
}

static void add_training_step(Outcome *outcome, int64_t step, const Json *line) {
    outcome->steps = step + 1;
    outcome->loss = real_or_nan(line, "loss");
    if (!json_get_int(line, "tokens", 0, INT64_MAX, &outcome->tokens))
        outcome->tokens = outcome->steps * outcome->options.batch_tokens;

    const double batch_tokens = (double)outcome->tokens / (double)outcome->steps;
    const double tokens_per_s = real_or_nan(line, "tokens_per_s");
    if (tokens_per_s > 0) outcome->seconds += batch_tokens / tokens_per_s;
    if (outcome->options.pad_documents || has(line, "loss_icl") || has(line, "learnt_tokens"))
        outcome->may_have_padding = true;
}

static void add_validation(Outcome *outcome, int64_t step, const Json *line) {
    outcome->last = (Validation){.step = step, .loss = real_or_nan(line, "val_loss")};
    if (!isfinite(outcome->last.loss)) return;
    if (outcome->best.step < 0 || outcome->last.loss < outcome->best.loss) outcome->best = outcome->last;
}

bool scores_are_of_same_task(const Json *first, const Json *second) {
    static const char *const KEYS[] = {"task", "method", "data_checksum"};
    for (int i = 0; i < COUNT_OF(KEYS); i++) {
        if (!json_object_equal(json_object_object_get(first, KEYS[i]), json_object_object_get(second, KEYS[i])))
            return false;
    }
    return true;
}

/* It takes the place of the task's earlier score, if there is one. */
static void add_score(Outcome *outcome, int64_t step, Json *score) {
    json_put_int(score, "step", step);
    const size_t count = json_object_array_length(outcome->scores);
    size_t place = 0;
    while (place < count && !scores_are_of_same_task(json_object_array_get_idx(outcome->scores, place), score)) place++;
    json_object_array_put_idx(outcome->scores, place, json_object_get(score));
}

/* Returns false if the line is not one of train's. */
static bool add_line(Outcome *outcome, Span text) {
    Error ignored;
    Json *line = json_parse(text.start, text.size, &ignored);
    int64_t step;
    const bool has_step = json_get_int(line, "step", 0, (int64_t)MAX_STEPS, &step);
    Json *score = json_get(line, "eval", json_type_object);
    if (has_step && has(line, "loss")) add_training_step(outcome, step, line);
    if (has_step && has(line, "val_loss")) add_validation(outcome, step, line);
    if (has_step && json_get_text(score, "task")) add_score(outcome, step, score);
    json_free(line);
    return has_step;
}

static bool read_metrics(Outcome *outcome, const char *name, Error *err) {
    const Path path = path_join(outcome->folder, name);
    if (path_is_pipe(path.text)) return fail(err, "%s is a pipe or a device, and not a file of metrics", path.text);
    FILE *file = fopen(path.text, "re");
    if (!file) return fail_to_open(path.text, err);
    char *text = NULL;
    size_t capacity = 0;
    int64_t foreign = 0;
    int64_t first_foreign = 0;
    for (int64_t number = 1;; number++) {
        const ssize_t size = getline(&text, &capacity, file);
        if (size <= 0 || text[size - 1] != '\n') break; /* A line without its end is still being written. */
        if (add_line(outcome, (Span){.start = text, .size = (size_t)size})) continue;
        if (!foreign) first_foreign = number;
        foreign++;
    }
    const bool ok = !ferror(file) || fail_system(err, "cannot read %s", path.text);
    if (ok && foreign)
        warning("%s: leaving out %s that train did not write, from line %lld on", path.text,
                label_counted(foreign, "line").text, (long long)first_foreign);
    free(text);
    fclose(file);
    return ok;
}

/* A branch's steps, tokens and time count its parent's too, but its losses and scores are its own. */
static bool read_parent_metrics(Outcome *outcome, Error *err) {
    if (!outcome->options.branch_from || !path_exists(path_join(outcome->folder, PARENT_METRICS_NAME).text))
        return true;
    if (!read_metrics(outcome, PARENT_METRICS_NAME, err)) return false;
    outcome->last.step = -1;
    outcome->best.step = -1;
    json_object_array_del_idx(outcome->scores, 0, json_object_array_length(outcome->scores));
    return true;
}

static void take_model(Outcome *outcome, const ModelFile *file) {
    const Model shape = {.config = file->config, .params = file->params};
    const Batch row = {.rows = 1, .length = outcome->options.seq_len ? outcome->options.seq_len : file->config.context};
    outcome->parameters = file->params.parameters;
    outcome->flops_per_token = model_training_flops(&shape, &row) / (double)row.length;
    outcome->tokenizer = vocab_label(&file->vocab);
    const bool unwatched = json_object_get_boolean(json_object_object_get(file->state, "unwatched"));
    outcome->awaits_resuming = unwatched || file->step + 1 < outcome->options.schedule.steps;
}

/* Only a checkpoint has the size of the vocabulary. Its header is enough, so no weights are read. */
static bool read_model(Outcome *outcome, Error *err) {
    StepList list;
    const bool ok = run_folder_list(outcome->folder, &list, err);
    for (int64_t i = list.count - 1; ok && i >= 0 && !outcome->parameters; i--) {
        Error problem;
        ModelFile *file = checkpoint_open(run_folder_checkpoint(outcome->folder, list.steps[i]).text, &problem);
        if (file) {
            take_model(outcome, file);
        } else {
            warning("%s", problem.message);
        }
        model_file_close(file);
    }
    free(list.steps);
    return ok;
}

bool outcome_read(Outcome *outcome, const char *folder, Error *err) {
    *outcome = (Outcome){.folder = folder, .last.step = -1, .best.step = -1, .scores = json_object_new_array()};
    if (!read_options(outcome, err) || !read_parent_metrics(outcome, err)) return false;
    return read_metrics(outcome, METRICS_NAME, err) && read_model(outcome, err);
}

void outcome_free(Outcome *outcome) {
    settings_free(&outcome->settings);
    json_free(outcome->scores);
}
