/* A vector of length 1 for each of some paragraphs, mapped from disk. One that was all zeros stays so. */
#pragma once

#include "ckpt/model_file.h"
#include "data/npy.h"
#include "icl/paragraphs.h"

typedef struct {
    Spool floats;
    int64_t count, width;
} Vectors;

/* Free them either way, after both of these. */
bool vectors_read(Vectors *vectors, NpyMatrix *matrix, Members members, Error *err);

/* The mean of the model's final states over a paragraph, less the mean of all those: a language model's states point
   much the same way, whatever the text. */
bool vectors_encode(Vectors *vectors, ModelFile *file, Device *device, const Paragraphs *paragraphs, Members members,
                    Error *err);

static inline float *vector_at(const Vectors *vectors, int64_t index) {
    return (float *)vectors->floats.data + index * vectors->width;
}
