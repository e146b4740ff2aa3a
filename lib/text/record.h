/* The text in a line of JSON Lines. */
#pragma once

#include "base/lines.h"

/* Replaces `text` by the string at `key`. A lone surrogate becomes U+FFFD. If the line is no object, or has no such
   string, the error is ERROR_DAMAGE and lists the keys that it has. */
bool record_field(Span line, const char *key, Buffer *text, Error *err);
