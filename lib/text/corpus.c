#include "text/corpus.h"

#include <string.h>
#include <sys/stat.h>

typedef struct {
    const CorpusJob *job;
    CorpusCounts *counts;
    Buffer text; /* read but not yet encoded */
    Ids ids;
    bool in_document, noted_marker;
    Progress progress;
    double total_bytes; /* 0 if unknown */
} Corpus;

/* Encodes `text`, all of it if it ends the document, and shortens it to what is left. */
static bool emit(Corpus *corpus, Span *text, bool last, Error *err) {
    const CorpusJob *job = corpus->job;
    if (!corpus->noted_marker && memmem(text->start, text->size, END_OF_TEXT, strlen(END_OF_TEXT))) {
        note("the text holds %s, which is taken as ordinary text; --separator '%s' ends a document there", END_OF_TEXT,
             END_OF_TEXT);
        corpus->noted_marker = true;
    }
    ids_resize(&corpus->ids, 0);
    if (!(last ? tokenizer_encode(job->tokenizer, *text, &corpus->ids, err)
               : tokenizer_encode_start(job->tokenizer, text, &corpus->ids, err))) {
        return fail_at(err, "in document %s: ", label_count(corpus->counts->documents + 1).text);
    }
    int64_t count = ids_count(&corpus->ids);
    if (!count && !(last && corpus->in_document)) {
        corpus->counts->empty_documents += last;
        return true;
    }
    corpus->in_document = !last;
    corpus->counts->documents += last;
    corpus->counts->tokens += count;
    return job->sink(job->context, ids_data(&corpus->ids), count, last, err);
}

static bool drain(Corpus *corpus, bool ended, Error *err) {
    const char *separator = corpus->job->separator, *end = corpus->text.data + corpus->text.size;
    size_t width = separator ? strlen(separator) : 0;
    Span rest = {corpus->text.data, corpus->text.size};
    for (const char *found; width && (found = memmem(rest.start, rest.size, separator, width));) {
        if (!emit(corpus, &(Span){rest.start, (size_t)(found - rest.start)}, true, err)) return false;
        rest = (Span){found + width, (size_t)(end - found) - width};
    }
    if (ended) {
        corpus->text.size = 0;
        bool after_separator = width && !rest.size && !corpus->in_document;
        return after_separator || emit(corpus, &rest, true, err);
    }
    rest.size -= width < rest.size ? width : rest.size; /* these may be the start of a separator */
    if (!emit(corpus, &rest, false, err)) return false;
    buffer_drop_front(&corpus->text, (size_t)(rest.start - corpus->text.data));
    return true;
}

static bool read_file(Corpus *corpus, const char *path, Error *err) {
    TextReader reader;
    CorpusCounts *counts = corpus->counts;
    int64_t before = counts->bytes;
    bool ok = text_reader_open(&reader, path, corpus->job->rules, err);
    /* What is left over is scanned again, so wait until it has doubled: one endless word stays linear. */
    for (size_t wanted = 0; ok && !reader.ended;) {
        ok = text_reader_next(&reader, &corpus->text, err);
        if (ok && (reader.ended || corpus->text.size >= wanted || corpus->text.size > WORD_MAX_BYTES)) {
            ok = drain(corpus, reader.ended, err);
            wanted = 2 * corpus->text.size;
        }
        counts->bytes = before + reader.offset;
        progress_update(&corpus->progress, corpus->total_bytes ? (double)counts->bytes / corpus->total_bytes : -1,
                        "%s, %s", label_bytes((double)counts->bytes).text, label_counted(counts->tokens, "token").text);
    }
    text_reader_close(&reader);
    return ok;
}

bool corpus_tokenize(const CorpusJob *job, char *const *paths, int path_count, CorpusCounts *counts, Error *err) {
    Corpus corpus = {.job = job, .counts = counts, .progress = progress_start(30)};
    bool ok = true, sized = true;
    for (int i = 0; ok && i < path_count; i++) { /* a mistyped name is better found now than hours in */
        struct stat status;
        ok = (strcmp(paths[i], "-") == 0 ? fstat(0, &status) : stat(paths[i], &status)) == 0 ||
             fail_system(err, "cannot open %s", paths[i]);
        sized = sized && ok && S_ISREG(status.st_mode);
        corpus.total_bytes = sized ? corpus.total_bytes + (double)status.st_size : 0;
    }
    for (int i = 0; ok && i < path_count; i++) ok = read_file(&corpus, paths[i], err);
    buffer_free(&corpus.text);
    ids_free(&corpus.ids);
    return ok;
}
