/* One invocation of train. run.c works out what is to be done, plan.c shows it, folder.c guards the run folder, and
   loop.c does it. */
#pragma once

#include "data/dataset.h"
#include "train/resolve.h"
#include "train/trainer.h"

typedef struct {
    double started;
    OptionSources sources;
    TrainOptions options;
    const char *preset_reason;
    Dataset data; /* empty in a dry run without data */
    Device *device;
    ModelFile *resumed, *init; /* at most one is open */
    int64_t first_step;
    Trainer trainer;
    File lock, metrics;
} Run;

/* Does all of train. Sets `paused` if a signal or --max-time left the run unfinished. */
bool train(const Settings *command_line, bool *paused, Error *err);

/* On standard output for a dry run, and otherwise in the log. */
void run_show_plan(const Run *run);

/* Refuses a folder that holds another run. */
bool run_check_folder(const Run *run, Error *err);

/* Creates and locks the folder, saves the config, and opens the metrics at the first step. */
bool run_open_folder(Run *run, Error *err);
bool run_save(Run *run, int64_t step, Error *err);

bool run_steps(Run *run, bool *paused, Error *err);
