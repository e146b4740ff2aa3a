/* Watching a run: validation, tasks and samples. They only read the weights, so one that fails never ends the run. */
#include "train/run.h"

#include "base/arith.h"
#include "eval/generate.h"
#include "eval/job.h"
#include "eval/loss.h"
#include "eval/report.h"
#include "train/control.h"

#include <math.h>
#include <string.h>

static LossWindows validation_windows(const Run *run) {
    const TrainOptions *options = &run->options;
    return (LossWindows){.length = options->seq_len,
                         .stride = options->seq_len,
                         .limit = options->val_tokens,
                         .bpe = run->bpe,
                         .lm_ratio = options->lm_ratio,
                         .masks_documents = options->mask_documents,
                         .end_of_text = run->vocab.end_of_text,
                         .end_of_turn = run->vocab.end_of_turn};
}

static void record_validation(Run *run, int64_t step, const Mix *mix, const LossScore *score) {
    const double bits_per_byte = score->mean / M_LN2 / score->bytes_per_target;
    Json *line = metrics_line(step);
    json_put_real(line, "val_loss", score->mean);
    const Path kinds = loss_put_kinds(score->kinds, "val_loss", line);
    json_put_int(line, "val_tokens", score->targets);
    json_put_real(line, "val_perplexity", exp(score->mean));
    json_put_real(line, "val_accuracy", score->accuracy);
    if (run->bpe) json_put_real(line, "val_bits_per_byte", bits_per_byte);
    if (run->data.count > 1 && !mix->row_length) {
        Json *each = json_object_new_array();
        for (int i = 0; i < mix->count; i++) json_object_array_add(each, json_new_real(score->means[i]));
        json_put(line, "val_losses", each);
    }
    log_line("step %5lld  validation loss %.4f%s  perplexity %.2f  accuracy %.4f%s", (long long)step, score->mean,
             kinds.text, exp(score->mean), score->accuracy,
             run->bpe ? path_of("  bits per byte %.4f", bits_per_byte).text : "");
    run_record(run, line);
}

static bool validate(Run *run, int64_t step, Error *err) {
    Mix mix;
    if (!run_validation_mix(run, &mix, err)) return false;
    LossScore score;
    if (!loss_score(run->trainer.model, &run->ranks, &mix, validation_windows(run), NULL, &score, err)) return false;
    if (score.targets == 0) return true;
    if (isfinite(score.mean)) run->trainer.state.val_loss = score.mean;
    record_validation(run, step, &mix, &score);
    return true;
}

/* The model as it now is, for code that takes a MODEL. It owns nothing, and is not closed. */
static ModelFile live_model(const Run *run) {
    const Trainer *trainer = &run->trainer;
    return (ModelFile){.path = path_of("%s", run->options.ckpt ? run->options.ckpt : ""),
                       .config = trainer->model->config,
                       .vocab = run->vocab,
                       .generation = run->generation,
                       .padded_documents = run->state.rows_end_in_eot,
                       .masks_documents = run->options.mask_documents,
                       .scorer = trainer->scorer,
                       .decoder = trainer->decoder};
}

/* In TASK=DATA either may be a path with an = of its own. The task is the longest start that names a file, and
   otherwise what precedes the first =. Cuts `text` there, and returns the data or NULL. */
static char *split_off_data(char *text) {
    if (path_exists(text) && !path_is_folder(text)) return NULL;
    char *first = strchr(text, '=');
    for (char *equals = strrchr(text, '='); equals; equals = memrchr(text, '=', (size_t)(equals - text))) {
        *equals = '\0';
        if (equals == first || (path_exists(text) && !path_is_folder(text))) return equals + 1;
        *equals = '=';
    }
    return NULL;
}

/* A task's files are read anew each time. A pipe would be empty by then, or would block beyond the reach of signals. */
static bool refuse_pipe(const char *path, Error *err) {
    if (strcmp(path, "-") != 0 && !path_is_pipe(path)) return true;
    return fail(err, "%s can be read only once, but train reads it before each evaluation; put it in a file", path);
}

static bool open_task(Task *task, const char *name, const char *data, Error *err) {
    if (!refuse_pipe(name, err)) return false;
    if (data && !refuse_pipe(data, err)) return false;
    if (!task_open(task, name, NULL, err)) return false;
    if (task->scorer == SCORER_LOSS && !data && !task->data)
        return fail_usage(err, "loss needs its data: --eval loss=PATH");
    return true;
}

bool run_tasks_use_stride(const Run *run) {
    bool used = false;
    for (int i = 0; i < run->options.evals.count && !used; i++) {
        Path name = path_of("%s", run->options.evals.items[i]);
        const char *data = split_off_data(name.text);
        Task task = {0};
        Error ignored; /* run_check_monitors will report a task that cannot be opened. */
        used = !open_task(&task, name.text, data, &ignored) || job_uses_stride(&task);
        task_close(&task);
    }
    return used;
}

/* What a task or a sample is recorded under. */
typedef struct {
    Run *run;
    int64_t step;
} Watching;

static void record_result(void *context, Json *result) {
    const Watching *watching = context;
    json_object_object_del(result, "model");
    log_line("step %5lld  %s", (long long)watching->step, report_line(result).text);
    Json *line = metrics_line(watching->step);
    json_put(line, "eval", result);
    run_record(watching->run, line);
}

/* `given` is the value of an --eval. If `ranks` is NULL, the task only reads and checks its data. */
static Json *run_task(Watching *watching, const char *given, Ranks *ranks, Error *err) {
    const Run *run = watching->run;
    ModelFile file = live_model(run);
    Path name = path_of("%s", given);
    TaskOptions options = TASK_DEFAULTS;
    options.data = split_off_data(name.text);
    options.limit = run->options.eval_limit;
    options.stride = min64(run->options.eval_stride, file.config.context);

    Task task = {0};
    bool ok = open_task(&task, name.text, options.data, err);
    if (ranks) ok = ranks_agree(ranks, ok, err);
    /* The check before the first step gives any warnings about the task, so they are not repeated. */
    Job job = {.task = &task,
               .file = &file,
               .ranks = ranks,
               .options = &options,
               .has_warned = ranks != NULL,
               .on_member = record_result,
               .context = watching};
    Json *result = ok ? job_run(&job, err) : NULL;
    task_close(&task);
    return result;
}

static bool evaluate(Run *run, int64_t step, const char *given, Error *err) {
    Watching watching = {.run = run, .step = step};
    Json *result = run_task(&watching, given, &run->ranks, err);
    if (result) record_result(&watching, result);
    return result != NULL;
}

/* It is called after each token, and so is also where sampling is interrupted. */
static bool record_sample(void *context, const Sample *sample, Error *err) {
    const Watching *sampling = context;
    if (!ranks_keep_working(&sampling->run->ranks, err)) return false;
    if (!sample->ended_by) return true;
    Json *line = metrics_line(sampling->step);
    Json *prompt = json_new_span(sample->prompt);
    Json *text = json_new_span(sample->text);
    json_put(line, "prompt", prompt);
    json_put(line, "sample", text);
    log_line("step %5lld  %s %s", (long long)sampling->step, json_line(prompt), json_line(text));
    run_record(sampling->run, line);
    return true;
}

/* The random numbers are the same for every prompt and at every step, so that only the model changes. With 0 `samples`
   it only checks the prompts. */
static bool continue_prompts(Run *run, int64_t step, int64_t samples, Error *err) {
    const TrainOptions *options = &run->options;
    const GenerateOptions wanted = {
        .tokens = options->sample_tokens,
        .samples = samples,
        .batch = 1,
        .rules = {.temperature = options->sample_temperature, .top_k = options->sample_top_k, .top_p = 1},
        .seed = options->init_rules.seed,
        .chat = run->sources.conversations.count > 0};
    ModelFile file = live_model(run);
    Watching sampling = {.run = run, .step = step};
    for (int i = 0; i < options->prompts.count; i++) {
        const Span prompt = span_of(options->prompts.items[i]);
        if (!generate(&file, run->ranks.device, &prompt, 1, &wanted, record_sample, &sampling, err)) return false;
    }
    return true;
}

/* Rank 0 samples. The others wait, and can call it off. */
static bool sample(Run *run, int64_t step, Error *err) {
    const bool ok = run->ranks.rank != 0 || continue_prompts(run, step, run->options.samples, err);
    return ranks_end_work(&run->ranks, ok, err);
}

bool run_is_due(const Run *run, int64_t step, int64_t every) {
    if (every == 0) return false;
    return (step + 1) % every == 0 || step + 1 == run->options.schedule.steps;
}

static bool validation_is_due(const Run *run, int64_t step) { return run_is_due(run, step, run->options.val_every); }

static bool task_is_due(const Run *run, int64_t step, int task) {
    return !run->task_is_left_out[task] && run_is_due(run, step, run->options.eval_every);
}

static bool sampling_is_due(const Run *run, int64_t step) {
    return run->options.prompts.count && !run->prompts_are_left_out && run_is_due(run, step, run->options.sample_every);
}

bool run_watch_is_due(const Run *run, int64_t step) {
    bool due = validation_is_due(run, step) || sampling_is_due(run, step);
    for (int i = 0; i < run->options.evals.count; i++) due = due || task_is_due(run, step, i);
    return due;
}

/* Something that watches has failed on all ranks with `cause`. Either it was interrupted, or the run is to go on
   without it. This fails only if the ranks can no longer talk. */
static bool carry_on_without(Run *run, const char *what, int64_t step, Error *cause, Error *err) {
    run->trainer.state.unwatched = true;
    run->ranks.failed_together = false;
    double interrupted = control_interrupted();
    if (!ranks_all_reduce(&run->ranks, &interrupted, 1, err)) return false;
    run->watch_was_cut = interrupted != 0;
    if (run->watch_was_cut) return true;
    error_prepend(cause, "%s after step %lld failed: ", what, (long long)step);
    run_note_trouble(run, cause);
    return true;
}

static bool watch(Run *run, int64_t step, Error *err) {
    const TextList *tasks = &run->options.evals;
    Error cause;
    if (validation_is_due(run, step)) {
        run->lacks_validation = !validate(run, step, &cause);
        if (run->lacks_validation && !carry_on_without(run, "the validation", step, &cause, err)) return false;
    }
    for (int i = 0; i < tasks->count && !run->watch_was_cut; i++) {
        if (!task_is_due(run, step, i) || evaluate(run, step, tasks->items[i], &cause)) continue;
        if (!carry_on_without(run, path_of("--eval %s", tasks->items[i]).text, step, &cause, err)) return false;
    }
    if (!run->watch_was_cut && sampling_is_due(run, step) && !sample(run, step, &cause))
        return carry_on_without(run, "sampling", step, &cause, err);
    return true;
}

bool run_watch(Run *run, int64_t step, Error *err) {
    Zero *zero = &run->trainer.optimizer.zero;
    run->trainer.state.unwatched = false;
    if (!run_watch_is_due(run, step)) return true;
    const bool ok = zero_begin_uneven_passes(zero, err) && watch(run, step, err);
    zero_end_uneven_passes(zero);
    return ok;
}

/* For a check that has failed on all ranks, where that is no reason to refuse the run. */
static bool warn_and_go_on(Run *run, const char *consequence, const Error *cause) {
    run->ranks.failed_together = false;
    warning("%s: %s", consequence, cause->message);
    return true;
}

static bool check_validation(Run *run, Error *err) {
    Mix mix;
    bool ok = run_validation_mix(run, &mix, err);
    for (int i = 0; ok && i < run->data.count; i++)
        chat_rows_warn_of_losses(&run->chats[SPLIT_VAL][i],
                                 path_of("%s, in its validation split", run->options.shards.items[i]).text);
    if (ok) ok = ranks_agree(&run->ranks, loss_check_data(&mix, validation_windows(run), err), err);
    if (ok) return true;
    if (run->resumed && !run->leaves_parent)
        return warn_and_go_on(run, "the run resumes, but its validations will fail", err);
    return fail_at(err, "validation (which --val-every 0 turns off): ");
}

static bool had_task_before(const Run *run, const char *given) {
    const Json *before = run->resumed ? json_get(run->resumed->training, "eval", json_type_array) : NULL;
    for (size_t i = 0; before && i < json_object_array_length(before); i++) {
        const char *text = json_object_get_string(json_object_array_get_idx(before, i));
        if (text && strcmp(text, given) == 0) return true;
    }
    return false;
}

static bool check_task(Run *run, int index, Error *err) {
    const char *given = run->options.evals.items[index];
    Json *result = run_task(&(Watching){.run = run}, given, NULL, err);
    const bool ok = result != NULL;
    json_free(result);
    if (ranks_agree(&run->ranks, ok, err)) return true;
    if (!sources_set(&run->sources, "eval")) {
        const char *whose = sources_follow_parent(&run->sources) ? "parent" : "preset";
        run->task_is_left_out[index] = true;
        return warn_and_go_on(run, path_of("leaving out the %s's task %s", whose, given).text, err);
    }
    if (had_task_before(run, given))
        return warn_and_go_on(run, path_of("the run resumes, but --eval %s will fail", given).text, err);
    return fail_at(err, "--eval %s (which --eval-every 0 turns off): ", given);
}

static bool check_prompts(Run *run, Error *err) {
    if (ranks_agree(&run->ranks, continue_prompts(run, 0, 0, err), err)) return true;
    if (sources_set(&run->sources, "prompt")) return fail_at(err, "--prompt (which --sample-every 0 turns off): ");
    run->prompts_are_left_out = true;
    return warn_and_go_on(run, "leaving out the preset's prompts", err);
}

bool run_check_monitors(Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    if (options->val_every && !check_validation(run, err)) return false;
    for (int i = 0; options->eval_every && i < options->evals.count; i++) {
        if (!check_task(run, i, err)) return false;
    }
    if (options->sample_every && options->prompts.count) return check_prompts(run, err);
    return true;
}
