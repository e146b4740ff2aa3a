#include "dist/partition.h"

#include "base/arith.h"
#include "kernels/ops.h"

/* A cut at a multiple of this many values leaves an array aligned, even one of 16-bit values. */
enum { CUT_MULTIPLE = DEVICE_ALIGNMENT / 2 };

Partition partition_of(const ParamTable *params, int64_t layers, int world_size) {
    return (Partition){.layers = layers,
                       .world_size = world_size,
                       .blocks_begin = params_find(params, ATTENTION_NORM_WEIGHT, 0)->offset,
                       .blocks_end = params_find(params, FINAL_NORM_WEIGHT, NO_LAYER)->offset,
                       .end = params->floats};
}

/* Where a bucket starts in the flat array. All blocks are of one size. */
static int64_t bucket_start(const Partition *partition, int64_t bucket) {
    if (bucket == EMBEDDING_BUCKET) return 0;
    if (bucket > partition->layers) return partition->end;
    const int64_t block_count = (partition->blocks_end - partition->blocks_begin) / partition->layers;
    return partition->blocks_begin + bucket * block_count;
}

int64_t partition_bucket_of(const Partition *partition, const Param *param) {
    if (param->offset < partition->blocks_begin) return EMBEDDING_BUCKET;
    if (param->offset >= partition->blocks_end) return partition->layers;
    return param->layer;
}

int64_t partition_offset_in_bucket(const Partition *partition, const Param *param) {
    return param->offset - bucket_start(partition, partition_bucket_of(partition, param));
}

int64_t partition_shard_count(const Partition *partition, int64_t bucket) {
    const int64_t unpadded = bucket_start(partition, bucket + 1) - bucket_start(partition, bucket);
    return round_up(ceil_div(unpadded, partition->world_size), CUT_MULTIPLE);
}

int64_t partition_bucket_count(const Partition *partition, int64_t bucket) {
    return partition->world_size * partition_shard_count(partition, bucket);
}

Slice partition_slice(const Partition *partition, const Param *param, int rank) {
    const int64_t shard_count = partition_shard_count(partition, partition_bucket_of(partition, param));
    const int64_t shard_begin = rank * shard_count;
    const int64_t tensor_begin = partition_offset_in_bucket(partition, param);
    const int64_t begin = max64(shard_begin, tensor_begin);
    const int64_t end = min64(shard_begin + shard_count, tensor_begin + param->count);
    if (begin >= end) return (Slice){.count = 0};
    return (Slice){.count = end - begin, .tensor_offset = begin - tensor_begin, .shard_offset = begin - shard_begin};
}
