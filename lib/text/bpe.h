/* A byte-level BPE table, and merging one word with it. The table never changes once built, so threads may share it. */
#pragma once

#include "base/lines.h"
#include "text/vocab.h"

#define END_OF_TEXT "<|endoftext|>"

typedef struct Bpe Bpe;

/* Fails for bare ids, and for a merge of parts that no earlier line has made. */
Bpe *bpe_new(const Vocab *vocab, Error *err);

/* The bytes of an id in the vocabulary. */
Span bpe_bytes(const Bpe *bpe, int32_t id);

/* How many of those are text: none of end-of-text's. */
size_t bpe_text_size(const Bpe *bpe, int32_t id);

/* The id of a token as merges.txt and vocab.json spell it, or -1. */
int32_t bpe_find_spelled(const Bpe *bpe, Span spelled);

/* Appends that spelling. */
bool bpe_spell(const Bpe *bpe, int32_t id, Buffer *out, Error *err);

/* Writes the ids of a word, at most one per byte, and returns how many, or -1. Time is linear in the size. */
int64_t bpe_merge(const Bpe *bpe, Span word, int32_t *ids, Error *err);
void bpe_free(Bpe *bpe);
