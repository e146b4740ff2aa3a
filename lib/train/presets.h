/* The files of pipelines/presets, which are compiled in. Each opens with a line that describes it, and may name another
   that it starts from. */
#pragma once

#include "base/settings.h"

enum { PRESET_DEPTH = 2 };

/* Reads a preset into the last of `chain`, and the one that it starts from, if any, into the first. */
bool preset_read(Settings chain[PRESET_DEPTH], const char *name, Error *err);

void presets_print(void);
