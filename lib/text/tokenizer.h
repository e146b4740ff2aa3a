/* Text to ids: the splitting rule, a cache of whole words, and the merge table behind it. Threads may share one, and
   then share its cache. */
#pragma once

#include "text/bpe.h"

/* A growing array of ids. Starts as {0}. */
typedef struct {
    Buffer bytes;
} Ids;

static inline int32_t *ids_data(const Ids *ids) { return (int32_t *)ids->bytes.data; }
static inline int64_t ids_count(const Ids *ids) { return (int64_t)(ids->bytes.size / sizeof(int32_t)); }
static inline void ids_resize(Ids *ids, int64_t count) { ids->bytes.size = (size_t)count * sizeof(int32_t); }
static inline void ids_free(Ids *ids) { buffer_free(&ids->bytes); }

static inline bool ids_append(Ids *ids, const int32_t *more, int64_t count, Error *err) {
    return buffer_append(&ids->bytes, more, (size_t)count * sizeof *more, err);
}

typedef struct Tokenizer Tokenizer;

Tokenizer *tokenizer_new(const Vocab *vocab, Error *err);
const Bpe *tokenizer_bpe(const Tokenizer *tokenizer);

/* Appends the ids of a text of under 4 GiB. END_OF_TEXT in it is ordinary text. */
bool tokenizer_encode(Tokenizer *tokenizer, Span text, Ids *ids, Error *err);

/* Empties the cache if it is full, so that it follows a corpus that changes. No thread may be encoding. */
void tokenizer_refresh(Tokenizer *tokenizer);

void tokenizer_free(Tokenizer *tokenizer);
