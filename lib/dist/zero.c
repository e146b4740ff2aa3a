#include "dist/zero.h"

#include "base/arith.h"
#include "base/memory.h"

#include <stdlib.h>

enum { NO_BUCKET = EMBEDDING_BUCKET - 1, BLOCK_BUFFERS = 2 };

static int64_t head_bucket(const Zero *zero) { return zero->partition.layers; }
static int shard_of(const Zero *zero, int rank) { return zero->stage == 0 ? 0 : rank; }
static int own_shard(const Zero *zero) { return shard_of(zero, zero->ranks->rank); }
static int64_t shard_count(const Zero *zero, int64_t bucket) { return partition_shard_count(&zero->partition, bucket); }

static int64_t bucket_count(const Zero *zero, int64_t bucket) {
    return partition_bucket_count(&zero->partition, bucket);
}

/* The two layouts that zero.h draws. Offsets count values. */

typedef enum { EVERY_BUCKET, BUFFERED_BLOCKS } Layout;

static Layout weights_layout(const Zero *zero) { return zero->stage >= 3 ? BUFFERED_BLOCKS : EVERY_BUCKET; }
static Layout gradients_layout(const Zero *zero) { return zero->stage >= 2 ? BUFFERED_BLOCKS : EVERY_BUCKET; }

static bool is_buffered(const Zero *zero, Layout layout, int64_t bucket) {
    return layout == BUFFERED_BLOCKS && partition_is_block(&zero->partition, bucket);
}

static int64_t count_outside_blocks(const Zero *zero) {
    return bucket_count(zero, EMBEDDING_BUCKET) + bucket_count(zero, head_bucket(zero));
}

static int64_t bucket_offset(const Zero *zero, Layout layout, int64_t bucket) {
    const int64_t embeddings = bucket_count(zero, EMBEDDING_BUCKET);
    const int64_t block = bucket_count(zero, 0);
    if (bucket == EMBEDDING_BUCKET) return 0;
    if (layout == EVERY_BUCKET) return embeddings + bucket * block;
    if (bucket == head_bucket(zero)) return embeddings;
    return count_outside_blocks(zero) + bucket % BLOCK_BUFFERS * block;
}

static int64_t own_blocks_offset(const Zero *zero) {
    return count_outside_blocks(zero) + BLOCK_BUFFERS * bucket_count(zero, 0);
}

static int64_t shard_offset(const Zero *zero, Layout layout, int64_t bucket) {
    if (is_buffered(zero, layout, bucket)) return own_blocks_offset(zero) + bucket * shard_count(zero, bucket);
    return bucket_offset(zero, layout, bucket) + own_shard(zero) * shard_count(zero, bucket);
}

static int64_t layout_count(const Zero *zero, Layout layout) {
    if (layout == BUFFERED_BLOCKS) return own_blocks_offset(zero) + zero->partition.layers * shard_count(zero, 0);
    return count_outside_blocks(zero) + zero->partition.layers * bucket_count(zero, 0);
}

static void *weights_at(const Zero *zero, int64_t offset) {
    return (char *)zero->model->weights + (size_t)offset * zero->model->device->dtype_size;
}

Slice zero_slice(const Zero *zero, const Param *param, int rank) {
    return partition_slice(&zero->partition, param, shard_of(zero, rank));
}

static int64_t slice_offset(const Zero *zero, Layout layout, const Param *param) {
    const Slice slice = zero_slice(zero, param, zero->ranks->rank);
    return shard_offset(zero, layout, partition_bucket_of(&zero->partition, param)) + slice.shard_offset;
}

void *zero_weights(const Zero *zero, const Param *param) {
    return weights_at(zero, slice_offset(zero, weights_layout(zero), param));
}

float *zero_gradients(const Zero *zero, const Param *param) {
    return zero->model->gradients + slice_offset(zero, gradients_layout(zero), param);
}

float *zero_gradient_shard(const Zero *zero, int64_t bucket) {
    return zero->model->gradients + shard_offset(zero, gradients_layout(zero), bucket);
}

static float *gradient_bucket(const Zero *zero, int64_t bucket) {
    return zero->model->gradients + bucket_offset(zero, gradients_layout(zero), bucket);
}

/* The weights' way to the ranks. */

void zero_note_new_weights(Zero *zero) {
    zero->is_stale = zero->stage > 0;
    for (int i = 0; i < BLOCK_BUFFERS; i++) zero->buffered[i] = NO_BUCKET;
}

static void start_all_gather(const Zero *zero, int64_t bucket) {
    const Layout layout = weights_layout(zero);
    const Collective all_gather = {.kind = ALL_GATHER_BYTES,
                                   .data = weights_at(zero, bucket_offset(zero, layout, bucket)),
                                   .from = weights_at(zero, shard_offset(zero, layout, bucket)),
                                   .bytes = shard_count(zero, bucket) * (int64_t)zero->model->device->dtype_size};
    ranks_start_collectives(zero->ranks, &all_gather, 1);
}

/* The two blocks with which one pass ends are those with which the next begins, so they are not gathered again. */
static void prefetch_weights(void *context, int64_t bucket) {
    Zero *zero = context;
    if (is_buffered(zero, weights_layout(zero), bucket)) {
        int64_t *buffered = &zero->buffered[bucket % BLOCK_BUFFERS];
        if (*buffered != bucket) start_all_gather(zero, bucket);
        *buffered = bucket;
    } else if (zero->is_stale) {
        start_all_gather(zero, bucket);
        if (bucket == head_bucket(zero)) zero->is_stale = false;
    }
}

static void await_weights(void *context) {
    const Zero *zero = context;
    Device *device = zero->model->device;
    if (zero->stage > 0) device->ops->await_collectives(device);
}

static void on_forward_begin(void *context) {
    const Zero *zero = context;
    ranks_announce_forward(zero->ranks);
}

void zero_join_forward(Zero *zero) {
    for (int64_t bucket = EMBEDDING_BUCKET; bucket <= head_bucket(zero); bucket++) {
        prefetch_weights(zero, bucket);
        await_weights(zero);
    }
}

static void join_forward(void *context) { zero_join_forward(context); }

bool zero_begin_uneven_passes(Zero *zero, Error *err) {
    if (weights_layout(zero) == BUFFERED_BLOCKS) {
        zero->ranks->join_forward = join_forward;
        zero->ranks->join_context = zero;
        return true;
    }
    if (!zero->is_stale) return true;
    zero_join_forward(zero);
    return ranks_wait(zero->ranks, err);
}

void zero_end_uneven_passes(Zero *zero) { zero->ranks->join_forward = NULL; }

/* The gradients' way to their shards. */

static size_t sent_gradient_size(const Zero *zero) {
    return zero->bf16_gradients ? zero->model->device->dtype_size : sizeof(float);
}

/* Where a bucket's gradients lie while they are reduced. */
static char *sent_gradients(const Zero *zero, int64_t bucket) {
    return zero->bf16_gradients ? zero->rounded_gradients : (char *)gradient_bucket(zero, bucket);
}

static CollectiveKind reduction_kind(const Zero *zero) {
    if (zero->stage == 0) return zero->bf16_gradients ? ALL_REDUCE_BF16 : ALL_REDUCE_FLOATS;
    return zero->bf16_gradients ? REDUCE_SCATTER_BF16 : REDUCE_SCATTER_FLOATS;
}

/* Moves the sums of the latest reduction to the own shard, unless they were made there, and frees its buffers. */
static void finish_reduction(Zero *zero) {
    const int64_t bucket = zero->reducing;
    if (bucket == NO_BUCKET) return;
    Device *device = zero->model->device;
    const bool was_buffered = is_buffered(zero, gradients_layout(zero), bucket);
    const int64_t count = shard_count(zero, bucket);
    const size_t skipped_bytes = (size_t)(own_shard(zero) * count) * sent_gradient_size(zero);
    const Accumulate sums = {.to = zero_gradient_shard(zero, bucket),
                             .from = sent_gradients(zero, bucket) + skipped_bytes,
                             .count = count,
                             .from_dtype = zero->bf16_gradients,
                             .overwrites = !was_buffered};

    device->ops->await_collectives(device);
    device->ops->accumulate(device, &sums);
    if (was_buffered)
        device->ops->zero(device, gradient_bucket(zero, bucket), (size_t)bucket_count(zero, bucket) * sizeof(float));
    zero->reducing = NO_BUCKET;
}

static void start_reduction(Zero *zero, int64_t bucket) {
    Device *device = zero->model->device;
    const Collective reduction = {.kind = reduction_kind(zero),
                                  .data = sent_gradients(zero, bucket),
                                  .bytes = shard_count(zero, bucket) * (int64_t)sent_gradient_size(zero)};
    finish_reduction(zero);
    if (zero->bf16_gradients)
        device->ops->to_dtype(device, reduction.data, gradient_bucket(zero, bucket), bucket_count(zero, bucket));
    ranks_start_collectives(zero->ranks, &reduction, 1);
    if (zero->bf16_gradients || is_buffered(zero, gradients_layout(zero), bucket)) zero->reducing = bucket;
}

/* A block takes over the buffer of the last but one, whose reduction has had a block's backward pass to run beside. */
static void on_bucket_begin(void *context, int64_t block) {
    Zero *zero = context;
    finish_reduction(zero);
    if (weights_layout(zero) == BUFFERED_BLOCKS) await_weights(zero);
}

/* The backward pass calls this when it has finished a bucket. This is where gradients are summed over the ranks. */
static void on_bucket_ready(void *context, int64_t bucket) {
    Zero *zero = context;
    Device *device = zero->model->device;
    ranks_show_life(zero->ranks);

    /* Gradients in a buffer cannot wait for the last micro-batch, because the next block but one needs the room. */
    if (zero->last_micro_batch || is_buffered(zero, gradients_layout(zero), bucket)) start_reduction(zero, bucket);
    if (is_buffered(zero, weights_layout(zero), bucket) && bucket >= BLOCK_BUFFERS)
        prefetch_weights(zero, bucket - BLOCK_BUFFERS);

    /* The backward pass ends with the embeddings, and what follows it needs every sum. */
    if (bucket != EMBEDDING_BUCKET) return;
    finish_reduction(zero);
    device->ops->await_collectives(device);
}

void zero_join_backward(Zero *zero) {
    for (int64_t bucket = head_bucket(zero); bucket >= EMBEDDING_BUCKET; bucket--) {
        if (partition_is_block(&zero->partition, bucket - 1)) on_bucket_begin(zero, bucket - 1);
        on_bucket_ready(zero, bucket);
    }
}

void zero_clear_gradients(Zero *zero) {
    Device *device = zero->model->device;
    device->ops->zero(device, zero->model->gradients, (size_t)zero->plan.gradient_count * sizeof(float));
}

/* Planning. */

/* Tells the passes where each tensor and its gradient lie, and whom to call between buckets. */
static void plan_buckets(Zero *zero) {
    const ParamTable *params = &zero->model->params;
    for (int64_t i = 0; i < params->count; i++) {
        const int64_t bucket = partition_bucket_of(&zero->partition, &params->items[i]);
        const int64_t within_bucket = partition_offset_in_bucket(&zero->partition, &params->items[i]);
        zero->weight_offsets[i] = bucket_offset(zero, weights_layout(zero), bucket) + within_bucket;
        zero->gradient_offsets[i] = bucket_offset(zero, gradients_layout(zero), bucket) + within_bucket;
    }
    zero->plan = (BucketPlan){.weight_count = layout_count(zero, weights_layout(zero)),
                              .gradient_count = layout_count(zero, gradients_layout(zero)),
                              .weight_offsets = zero->weight_offsets,
                              .gradient_offsets = zero->gradient_offsets,
                              .on_forward_begin = on_forward_begin,
                              .prefetch_weights = prefetch_weights,
                              .await_weights = await_weights,
                              .on_bucket_begin = on_bucket_begin,
                              .on_bucket_ready = on_bucket_ready,
                              .context = zero};
    zero->model->use.plan = &zero->plan;
}

bool zero_new(Zero *zero, Model *model, Ranks *ranks, ZeroOptions options, Error *err) {
    const size_t tensors = (size_t)model->params.count;
    const bool has_peers = ranks->world_size > 1;
    const int stage = has_peers ? options.stage : 0;
    *zero = (Zero){.ranks = ranks,
                   .model = model,
                   .stage = stage,
                   .bf16_gradients = has_peers && options.bf16_gradients,
                   .partition = partition_of(&model->params, model->config.layers, stage > 0 ? ranks->world_size : 1),
                   .weight_offsets = memory_new(tensors, sizeof(int64_t), err),
                   .gradient_offsets = memory_new(tensors, sizeof(int64_t), err),
                   .reducing = NO_BUCKET};
    if (!zero->weight_offsets || !zero->gradient_offsets) return false;
    zero_note_new_weights(zero);
    plan_buckets(zero);
    return true;
}

static int64_t count_in_own_shards(const Zero *zero) {
    return layout_count(zero, EVERY_BUCKET) / zero->partition.world_size;
}

void zero_lay_out(Zero *zero, Arena *arena) {
    const size_t dtype_size = arena->device->dtype_size;
    const int64_t beside_shards = layout_count(zero, BUFFERED_BLOCKS) - count_in_own_shards(zero);
    if (weights_layout(zero) == BUFFERED_BLOCKS)
        arena_count_as_buffers(arena, FOR_WEIGHTS, beside_shards * (int64_t)dtype_size);
    if (gradients_layout(zero) == BUFFERED_BLOCKS)
        arena_count_as_buffers(arena, FOR_GRADIENTS, beside_shards * (int64_t)sizeof(float));

    if (!zero->bf16_gradients) return;
    const int64_t larger_end = max64(bucket_count(zero, EMBEDDING_BUCKET), bucket_count(zero, head_bucket(zero)));
    zero->rounded_gradients = arena_take(arena, FOR_BUFFERS, max64(larger_end, bucket_count(zero, 0)), dtype_size);
}

/* In a reduce-scatter or an all-gather a rank sends all but its own share, and a ring all-reduce is one of each. */
int64_t zero_bytes_sent(const Zero *zero, int64_t micro_batches) {
    const int64_t layers = zero->partition.layers;
    const int64_t block = bucket_count(zero, 0);
    int64_t reduced = layout_count(zero, EVERY_BUCKET);
    int64_t gathered = layout_count(zero, EVERY_BUCKET);
    if (gradients_layout(zero) == BUFFERED_BLOCKS) reduced += (micro_batches - 1) * layers * block;
    if (weights_layout(zero) == BUFFERED_BLOCKS)
        gathered += (2 * micro_batches - 1) * max64(0, layers - BLOCK_BUFFERS) * block;

    const size_t gathered_size = zero->stage == 0 ? sent_gradient_size(zero) : zero->model->device->dtype_size;
    const int64_t bytes = reduced * (int64_t)sent_gradient_size(zero) + gathered * (int64_t)gathered_size;
    return bytes - bytes / zero->ranks->world_size;
}

void zero_free(Zero *zero) {
    free(zero->weight_offsets);
    free(zero->gradient_offsets);
}
