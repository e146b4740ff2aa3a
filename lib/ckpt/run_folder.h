/* The checkpoints in a run folder: step_N.bin, ordered by N.

   The run may be alive, and may prune a checkpoint between our listing it and opening it. train saves the next
   checkpoint before it prunes one, so the functions that read checkpoints then list the folder again. */
#pragma once

#include "ckpt/model_file.h"

#define METRICS_NAME "metrics.jsonl"
#define PARENT_METRICS_NAME "parent_metrics.jsonl" /* A branch has those of the steps before it here. */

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

/* The same with something in the place of checkpoint_verify, such as several processes. */
typedef struct {
    bool (*verify)(void *context, ModelFile *file, Error *err);
    void *context;
} Verifier;

bool run_folder_newest_by(const char *folder, Verifier verifier, ModelFile **newest, Error *err);

/* Opens one checkpoint, and gives NULL unless it is sound. */
ModelFile *verifier_open(Verifier verifier, const char *path, Error *err);

/* A checkpoint that has been read whole. */
typedef struct {
    int64_t step, bytes;
    Path path;
    ModelFile *file; /* NULL unless it is sound */
    Error problem;   /* why it is not */
} CheckedCheckpoint;

/* To keep `checkpoint->file` open, take it and set that field to NULL. */
typedef bool CheckpointVisit(void *context, CheckedCheckpoint *checkpoint, Error *err);

/* Reads every checkpoint and calls `visit` with it, the oldest first, until that fails. One that is pruned before its
   turn is left out, but if the folder has any checkpoints, then at least one is visited. */
bool run_folder_check_each(const char *folder, CheckpointVisit *visit, void *context, Error *err);

/* Like run_folder_newest, but it fails unless every checkpoint is sound. */
bool run_folder_verify(const char *folder, ModelFile **newest, Error *err);
