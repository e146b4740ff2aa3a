/* Nearest vectors by their dot product, exactly: a block of queries meets each block of keys in the device's matmul. */
#pragma once

#include "base/pool.h"
#include "icl/vectors.h"

/* Queries and the `shots` neighbours of each go by their places among the vectors; -1 is none. */
bool dense_find(const Vectors *vectors, Device *device, Pool *pool, const int32_t *queries, int64_t count, int shots,
                int32_t *neighbours, Error *err);
