/* The checkpoints in a run folder: step_N.bin, ordered by N. */
#pragma once

#include "ckpt/model_file.h"

#define METRICS_NAME "metrics.jsonl"

typedef struct {
    int64_t *steps; /* rising; release with free() */
    int64_t count;
} StepList;

Path run_folder_checkpoint(const char *folder, int64_t step);
Path run_folder_weights(const char *folder, int64_t step); /* what --keep-weights leaves of one */
bool run_folder_list(const char *folder, StepList *list, Error *err);

/* Opens the newest checkpoint that passes every checksum, and warns of each damaged one that it passes over. Sets NULL
   if the folder has no checkpoint; fails if it has some and none is sound. */
bool run_folder_newest(const char *folder, ModelFile **newest, Error *err);
