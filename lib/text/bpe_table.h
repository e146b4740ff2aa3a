/* The inside of a Bpe, which bpe.c builds and bpe_merge.c uses. Merge i has the rank 256 + i, and that is the id of its
   token too, unless an earlier merge made the same bytes. Rank 0 is no merge. */
#pragma once

#include "text/bpe.h"

enum { NO_ID = -1, ID_BITS = 21, SPELLED_CODES = 256 + 68, TOKEN_MAX_BYTES = 4096 };

struct Bpe {
    Buffer bytes;
    uint32_t *ends;   /* where each id's bytes end */
    int32_t *made_by; /* the id that each rank makes */
    bool has_repeats; /* if not, that is the rank */
    int32_t count, byte_ids[256];
    int16_t spelled_bytes[SPELLED_CODES]; /* the byte that a character of merges.txt stands for, or -1 */
    int32_t byte_pair_ranks[256][256];

    /* Two open-addressed tables of `mask` + 1 slots, which are 0 where empty. */
    size_t mask;
    int32_t *by_bytes;  /* id + 1 */
    uint64_t by_pair[]; /* a pair_key above its rank */
};

static inline uint64_t pair_key(int32_t left, int32_t right) { return (uint64_t)left << ID_BITS | (uint64_t)right; }

static inline const uint64_t *pair_home(const Bpe *bpe, int32_t left, int32_t right) {
    return &bpe->by_pair[pair_key(left, right) * 0x9e3779b97f4a7c15 >> 40 & bpe->mask];
}

static inline uint64_t *pair_slot(const Bpe *bpe, int32_t left, int32_t right) {
    const uint64_t key = pair_key(left, right);
    for (size_t at = (size_t)(pair_home(bpe, left, right) - bpe->by_pair);; at++) {
        uint64_t *slot = (uint64_t *)&bpe->by_pair[at & bpe->mask];
        const uint64_t gap = *slot >> ID_BITS ^ key;
        if ((gap < *slot ? gap : *slot) == 0) return slot; /* found or empty: one branch, which is mostly taken */
    }
}

static inline int32_t pair_rank(const Bpe *bpe, int32_t left, int32_t right) {
    return (int32_t)(*pair_slot(bpe, left, right) & ((1 << ID_BITS) - 1));
}
