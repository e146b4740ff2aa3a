/* A MODEL as the tools take it. */
#pragma once

#include "ckpt/safetensors.h"
#include "model/model.h"
#include "text/vocab.h"

#define MODEL_KINDS "a checkpoint, a run folder, a Hugging Face folder or an llm.c file"

typedef struct ModelFile ModelFile;

/* Reads a tensor of the weights, or with a `state`, of the optimizer's array of that name. */
typedef bool TensorReader(ModelFile *file, const char *state, const Param *param, float *values, Error *err);

struct ModelFile {
    Path path; /* for a run folder, that of the checkpoint that was chosen */
    const char *format;
    ModelConfig config;
    ParamTable params;
    Vocab vocab; /* may have fewer ids than the model has rows */

    /* How it was trained; only a checkpoint says. */
    int64_t step;           /* or -1 */
    Json *training, *state; /* state only if a run can resume from it */
    uint64_t data_digest;

    /* A model that is being trained has no file. It lends these, in place of loading one. */
    Model *scorer, *decoder;

    TensorReader *read;

    /* For the format's own use. */
    Safetensors tensors;
    Json *checksums;
    Safetensors *more; /* where the tensors are in several files */
    int64_t more_count, padded_vocab;
    int family;
    Dtype dtype;
};

/* For a format to fill in. */
ModelFile *model_file_new(const char *path, const char *format, TensorReader *read, Error *err);

/* Checks that every tensor is there, in its shape. Tensors are checked against their checksums as they are read. */
ModelFile *model_file_open(const char *path, Error *err);

/* A TensorSource whose context is a ModelFile. */
bool model_file_weights(void *file, const Param *param, float *values, Error *err);

/* For writing elsewhere: the weights of another table's `param`, rounded; or zeros, if this model has no such tensor.
   Values that are not finite are refused. */
bool model_file_read_as(ModelFile *file, const Param *param, Dtype dtype, float *values, Error *err);

/* Refuses ids that are not this model's. `data` names where they are from. */
bool model_file_accepts(const ModelFile *file, const Vocab *vocab, const char *data, Error *err);
void model_file_close(ModelFile *file);

/* A model on a device with its own memory, ready to score or decode. */
typedef struct {
    Model *model;
    Arena arena;
    bool borrowed;
} LoadedModel;

/* A borrowed one has room for the context, but perhaps not for `use.tokens`. Free it either way. */
bool loaded_model_new(LoadedModel *loaded, ModelFile *file, ModelUse use, Device *device, Error *err);
void loaded_model_free(LoadedModel *loaded);
