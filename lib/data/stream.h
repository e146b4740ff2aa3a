/* Token streams: what flows through pipes between the tools. lmpipe-stream(5) has the format. */
#pragma once

#include "base/file.h"
#include "data/tokens.h"
#include "text/vocab.h"

enum { MAX_ROW_LENGTH = 1 << 20 };

/* A document, or a piece of a long one, with no end-of-text id; or a whole packed row of at least two ids. */
typedef struct {
    const int32_t *ids;
    int64_t count;
    bool last;       /* ends its document */
    bool validation; /* the corpus set it aside for validation */
    RowKind kind;
    int64_t unscored; /* a packed row's first targets, which have no loss; fewer than all */
} Record;

typedef struct StreamWriter StreamWriter;

/* `out` and `vocab` must outlive the writer. A terminal is refused. A stream holds packed rows of at most `row_length`
   ids, or if that is 0, documents. */
StreamWriter *stream_writer_open(File *out, const Vocab *vocab, int64_t row_length, Error *err);
bool stream_writer_put(StreamWriter *writer, const Record *record, Error *err);

/* Writes the end marker. A stream closed without it is an error to whoever reads it. */
bool stream_writer_finish(StreamWriter *writer, Error *err);
void stream_writer_close(StreamWriter *writer);

typedef struct StreamReader StreamReader;

/* Reads the files, at least one, in turn. Each may be compressed, and holds one stream or several, and all have one
   tokenizer and one row length. */
StreamReader *stream_reader_open(char *const *paths, int count, Error *err);
const Vocab *stream_reader_vocab(const StreamReader *reader);
int64_t stream_reader_row_length(const StreamReader *reader);

/* "documents", or "packed rows of 1,024 tokens" */
Label row_length_label(int64_t row_length);

/* Hands every record to `sink`, checked, until it fails. A record's ids last for that call. */
typedef bool RecordSink(void *context, const Record *record, Error *err);
bool stream_reader_drain(StreamReader *reader, RecordSink *sink, void *context, Error *err);
void stream_reader_close(StreamReader *reader);
