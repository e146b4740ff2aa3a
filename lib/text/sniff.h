/* What a file of a corpus is, by its name and its first bytes. */
#pragma once

#include "base/lines.h"
#include "text/rules.h"

/* Refuses, by name, a format that is no text. `bytes` are as they lie in the file. */
bool sniff_binary(const char *name, Span bytes, const TextRules *rules, Error *err);

/* Chooses between text and JSON Lines, unless the rules do, and refuses other JSON. `text` is decoded. */
bool sniff_format(const char *name, Span text, const TextRules *rules, TextFormat *format, Error *err);
