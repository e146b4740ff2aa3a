/* A long sequence of ids, with end-of-text before each document, that can be read anywhere. */
#pragma once

#include "base/error.h"

#include <stdint.h>

typedef struct Tokens Tokens;

struct Tokens {
    int64_t count;
    bool (*read)(const Tokens *tokens, int64_t first, int64_t count, int32_t *ids, Error *err);
    const void *source;
    int part; /* of the source, where it has several */
};

/* Ids that the caller keeps in memory. */
Tokens tokens_in_memory(const int32_t *ids, int64_t count);

/* One source of a mix. The shares of a mix add up to 1. */
typedef struct {
    Tokens tokens;
    double share;
} Portion;

enum { MAX_PORTIONS = 64 };

typedef struct {
    Portion portions[MAX_PORTIONS];
    int count;
} Mix;

static inline Mix mix_of(Tokens tokens) { return (Mix){{{tokens, 1}}, 1}; }

int64_t mix_tokens(const Mix *mix);
