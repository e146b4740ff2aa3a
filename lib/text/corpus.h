/* Corpora to documents of ids, on many threads and in bounded memory. */
#pragma once

#include "text/rules.h"
#include "text/tokenizer.h"

/* Takes the next ids of a document; `last` ends it. Only a last piece may be empty, and no document is. The calls come
   in the input's order, one at a time, and are the same for any number of threads. */
typedef bool DocumentSink(void *context, const int32_t *ids, int64_t count, bool last, Error *err);

typedef struct {
    int64_t bytes, documents, tokens, empty_documents, bad_lines;
} CorpusCounts;

typedef struct {
    const Vocab *vocab;
    Tokenizer *tokenizer; /* may be NULL for FORMAT_IDS */
    TextRules rules;
    int threads; /* 0: as many as the process may use */
    DocumentSink *sink;
    void *context;
} CorpusJob;

/* `counts` starts at zero. */
bool corpus_tokenize(const CorpusJob *job, char *const *paths, int path_count, CorpusCounts *counts, Error *err);
