/* evaluate: score models on tasks. */
#include "base/progress.h"
#include "base/tool.h"
#include "eval/task.h"
#include "model/device.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    TextList tasks;
    const char *method;
    TaskOptions task;
    DeviceOptions device;
    RankOptions ranks;
    bool json, quiet;
} Options;

static const Option OPTIONS[] = {
    OPTION_GROUP("Options"),
    OPTION(Options, LIST, tasks, "task", "NAME[,NAME]", "loss or hellaswag"),
    OPTION(Options, TEXT, task.data, "data", "PATH", "the task's data; for loss, shards, a token stream or text"),
    OPTION(Options, TEXT, method, "method", "NAME", "insist on a scoring method: nanogpt, for hellaswag"),
    OPTION(Options, COUNT, task.limit, "limit", "N", "score only the first N items; for loss, tokens", .min = 1),
    OPTION(Options, COUNT, task.stride, "stride", "N", "loss: tokens from one window to the next (the context)",
           .min = 1),
    OPTION(Options, FLAG, task.per_item, "per-item", NULL, "hellaswag: first print a JSON line for each item"),
    OPTIONS_DEVICE(Options),
    OPTIONS_RANKS(Options),
    OPTION(Options, FLAG, json, "json", NULL, "print an object for each task and model"),
    OPTION_QUIET(Options),
    {0},
};

typedef struct {
    const Task *items[TEXT_LIST_MAX];
    int count;
} TaskList;

static bool find_tasks(const Options *opt, TaskList *tasks, Error *err) {
    for (int i = 0; i < opt->tasks.count; i++) {
        Path names = path_of("%s", opt->tasks.items[i]);
        for (char *rest = names.text; rest; tasks->count++) {
            if (tasks->count == TEXT_LIST_MAX) return fail_usage(err, "--task names over %d tasks", TEXT_LIST_MAX);
            tasks->items[tasks->count] = task_find(strsep(&rest, ","), opt->method, err);
            if (!tasks->items[tasks->count]) return false;
        }
    }
    if (tasks->count > 1 && opt->task.data)
        return fail_usage(err, "--data is one task's data; run the tasks one at a time");
    return tasks->count || fail_usage(err, "name a task with --task");
}

static bool evaluate(const Options *opt, const TaskList *tasks, const char *model, Ranks *ranks, Error *err) {
    TaskJob job = {model_file_open(model, err), ranks, &opt->task};
    bool ok = ranks_agree(ranks, job.file != NULL, err);
    for (int i = 0; ok && i < tasks->count; i++) {
        Json *result = task_run(tasks->items[i], &job, err);
        ok = result != NULL;
        progress_clear();
        if (ok && !ranks->rank && !opt->json)
            printf("%s  %s\n", job.file->path.text, task_describe(result).text), fflush(stdout);
        (ok && !ranks->rank && opt->json ? json_print : json_free)(result);
    }
    model_file_close(job.file);
    return ok;
}

static bool run(const void *options, Invocation *call, Error *err) {
    const Options *opt = options;
    TaskList tasks = {0};
    if (!find_tasks(opt, &tasks, err)) return false;
    if (!call->count) return fail_usage(err, "name a MODEL: a checkpoint, a run folder or a Hugging Face folder");
    Ranks ranks;
    const char *data = opt->task.data;
    bool ok = ranks_start(
        &ranks, &(RankRequest){&opt->ranks, &opt->device, ".", .pipe = data && path_is_pipe(data) ? data : NULL}, err);
    for (int i = 0; ok && ranks.device && i < call->count; i++) ok = evaluate(opt, &tasks, call->words[i], &ranks, err);
    ok = ranks_leave(&ranks, ok, err);
    call->status = ranks.status;
    ranks_finish(&ranks);
    return ok;
}

int main(int argc, char **argv) {
    static const Tool tool = {
        .name = "evaluate",
        .usage = "--task NAME[,NAME] [OPTION...] MODEL...",
        .summary = "Score models: checkpoints, run folders or Hugging Face GPT-2 folders.",
        .examples = "  evaluate --task hellaswag out/step_999.bin\n"
                    "  evaluate --task loss --data notes.txt --json out/\n",
        .see_also = "train(1), sample(1)",
        .options = OPTIONS,
        .run = run,
    };
    return tool_main(&tool, &(Options){0}, argc, argv);
}
