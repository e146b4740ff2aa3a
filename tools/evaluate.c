/* evaluate: score models on tasks. */
#include "base/arith.h"
#include "base/tool.h"
#include "ckpt/generation.h"
#include "eval/job.h"
#include "eval/model_queue.h"
#include "eval/report.h"

#include <stdlib.h>

typedef struct {
    TextList tasks;
    const char *method, *chat_template;
    TaskOptions task;
    DeviceOptions device;
    RankOptions ranks;
    bool table, json, quiet;
} Options;

static const Option OPTIONS[] = {
    OPTION_GROUP("Options"),
    OPTION(Options, LIST, tasks, "task", "NAME[,NAME]", "a name, NAME:METHOD or a task file; list shows the names"),
    OPTION(Options, TEXT, task.data, "data", "PATH", "one task's data, or a folder that holds every task's"),
    OPTION(Options, TEXT, method, "method", "NAME", "whose way of scoring to follow, such as harness"),
    OPTION(Options, COUNT, task.limit, "limit", "N", "score only the first N items, or N tokens of a text", .min = 1),
    OPTION(Options, COUNT, task.stride, "stride", "N",
           "tokens from one window of a text to the next (default: context)", .min = 1),
    OPTION(Options, COUNT, task.shots, "shots", "N", "solved examples before each item (default: the task's own)",
           .max = MAX_SHOTS),
    OPTION(Options, COUNT, task.seeds, "seeds", "N", "sets of examples that a few-shot task tries (default: 5)",
           .min = 1, .max = 1000),
    OPTION(Options, COUNT, task.seed, "seed", "N", "decides which examples and tokens are drawn (default: 0)"),
    OPTION(Options, FLAG, task.chat, "chat", NULL, "put each item as a question, in the model's chat template"),
    OPTION(Options, TEXT, chat_template, "chat-template", "NAME", "the same, in this template; list shows the names"),
    OPTION(Options, FLAG, task.per_item, "per-item", NULL, "before a result, print a JSON line for each item"),
    OPTIONS_DEVICE(Options),
    OPTIONS_RANKS(Options),
    OPTION(Options, FLAG, table, "table", NULL, "print one table at the end, with a column for each model"),
    OPTION(Options, FLAG, json, "json", NULL, "print an object for each task and model"),
    OPTION_QUIET(Options),
    {0},
};

typedef struct {
    const Options *opt;
    const Settings *given;
    Task tasks[TEXT_LIST_MAX];
    int task_count;
    Ranks ranks;
    Json *results;                     /* An array, model by model, with the members of each group before the group. */
    const Json *latest[TEXT_LIST_MAX]; /* Each task's result for the model before this one, or NULL. */
    Vocab last_vocab;                  /* That of the model before this one. */
} Evaluation;

static bool open_task(Evaluation *eval, Span name, Error *err) {
    if (eval->task_count == TEXT_LIST_MAX) return fail_usage(err, "--task names over %d tasks", TEXT_LIST_MAX);
    Task *task = &eval->tasks[eval->task_count++];
    return task_open(task, path_of("%.*s", (int)name.size, name.start).text, eval->opt->method, err);
}

/* Commas divide the names, unless the whole is the path of a task file. */
static bool open_named_tasks(Evaluation *eval, const char *names, Error *err) {
    if (path_exists(names)) return open_task(eval, span_of(names), err);
    Path copy = path_of("%s", names);
    for (char *rest = copy.text; rest;) {
        const Span name = span_trim(span_of(strsep(&rest, ",")));
        if (name.size && !open_task(eval, name, err)) return false;
    }
    return true;
}

static bool open_tasks(Evaluation *eval, Error *err) {
    const Options *opt = eval->opt;
    for (int i = 0; i < opt->tasks.count; i++) {
        if (!open_named_tasks(eval, opt->tasks.items[i], err)) return false;
    }
    if (!eval->task_count) return fail_usage(err, "name a task with --task; --task list shows them");
    if (eval->task_count > 1 && opt->task.data && !path_is_folder(opt->task.data))
        return fail_usage(err, "--data is one task's data; run the tasks one at a time, or name their folder");
    return true;
}

static void warn_of_idle_options(const Evaluation *eval) {
    const bool on_gpu = eval->ranks.kind == DEVICE_CUDA;
    bool uses_method = false;
    bool may_tokenize_corpus = false;
    settings_warn_of_repeats(eval->given);
    for (int i = 0; i < eval->task_count; i++) {
        job_warn_of_idle_options(&eval->tasks[i], &eval->opt->task, eval->given);
        if (!eval->tasks[i].named_with_method) uses_method = true;
        if (eval->tasks[i].scorer == SCORER_LOSS) may_tokenize_corpus = true;
    }
    const NoEffect rules[] = {
        {.options = "method", .when = !uses_method, .reason = "when every task is named as NAME:METHOD"},
        {.options = "rank-timeout", .when = eval->ranks.world_size == 1, .reason = "with one rank"},
        {.options = "threads", .when = on_gpu && !may_tokenize_corpus, .reason = "on a GPU"},
        {.options = "gpus", .when = !on_gpu, .reason = "on the CPU"},
    };
    settings_warn_of_no_effect(eval->given, rules, COUNT_OF(rules));
}

static Job job_of(const Evaluation *eval, int task, ModelFile *file) {
    return (Job){
        .task = &eval->tasks[task], .file = file, .options = &eval->opt->task, .threads = eval->opt->device.threads};
}

/* A missing file is better found now than after an hour of the task before it. Any warnings can wait. */
static bool check_later_tasks(const Evaluation *eval, ModelFile *file, Error *err) {
    for (int i = 1; i < eval->task_count; i++) {
        Job check = job_of(eval, i, file);
        check.has_warned = true;
        Json *result = job_run(&check, err);
        if (!result) return false;
        json_free(result);
    }
    return true;
}

static void print_result(const Options *opt, Json *result) {
    if (opt->json) {
        puts(json_line(result));
    } else if (!opt->table) {
        printf("%s  %s\n", json_get_text(result, "model"), report_line(result).text);
    }
    fflush(stdout);
}

static void take_result(void *context, Json *result) {
    Evaluation *eval = context;
    json_object_array_add(eval->results, result);
    if (eval->ranks.rank == 0) print_result(eval->opt, result);
}

static bool evaluate_task(Evaluation *eval, int task, ModelFile *file, Error *err) {
    const Json *earlier = eval->latest[task];
    Job job = job_of(eval, task, file);
    job.ranks = &eval->ranks;
    job.on_member = take_result;
    job.context = eval;
    job.has_warned = earlier != NULL;
    const bool has_same_ids =
        vocab_equal(&eval->last_vocab, &file->vocab) && vocab_same_template(&eval->last_vocab, &file->vocab);
    if (earlier && has_same_ids) job.earlier = earlier;
    Json *result = job_run(&job, err);
    if (!result) return false;

    const NoEffect rules[] = {
        {.options = "stride", .when = job.has_own_rows, .reason = "on packed or padded rows"},
        {.options = "chat chat-template",
         .when = job.task->scorer == SCORER_LOSS && !job.has_conversations,
         .reason = "on loss, unless its data is a file of conversations"},
    };
    settings_warn_of_no_effect(eval->given, rules, COUNT_OF(rules));
    eval->latest[task] = result;
    take_result(eval, result);
    return true;
}

static bool evaluate_model(Evaluation *eval, ModelFile *file, Error *err) {
    const Options *opt = eval->opt;
    const bool has_template = !opt->task.chat || generation_choose_template(file, opt->chat_template, err);
    if (!ranks_agree(&eval->ranks, has_template && check_later_tasks(eval, file, err), err)) return false;
    for (int task = 0; task < eval->task_count; task++) {
        if (!evaluate_task(eval, task, file, err)) return false;
    }
    vocab_free(&eval->last_vocab);
    return vocab_copy(&eval->last_vocab, &file->vocab, err);
}

static bool evaluate_models(Evaluation *eval, const Invocation *call, Error *err) {
    ModelQueue models = {.paths = call->words, .count = call->count};
    bool ok = true;
    warn_of_idle_options(eval);
    for (int i = 0; ok && i < call->count; i++) {
        ModelFile *file = model_queue_next(&models, &eval->ranks, err);
        ok = file && evaluate_model(eval, file, err);
        model_file_close(file);
    }
    model_queue_free(&models);
    if (ok && eval->opt->table && eval->ranks.rank == 0) report_table(eval->results, call->count);
    return ok;
}

static bool evaluate_on_ranks(Evaluation *eval, Invocation *call, Error *err) {
    const Options *opt = eval->opt;
    const char *data = opt->task.data;
    const RankRequest request = {.options = &opt->ranks,
                                 .device = &opt->device,
                                 .pipe = data && path_is_pipe(data) ? data : NULL,
                                 .models = call->words,
                                 .model_count = call->count};
    if (!call->count) return fail_usage(err, "name a MODEL: " MODEL_KINDS);
    if (request.pipe && call->count > 1)
        return fail_usage(err, "--data %s is a pipe, which only one model could read; save it to a file", data);
    bool ok = ranks_start(&eval->ranks, &request, err);
    if (ok && eval->ranks.device) ok = evaluate_models(eval, call, err);
    ok = ranks_leave(&eval->ranks, ok, err);
    call->status = eval->ranks.status;
    ranks_finish(&eval->ranks);
    return ok;
}

static void list_tasks(const Invocation *call) {
    for (int i = 0; i < call->given->count; i++) {
        const char *name = call->given->items[i].option->name;
        if (strcmp(name, "task") != 0 && strcmp(name, "quiet") != 0)
            warning("--%s has no effect with --task list", name);
    }
    if (call->count) warning("--task list scores no model");
    tasks_print();
}

static bool run(const void *options, Invocation *call, Error *err) {
    Options resolved = *(const Options *)options;
    if (resolved.chat_template) resolved.task.chat = true;
    const Options *opt = &resolved;
    if (chat_templates_list(opt->chat_template)) return true;
    if (opt->tasks.count == 1 && strcmp(opt->tasks.items[0], "list") == 0) {
        list_tasks(call);
        return true;
    }
    if (opt->table && opt->json) return fail_usage(err, "give --table or --json, not both");
    Evaluation *eval = memory_new(1, sizeof *eval, err); /* Its tasks are too large for the stack. */
    if (!eval) return false;
    eval->opt = opt;
    eval->given = call->given;
    eval->results = json_object_new_array();
    const bool ok = open_tasks(eval, err) && evaluate_on_ranks(eval, call, err);
    for (int i = 0; i < eval->task_count; i++) task_close(&eval->tasks[i]);
    json_free(eval->results);
    vocab_free(&eval->last_vocab);
    free(eval);
    return ok;
}

int main(int argc, char **argv) {
    static const Tool tool = {
        .name = "evaluate",
        .usage = "--task NAME[,NAME] [OPTION...] MODEL...",
        .summary = "Score models: checkpoints, run folders, Hugging Face folders or llm.c files.",
        .examples = "  evaluate --task hellaswag out/step_999.bin\n"
                    "  evaluate --task hellaswag,lambada,piqa --method harness --table out/ gpt2/\n"
                    "  evaluate --task core --limit 500 out/\n"
                    "  evaluate --task loss --data notes.txt --json out/\n",
        .see_also = "train(1), sample(1), lmpipe-task(5)",
        .options = OPTIONS,
        .has_ranks = true,
        .run = run,
    };
    return tool_main(&tool, &(Options){.task = TASK_DEFAULTS}, argc, argv);
}
