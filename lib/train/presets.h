/* The files of pipelines/presets, which are compiled in. Each opens with a comment that describes it. It may name one
   other preset as its base, and so may that one, up to MAX_BASES in a row. */
#pragma once

#include "base/settings.h"

#define CHAT_PRESET "chat"

enum { MAX_BASES = 3 };

typedef struct {
    Settings bases[MAX_BASES]; /* The nearest comes first, and those that it lacks are empty. */
    Settings own;
} Preset;

/* Free the preset whether or not this succeeds. */
bool preset_read(Preset *preset, const char *name, Error *err);
void preset_free(Preset *preset);

/* Prints each preset's name and description, for --preset list. */
void presets_print(void);
