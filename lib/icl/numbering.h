/* Numbers for distinct texts, from 0 in the order that they are met. It keeps only each text's 64-bit checksum. */
#pragma once

#include "base/lines.h"

/* Starts as {0}. */
typedef struct {
    uint64_t *keys;
    int32_t *numbers;
    int64_t count, capacity;
} Numbering;

/* Returns the text's number, which is `count` - 1 if it is new; or -1. */
int32_t numbering_of(Numbering *numbering, Span text, Error *err);
void numbering_free(Numbering *numbering);
