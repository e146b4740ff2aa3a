/* Counter-based random numbers: each is a pure function of a key and an index, so there is no state to save, and no
   dependence on who draws it or when. */
#pragma once

#include <stdint.h>

/* What a seed is used for. Each use gets its own key, random_bits(seed, use). The values fix the bits of a run. */
typedef enum {
    RANDOM_WEIGHTS = 1,
    RANDOM_ROW_ORDER = 2,
    RANDOM_SAMPLING = 3,
    RANDOM_DOCUMENT_ORDER = 4,
    RANDOM_DROPOUT = 5,
    RANDOM_WINDOWS = 6,
    RANDOM_DEMONSTRATIONS = 7,
    RANDOM_NEIGHBOURS = 8,
    RANDOM_INSTANCE_ORDER = 9,
    RANDOM_QUERY_ORDER = 10,
    RANDOM_CENTROIDS = 11,
    RANDOM_RECALL_SAMPLE = 12,
    RANDOM_CANDIDATES = 13,
    RANDOM_PACKING = 14
} RandomUse;

/* 64 bits, also fit to be the key of a sub-sequence. */
uint64_t random_bits(uint64_t key, uint64_t index);

/* Uniform in [0, 1). */
double random_uniform(uint64_t key, uint64_t index);

/* `count` normal values of mean 0. */
void random_normals(uint64_t key, double deviation, float *out, int64_t count);

/* Sets only out[begin] .. out[end - 1], to what random_normals would. `begin` must be even. */
void random_normals_between(uint64_t key, double deviation, float *out, int64_t begin, int64_t end);

/* Element `index` of a random permutation of 0 .. count - 1, in constant memory. */
int64_t random_permute(uint64_t key, int64_t index, int64_t count);
