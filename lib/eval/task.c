#include "eval/task.h"

#include "base/arith.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const Task *const TASKS[] = {&LOSS_TASK, &HELLASWAG_TASK};

const Task *task_find(const char *name, const char *method, Error *err) {
    for (int i = 0; i < COUNT_OF(TASKS); i++) {
        if (strcmp(name, TASKS[i]->name) != 0) continue;
        if (!method || strcmp(method, TASKS[i]->method) == 0) return TASKS[i];
        return fail_usage(err, "the method of %s is %s, not '%s'", name, TASKS[i]->method, method), NULL;
    }
    fail_usage(err, "there is no task '%s'; the tasks are", name);
    for (int i = 0; i < COUNT_OF(TASKS); i++) fail_more(err, "%s %s", i ? "," : "", TASKS[i]->name);
    return NULL;
}

Json *task_run(const Task *task, const TaskJob *job, Error *err) {
    Json *result = json_object_new_object();
    json_put_text(result, "task", task->name);
    json_put_text(result, "method", task->method);
    json_put_text(result, "model", job->file->path.text);
    if (task->run(job, result, err)) return result;
    json_free(result);
    return NULL;
}

Path task_describe(const Json *result) {
    static const char *const scores[] = {"acc", "acc_norm", "loss", "perplexity"};
    int64_t items = 0, truncated;
    json_get_int(result, "items", 0, INT64_MAX, &items);
    Path line = path_of("%s", json_get_text(result, "task"));
    for (int i = 0; i < COUNT_OF(scores); i++) {
        double value;
        if (!json_object_object_get_ex(result, scores[i], NULL)) continue;
        line = json_get_real(result, scores[i], &value) ? path_of("%s  %s %.4f", line.text, scores[i], value)
                                                        : path_of("%s  %s not finite", line.text, scores[i]);
        if (json_get_real(result, path_of("%s_stderr", scores[i]).text, &value))
            line = path_of("%s +- %.4f", line.text, value);
    }
    line = path_of("%s  (%s", line.text, label_counted(items, "item").text);
    if (json_get_int(result, "truncated", 1, INT64_MAX, &truncated))
        line = path_of("%s, %s cut to the context", line.text, label_count(truncated).text);
    return path_of("%s, method %s, data %s)", line.text, json_get_text(result, "method"),
                   json_get_text(result, "data_checksum"));
}

static Path data_folder(void) {
    const char *named = getenv("LMPIPE_DATA"), *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (named && *named) return path_of("%s", named);
    return cache && *cache ? path_join(cache, "lmpipe") : path_of("%s/.cache/lmpipe", home ? home : "");
}

bool task_fetched_file(const char *name, const char *file, Path *path, Error *err) {
    *path = path_join(data_folder().text, file);
    if (path_exists(path->text)) return true;
    Path script = path_beside_program("../../pipelines/fetch.sh");
    const char *quote = strchr(script.text, ' ') ? "'" : "";
    return fail(err, "the data for %s is not at %s. Name its file, or fetch it with:\n    %s%s%s %s", name, path->text,
                quote, path_exists(script.text) ? script.text : "pipelines/fetch.sh", quote, name);
}
