/* Nearest paragraphs by BM25, with Lucene's idf. Each word of the query counts as often as it stands there. */
#pragma once

#include "base/pool.h"
#include "icl/paragraphs.h"

typedef struct Bm25 Bm25;

/* A query reads at most about `budget` postings; 0 is no limit. */
Bm25 *bm25_new(const Paragraphs *paragraphs, Members members, int64_t budget, Pool *pool, Error *err);

/* Queries and the `shots` neighbours of each go by their places among the members; -1 is none. Returns how many of the
   answers the budget kept from being proved the best. */
int64_t bm25_find(Bm25 *bm25, const int32_t *queries, int64_t count, int shots, int32_t *neighbours);

void bm25_free(Bm25 *bm25);
