/* What a branch takes from the run that --branch-from names: its options, its state and its metrics so far.
   The parent's files are only ever read. */
#include "train/run.h"

#include "base/file_identity.h"
#include "ckpt/checkpoint.h"
#include "ckpt/run_folder.h"

#include <stdlib.h>
#include <string.h>

/* Opens the newest checkpoint whose header is sound, or gives NULL. No tensor is read. */
static ModelFile *newest_header(const char *folder) {
    Error ignored;
    StepList list;
    ModelFile *file = NULL;
    const bool listed = run_folder_list(folder, &list, &ignored);
    for (int64_t i = list.count - 1; listed && i >= 0 && !file; i--)
        file = checkpoint_open(run_folder_checkpoint(folder, list.steps[i]).text, &ignored);
    free(list.steps);
    return file;
}

static bool fail_without_checkpoint(const char *folder, Error *err) {
    return fail(err, "%s has no sound checkpoint to branch from; --init starts a run from any model's weights", folder);
}

/* A file with weights alone cannot be a parent. */
static bool check_has_state(const ModelFile *file, Error *err) {
    if (file->state) return true;
    return fail(err, "%s holds only weights, so no run branches from it; --init starts a new one there",
                file->path.text);
}

static ModelFile *parent_header(const char *path, Error *err) {
    if (!path_is_folder(path)) return model_file_open(path, err);
    ModelFile *file = newest_header(path);
    if (!file) fail_without_checkpoint(path, err);
    return file;
}

static Path folder_around(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? path_of("%.*s", (int)(slash + 1 - path), path) : path_of(".");
}

static bool check_own_folder(const TrainOptions *options, Error *err) {
    const char *parent = options->branch_from;
    const Path folder = path_is_folder(parent) ? path_of("%s", parent) : folder_around(parent);
    if (!options->ckpt || !paths_are_same(folder.text, options->ckpt)) return true;
    return fail_usage(err, "--ckpt %s is the parent's own folder; give the branch a new one, or use --resume-from",
                      options->ckpt);
}

/* A branch that has a checkpoint takes the options from that, since its parent may have been pruned. */
bool run_inherit_options(Run *run, Error *err) {
    TrainOptions *options = &run->options;
    if (!options->branch_from) return true;
    if (!check_own_folder(options, err)) return false;
    ModelFile *file = options->ckpt ? newest_header(options->ckpt) : NULL;
    if (!file) file = parent_header(options->branch_from, err);
    if (!file) return fail_at(err, "--branch-from: ");
    const bool ok = check_has_state(file, err) && sources_inherit(&run->sources, file->training, options, err);
    model_file_close(file);
    return ok;
}

static bool open_verified(const char *path, Verifier verifier, ModelFile **file, Error *err) {
    if (path_is_folder(path)) {
        if (!run_folder_newest_by(path, verifier, file, err)) return false;
        return *file != NULL || fail_without_checkpoint(path, err);
    }
    *file = verifier_open(verifier, path, err);
    return *file != NULL;
}

bool run_open_parent(Run *run, Error *err) {
    if (run->options.resume_from)
        return fail_usage(err, "the branch has no checkpoint yet for --resume-from to go back to; leave that out");
    if (!open_verified(run->options.branch_from, run_verifier(run), &run->resumed, err)) return false;
    ModelFile *file = run->resumed;
    RunState *state = &run->state;
    if (!check_has_state(file, err)) return false;
    if (!state_from_json(state, file->state, err)) return fail_at(err, "%s: ", file->path.text);

    /* These concern the parent's own folder. */
    state->val_loss = 0;
    state->best_val_loss = 0;
    state->best_step = 0;
    state->branch = 0;
    state->branch_digest = 0;
    state->unwatched = false;

    run->leaves_parent = true;
    state->parent = (Parent){.path = file->path, .step = file->step};
    return model_file_digest(file, &state->parent.weights_digest, err);
}

static bool parent_was_constant(const Run *run) {
    const char *shape = json_get_text(run->resumed->training, "schedule");
    return shape && choice_index(DECAY_CHOICES, shape) == DECAY_CONSTANT;
}

bool run_fit_branch_schedule(Run *run, Error *err) {
    Schedule *schedule = &run->options.schedule;
    if (schedule->steps <= run->first_step)
        return fail_usage(err,
                          "the branch would begin at step %lld, but it has only %s; its length counts the "
                          "parent's steps too, so raise --steps",
                          (long long)run->first_step, label_counted(schedule->steps, "step").text);

    const bool has_start = sources_set(&run->sources, "decay-from") || sources_set(&run->sources, "decay-last");
    const bool starts_to_decay = parent_was_constant(run) && schedule->shape != DECAY_CONSTANT;
    const bool would_never_decay = schedule->shape != DECAY_CONSTANT && schedule->decay_from >= schedule->steps - 1;
    if ((starts_to_decay || would_never_decay) && !has_start && schedule->warmup < run->first_step)
        schedule->decay_from = run->first_step;

    if (sources_set(&run->sources, "epochs") && run->data.digest != run->resumed->data_digest)
        warning("--epochs counts the parent's %s too, though it read other data; so the branch itself takes %s",
                label_counted(run->first_step, "step").text,
                label_counted(schedule->steps - run->first_step, "step").text);
    return true;
}

bool run_save_parent_metrics(const Run *run, const char *folder, Error *err) {
    const Path parent_folder = folder_around(run->state.parent.path.text);
    const Path earlier = path_join(parent_folder.text, PARENT_METRICS_NAME);
    const Path own = path_join(parent_folder.text, METRICS_NAME);
    const Path to = path_join(folder, PARENT_METRICS_NAME);
    const MetricsStart start = {.first_step = run->first_step};
    Buffer text = {0};
    bool ok = metrics_load_before(earlier.text, start, &text, err) && metrics_load_before(own.text, start, &text, err);
    if (ok && text.size == 0)
        warning("there are no metrics beside %s, so the branch's time counts from 0", run->state.parent.path.text);
    ok = ok && file_save(to.text, text.data, text.size, err);
    buffer_free(&text);
    return ok;
}
