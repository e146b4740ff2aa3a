#include "train/saving.h"

#include "base/arith.h"
#include "base/label.h"
#include "base/machine.h"
#include "train/save_schedule.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { INITIAL_WEIGHTS = -1, MOST_FAILURES = 2, MOST_ATTEMPTS = 3 };

/* Tending takes a few calls of stat, which are slow on a cluster's file system. */
static const double SECONDS_BETWEEN_TENDINGS = 1;

static bool is_writer(const Saver *saver) { return saver->run->ranks.rank == 0; }

static Path path_of_save(const char *folder, int64_t step) {
    if (step == INITIAL_WEIGHTS) return path_join(folder, "initial.bin");
    return run_folder_checkpoint(folder, step);
}

/* The copy's pages are first touched by a save, and a process that goes over its cgroup's limit is killed unheard. */
static bool check_host_memory(int64_t copy_bytes, Error *err) {
    const int64_t allowed = machine_memory("");
    if (copy_bytes <= allowed) return true;
    return fail(err,
                "saving a checkpoint takes %s of the host's memory, but this process may use only %s; under Slurm, ask "
                "for more with --mem",
                label_bytes((double)copy_bytes).text, label_bytes((double)allowed).text);
}

bool saver_new(Saver *saver, Run *run, Error *err) {
    *saver = (Saver){.run = run, .saved_step = run->first_step - 1};
    const Trainer *trainer = &run->trainer;
    if (!is_writer(saver)) return true;
    if (trainer_copy_bytes(trainer)) {
        if (!check_host_memory((int64_t)trainer_copy_bytes(trainer), err)) return false;
        saver->copy = pages_new(trainer_copy_bytes(trainer), err);
        if (!saver->copy) return false;
    }
    if (!trainer_lends_arrays(trainer)) return true;
    saver->tensors = memory_new((size_t)(OPTIMIZER_ARRAYS * trainer->model->params.count), sizeof *saver->tensors, err);
    saver->zeros = memory_new((size_t)trainer->model->params.largest, sizeof *saver->zeros, err);
    return saver->tensors && saver->zeros;
}

void saver_free(Saver *saver) {
    saver_wait(saver);
    free(saver->tensors);
    free(saver->zeros);
    if (saver->copy) pages_free(saver->copy, trainer_copy_bytes(&saver->run->trainer));
}

/* What follows, up to report_save, runs on the thread. */

static bool copy_weights(Saver *saver, ModelFile *file, const char *path, Error *err) {
    if (file->params.parameters != saver->job.checkpoint.params->parameters) return fail_damage(err, "another model");
    float *values = saver->copy;
    for (int64_t i = 0; i < file->params.count; i++) {
        if (!model_file_weights(file, &file->params.items[i], values, err)) return false;
        values += file->params.items[i].count;
    }
    const Checkpoint weights = {.config = &file->config,
                                .params = &file->params,
                                .vocab = &file->vocab,
                                .generation = file->generation,
                                .step = file->step,
                                .training = file->training,
                                .data_digest = file->data_digest,
                                .arrays = OPTIMIZER_STATES,
                                .array_count = 1,
                                .values = saver->copy};
    return checkpoint_save(&weights, path, err);
}

/* Under --keep-weights, a checkpoint that turns out to be damaged stays as it is. */
static bool prune_one(Saver *saver, const char *folder, int64_t step, Error *err) {
    const Path path = run_folder_checkpoint(folder, step);
    if (saver->run->options.keep_weights) {
        ModelFile *file = checkpoint_open(path.text, err);
        const bool copied = file && copy_weights(saver, file, run_folder_weights(folder, step).text, err);
        model_file_close(file);
        if (!copied) return err->kind == ERROR_DAMAGE;
    }
    return unlink(path.text) == 0 || errno == ENOENT || fail_system(err, "cannot remove %s", path.text);
}

/* The newest has just been written and synced, so a sound checkpoint always stays. Those that are not this run's are
   neither counted nor removed. */
static bool prune(Saver *saver, Error *err) {
    const HeldFolder *held = &saver->run->folder;
    const Path folder = held_folder_path(held);
    StepList list;
    bool ok = run_folder_list(folder.text, &list, err);
    int64_t own_count = 0;
    for (int64_t i = 0; ok && i < list.count; i++) {
        if (held_folder_owns(held, list.steps[i])) list.steps[own_count++] = list.steps[i];
    }
    for (int64_t i = 0; ok && i < own_count - saver->run->options.keep; i++) {
        if (list.steps[i] != saver->job.best_step) ok = prune_one(saver, folder.text, list.steps[i], err);
    }
    free(list.steps);
    return ok;
}

static void *write_checkpoint(void *context) {
    Saver *saver = context;
    SaveJob *job = &saver->job;
    HeldFolder *folder = &saver->run->folder;
    const int64_t step = job->checkpoint.step;
    const double started = clock_seconds();

    /* The metrics go to disk first, so that a checkpoint is not ahead of them. If they cannot, it matters more. */
    Error sync_error;
    const bool synced = file_sync(&saver->run->metrics.file, &sync_error);
    job->written =
        checkpoint_save(&job->checkpoint, path_of_save(held_folder_path(folder).text, step).text, &job->error);
    if (job->written && step != INITIAL_WEIGHTS) job->written = held_folder_adopt(folder, step, &job->error);
    job->has_error = !job->written;
    if (job->written && job->prunes) job->has_error = !prune(saver, &job->error);
    if (!job->has_error && !synced) {
        job->has_error = true;
        job->error = sync_error;
    }
    job->seconds = clock_seconds() - started;
    return NULL;
}

static void report_save(Saver *saver) {
    SaveJob *job = &saver->job;
    Run *run = saver->run;
    const int64_t step = job->checkpoint.step;
    saver->busy = false;
    saver->longest_seconds = fmax(saver->longest_seconds, job->seconds);
    json_free(job->checkpoint.training);
    json_free(job->checkpoint.state);
    if (job->has_error) held_folder_reword(&run->folder, &job->error);
    if (!job->written) {
        saver->failures++;
        if (saver->failures < MOST_FAILURES && step != INITIAL_WEIGHTS) warning("%s; trying again", job->error.message);
        return;
    }
    saver->failures = 0;
    saver->saved_step = step;
    log_line("step %5lld  saved %s", (long long)max64(0, step), path_of_save(run->folder.name.text, step).text);
    if (job->has_error) run_note_trouble(run, &job->error);
}

void saver_wait(Saver *saver) {
    if (!saver->busy) return;
    pthread_join(saver->thread, NULL);
    report_save(saver);
}

static bool tend_folder(Saver *saver, Error *err) {
    saver->tended_at = clock_seconds();
    return run_tend_folder(saver->run, err);
}

bool saver_poll(Saver *saver) {
    if (!is_writer(saver)) return false;
    if (saver->busy) {
        if (pthread_tryjoin_np(saver->thread, NULL) != 0) return false;
        report_save(saver);
    }
    /* If there is no folder to be had, the save that this asks for will say so. */
    Error ignored;
    if (clock_seconds() - saver->tended_at >= SECONDS_BETWEEN_TENDINGS && !tend_folder(saver, &ignored)) return true;
    return saver->failures > 0 || saver->run->folder.is_new;
}

double saver_seconds_needed(const Saver *saver) { return saver->longest_seconds * (saver->busy ? 2 : 1); }

/* Rank 0 waits for the save before, and sees that the folder can take the checkpoint of `step`. */
static bool make_way(Saver *saver, int64_t step, Error *err) {
    Run *run = saver->run;
    const SaveJob *before = &saver->job;
    saver_wait(saver);
    if (saver->failures >= MOST_FAILURES) {
        *err = before->error;
        return false;
    }
    const int64_t failed_step = saver->failures ? before->checkpoint.step : step;
    if (failed_step != step && save_schedule_includes(&run->options, failed_step))
        run_note_trouble(run, &before->error);

    if (!tend_folder(saver, err)) return false;
    const Path path = run_folder_checkpoint(held_folder_path(&run->folder).text, step);
    if (!path_exists(path.text) || held_folder_owns(&run->folder, step)) return true;
    /* Something else is putting checkpoints here. */
    return held_folder_leave(&run->folder, err) && tend_folder(saver, err);
}

/* Each rank sends its shard of the arrays to rank 0's copy. */
static bool gather_arrays(Saver *saver, int array_count, Error *err) {
    Trainer *trainer = &saver->run->trainer;
    for (int array = 0; array < array_count; array++) {
        float *values = is_writer(saver) ? saver->copy + array * trainer->model->params.parameters : NULL;
        if (!optimizer_collect(&trainer->optimizer, array, values, err)) return false;
    }
    return true;
}

/* Nothing changes the arrays before the next update, so the next step's forward and backward run beside the writing. */
static void borrow_arrays(Saver *saver) {
    Trainer *trainer = &saver->run->trainer;
    optimizer_locate(&trainer->optimizer, saver->zeros, saver->tensors);
    sem_init(&saver->all_read, 0, 0);
    trainer->borrowed = &saver->all_read;
    saver->job.checkpoint.tensors = saver->tensors;
    saver->job.checkpoint.all_read = &saver->all_read;
}

/* A checkpoint is judged by the latest validation loss. */
static void update_best(RunState *state, int64_t step) {
    if (state->val_loss == 0) return;
    if (state->best_val_loss != 0 && state->val_loss >= state->best_val_loss) return;
    state->best_val_loss = state->val_loss;
    state->best_step = step;
}

bool saver_start(Saver *saver, int64_t step, SaveKind kind, Error *err) {
    Run *run = saver->run;
    Trainer *trainer = &run->trainer;
    RunState *state = &trainer->state;
    const int array_count = step == INITIAL_WEIGHTS ? 1 : OPTIMIZER_ARRAYS;
    const bool borrows = trainer_lends_arrays(trainer);
    const bool ready = !is_writer(saver) || make_way(saver, step, err);
    if (!ranks_agree(&run->ranks, ready, err)) return false;
    if (!borrows && !gather_arrays(saver, array_count, err)) return false;
    if (!is_writer(saver)) return true;

    if (kind == SAVE_PLANNED && !run->lacks_validation) update_best(state, step);
    saver->outdated = false;
    saver->job = (SaveJob){
        .checkpoint = {.config = &trainer->model->config,
                       .params = &trainer->model->params,
                       .vocab = &run->vocab,
                       .generation = run->generation,
                       .step = step,
                       .training = train_options_json(&run->options),
                       .state = step == INITIAL_WEIGHTS ? NULL : state_json(state, state_tuning(trainer->tuning)),
                       .data_digest = run->data.digest,
                       .arrays = OPTIMIZER_STATES,
                       .array_count = array_count,
                       .values = saver->copy},
        .prunes = run->options.keep != 0 && kind != SAVE_DOUBTFUL,
        .best_step = state->best_val_loss != 0 ? state->best_step : -1,
    };
    if (borrows) borrow_arrays(saver);
    saver->busy = pthread_create(&saver->thread, NULL, write_checkpoint, saver) == 0;
    if (!saver->busy) {
        write_checkpoint(saver);
        report_save(saver);
    }
    return true;
}

/* It looks at the disk, since the checkpoint may have been removed since it was written. */
static bool is_in_folder(Saver *saver, int64_t step) {
    saver_wait(saver);
    Error ignored;
    if (!tend_folder(saver, &ignored)) return false;
    return !saver->failures && !saver->outdated && saver->saved_step == step &&
           held_folder_owns(&saver->run->folder, step);
}

bool saver_secure(Saver *saver, int64_t step, SaveKind kind, Error *err) {
    Ranks *ranks = &saver->run->ranks;
    for (int attempts = 0;; attempts++) {
        bool secure = is_writer(saver) && is_in_folder(saver, step);
        if (!ranks_broadcast(ranks, 0, &secure, sizeof secure, err)) return false;
        if (secure) return true;
        if (attempts == MOST_ATTEMPTS) break;
        if (!saver_start(saver, step, kind, err)) return false;
    }
    ranks->failed_together = true;
    return fail(err, "the checkpoint of step %lld disappears from %s each time that it is written", (long long)step,
                saver->run->folder.name.text);
}

bool saver_write_initial(Saver *saver, Error *err) {
    if (!saver_start(saver, INITIAL_WEIGHTS, SAVE_PLANNED, err)) return false;
    saver_wait(saver);
    if (saver->failures) *err = saver->job.error;
    return ranks_agree(&saver->run->ranks, !saver->failures, err);
}
