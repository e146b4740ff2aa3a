/* How ZeRO divides the parameters among the ranks.

   The flat array of parameters is cut into buckets, which a pass uses one at a time. Each bucket is padded, and cut
   into one shard for each rank. The shards are even, as a reduce-scatter and an all-gather need them to be, so they pay
   no heed to where tensors end. With two layers and two ranks:

       bucket    |     -1      |         0         |         1         |        2         |
       tensors   | embeddings  | qkv proj  up down | qkv proj  up down | final norm, head |
       shards    |  0   |  1   |    0    |    1    |    0    |    1    |    0   |    1    | */
#pragma once

#include "model/params.h"

typedef struct {
    int64_t layers;
    int world_size;
    int64_t blocks_begin, blocks_end, end; /* Offsets in the flat array. */
} Partition;

Partition partition_of(const ParamTable *params, int64_t layers, int world_size);

static inline int64_t partition_buckets(const Partition *partition) { return partition->layers + 2; }

static inline bool partition_is_block(const Partition *partition, int64_t bucket) {
    return bucket > EMBEDDING_BUCKET && bucket < partition->layers;
}

int64_t partition_bucket_of(const Partition *partition, const Param *param);
int64_t partition_offset_in_bucket(const Partition *partition, const Param *param);

/* The values in each shard of a bucket, and in all of them together. Both count the padding. */
int64_t partition_shard_count(const Partition *partition, int64_t bucket);
int64_t partition_bucket_count(const Partition *partition, int64_t bucket);

/* The values that one tensor and one rank's shard have in common, which may be none. */
typedef struct {
    int64_t count;
    int64_t tensor_offset, shard_offset; /* Where they start in each of the two. */
} Slice;

Slice partition_slice(const Partition *partition, const Param *param, int rank);
