/* The training loop: step, log, validate, save, and stop when told to. */
#include "train/run.h"

#include "base/arith.h"
#include "base/progress.h"
#include "ckpt/run_folder.h"
#include "eval/loss.h"
#include "train/control.h"
#include "train/metrics.h"

#include <math.h>

typedef struct {
    Run *run;
    Control control;
    Progress progress;
    int64_t saved_step; /* -1 before the run's first checkpoint */
} Loop;

/* Whether the step completes a multiple of `every` steps. */
static bool due(int64_t step, int64_t every) { return every && (step + 1) % every == 0; }

static bool take_step(Loop *loop, int64_t step, bool last, Error *err) {
    Run *run = loop->run;
    const TrainOptions *options = &run->options;
    const double started = clock_seconds();
    StepResult result;
    if (!trainer_step(&run->trainer, step, &result, err)) return false;
    if (!isfinite(result.loss) || !isfinite(result.grad_norm)) {
        return fail(err, "the run diverged at step %lld (loss %g, gradient norm %g); try a lower --lr", (long long)step,
                    result.loss, result.grad_norm);
    }
    const double rate = (double)options->batch_tokens / (clock_seconds() - started);
    const double done = (double)(step + 1 - run->first_step) / (double)(options->schedule.steps - run->first_step);
    const double peak = run->device->peak_flops, mfu = peak ? rate * trainer_flops_per_token(&run->trainer) / peak : 0;
    if (options->log_every && (step == run->first_step || last || due(step, options->log_every))) {
        log_line("step %5lld  loss %7.4f  lr %.2e  grad norm %6.3f  %s tokens/s%s  %s left", (long long)step,
                 result.loss, result.lr, result.grad_norm, label_count(llround(rate)).text,
                 peak ? path_of("  MFU %.1f%%", 100 * mfu).text : "",
                 label_duration(progress_seconds_left(&loop->progress, done)).text);
    }
    progress_update(&loop->progress, done, "step %lld, loss %.4f", (long long)step, result.loss);

    Json *line = metrics_line(step);
    json_put_real(line, "loss", result.loss);
    json_put_real(line, "lr", result.lr);
    json_put_real(line, "grad_norm", result.grad_norm);
    json_put_real(line, "tokens_per_s", round(rate * 100) / 100);
    if (peak) json_put_real(line, "mfu", mfu);
    json_put_int(line, "tokens", (step + 1) * options->batch_tokens);
    return metrics_write(&run->metrics, line, options->json, err);
}

static bool validate(Run *run, int64_t step, Error *err) {
    const TrainOptions *options = &run->options;
    const Mix mix = dataset_mix(&run->data, SPLIT_VAL);
    LossScore score;
    if (!loss_score(run->trainer.model, &mix, (LossWindows){options->seq_len, options->seq_len, options->val_tokens},
                    NULL, &score, err))
        return false;
    if (!score.targets) return true;
    log_line("step %5lld  validation loss %.4f", (long long)step, score.mean);
    Json *line = metrics_line(step);
    json_put_real(line, "val_loss", score.mean);
    json_put_int(line, "val_tokens", score.targets);
    if (mix.count > 1) {
        Json *each = json_object_new_array();
        for (int i = 0; i < mix.count; i++) json_object_array_add(each, json_new_real(score.means[i]));
        json_put(line, "val_losses", each);
    }
    return metrics_write(&run->metrics, line, options->json, err);
}

static bool save(Loop *loop, int64_t step, Error *err) {
    const double started = clock_seconds();
    if (!run_save(loop->run, step, err)) return false;
    control_note_save(&loop->control, clock_seconds() - started);
    loop->saved_step = step;
    log_line("step %5lld  saved %s", (long long)step, run_folder_checkpoint(loop->run->options.ckpt, step).text);
    return true;
}

bool run_steps(Run *run, bool *paused, Error *err) {
    const TrainOptions *options = &run->options;
    const int64_t steps = options->schedule.steps;
    const int64_t end = options->stop_after ? min64(steps, run->first_step + options->stop_after) : steps;
    Loop loop = {run, control_start(run->started, options->max_time), progress_start(0), run->first_step - 1};
    const char *reason = NULL;
    bool ok = true;
    for (int64_t step = run->first_step; ok && !reason && step < end; step++) {
        const double started = clock_seconds();
        const bool validates = options->val_every && (due(step, options->val_every) || step == steps - 1);
        ok = take_step(&loop, step, step == end - 1, err) && (!validates || validate(run, step, err));
        control_note_step(&loop.control, clock_seconds() - started);
        reason = control_pause_reason(&loop.control);
        if (reason || step == end - 1 || due(step, options->ckpt_every) || control_save_due(&loop.control))
            ok = ok && save(&loop, step, err);
    }
    const Path newest = run_folder_checkpoint(options->ckpt, loop.saved_step);
    if (!ok) return loop.saved_step >= 0 && fail_more(err, ". The last checkpoint, %s, is intact", newest.text);
    if (loop.saved_step == steps - 1)
        return note("finished in %s: %s", label_duration(clock_seconds() - run->started).text, newest.text), true;
    *paused = reason != NULL;
    note("paused by %s after step %lld; the same command resumes", reason ? reason : "--stop-after",
         (long long)loop.saved_step);
    return true;
}
