/* Checkpoints: safetensors files whose metadata makes them complete and checkable. lmpipe-checkpoint(5) has the format.
 */
#pragma once

#include "ckpt/model_file.h"

/* A flat device array in the parameters' layout. Its tensors are stored as STATE.NAME, or as NAME with no state. */
typedef struct {
    const char *state;
    float *values;
} NamedArray;

typedef struct {
    const Model *model;
    const Vocab *vocab;
    int64_t step;
    Json *training;
    uint64_t data_digest;
    const NamedArray *arrays; /* the weights first */
    int array_count;
} Checkpoint;

/* The file appears whole or not at all. */
bool checkpoint_save(const Checkpoint *checkpoint, const char *path, Error *err);

/* These two fail with ERROR_DAMAGE when the file's bytes are at fault. Verifying reads all of it. */
ModelFile *checkpoint_open(const char *path, Error *err);
bool checkpoint_verify(ModelFile *file, Error *err);
