/* Evaluation tasks: what `evaluate --task` can name. */
#pragma once

#include "ckpt/model_file.h"
#include "dist/ranks.h"

typedef struct {
    const char *data; /* NULL: the task's usual place */
    int64_t limit;    /* 0: every item */
    int64_t stride;   /* 0: the context */
    bool per_item;    /* print a JSON line for each item */
} TaskOptions;

typedef struct {
    ModelFile *file;
    Ranks *ranks; /* NULL: only read the data, to see that it is there */
    const TaskOptions *options;
} TaskJob;

typedef struct {
    const char *name, *method;

    /* Adds `items`, `data`, `data_checksum` and the scores to `result`. */
    bool (*run)(const TaskJob *job, Json *result, Error *err);
} Task;

extern const Task LOSS_TASK, HELLASWAG_TASK;

/* `method` may be NULL. */
const Task *task_find(const char *name, const char *method, Error *err);

/* Returns the object that evaluate(1) describes. */
Json *task_run(const Task *task, const TaskJob *job, Error *err);

/* For people: the task, its scores, and how they were had. */
Path task_describe(const Json *result);

/* Where pipelines/fetch.sh puts `file`. If it is not there, the error gives the command that fetches `name`. */
bool task_fetched_file(const char *name, const char *file, Path *path, Error *err);
