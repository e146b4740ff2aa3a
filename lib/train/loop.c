/* The training loop: take a step, log it, watch the model, and save or stop when that is due.

   However the loop ends, by a signal, the clock or a failure, the steps that have finished are saved before the process
   goes. A step, a validation, a task or sampling that is under way is dropped, and the resumed run does it again. */
#include "train/run.h"

#include "base/arith.h"
#include "base/file_identity.h"
#include "base/tool.h"
#include "dist/watchdog.h"
#include "model/profile.h"
#include "train/control.h"
#include "train/save_schedule.h"
#include "train/saving.h"

typedef struct {
    Run *run;
    Saver saver;
    Profile *profile;      /* It is NULL without --profile. */
    int64_t finished_step; /* The weights are those after this step, or -1 before step 0. */
    Decision decision;     /* The latest. */
    bool diverged;
    bool cannot_save;
} Loop;

/* The trainer asks this between micro-batches, since a step can outlast the grace that follows a SIGTERM. A poll that
   fails means a broken communicator, which the step's own collectives will report. */
static bool is_signalled(void *context) {
    Loop *loop = context;
    Ranks *ranks = &loop->run->ranks;
    if (ranks->world_size > 1 && !loop->decision.steps_are_slow) return false;
    Error ignored;
    return control_poll_signals(ranks, &loop->decision.signal, &ignored) && loop->decision.signal;
}

static bool fail_as_diverged(Loop *loop, Error *err) {
    loop->diverged = true;
    loop->run->ranks.failed_together = true;
    return fail(err,
                "the run diverged: %lld updates in a row were skipped, up to step %lld. Try a lower --lr, or "
                "--resume-from an earlier checkpoint with --skip-data",
                (long long)loop->run->trainer.state.skips_in_row, (long long)loop->finished_step);
}

/* Advances `finished_step`, unless a signal has the step abandoned. */
static bool take_step(Loop *loop, Error *err) {
    Run *run = loop->run;
    const int64_t step = loop->finished_step + 1;
    const double started = clock_seconds();
    *run->ranks.step = step;

    StepResult result;
    profile_begin_step(loop->profile);
    const bool ok = trainer_step(&run->trainer, step, &result, err);
    profile_end_step(loop->profile);
    if (!ok) return false;
    if (result.abandoned) return true;
    /* The update ends with collectives of its own, and the watchdog times them until they are waited for. */
    if (run->ranks.world_size > 1 && !ranks_wait(&run->ranks, err)) return false;

    loop->finished_step = step;
    run->trainer.state.unwatched = run_watch_is_due(run, step);
    run_record_step(run, step, &result, clock_seconds() - started);
    if (run->trainer.state.skips_in_row >= run->options.max_skips) return fail_as_diverged(loop, err);
    return true;
}

/* Between steps the ranks decide together whether to stop, and if not, whether to start a save. */
static bool decide_and_save(Loop *loop, Error *err) {
    Run *run = loop->run;
    Decision *decision = &loop->decision;
    const int64_t step = loop->finished_step;
    bool save_is_needed;
    if (!saver_poll(&loop->saver, &save_is_needed, err)) return false;
    *decision = (Decision){.save = save_is_needed || save_schedule_includes(&run->options, step),
                           .stop = step == run->last_step || run->folder.displaced};
    control_expect_save_to_take(saver_seconds_needed(&loop->saver));
    if (!control_decide(&run->ranks, run->options.ckpt_time, decision, err)) return false;

    /* Weights that give no finite loss are not worth a checkpoint, nor the older one that it might replace. */
    if (decision->stop || !decision->save || run->trainer.diverging) return true;
    control_note_save_started();
    loop->cannot_save = !saver_start(&loop->saver, step, SAVE_PLANNED, err);
    return !loop->cannot_save;
}

/* Does the watching that was cut short after the step that the run resumes from. */
static bool catch_up(Loop *loop, Error *err) {
    Run *run = loop->run;
    *run->ranks.step = loop->finished_step;
    if (!run_watch(run, loop->finished_step, err)) return false;
    loop->saver.outdated = !run->trainer.state.unwatched;
    return decide_and_save(loop, err);
}

static bool train_until_stop(Loop *loop, Error *err) {
    Run *run = loop->run;
    if (run->first_step == 0 && run->options.ckpt_initial && !saver_write_initial(&loop->saver, err)) return false;
    if (run->trainer.state.unwatched && !catch_up(loop, err)) return false;
    control_enforce_deadline();
    while (!loop->decision.stop) {
        const double started = clock_seconds();
        const int64_t step = loop->finished_step + 1;
        if (!take_step(loop, err)) return false;
        if (loop->finished_step != step) return true;
        if (run_watch_is_due(run, step) && !saver_finish_ranks_part(&loop->saver, err)) return false;
        if (!run_watch(run, step, err)) return false;
        control_note_step(clock_seconds() - started);
        if (!decide_and_save(loop, err)) return false;
    }
    return true;
}

static bool save_finished_steps(Loop *loop, bool ok, Error *err) {
    Run *run = loop->run;
    const int64_t step = loop->finished_step;
    if (step < 0) return true;
    const bool at_last_step = step == run->last_step;
    if (run->trainer.diverging && loop->diverged) return true;
    if (run->trainer.diverging && at_last_step) {
        run->ranks.failed_together = true;
        return fail(err, "the run ends at step %lld with a loss or gradient that is not finite, so it was not saved",
                    (long long)step);
    }
    const bool ends_as_asked = ok && (at_last_step || loop->decision.out_of_time);
    SaveKind kind = SAVE_SUDDEN;
    if (ends_as_asked || save_schedule_includes(&run->options, step)) kind = SAVE_PLANNED;
    if (run->trainer.diverging || loop->diverged) kind = SAVE_DOUBTFUL;
    return saver_secure(&loop->saver, step, kind, err);
}

/* Saves after a failure too. Then `err` keeps the first cause. */
static bool save_at_end(Loop *loop, bool ok, Error *err) {
    if (ok) return save_finished_steps(loop, ok, err);
    Ranks *ranks = &loop->run->ranks;
    const bool others_would_not_answer = ranks->world_size > 1 && !ranks->failed_together;
    if (loop->cannot_save || others_would_not_answer) return false;

    ranks->failed_together = false;
    Error save_error;
    if (save_finished_steps(loop, ok, &save_error)) {
        ranks->failed_together = true;
        return false;
    }
    return fail_more(err, ". Saving then failed too: %s", save_error.message);
}

static void show_profile(const Loop *loop) {
    if (!loop->run->options.json) {
        profile_print(loop->profile);
        return;
    }
    Json *line = metrics_line(loop->finished_step);
    profile_put(loop->profile, line);
    json_print(line);
}

/* The newest checkpoint that is still on disk, or "". */
static Path newest_checkpoint(const Loop *loop) {
    const Run *run = loop->run;
    const int64_t step = loop->saver.saved_step;
    if (held_folder_owns(&run->folder, step)) return run_folder_checkpoint(run->folder.name.text, step);
    if (run->resumed && path_exists(run->resumed->path.text)) return run->resumed->path;
    return (Path){.text = ""};
}

static Path how_to_resume(const Run *run) {
    if (file_is_at(&run->folder.lock, run->options.ckpt)) return path_of("the same command resumes");
    return path_of("the same command with --ckpt %s resumes", path_for_shell(run->folder.name.text).text);
}

static bool is_complete(const Loop *loop) {
    return loop->finished_step == loop->run->options.schedule.steps - 1 && !loop->run->watch_was_cut;
}

/* What stopped the run from outside before it had done what was asked, or NULL. */
static const char *cause_of_pause(const Loop *loop) {
    if (is_complete(loop)) return NULL;
    if (loop->decision.signal) return loop->decision.signal;
    return loop->decision.out_of_time ? "--max-time" : NULL;
}

/* Rank 0 says how a run that is safely saved has ended. It fails if something that was asked for is missing, but a
   pause keeps its status, so that a scheduler still requeues it. */
static bool report_end(const Loop *loop, Error *err) {
    const Run *run = loop->run;
    const long long step = loop->finished_step;
    const char *pause = cause_of_pause(loop);
    if (run->folder.displaced)
        return fail(err, "something else has taken the place of %s, so this run was saved as %s; %s", run->options.ckpt,
                    newest_checkpoint(loop).text, how_to_resume(run).text);
    if (is_complete(loop)) {
        note("finished in %s: %s", label_duration(clock_seconds() - run->started).text, newest_checkpoint(loop).text);
    } else if (step < 0) {
        note("paused by %s before step 0 had finished; %s", pause, how_to_resume(run).text);
    } else {
        note("paused by %s after step %lld; %s", pause ? pause : "--stop-after", step, how_to_resume(run).text);
    }
    if (pause || !run->has_trouble) return true;
    return fail(err, "training was not affected, and is saved as %s, but %s", newest_checkpoint(loop).text,
                run->trouble.message);
}

static bool conclude(Loop *loop, bool ok, int *status, Error *err) {
    Run *run = loop->run;
    const bool speaks = run->ranks.rank == 0;
    if (speaks) run_flush_metrics(run);
    if (!ok) {
        saver_wind_up(&loop->saver);
        if (!speaks) return false;
        const Path newest = newest_checkpoint(loop);
        if (*newest.text) error_append(err, ". The last checkpoint, %s, is intact", newest.text);
        return false;
    }
    if (speaks && loop->profile && loop->finished_step >= run->first_step) show_profile(loop);
    if (cause_of_pause(loop)) {
        *status = EXIT_PAUSED;
        fflush(stdout);
        clearerr(stdout); /* The reader of standard output may be what has gone. */
    }
    return ranks_agree(&run->ranks, !speaks || report_end(loop, err), err);
}

static bool prepare(Loop *loop, Error *err) {
    Run *run = loop->run;
    if (!saver_new(&loop->saver, run, err)) return false;
    if (!run->options.profile) return true;
    loop->profile = profile_new(run->ranks.device, err);
    return loop->profile != NULL;
}

bool run_steps(Run *run, int *status, Error *err) {
    const TrainOptions *options = &run->options;
    Loop loop = {.run = run, .finished_step = run->first_step - 1, .decision = {.steps_are_slow = true}};
    run->last_step = options->schedule.steps - 1;
    if (options->stop_after) run->last_step = min64(run->last_step, loop.finished_step + options->stop_after);
    run->progress = progress_start(0);

    control_start(options->max_time != 0 ? run->started + options->max_time : 0);
    watchdog_mark_in(options->ckpt);
    run->ranks.interrupted = control_interrupted;
    run->trainer.wants_to_stop = is_signalled;
    run->trainer.stop_context = &loop;

    bool ok = ranks_agree(&run->ranks, prepare(&loop, err), err);
    if (ok) {
        ok = train_until_stop(&loop, err);
        ok = save_at_end(&loop, ok, err);
        ok = conclude(&loop, ok, status, err);
    }
    run->trainer.wants_to_stop = NULL;
    run->trainer.stop_context = NULL;
    saver_free(&loop.saver);
    profile_free(loop.profile);
    return ok;
}
