/* GPT-2's rule for cutting text into words, which merges never cross. It is the regular expression

       's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+

   by Unicode 16.0. A byte that is not UTF-8 counts as punctuation. */
#pragma once

#include <stddef.h>

/* Where a word ends can depend on this many bytes after it, and no more. */
enum { SPLIT_LOOKAHEAD = 8 };

/* The length of the first word of `text`, which is not empty. */
size_t split_word(const char *text, size_t size);
