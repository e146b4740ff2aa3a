#include "train/saving.h"

#include "base/arith.h"
#include "train/save_schedule.h"

#include <math.h>
#include <stdlib.h>

enum { INITIAL_WEIGHTS = -1, MOST_FAILURES = 2, MOST_ATTEMPTS = 3 };

/* Tending takes a few calls of stat, which are slow on a cluster's file system. */
static const double SECONDS_BETWEEN_TENDINGS = 1;

static bool is_rank_0(const Saver *saver) { return saver->run->ranks.rank == 0; }
static bool ranks_are_writing(const Saver *saver) { return saver->shards.phase != SHARDS_IDLE; }

static Path path_of_save(const char *folder, int64_t step) {
    if (step == INITIAL_WEIGHTS) return path_join(folder, "initial.bin");
    return run_folder_checkpoint(folder, step);
}

/* Gathering takes far more of rank 0's memory, so a run that will have to is found out before its first step. Rank 0
   has just written the config. */
static bool find_whether_all_see_folder(Run *run, bool *all_see, Error *err) {
    Path config = path_join(run->folder.location.text, CONFIG_NAME);
    if (!ranks_broadcast(&run->ranks, 0, &config, sizeof config, err)) return false;
    double blind_ranks = !path_exists(config.text);
    if (!ranks_all_reduce(&run->ranks, &blind_ranks, 1, err)) return false;
    *all_see = blind_ranks == 0;
    return true;
}

bool saver_new(Saver *saver, Run *run, Error *err) {
    *saver = (Saver){.run = run, .saved_step = run->first_step - 1};
    bool all_see_folder;
    if (!find_whether_all_see_folder(run, &all_see_folder, err)) return false;
    if (!snapshot_new(&saver->snapshot, &run->trainer, !all_see_folder, err)) return false;
    return sharded_save_new(&saver->shards, &saver->snapshot, err);
}

static void discard_draft(SaveJob *job) {
    const bool publish = false;
    Error unchanged;
    if (job->has_draft) atomic_file_end(&job->draft, publish, &unchanged);
    job->has_draft = false;
}

static void release_job(SaveJob *job) {
    discard_draft(job);
    json_free(job->checkpoint.training);
    json_free(job->checkpoint.state);
    job->checkpoint.training = NULL;
    job->checkpoint.state = NULL;
}

void saver_free(Saver *saver) {
    sharded_save_free(&saver->shards);
    background_wait(&saver->thread);
    release_job(&saver->job);
    snapshot_free(&saver->snapshot);
}

static Path held_path_of_job(const Saver *saver) {
    return path_of_save(held_folder_path(&saver->run->folder).text, saver->job.checkpoint.step);
}

/* These two run on rank 0's thread. Even removing a large draft takes long. */

static bool put_in_folder(Saver *saver, Error *err) {
    SaveJob *job = &saver->job;
    if (!job->has_draft) return checkpoint_save(&job->checkpoint, held_path_of_job(saver).text, err);
    if (!saver->shards.ok) {
        discard_draft(job);
        *err = saver->shards.error;
        return false;
    }
    job->has_draft = false;
    return draft_publish(&job->draft, &job->checkpoint, saver->shards.checksums, err);
}

static void complete_job(void *context) {
    Saver *saver = context;
    SaveJob *job = &saver->job;
    const int64_t step = job->checkpoint.step;

    /* The metrics go to disk first, so that a checkpoint is not ahead of them. If they cannot, it matters more. */
    Error sync_error;
    const bool synced = file_sync(&saver->run->metrics.file, &sync_error);
    job->written = put_in_folder(saver, &job->error);
    if (job->written && step != INITIAL_WEIGHTS)
        job->written = held_folder_adopt(&saver->run->folder, step, &job->error);
    job->has_error = !job->written;
    if (job->written && job->prunes) job->has_error = !run_prune(saver->run, job->best_step, &job->error);
    if (!job->has_error && !synced) {
        job->has_error = true;
        job->error = sync_error;
    }
}

static void start_thread(Saver *saver) {
    saver->busy = true;
    background_start(&saver->thread, complete_job, saver);
}

static void report_save(Saver *saver) {
    SaveJob *job = &saver->job;
    Run *run = saver->run;
    const int64_t step = job->checkpoint.step;
    release_job(job);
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

static void wait_for_thread(Saver *saver) {
    if (!saver->busy) return;
    background_wait(&saver->thread);
    saver->busy = false;
    saver->longest_seconds = fmax(saver->longest_seconds, saver->job.seconds + saver->thread.seconds);
    report_save(saver);
}

/* Once the ranks have done their part, well or badly, the rest is rank 0's. */
static void take_over_draft(Saver *saver) {
    if (!is_rank_0(saver) || ranks_are_writing(saver)) return;
    saver->job.seconds += saver->shards.seconds;
    start_thread(saver);
}

bool saver_finish_ranks_part(Saver *saver, Error *err) {
    if (!ranks_are_writing(saver)) return true;
    if (!sharded_save_finish(&saver->shards, err)) return false;
    take_over_draft(saver);
    return true;
}

/* Afterwards no save is under way. It fails only if the ranks can no longer talk. */
static bool finish_save(Saver *saver, Error *err) {
    if (!saver_finish_ranks_part(saver, err)) return false;
    wait_for_thread(saver);
    return true;
}

void saver_wind_up(Saver *saver) {
    Ranks *ranks = &saver->run->ranks;
    if (ranks->failed_together) {
        Error ignored;
        ranks->failed_together = false; /* Until this is cleared, the ranks agree on nothing more. */
        ranks->failed_together = finish_save(saver, &ignored);
    }
    sharded_save_abandon(&saver->shards);
    wait_for_thread(saver);
    release_job(&saver->job);
}

static bool tend_folder(Saver *saver, Error *err) {
    saver->tended_at = clock_seconds();
    return run_tend_folder(saver->run, err);
}

static bool needs_new_save(Saver *saver) {
    if (!background_has_ended(&saver->thread)) return false;
    wait_for_thread(saver);
    /* If there is no folder to be had, the save that this asks for will say so. */
    Error ignored;
    if (clock_seconds() - saver->tended_at >= SECONDS_BETWEEN_TENDINGS && !tend_folder(saver, &ignored)) return true;
    return saver->failures > 0 || saver->run->folder.is_new;
}

bool saver_poll(Saver *saver, bool *save_is_needed, Error *err) {
    *save_is_needed = false;
    if (ranks_are_writing(saver)) {
        if (!sharded_save_poll(&saver->shards, err)) return false;
        take_over_draft(saver);
    } else if (is_rank_0(saver)) {
        *save_is_needed = needs_new_save(saver);
    }
    return true;
}

double saver_seconds_needed(const Saver *saver) {
    const bool is_under_way = saver->busy || ranks_are_writing(saver);
    return saver->longest_seconds * (is_under_way ? 2 : 1);
}

/* Rank 0 judges the save before, and sees that the folder can take the checkpoint of `step`. */
static bool make_way(Saver *saver, int64_t step, Error *err) {
    Run *run = saver->run;
    const SaveJob *before = &saver->job;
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

/* A checkpoint is judged by the latest validation loss. */
static void update_best(RunState *state, int64_t step) {
    if (state->val_loss == 0) return;
    if (state->best_val_loss != 0 && state->val_loss >= state->best_val_loss) return;
    state->best_val_loss = state->val_loss;
    state->best_step = step;
}

static int arrays_in_save(int64_t step) { return step == INITIAL_WEIGHTS ? 1 : OPTIMIZER_ARRAYS; }

static void describe_job(Saver *saver, int64_t step, SaveKind kind) {
    Run *run = saver->run;
    Trainer *trainer = &run->trainer;
    RunState *state = &trainer->state;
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
                       .array_count = arrays_in_save(step),
                       .tensors = saver->snapshot.tensors,
                       .all_read = &saver->snapshot.all_read},
        .prunes = run->options.keep != 0 && kind != SAVE_DOUBTFUL,
        .best_step = state->best_val_loss != 0 ? state->best_step : -1,
    };
}

static bool start_on_rank_0(Saver *saver, int64_t step, Error *err) {
    if (!snapshot_take_whole(&saver->snapshot, arrays_in_save(step), err)) return false;
    if (is_rank_0(saver)) start_thread(saver);
    return true;
}

/* If it cannot be made, that is a failed save, and the address stays empty. */
static void create_draft(Saver *saver, DraftAddress *address) {
    SaveJob *job = &saver->job;
    const double started = clock_seconds();
    job->has_draft = draft_create(&job->draft, &job->checkpoint, held_path_of_job(saver).text, address, &job->error);
    job->seconds = clock_seconds() - started;
    if (job->has_draft) {
        address->name = path_of_save(saver->run->folder.name.text, job->checkpoint.step);
        return;
    }
    *address = (DraftAddress){0};
    job->has_error = true;
    report_save(saver);
}

static void warn_of_gathering(Saver *saver) {
    if (saver->has_warned_of_gathering) return;
    saver->has_warned_of_gathering = true;
    warning("%s; so rank 0 gathers the whole checkpoint in its host's memory, and writes it alone. To resume, every "
            "rank must see the run folder",
            saver->shards.error.message);
}

static bool start_on_all_ranks(Saver *saver, int64_t step, Error *err) {
    DraftAddress address = {0};
    if (is_rank_0(saver)) create_draft(saver, &address);
    if (!ranks_broadcast(&saver->run->ranks, 0, &address, sizeof address, err)) return false;
    if (!*address.name.text) return true;
    if (!sharded_save_start(&saver->shards, &address, arrays_in_save(step), err)) return false;
    if (ranks_are_writing(saver)) return true;

    if (is_rank_0(saver)) {
        discard_draft(&saver->job);
        warn_of_gathering(saver);
    }
    return start_on_rank_0(saver, step, err);
}

bool saver_start(Saver *saver, int64_t step, SaveKind kind, Error *err) {
    if (!finish_save(saver, err)) return false;
    const bool ready = !is_rank_0(saver) || make_way(saver, step, err);
    if (!ranks_agree(&saver->run->ranks, ready, err)) return false;
    if (is_rank_0(saver)) describe_job(saver, step, kind);
    const bool together = saver->run->trainer.optimizer.zero.stage > 0 && !saver->shards.has_lost_writes;
    return together ? start_on_all_ranks(saver, step, err) : start_on_rank_0(saver, step, err);
}

/* It looks at the disk, since the checkpoint may have been removed since it was written. */
static bool is_in_folder(Saver *saver, int64_t step) {
    Error ignored;
    if (!tend_folder(saver, &ignored)) return false;
    return !saver->failures && !saver->outdated && saver->saved_step == step &&
           held_folder_owns(&saver->run->folder, step);
}

bool saver_secure(Saver *saver, int64_t step, SaveKind kind, Error *err) {
    Ranks *ranks = &saver->run->ranks;
    for (int attempts = 0;; attempts++) {
        if (!finish_save(saver, err)) return false;
        bool secure = is_rank_0(saver) && is_in_folder(saver, step);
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
    if (!finish_save(saver, err)) return false;
    if (saver->failures) *err = saver->job.error;
    return ranks_agree(&saver->run->ranks, !saver->failures, err);
}
