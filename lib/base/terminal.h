/* Keeps text from corpora, models and file names from commanding a terminal. */
#pragma once

#include <stddef.h>

/* Copies what fits of a text, with each control character but tab and newline spelled as JSON spells it: \u001b. */
void terminal_spell(const char *text, char *out, size_t size);

/* If standard output is a terminal, all that goes through stdout is from now on written so. */
void terminal_guard_output(void);
