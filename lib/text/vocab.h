/* Which tokenizer made a set of ids. Streams, shards and checkpoints each carry one, so no stage needs to be told. */
#pragma once

#include "base/json.h"
#include "base/label.h"

typedef enum {
    VOCAB_NONE, /* bare ids, which cannot be turned into text */
    VOCAB_GPT2,
    VOCAB_MERGES,
} VocabKind;

enum { VOCAB_MAX_SIZE = 1 << 24 };

typedef struct {
    VocabKind kind;
    int32_t size, end_of_text;
    char *merges; /* VOCAB_MERGES only, and owned: a "left right\n" line for each merge */
} Vocab;

#define VOCAB_OF_GPT2                                                                                                  \
    { VOCAB_GPT2, 50257, 50256, NULL }
Vocab vocab_gpt2(void);

/* Reads a merges.txt. GPT-2's own is recognised. */
bool vocab_load_merges(Vocab *vocab, const char *path, Error *err);

/* The merge table without a "#version" line, or NULL for bare ids. */
const char *vocab_merges(const Vocab *vocab);

Json *vocab_to_json(const Vocab *vocab);
bool vocab_from_json(Vocab *vocab, const Json *json, Error *err);

bool vocab_copy(Vocab *to, const Vocab *from, Error *err);
bool vocab_equal(const Vocab *a, const Vocab *b);
Label vocab_label(const Vocab *vocab);

/* Bytes per id in streams and shards: 2, or 4 for more than 65,536 ids. */
int vocab_id_size(const Vocab *vocab);
void vocab_free(Vocab *vocab);
