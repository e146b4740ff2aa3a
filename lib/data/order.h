/* Which rows a step trains on. This is the sampler: a pure function of the seed, the step and the row's place in the
   global batch, so it has no state to save, and does not depend on the number of ranks.

   Each source of a mix is cut into rows of `length` tokens. Steps take them one after another, and each epoch of a
   source has its own permutation. The sources take turns as evenly as their shares allow. Packed rows are taken as they
   are, and where there are both kinds, even rows are ICL and odd ones LM. Conversations are packed into
   rows once, before the first step. */
#pragma once

#include "data/batch.h"
#include "data/documents.h"

/* How far a source has been read. */
typedef struct {
    int64_t taken;       /* The rows that it has given, over all epochs. */
    int64_t shuffle_key; /* It chooses the permutations, and is the source's index in the first mix that had it. */
} SourcePlace;

/* The step at which the mix began, and where its sources then stood. A source beyond `count` stood at its start.
   It is all zeros unless a branch has changed the mix. */
typedef struct {
    int64_t step;
    SourcePlace sources[MAX_PORTIONS];
    int count;
} RowOrigin;

typedef struct {
    Mix mix;
    const RowOrigin *origin; /* NULL stands for zeros. */
    int64_t length, rows_per_step;
    uint64_t seed;
    bool shuffle;
    const Documents *documents; /* If each row starts with a document, those of each source; otherwise NULL. */
    bool fills_rows;            /* Such a row goes on through the next documents, and is not padded. */
    bool omits_end_of_text;     /* Padded rows stop one target short, as they did up to lmpipe 0.2.0. */
} RowOrder;

typedef struct {
    int source; /* The portion of the mix that the window lies in. */
    Window window;
} Row;

int64_t order_rows_per_epoch(const RowOrder *order, int source);

/* Where a source stands before a step. Of `order`, only the mix's shares, the origin and rows_per_step are used. */
SourcePlace order_place_of(const RowOrder *order, int source, int64_t step);

/* The rows that a source has given before a step, by its share of each step, and so perhaps with a fraction. */
double order_rows_expected(const RowOrder *order, int source, int64_t step);

/* The kind of the row at this place in every step. */
RowKind order_kind(const RowOrder *order, int64_t place);

/* Whether a source counts toward the run's epoch. LM rows beside ICL rows do not: they only cycle. */
bool order_sets_epoch(const RowOrder *order, int source);

/* Finds the row at a place in a step. Of a padded document that is longer than a row, each epoch takes a random window,
   or without shuffling its start. */
bool order_find_row(const RowOrder *order, int64_t step, int64_t place, Row *row, Error *err);
