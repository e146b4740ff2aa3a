/* Checkpoints are safetensors files whose metadata holds the config, the tokenizer and a checksum of every tensor.
   lmpipe-checkpoint(5) has the format. */
#pragma once

#include "ckpt/model_file.h"
#include "ckpt/tensor_sums.h"

#include <semaphore.h>

/* What is to be saved. An "array" is a value for every parameter: the weights, or one of the optimizer's moments. */
typedef struct {
    const ModelConfig *config;
    const ParamTable *params;
    const Vocab *vocab;
    Json *generation; /* as generation.h describes it, or NULL */
    int64_t step;     /* -1 for initial weights */
    Json *training;   /* the run's options, or NULL */
    Json *state;      /* the trainer's counters, or NULL for weights alone */
    uint64_t data_digest;

    /* An array's tensors are stored as ARRAY.NAME. The weights come first, and their array's name is NULL. */
    const char *const *arrays;
    int array_count;

    /* Set one of these two. Either gives every tensor of each array in turn, on the host. */
    const float *values;         /* the tensors end to end */
    const float *const *tensors; /* the address of each */

    Dtype dtype;     /* the type to store; the values must already be rounded to it */
    sem_t *all_read; /* if set, it is posted as soon as the values may change, which is before the slow fsync */
} Checkpoint;

/* The file appears whole or not at all. Values that are not finite are refused. */
bool checkpoint_save(const Checkpoint *checkpoint, const char *path, Error *err);

/* Two steps of that, for draft.h. `sums` has the checksum of each tensor. */
bool checkpoint_write_header(const Checkpoint *checkpoint, const uint64_t *sums, File *file, Error *err);
bool checkpoint_check_finite(const float *values, int64_t count, const File *file, Error *err);

/* Saves a model's weights without any optimizer state. It holds one tensor in memory at a time. */
bool checkpoint_export(ModelFile *file, const char *path, Dtype dtype, Error *err);

/* Opening checks the header, and verifying reads and checks every tensor, through a small buffer. Both fail with
   ERROR_DAMAGE when the file's bytes are at fault. */
ModelFile *checkpoint_open(const char *path, Error *err);
bool checkpoint_verify(ModelFile *file, Error *err);

/* Verifies the tensors that this reader takes. The file is sound if that succeeds for every reader. */
bool checkpoint_verify_share(ModelFile *file, Reader reader, Error *err);

/* Reads values first .. first + count of a tensor, which must have them, into values[0 .. count). A part has no
   checksum, so the file must have been verified, and this fails if it has changed since it was opened. Several threads
   may read at once. */
bool checkpoint_read_part(ModelFile *file, const char *array, const Param *param, int64_t first, int64_t count,
                          float *values, Error *err);

/* A checksum of the header, which holds those of the tensors. It tells ranks whether they have opened the same. */
uint64_t checkpoint_identity(const ModelFile *file);
