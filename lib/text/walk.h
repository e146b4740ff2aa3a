/* The files that some paths stand for: those in folders and archives too, decompressed, in a fixed order. Hidden files,
   and those that a Mac or Windows leaves behind, are passed over unless they are named. */
#pragma once

#include "base/source.h"

typedef struct Walk Walk;

/* Fails at once if a path is missing. Unless it `unpacks`, every file is taken as it is. */
Walk *walk_open(char *const *paths, int count, bool unpacks, Error *err);

/* Sets `file` to the next, which lasts until the next call; or to NULL after the last. */
bool walk_next(Walk *walk, Source **file, Error *err);

/* The share of the paths' bytes that has been read, or -1 if their size is unknown. */
double walk_fraction(const Walk *walk);

void walk_close(Walk *walk);
