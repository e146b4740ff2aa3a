/* Records shown on standard output, for people and scripts. */
#pragma once

#include "data/stream.h"
#include "text/tokenizer.h"

typedef enum {
    PRINT_IDS,  /* a line of decimal ids for each document */
    PRINT_TEXT, /* the documents' exact bytes */
    PRINT_JSON, /* an object for each document, which is held in memory until it ends */
} PrintStyle;

typedef struct {
    PrintStyle style;
    const Bpe *bpe;              /* may be NULL but for PRINT_TEXT */
    const char *between, *after; /* PRINT_TEXT: what stands between documents, and after each */
    const char *members;         /* PRINT_JSON: more for the next packed row, each with its comma; or NULL */
    bool started, in_document;
    Ids document;
} Printer;

/* A RecordSink whose context is a Printer. */
bool printer_put(void *context, const Record *record, Error *err);
void printer_free(Printer *printer);
