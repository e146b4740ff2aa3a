/* Bytes that are written once to a nameless file in TMPDIR, and then mapped, so that they take disk and not memory. */
#pragma once

#include "base/file.h"

typedef struct {
    File file;
    Buffer unwritten;
    int64_t size;
    char *data; /* once it is mapped */
} Spool;

#define SPOOL_EMPTY ((Spool){.file = FILE_CLOSED})

bool spool_append(Spool *spool, const void *data, size_t size, Error *err);
bool spool_map(Spool *spool, Error *err);
void spool_free(Spool *spool);
