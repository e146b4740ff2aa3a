/* Reading a folder of shards. No file stays open, so there may be any number of them. */
#pragma once

#include "data/manifest.h"
#include "data/tokens.h"

typedef struct {
    char *folder;
    Manifest manifest;           /* made up from the files, if they are another trainer's */
    Buffer foreign[SPLIT_COUNT]; /* then, a ForeignShard for each of its shards */
} Shards;

/* Takes a folder that shard wrote, or one of llm.c's or build-nanogpt's.
   Checks the manifest and every file's header and size; tokens are checked as they are read. Close it either way. */
bool shards_open(Shards *shards, const char *folder, Error *err);

/* Valid while `shards` is, and of no tokens if the folder lacks that split. */
Tokens shards_tokens(const Shards *shards, Split split);

/* One of the packed rows of a kind, within those tokens. */
bool shards_find_row(const Shards *shards, Split split, RowKind kind, int64_t row, Window *window, Error *err);

static inline bool shards_have_checksums(const Shards *shards) {
    return !shards->foreign[SPLIT_TRAIN].size && !shards->foreign[SPLIT_VAL].size;
}

void shards_close(Shards *shards);
