/* NumPy's arrays, as numpy.save writes them. */
#pragma once

#include "base/file.h"

typedef struct {
    char type[8];     /* "<f4" */
    int rank;         /* 1 or 2 */
    int64_t shape[2]; /* the second is 1 for a flat array */
    int64_t offset;   /* of the data */
} NpyHeader;

/* `head` is the start of the file, with a NUL after it. False for any other rank, and for Fortran's order. */
bool npy_parse(const char *head, NpyHeader *header);

/* A matrix of floats or integers. */
typedef struct {
    File file;
    NpyHeader header;
    Buffer bytes;
} NpyMatrix;

/* `kind` is 'f' or 'i'. Close it either way. */
bool npy_open(NpyMatrix *matrix, const char *path, char kind, Error *err);
bool npy_read_row(NpyMatrix *matrix, int64_t row, double *values, Error *err);
void npy_close(NpyMatrix *matrix);
