/* Folders of other trainers' shards: llm.c's .bin files and build-nanogpt's .npy, of GPT-2's ids. They have no
   checksums. */
#pragma once

#include "data/shards.h"

typedef struct {
    char name[NAME_MAX + 1];
    int64_t offset; /* of its first id */
} ForeignShard;

/* Whether it has such files, and no sign that shard wrote or is writing it. */
bool foreign_is_folder(const char *folder);

/* Fills in `shards`, whose folder is set. */
bool foreign_open(Shards *shards, Error *err);

bool foreign_read(const Shards *shards, const ForeignShard *shard, int64_t first, int64_t count, int32_t *ids,
                  Error *err);
