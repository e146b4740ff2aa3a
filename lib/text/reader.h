/* A file of any size, read in pieces and cleaned: UTF-8, no BOM, and LF line ends. */
#pragma once

#include "base/source.h"
#include "text/rules.h"

#include <iconv.h>

enum { TEXT_PIECE_BYTES = 128 << 10 };

typedef struct {
    const TextRules *rules;
    iconv_t converter; /* if the rules name an encoding */
    Buffer held;       /* read, but not yet handed on */

    Source *source;
    int64_t offset; /* bytes of the source that have been handed on */
    bool ended, after_return;
    TextFormat format; /* known after the first piece */
} TextReader;

/* Fails for an encoding that is not known, and then needs no freeing. */
bool text_reader_new(TextReader *reader, const TextRules *rules, Error *err);

/* Turns to a new source, which stays the caller's. */
void text_reader_start(TextReader *reader, Source *source);

/* Appends the next piece to `out`. The last piece, which may be empty, sets `ended`. */
bool text_reader_next(TextReader *reader, Buffer *out, Error *err);

void text_reader_free(TextReader *reader);
