/* Attention: the choice of kernel, and the small steps around it. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/source.cuh"

namespace {

constexpr int DELTA_LANES = 8, FEW_QUERIES = 4;

/* delta = dot(out, d_out) for each token and head. DELTA_LANES lanes share one. */
template <typename P> __global__ void find_deltas(AttentionArgs args) {
    const Attention &op = args.op;
    const int64_t vector = thread_item() / DELTA_LANES;
    const int64_t token = vector / op.heads;
    const bool inside = token < op.rows * op.length;
    float sum = 0;
    for (int64_t i = threadIdx.x % DELTA_LANES * P::SIZE; inside && i < op.head_size; i += DELTA_LANES * P::SIZE) {
        const P out = P::load(op.out, vector * op.head_size + i);
        const P d_out = P::load(args.grad.d_out, vector * op.head_size + i);
        unrolled_for (int j = 0; j < P::SIZE; j++) sum += out[j] * d_out[j];
    }
    sum = warp_reduce<Sum, DELTA_LANES>(sum);
    if (inside && threadIdx.x % DELTA_LANES == 0) {
        const int64_t row_and_head = token / op.length * op.heads + vector % op.heads;
        args.deltas[row_and_head * op.length + token % op.length] = sum;
    }
}

/* Copies each token's k and v to its slot. */
template <typename P> __global__ void fill_kv_cache(KVCache cache, Attention op) {
    const int64_t width = op.kv_heads * op.head_size;
    const auto [token, column] = thread_place<P>(width);
    if (token >= op.length) return;
    const int64_t at = cache.slots[token] * 2 * width + column;
    P::load(op.k.data, token * op.k.stride + column).store(cache.entries, at);
    P::load(op.v.data, token * op.v.stride + column).store(cache.entries, at + width);
}

void forward(Gpu *gpu, const AttentionArgs &args) {
    if (flash_applies(gpu, args.op.head_size))
        flash_forward(gpu, args);
    else
        tiled_forward(gpu, args);
}

} // namespace

void gpu_attention(Device *device, const Attention *op) {
    Gpu *gpu = gpu_of(device);
    if (hopper_attend(gpu, *op, /*grad=*/nullptr)) return;
    if (cudnn_attend(gpu, *op, /*grad=*/nullptr)) return;
    forward(gpu, {.op = *op, .dropout = mask_of(gpu, op->dropout).dropout});
}

void gpu_attention_backward(Device *device, const Attention *op, const AttentionGrad *grad) {
    Gpu *gpu = gpu_of(device);
    if (hopper_attend(gpu, *op, grad)) return;
    if (cudnn_attend(gpu, *op, grad)) return;
    const AttentionArgs args = {.op = *op,
                                .grad = *grad,
                                .deltas = static_cast<float *>(device->workspace),
                                .dropout = mask_of(gpu, op->dropout).dropout};
    with_packs(gpu, op->head_size, [&](auto pack) {
        launch<find_deltas<decltype(pack)>>(
            gpu, sweeping(gpu, "attention: deltas", 2, op->rows * op->length * op->heads * op->head_size),
            thread_each(op->rows * op->length * op->heads * DELTA_LANES), args);
    });
    if (flash_applies(gpu, op->head_size))
        flash_backward(gpu, args);
    else
        tiled_backward(gpu, args);
}

void gpu_attention_cached(Device *device, const Attention *op, const KVCache *cache) {
    Gpu *gpu = gpu_of(device);
    with_packs(gpu, op->head_size, [&](auto pack) {
        launch<fill_kv_cache<decltype(pack)>>(
            gpu, "attention: cache", thread_each(op->length * op->kv_heads * op->head_size / pack.SIZE), *cache, *op);
    });
    const AttentionArgs args = {.op = *op, .cache = *cache};
    if (gpu->fast[DECODE_ATTENTION] && cache->longest <= FEW_QUERIES)
        decode_forward(gpu, args);
    else
        forward(gpu, args);
}

/* The deltas, and on Hopper the logsumexps beside them. */
int64_t attention_workspace(const Extent *extent) {
    return extent->backward ? 2 * extent->tokens * extent->heads * (int64_t)sizeof(float) : 0;
}
