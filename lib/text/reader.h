/* A text file or pipe of any size, read in pieces and cleaned: no BOM, LF line ends, and UTF-8. */
#pragma once

#include "base/file.h"
#include "base/lines.h"

typedef enum { INVALID_ERROR, INVALID_REPLACE, INVALID_KEEP } InvalidBytes;
#define INVALID_CHOICES "error|replace|keep"

typedef struct {
    bool raw; /* keep the BOM and carriage returns */
    InvalidBytes invalid;
} TextRules;

typedef struct {
    File file;
    TextRules rules;
    int64_t offset; /* bytes of the file that have been handed on */
    bool ended;
    Buffer held; /* read, but not yet handed on */
} TextReader;

/* Close the reader whether or not this succeeds. */
bool text_reader_open(TextReader *reader, const char *path, TextRules rules, Error *err);

/* Appends the next piece to `out`. The last piece, which may be empty, sets `ended`. */
bool text_reader_next(TextReader *reader, Buffer *out, Error *err);
void text_reader_close(TextReader *reader);
