/* Finding each paragraph's neighbours within its own split. */
#pragma once

#include "icl/bm25.h"
#include "icl/vectors.h"

typedef enum { RETRIEVER_BM25, RETRIEVER_DENSE, RETRIEVER_RANDOM, RETRIEVER_GIVEN } RetrieverKind;

typedef struct {
    /* The caller sets these. */
    RetrieverKind kind;
    const Paragraphs *paragraphs;
    int shots;
    int64_t seed, budget;
    Pool *pool;
    Device *device;     /* for dense */
    ModelFile *encoder; /* for dense without a matrix */
    NpyMatrix *matrix;  /* a row for each paragraph: its vector, or the ids of its neighbours */

    int64_t unproved; /* see bm25_find */
    Split split;
    Bm25 *bm25;
    Vectors vectors;
} Retriever;

/* End it either way, before it starts on another split. */
bool retriever_start(Retriever *retriever, Split split, Error *err);

/* Queries go by their places in the split. Each gets `shots` paragraphs' ids, the nearest first, and then -1 for none.
   They are distinct, and never the query's own. */
bool retriever_find(Retriever *retriever, const int32_t *queries, int64_t count, int32_t *neighbours, Error *err);

void retriever_end(Retriever *retriever);
