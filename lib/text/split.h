/* GPT-2's rule for cutting text into words, which merges never cross. It is the regular expression

       's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+

   by Unicode 16.0. A byte that is not UTF-8 counts as punctuation. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The length of the first word of `text`, which is not empty. This is the rule as it reads. */
size_t split_word(const char *text, size_t size);

enum { SPLIT_BATCH = 256, SPLIT_ROOM = SPLIT_BATCH + 64 };

/* The same, but fast: writes where each of the next SPLIT_BATCH words or so ends, and returns how many. `text` is
   under 4 GiB. */
size_t split_words(const char *text, size_t size, uint32_t ends[SPLIT_ROOM]);

/* The last place from `low` to `high`, where 0 < low and high < size, at which the text can be cut and its sides split
   apart, whatever follows it; or 0. No such place is inside END_OF_TEXT. With `at_space` it is before ASCII white
   space, so that the sides can be normalised apart too. */
size_t split_last_cut(const char *text, size_t size, size_t low, size_t high, bool at_space);
