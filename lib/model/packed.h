/* A pass without padding: pieces of many sequences, end to end, that find what went before them in the model's cache.
   So sequences may share a start, which is computed once. The arrays are on the host. */
#pragma once

#include "kernels/ops.h"

typedef struct {
    int64_t capacity; /* of tokens, and of picks */
    int64_t tokens, strand_count, longest, pick_count;
    int32_t *ids, *positions, *slots;
    Strand *strands;
    int32_t *picks, *targets; /* the tokens whose final states are wanted; one may be picked for several targets */
    float *ones;
} Packed;

/* Free it either way. */
bool packed_new(Packed *packed, int64_t capacity, Error *err);
void packed_clear(Packed *packed);

typedef struct {
    int64_t slot, count;
} Slots;

/* Where the cache has a sequence so far, or will once this pass has joined it. New tokens go after `own`. */
typedef struct {
    Slots shared[STRAND_STRETCHES - 1], own;
} Before;

/* The caller sees that there is room. Returns the place of the first of the ids in the pass. */
int64_t packed_add(Packed *packed, const int32_t *ids, int64_t count, Before before);
void packed_pick(Packed *packed, int64_t token, int32_t target);

void packed_free(Packed *packed);
