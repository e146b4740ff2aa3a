/* The safetensors container: a 64-bit length, a JSON header, then the tensors' bytes. */
#pragma once

#include "base/dtype.h"
#include "base/json.h"

enum { SAFETENSORS_PREFIX = sizeof(uint64_t) };

typedef struct {
    File file;
    Buffer text; /* the header as it is in the file */
    Json *header;
    int64_t data_start, data_size;
} Safetensors;

typedef struct {
    Dtype dtype;
    int64_t start, count; /* start is an offset in the file */
} StoredTensor;

/* Close it either way. */
bool safetensors_open(Safetensors *tensors, const char *path, Error *err);
bool safetensors_has(const Safetensors *tensors, const char *name);

/* Finds a tensor, and checks its shape and that it lies inside the file. */
bool safetensors_find(const Safetensors *tensors, const char *name, int rank, const int64_t *shape, StoredTensor *found,
                      Error *err);
bool safetensors_read(Safetensors *tensors, const StoredTensor *tensor, float *values, Error *err);
void safetensors_close(Safetensors *tensors);

/* To write one: describe each tensor in turn, from an offset of 0; format the header and write it; then the values. */
void safetensors_describe(Json *header, const char *name, Dtype dtype, int rank, const int64_t *shape, int64_t *offset);
bool safetensors_format(Json *header, Buffer *text, Error *err);
bool safetensors_write_header(File *file, const Buffer *text, Error *err);
