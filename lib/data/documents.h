/* Finding the documents in a sequence of tokens, with eight bytes of memory for every 16,384. */
#pragma once

#include "base/memory.h"
#include "data/tokens.h"

typedef struct {
    Tokens tokens;
    int32_t end_of_text;
    int64_t count;
    Buffer before; /* for each block, the documents that start in earlier ones */
} Documents;

/* Reads all the tokens. A document starts at each end-of-text, and at the first token. Free it either way. */
bool documents_index(Documents *documents, Tokens tokens, int32_t end_of_text, Error *err);

/* Where a document starts; for `count`, where the last one ends. */
bool documents_start(const Documents *documents, int64_t index, int64_t *start, Error *err);

void documents_free(Documents *documents);
