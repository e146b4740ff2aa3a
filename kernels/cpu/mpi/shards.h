/* Reduce-scatter and all-gather, in which each rank exchanges pieces directly with every other. Open MPI's own
   non-blocking reduce-scatter passes the whole array through one rank, and MPI has no bf16. */
#pragma once

#include "kernels/ops.h"

/* An array with a shard for each rank. Where it ends early, the last shards are short or empty. */
typedef struct {
    char *data;
    int64_t bytes, shard_bytes;
    bool is_bf16; /* Otherwise a sum takes it as floats. */
} Shards;

/* Reserves the scratch memory, which is a few megabytes at any world size. */
bool shards_open(const Communicator *comm, Error *err);
void shards_close(void);

/* Both work in place. Sums are made in floats, in the order of the ranks, and rounded once. */
bool shards_reduce_scatter(const Shards *shards, Error *err);
bool shards_all_gather(const Shards *shards, Error *err);
