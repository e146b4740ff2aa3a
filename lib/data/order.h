/* Which rows a step trains on: a pure function of the seed, the step and the row's place in the global batch.

   The training split is cut into rows of `length` tokens. Steps take them one after another, and each pass over them
   has its own permutation. */
#pragma once

#include "data/batch.h"

typedef struct {
    int64_t tokens, length, rows_per_step;
    uint64_t seed;
    bool shuffle;
} RowOrder;

/* A row needs one token beyond its length, as its last target. */
int64_t order_rows_per_pass(const RowOrder *order);
Window order_window(const RowOrder *order, int64_t step, int64_t row);
