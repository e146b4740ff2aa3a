/* Finding the documents in a sequence of tokens, with 16 bytes of memory for every 16,384 tokens.

   Shards have end-of-text (E) before each document, so a document's end is the next one's start:

       tokens     E a b E c d e (E)       No shard holds the last E, so Documents.closed supplies it.
       row 0      E a b  ->  a b E        inputs -> targets
       row 1      E c d e  ->  c d e E
*/
#pragma once

#include "base/memory.h"
#include "data/tokens.h"

typedef struct {
    Tokens tokens;
    Tokens closed; /* The same tokens, and then one end-of-text. The documents' windows lie in these. */
    int32_t end_of_text;
    int64_t count;
    int64_t spacing;    /* A start counts only if it is this far from the last that did, and from the data's end. */
    int64_t row_length; /* Where documents_as_rows cuts them. */
    Buffer scans;       /* For each block of tokens, how far the search for starts had come before it. */
} Documents;

/* Reads all the tokens. A document starts at each end-of-text, and at the first token. `documents` must not move
   afterwards. Free it whether or not this succeeds. */
bool documents_index(Documents *documents, Tokens tokens, int32_t end_of_text, Error *err);

/* The same, but it counts only the starts of full rows of `length` targets that do not overlap. A row goes on through
   the following documents, and the next begins with the first document that it has not entered:

       tokens     E a b E c d e E f g h i (E)      with a length of 5
       row 0      E a b E c                        d and e are in no row's inputs.
       row 1                    E f g h i
*/
bool documents_index_rows(Documents *documents, Tokens tokens, int32_t end_of_text, int64_t length, Error *err);
bool documents_find_row(const Documents *documents, int64_t index, Window *window, Error *err);

/* Gives a whole document as a window, however long it is. Its last target is the end-of-text that follows it. */
bool documents_find(const Documents *documents, int64_t index, Window *window, Error *err);

/* Gives each source of a mix rows of its own, for scoring: one for each document, cut to its first `length` targets.
   `documents` has an element for each source. Those that are still zeroed are indexed now, and the rest used again. */
bool documents_as_rows(Mix *mix, Documents *documents, int32_t end_of_text, int64_t length, Error *err);

void documents_free(Documents *documents);
