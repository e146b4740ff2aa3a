/* The words of some paragraphs, by paragraph and by word. A paragraph goes by its place among the members.

   A word is a run of letters, digits and marks, case-folded; an ideograph or a kana is a word by itself. */
#pragma once

#include "icl/paragraphs.h"

#define BM25_K1 1.5
#define BM25_B 0.75

typedef struct {
    int64_t start; /* of its postings; the next word's ends them */
    float idf;
    uint8_t most; /* the highest of its impacts */
} Word;

typedef struct {
    int64_t paragraphs, word_count, most_words; /* the last: distinct ones in a paragraph */

    /* Each paragraph's distinct words, from starts[p], and how often it has each, up to 255. */
    int64_t *starts;
    Buffer words, counts; /* of int32_t and uint8_t */
    float *norms;         /* k1 (1 - b + b length / mean length) */

    /* The paragraphs that have each word. An impact is count / (count + norm) in 255ths, rounded up. */
    Word *by_word;
    int32_t *postings;
    uint8_t *impacts;
} WordIndex;

/* Free it either way. */
bool word_index_new(WordIndex *index, const Paragraphs *paragraphs, Members members, Error *err);
void word_index_free(WordIndex *index);
