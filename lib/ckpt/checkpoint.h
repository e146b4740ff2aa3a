/* Checkpoints: safetensors files whose metadata makes them complete and checkable.
   lmpipe-checkpoint(5) has the format. */
#pragma once

#include "ckpt/model_file.h"

#include <semaphore.h>

typedef struct {
    const ModelConfig *config;
    const ParamTable *params;
    const Vocab *vocab;
    int64_t step;           /* -1 for initial weights */
    Json *training, *state; /* state is NULL for weights alone */
    uint64_t data_digest;
    const char *const *arrays; /* an array's tensors are stored as ARRAY.NAME; the weights' array is NULL, and first */
    int array_count;
    const float *values;         /* every tensor of each array in turn, on the host */
    Dtype dtype;                 /* that they are stored as, and have been rounded to */
    const float *const *tensors; /* or in place of `values`, where each of them is */
    sem_t *all_read; /* if set, it is posted once the values are free to change, which is before the slow sync */
} Checkpoint;

/* The file appears whole or not at all. Values that are not finite are refused. */
bool checkpoint_save(const Checkpoint *checkpoint, const char *path, Error *err);

/* The weights alone. */
bool checkpoint_export(ModelFile *file, const char *path, Dtype dtype, Error *err);

/* These two fail with ERROR_DAMAGE when the file's bytes are at fault. Verifying reads all of it. */
ModelFile *checkpoint_open(const char *path, Error *err);
bool checkpoint_verify(ModelFile *file, Error *err);
