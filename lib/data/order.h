/* Which rows a step trains on: a pure function of the seed, the step and the row's place in the global batch.

   Each source of a mix is cut into rows of `length` tokens. Steps take them one after another, and each pass over a
   source has its own permutation. The sources take turns as evenly as their shares allow. Packed rows are taken as they
   are, and where there are both kinds, even rows are ICL and odd ones LM. */
#pragma once

#include "data/batch.h"
#include "data/documents.h"

typedef struct {
    Mix mix;
    int64_t length, rows_per_step;
    uint64_t seed;
    bool shuffle;
    const Documents *documents; /* those of each source, if a row is one of them; or NULL */
} RowOrder;

/* A row needs one token beyond its length, as its last target. */
int64_t order_rows_per_pass(const RowOrder *order, int source);

RowKind order_kind(const RowOrder *order, int64_t row);

/* Whether a source counts toward an epoch: LM rows beside ICL ones only cycle. */
bool order_sets_epoch(const RowOrder *order, int source);

/* Sets `source` to the one that the window lies in. Of a document that is longer than a row, each pass takes a random
   window, or without shuffling its start. */
bool order_window(const RowOrder *order, int64_t step, int64_t row, int *source, Window *window, Error *err);
