/* Text files to documents of ids, in bounded memory. */
#pragma once

#include "base/progress.h"
#include "text/reader.h"
#include "text/tokenizer.h"

/* Takes the next ids of a document; `last` ends it. Only a last piece may be empty, and no document is. */
typedef bool DocumentSink(void *context, const int32_t *ids, int64_t count, bool last, Error *err);

typedef struct {
    int64_t bytes, documents, empty_documents, tokens;
} CorpusCounts;

typedef struct {
    Tokenizer *tokenizer;
    TextRules rules;
    const char *separator; /* ends a document and is dropped; NULL for one document per file */
    DocumentSink *sink;
    void *context;
} CorpusJob;

/* `counts` starts at zero. */
bool corpus_tokenize(const CorpusJob *job, char *const *paths, int path_count, CorpusCounts *counts, Error *err);
