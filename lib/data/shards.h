/* Reading a folder of shards. No file stays open, so there may be any number of them. */
#pragma once

#include "data/manifest.h"
#include "data/tokens.h"

typedef struct {
    Path folder;
    Manifest manifest;
} Shards;

/* Checks the manifest and every file's header and size; tokens are checked as they are read. Close it either way. */
bool shards_open(Shards *shards, const char *folder, Error *err);

/* Valid while `shards` is, and of no tokens if the folder lacks that split. */
Tokens shards_tokens(const Shards *shards, Split split);
void shards_close(Shards *shards);
