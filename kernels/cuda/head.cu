/* The output layer and its loss, a chunk of tokens at a time. A chunk's logits become their own gradient in place.

   Losses alone come from float logits: a trained GPT-2's lie near -100, where bf16 steps by a half. */
#include "kernels/cuda/head.cuh"

#include <float.h>

namespace {

/* An H100's multiprocessor holds two of GPT-2's rows, so that one block can load while the other computes. A longer row
   has it to itself, and gets twice the threads. */
constexpr int MAX_THREADS = 1024;
constexpr int64_t SHORT_ROW_BYTES = 110 << 10;
constexpr int64_t MAX_CHUNK_TOKENS = 8192;
constexpr size_t MAX_CHUNK_BYTES = 1 << 30;

/* Chunks are large, since each reads and writes the whole of the weight's gradient. */
int64_t chunk_tokens(int64_t padded_vocab, size_t logit_size) {
    int64_t tokens = MAX_CHUNK_TOKENS;
    while (tokens * padded_vocab * logit_size > MAX_CHUNK_BYTES) tokens /= 2;
    return tokens;
}

__global__ void cap_logits(float *logits, int64_t count, float cap) {
    const int64_t at = thread_item();
    if (at < count) logits[at] = soft_cap(logits[at], cap);
}

/* A block takes a token, and the arrays of `loss` start at the chunk's first. One pass over the logits is an online
   softmax, which gives their logsumexp. In training, a second pass replaces each by its gradient:

       d_logit = weight * (softmax - 1 if it is the target's) * the soft cap's derivative

   The first `held` logits are copied to shared memory for both passes, each by the thread that uses it. The rest of a
   long row is read twice, and is little enough to be in the L2 cache the second time. */
template <typename P>
__global__ void __launch_bounds__(MAX_THREADS)
    cross_entropy(void *logits, int vocab, int padded, int held, float cap, HeadLoss loss) {
    const int64_t token = blockIdx.x;
    const int64_t row = token * padded;
    const int begin = threadIdx.x * P::SIZE;
    const int stride = blockDim.x * P::SIZE;
    const float weight = loss.weights[token];
    if (weight == 0) {
        for (int id = begin; loss.d_in && id < padded; id += stride) P{}.store(logits, row + id);
        if (threadIdx.x == 0) loss.losses[token] = 0;
        if (threadIdx.x == 0 && loss.hits) loss.hits[token] = 0;
        return;
    }

    auto &scratch = shared_as<float[WARP]>();
    typename P::Dtype *copy = reinterpret_cast<typename P::Dtype *>(scratch + WARP);
    constexpr int COPIED = 16 / sizeof *copy;
    for (int id = begin; id < held; id += stride) {
        const auto *from = static_cast<const typename P::Dtype *>(logits) + row + id;
        unrolled_for (int i = 0; i < P::SIZE; i += COPIED) copy_async<16>(copy + id + i, from + i, /*wanted=*/true);
    }
    if (held) wait_for_copies();
    const auto load = [&](int id) { return id < held ? P::load(copy, id) : P::load(logits, row + id); };

    const int target = loss.targets[token];
    const float target_logit = soft_cap(Pack<typename P::Dtype, 1>::load(logits, row + target)[0], cap);
    float running_max = -FLT_MAX; /* It is finite, since a thread may have no logit, and inf - inf is NaN. */
    float running_sum = 0;
    for (int id = begin; id < vocab; id += stride) {
        P x = load(id);
        const float old_max = running_max;
        unrolled_for (int i = 0; i < P::SIZE; i++) {
            x[i] = id + i < vocab ? soft_cap(x[i], cap) : -INFINITY;
            running_max = fmaxf(running_max, x[i]);
        }
        running_sum *= fast_exp(old_max - running_max);
        unrolled_for (int i = 0; i < P::SIZE; i++) running_sum += fast_exp(x[i] - running_max);
    }
    const float row_max = block_reduce<Max>(running_max, scratch);
    const float row_sum = block_reduce<Sum>(running_sum * fast_exp(running_max - row_max), scratch);
    if (threadIdx.x == 0) loss.losses[token] = row_max - target_logit + logf(row_sum);
    if (threadIdx.x == 0 && loss.hits) loss.hits[token] = target_logit == row_max;

    const float factor = weight / row_sum;
    for (int id = begin; loss.d_in && id < padded; id += stride) {
        P x = load(id);
        unrolled_for (int i = 0; i < P::SIZE; i++) {
            const float logit = soft_cap(x[i], cap);
            if (id + i < vocab) {
                const float d_capped = factor * fast_exp(logit - row_max) - (id + i == target ? weight : 0);
                x[i] = d_capped * soft_cap_derivative(logit, cap);
            } else {
                x[i] = 0;
            }
        }
        x.store(logits, row + id);
    }
}

/* How many of a row's logits shared memory is to hold. */
int64_t held_logits(const Gpu *gpu, int64_t padded, size_t logit_size) {
    if (!gpu->fast[HELD_LOGITS]) return 0;
    const int64_t room = (int64_t)((gpu->shared_bytes - sizeof(float[WARP])) / logit_size);
    return min64(padded, room / WIDE * WIDE);
}

template <typename Logit> void score_chunks(Gpu *gpu, const Head &op, const HeadLoss &all) {
    const int64_t padded = round_up(op.vocab, VOCAB_MULTIPLE);
    const int64_t chunk = chunk_tokens(padded, sizeof(Logit));
    const bool is_short = padded * (int64_t)sizeof(Logit) <= SHORT_ROW_BYTES;
    const int threads = (int)min64(is_short ? MAX_THREADS / 2 : MAX_THREADS, round_up(padded / WIDE, WARP));
    const int64_t held = all.d_in ? held_logits(gpu, padded, sizeof(Logit)) : 0;
    void *logits = gpu->workspace;
    for (int64_t first = 0; first < op.tokens; first += chunk) {
        const LayerShape layer = {.tokens = min64(chunk, op.tokens - first), .inputs = op.width, .outputs = padded};
        const int64_t offset = first * op.width * (int64_t)gpu->dtype_size;
        const void *in = static_cast<const char *>(op.in) + offset;
        const HeadLoss loss = {.losses = all.losses + first,
                               .targets = all.targets + first,
                               .weights = all.weights + first,
                               .d_in = all.d_in ? static_cast<char *>(all.d_in) + offset : nullptr,
                               .d_weight = all.d_weight,
                               .hits = all.hits ? all.hits + first : nullptr};
        const Head part = {
            .in = in, .weight = op.weight, .tokens = layer.tokens, .width = op.width, .vocab = op.vocab, .cap = op.cap};
        if (hopper_head(gpu, part, loss)) continue;
        matmul(gpu, "head", forward_gemm(logits, in, op.weight, layer, loss.d_in ? STORE_DTYPE : STORE_FLOATS));
        const int64_t logit_bytes = layer.tokens * padded * (int64_t)sizeof(Logit);
        const Grid grid = {
            .blocks = layer.tokens, .threads = threads, .shared_bytes = sizeof(float[WARP]) + held * sizeof(Logit)};
        launch<cross_entropy<Pack<Logit, WIDE>>>(gpu, moving("cross-entropy", (loss.d_in ? 2 : 1) * logit_bytes), grid,
                                                 logits, (int)op.vocab, (int)padded, (int)held, op.cap, loss);
        if (!loss.d_in) continue;
        matmul(gpu, "head: d_in", input_gradient_gemm(loss.d_in, logits, op.weight, layer));
        matmul(gpu, "head: d_weight", weight_gradient_gemm(loss.d_weight, logits, in, layer));
    }
}

} // namespace

void gpu_head_loss(Device *device, const Head *op, const HeadLoss *loss) {
    if (loss->d_in)
        with_dtype(device, [&](auto dtype) { score_chunks<decltype(dtype)>(gpu_of(device), *op, *loss); });
    else
        score_chunks<float>(gpu_of(device), *op, *loss);
}

void gpu_head_logits(Device *device, const Head *op, float *logits) {
    const LayerShape layer = {.tokens = op->tokens, .inputs = op->width, .outputs = op->vocab};
    matmul(gpu_of(device), "head", forward_gemm(logits, op->in, op->weight, layer, STORE_FLOATS));
    if (op->cap != 0)
        launch<cap_logits>(gpu_of(device), "soft cap", thread_each(op->tokens * op->vocab), logits,
                           op->tokens * op->vocab, op->cap);
}

/* A chunk of logits, which are floats for the losses alone and are in the dtype for training. */
int64_t head_workspace(const Device *device, const Extent *extent) {
    const int64_t padded = round_up(extent->vocab, VOCAB_MULTIPLE);
    const int64_t scored = min64(extent->tokens, chunk_tokens(padded, sizeof(float)));
    const int64_t trained = extent->backward ? min64(extent->tokens, chunk_tokens(padded, device->dtype_size)) : 0;
    const int64_t beside_logits = hopper_head_workspace(device, trained, extent->width, padded);
    return max64(scored * padded * (int64_t)sizeof(float),
                 trained * padded * (int64_t)device->dtype_size + beside_logits);
}
