/* Evaluation tasks. A task is a small file that names a scorer and tells it how to read its data; lmpipe-task(5) has
   the keys. Those in pipelines/tasks are built in. */
#pragma once

#include "base/file.h"
#include "base/settings.h"
#include "eval/records.h"

typedef enum { SCORER_NONE, SCORER_LOSS, SCORER_CHOICE, SCORER_LAST_WORD, SCORER_TEXT, SCORER_FEW_SHOT } ScorerKind;
typedef enum { CLEAN_NONE, CLEAN_WIKIHOW } Cleaning;

typedef struct {
    ScorerKind scorer;
    const char *name, *method, *data, *demonstrations, *encoding;
    RecordFormat format;
    TextList templates, choices, answers; /* the nth of each make one schema that an item may have */
    TextList labels;
    Cleaning clean;
    bool unbalanced;

    Path source, stem;
    bool built_in;
    Label asked_method;
    Settings settings;
} Task;

/* `given` is NAME, NAME:METHOD or the path of a task file. `method` may be NULL.
   It must not move; close it either way. */
bool task_open(Task *task, const char *given, const char *method, Error *err);
bool task_method_is(const Task *task, const char *method);

/* Where one of the task's files is. `given` is --data: NULL, a file or a folder. */
bool task_find_file(const Task *task, const char *name, const char *given, Path *path, Error *err);

/* Fills `text` by the first schema whose template the record has the fields for, and returns its number, or -1. */
int task_fill(const Task *task, const Json *record, Buffer *text, Error *err);

void task_close(Task *task);
void tasks_print(void);
