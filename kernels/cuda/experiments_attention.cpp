#include "kernels/cuda/experiment.h"

#include <array>
#include <math.h>
#include <utility>

namespace {

/* `op` has its sizes. This gives it inputs, laid out as the model's are, and outputs. */
Attention with_arrays(Experiment &experiment, Attention op) {
    const int64_t tokens = op.rows * op.length;
    const int64_t stride = (op.heads + 2 * op.kv_heads) * op.head_size;
    const int64_t head_bytes = op.head_size * (int64_t)experiment.gpu->dtype_size;
    char *qkv = static_cast<char *>(experiment.input(tokens * stride, 1));
    op.out = experiment.output("out", tokens * op.heads * op.head_size);
    op.logsumexp = experiment.floats(tokens * op.heads);
    op.q = {.data = qkv, .stride = stride};
    op.k = {.data = qkv + op.heads * head_bytes, .stride = stride};
    op.v = {.data = qkv + (op.heads + op.kv_heads) * head_bytes, .stride = stride};
    return op;
}

AttentionGrad gradient_for(Experiment &experiment, const Attention &op) {
    const int64_t tokens = op.rows * op.length;
    char *d_qkv = static_cast<char *>(experiment.output("d_qkv", tokens * op.q.stride));
    const auto gradient_of = [&](Heads heads) {
        return Heads{.data = d_qkv + (static_cast<char *>(heads.data) - static_cast<char *>(op.q.data)),
                     .stride = heads.stride};
    };
    return {.d_q = gradient_of(op.q),
            .d_k = gradient_of(op.k),
            .d_v = gradient_of(op.v),
            .d_out = experiment.input(tokens * op.heads * op.head_size, 1)};
}

void attend_to_cache(Experiment &experiment, int32_t count) {
    const int64_t head_size = 32;
    const int64_t capacity = 300;
    experiment.shape = std::to_string(count) + " queries on a cache, 2 heads of 32 on 1 KV head, window 260";
    const Sequence sequence = {
        .first = 0,
        .count = count,
        .spans = {{.slot = 200, .count = 100}, {.slot = 0, .count = 3}, {.slot = 10, .count = 162 + count}}};
    const std::array<int32_t, 5> slots = {172, 173, 174, 175, 176};
    const KVCache cache = {.entries = experiment.input(2 * capacity * head_size, 1),
                           .capacity = capacity,
                           .slots = (const int32_t *)experiment.copy(slots),
                           .sequences = experiment.copy(sequence),
                           .sequence_count = 1,
                           .longest = count};
    const Attention op = with_arrays(
        experiment,
        {.rows = 1, .length = count, .heads = 2, .kv_heads = 1, .head_size = head_size, .window = 260, .scale = 0.25F});
    gpu_attention_cached(experiment.gpu, &op, &cache);
}

void attend_both_ways(Experiment &experiment, const Attention &sizes) {
    const Attention op = with_arrays(experiment, sizes);
    const AttentionGrad grad = gradient_for(experiment, op);
    gpu_attention(experiment.gpu, &op);
    gpu_attention_backward(experiment.gpu, &op, &grad);
}

/* This is GPT-2's head size, with more than one row, head and tile. Each further shape would be more to compile. */
void attend_with_cudnn(Experiment &experiment, FastPath path, int64_t heads) {
    Gpu *gpu = experiment.gpu;
    experiment.shape = "2 rows of 256, " + std::to_string(heads) + " heads of 64";
    const Attention op = with_arrays(
        experiment, {.rows = 2, .length = 256, .heads = heads, .kv_heads = 2, .head_size = 64, .scale = 0.25F});
    const AttentionGrad grad = gradient_for(experiment, op);
    const Extent extent = {.tokens = op.rows * op.length,
                           .length = op.length,
                           .heads = op.heads,
                           .kv_heads = op.kv_heads,
                           .head_size = op.head_size,
                           .backward = true};
    const int64_t workspace_bytes = max64(attention_workspace(&extent), cudnn_workspace(gpu, &extent));
    gpu->workspace = experiment.floats(workspace_bytes / (int64_t)sizeof(float));
    if (!cudnn_attend(gpu, op, nullptr) || !cudnn_attend(gpu, op, &grad)) {
        gpu->fast[path] = false; /* A library that refuses this is not trusted with other shapes. */
        gpu_attention(gpu, &op);
        gpu_attention_backward(gpu, &op, &grad);
    }
    const int64_t queries = extent.tokens * heads;
    experiment.output_floats("logsumexp", op.logsumexp, queries);
}

} // namespace

void try_decode(Experiment &experiment) { attend_to_cache(experiment, 1); }

/* The length ends inside a tile, and is more than a block owns. */
void try_flash_attention(Experiment &experiment) {
    constexpr int LENGTH = 139;
    for (const int64_t head_size : {32, 64, 128}) {
        for (const float dropout : {0.0F, 0.25F}) {
            experiment.shape =
                "1 row of 139, 1 head of " + std::to_string(head_size) + (dropout != 0 ? ", with dropout" : "");
            attend_both_ways(experiment, {.rows = 1,
                                          .length = LENGTH,
                                          .heads = 1,
                                          .kv_heads = 1,
                                          .head_size = head_size,
                                          .scale = 2 / sqrtf((float)head_size),
                                          .dropout = {.rate = dropout, .key = 1}});
        }
    }
    std::array<int32_t, LENGTH> positions;
    for (int i = 0; i < LENGTH; i++) positions[i] = i % 100;
    experiment.shape = "1 row of 139, 2 heads of 32 on 1 KV head, window 70, 2 documents";
    attend_both_ways(experiment, {.rows = 1,
                                  .length = LENGTH,
                                  .heads = 2,
                                  .kv_heads = 1,
                                  .head_size = 32,
                                  .window = 70,
                                  .positions = (const int32_t *)experiment.copy(positions),
                                  .scale = 0.25F});
    attend_to_cache(experiment, 5);
}

void try_cudnn(Experiment &experiment) { attend_with_cudnn(experiment, CUDNN_ATTENTION, 2); }
void try_cudnn_gqa(Experiment &experiment) { attend_with_cudnn(experiment, CUDNN_GQA, 4); }

/* The tiles are more than a block owns. cuDNN would have to compile the shape, so our other kernel is the twin. */
void try_hopper_attention(Experiment &experiment) {
    const bool has_cudnn = std::exchange(experiment.gpu->fast[CUDNN_ATTENTION], false);
    experiment.shape = "1 row of 320, 2 heads of 64 on 1 KV head";
    attend_both_ways(experiment,
                     {.rows = 1, .length = 320, .heads = 2, .kv_heads = 1, .head_size = 64, .scale = 0.25F});
    experiment.gpu->fast[CUDNN_ATTENTION] = has_cudnn;
}
