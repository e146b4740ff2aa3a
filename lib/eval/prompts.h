/* A file of prompts: one on each line; or, if the first line is a JSON object, each in the field "prompt" of one. */
#pragma once

#include "base/lines.h"

typedef struct {
    Span *items;
    int64_t count;
    Buffer text;
} Prompts;

/* "-" is standard input. Blank lines are passed over. Free them either way. */
bool prompts_read(Prompts *prompts, const char *path, Error *err);
void prompts_free(Prompts *prompts);
