/* A corpus as its distinct paragraphs, numbered in the order that they first appear. Their ids are mapped from disk. */
#pragma once

#include "data/manifest.h"
#include "data/stream.h"
#include "icl/spool.h"
#include "text/tokenizer.h"

typedef struct {
    bool presplit;      /* each document is one paragraph, of any length */
    int64_t longest;    /* tokens; 0 keeps all */
    int64_t validation; /* paragraphs at the end to set apart; negative: 5%, and at most 1,000 */
    bool keeps_documents;
} ParagraphRules;

/* A stretch of the documents' own tokens, up to the next one, that holds a paragraph. */
typedef struct {
    int64_t first;
    int32_t paragraph; /* or -1, if it was dropped */
    int32_t split;
} Passage;

/* The paragraphs of one split. */
typedef struct {
    int32_t *ids;
    int64_t count;
} Members;

typedef struct {
    const Vocab *vocab;
    Tokenizer *tokenizer;
    int64_t count, documents, duplicates, too_long, too_short;
    Members members[SPLIT_COUNT];
    Buffer splits; /* a byte for each paragraph. One that any training document has is for training */

    Spool tokens, ends;
    Spool document_tokens, passages; /* if they are kept: end-of-text before each, and a last Passage to end them */
} Paragraphs;

/* Free them either way. */
bool paragraphs_read(Paragraphs *paragraphs, StreamReader *in, const ParagraphRules *rules, Error *err);

static inline Split paragraph_split(const Paragraphs *paragraphs, int64_t id) {
    return (Split)paragraphs->splits.data[id];
}
int64_t paragraph_length(const Paragraphs *paragraphs, int64_t id);

/* Append at most `most` of its ids; or all its text. */
bool paragraph_ids(const Paragraphs *paragraphs, int64_t id, int64_t most, Ids *ids, Error *err);
bool paragraph_text(const Paragraphs *paragraphs, int64_t id, Buffer *text, Error *err);

/* Prints an object for each: id, validation and text. */
bool paragraphs_print(const Paragraphs *paragraphs, Error *err);

void paragraphs_free(Paragraphs *paragraphs);
