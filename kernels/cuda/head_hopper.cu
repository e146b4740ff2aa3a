/* The output layer's gradient on Hopper, with no pass over the logits but the GEMMs' own.

   A softmax may shift its logits by anything, and bf16 has the range of a float. So the GEMM's epilogue stores
   e = exp(logit - the target's logit), and adds up each token's. With that total, which is at least 1,

       loss = log(total)        d_logit = weight / total * (e - total if it is the target's)

   Only the target's e needs changing. The factor before the bracket goes onto the rows of d_in after its GEMM, and onto
   those of `in` before d_weight's. The soft cap's derivative is multiplied into what is stored. */
#include "kernels/cuda/head.cuh"
#include "kernels/cuda/hopper_gemm.cuh"

#include <float.h>

namespace {

using hopper_gemm::BoxSums;
using hopper_gemm::Place;
using hopper_gemm::TILE_BOXES;
using hopper_gemm::TILE_COLUMNS;

/* Beyond this, which is a loss of 55, the GEMMs' operands come near the ends of bf16's range. */
constexpr float LARGEST_TOTAL = 0x1p80F;

/* A token that is not scored has this shift, which makes each e zero. */
constexpr float ABOVE_ANY_LOGIT = 1e30F;

/* The arrays that lie in the workspace, in this order. */
struct Chunk {
    Head op;
    HeadLoss loss;
    int padded, tiles;  /* the padded vocabulary, and the GEMM's tiles across it */
    bf16 *exponentials; /* (tokens, padded) */
    bf16 *scaled_in;    /* (tokens, width) */
    float *totals;      /* (tokens, tiles) */
    float *shifts;      /* (tokens) */
    float *factors;     /* (tokens) */
};

/* A whole warp calls this. */
INLINE float logit_of(const Head &op, int64_t token, int64_t id) {
    float sum = 0;
    for (int64_t column = (int64_t)threadIdx.x % WARP * WIDE; column < op.width; column += (int64_t)WARP * WIDE) {
        const Bf16Pack x = Bf16Pack::load(op.in, token * op.width + column);
        const Bf16Pack weight = Bf16Pack::load(op.weight, id * op.width + column);
        unrolled_for (int i = 0; i < WIDE; i++) sum += x[i] * weight[i];
    }
    return soft_cap(warp_reduce<Sum>(sum), op.cap);
}

/* A warp takes a token. */
__global__ void find_shifts(Chunk chunk) {
    const int64_t token = thread_item() / WARP;
    if (token >= chunk.op.tokens) return;
    const bool is_scored = chunk.loss.weights[token] != 0;
    const float shift = is_scored ? logit_of(chunk.op, token, chunk.loss.targets[token]) : ABOVE_ANY_LOGIT;
    if (threadIdx.x % WARP == 0) chunk.shifts[token] = shift;
}

template <bool CAPPED> struct Exponentiate : hopper_gemm::GemmEpilogue {
    Chunk chunk;
    float shifts[2], totals[2]; /* of the lane's two rows; the shifts are in base 2 */

    INLINE void on_sums(BoxSums &sums, Place corner, int box) {
        if (box == 0) begin_rows(corner);
        const int ids_left = (int)chunk.op.vocab - corner.column - box * BOX_COLUMNS - BoxSums::column_of(0);
        const float inverse_cap = fast_reciprocal(chunk.op.cap);
        const float to_base_2 = CAPPED ? chunk.op.cap * LOG2_E : LOG2_E;
        unrolled_for (int i = 0; i < BoxSums::COUNT; i++) {
            const float x = CAPPED ? fast_tanh(sums.at[i], inverse_cap) : sums.at[i];
            float e = fast_exp2(x * to_base_2 - shifts[BoxSums::slot_of(i)]);
            if (BoxSums::columns_past_first(i) >= ids_left) e = 0;
            totals[BoxSums::slot_of(i)] += e;
            sums.at[i] = CAPPED ? e * (1 - x * x) : e;
        }
        if (box == TILE_BOXES - 1) end_rows(corner);
    }

    INLINE void begin_rows(Place corner) {
        unrolled_for (int slot = 0; slot < 2; slot++) {
            shifts[slot] = chunk.shifts[min(corner.row + BoxSums::row_of(slot), (int)chunk.op.tokens - 1)] * LOG2_E;
            totals[slot] = 0;
        }
    }

    INLINE void end_rows(Place corner) const {
        unrolled_for (int slot = 0; slot < 2; slot++) {
            const int64_t token = corner.row + BoxSums::row_of(slot);
            const float total = warp_reduce<Sum, 4>(totals[slot]);
            if (threadIdx.x % 4 == 0 && token < chunk.op.tokens)
                chunk.totals[token * chunk.tiles + corner.column / TILE_COLUMNS] = total;
        }
    }

    INLINE void store(int64_t at, uint4 bits, uint4) const { *(uint4 *)(chunk.exponentials + at) = bits; }
};

struct Softmax {
    float shift, total;
};

/* Makes a token's exponentials again, shifted by its largest logit. That takes dot products with the whole table,
   twice, but only a target that the model holds impossible needs it. The whole block calls this. */
INLINE Softmax shift_by_largest(const Chunk &chunk, int64_t token) {
    const Head &op = chunk.op;
    auto &scratch = shared_as<float[WARP]>();
    const int warps = blockDim.x / WARP;
    float largest = -FLT_MAX;
    for (int id = threadIdx.x / WARP; id < op.vocab; id += warps) largest = fmaxf(largest, logit_of(op, token, id));
    largest = block_reduce<Max>(largest, scratch);
    float total = 0;
    for (int id = threadIdx.x / WARP; id < op.vocab; id += warps) {
        const float logit = logit_of(op, token, id);
        if (threadIdx.x % WARP != 0) continue;
        const float e = fast_exp(logit - largest);
        total += e;
        chunk.exponentials[token * chunk.padded + id] = (bf16)(e * soft_cap_derivative(logit, op.cap));
    }
    return {.shift = largest, .total = block_reduce<Sum>(total, scratch)};
}

/* A block takes a token. */
__global__ void finish_softmax(Chunk chunk) {
    const Head &op = chunk.op;
    const int64_t token = blockIdx.x;
    const float weight = chunk.loss.weights[token];
    const float target_logit = chunk.shifts[token];
    float total = 0;
    for (int tile = threadIdx.x; tile < chunk.tiles; tile += blockDim.x)
        total += chunk.totals[token * chunk.tiles + tile];
    Softmax softmax = {.shift = target_logit, .total = block_reduce<Sum>(total, shared_as<float[WARP]>())};
    if (softmax.total > LARGEST_TOTAL) softmax = shift_by_largest(chunk, token);

    /* The GEMM rounds the target's logit in its own way, and so may leave a certain target's total just under 1. */
    if (softmax.total < 1) softmax.total = 1;
    const float factor = weight / softmax.total;
    if (threadIdx.x == 0) {
        chunk.factors[token] = factor;
        chunk.loss.losses[token] = weight != 0 ? softmax.shift - target_logit + logf(softmax.total) : 0;
    }
    if (threadIdx.x == 0 && weight != 0) {
        const float d_capped = fast_exp(target_logit - softmax.shift) - softmax.total;
        chunk.exponentials[token * chunk.padded + chunk.loss.targets[token]] =
            (bf16)(d_capped * soft_cap_derivative(target_logit, op.cap));
    }
    for (int64_t column = (int64_t)threadIdx.x * WIDE; column < op.width; column += (int64_t)blockDim.x * WIDE) {
        Bf16Pack x = Bf16Pack::load(op.in, token * op.width + column);
        unrolled_for (int i = 0; i < WIDE; i++) x[i] *= factor;
        x.store(chunk.scaled_in, token * op.width + column);
    }
}

__global__ void scale_d_in(Chunk chunk) {
    const auto [token, column] = thread_place<Bf16Pack>(chunk.op.width);
    if (token >= chunk.op.tokens) return;
    Bf16Pack d_in = Bf16Pack::load(chunk.loss.d_in, token * chunk.op.width + column);
    const float factor = chunk.factors[token];
    unrolled_for (int i = 0; i < WIDE; i++) d_in[i] *= factor;
    d_in.store(chunk.loss.d_in, token * chunk.op.width + column);
}

Chunk chunk_in_workspace(Gpu *gpu, const Head &op, const HeadLoss &loss) {
    Chunk chunk = {.op = op, .loss = loss, .padded = (int)round_up(op.vocab, VOCAB_MULTIPLE)};
    chunk.tiles = (int)ceil_div(chunk.padded, TILE_COLUMNS);
    chunk.exponentials = static_cast<bf16 *>(gpu->workspace);
    chunk.scaled_in = chunk.exponentials + op.tokens * chunk.padded;
    chunk.totals = reinterpret_cast<float *>(chunk.scaled_in + op.tokens * op.width);
    chunk.shifts = chunk.totals + op.tokens * chunk.tiles;
    chunk.factors = chunk.shifts + op.tokens;
    return chunk;
}

template <bool CAPPED> void exponentiate(Gpu *gpu, const Gemm &gemm, const Chunk &chunk) {
    Exponentiate<CAPPED> epilogue = {};
    epilogue.chunk = chunk;
    const Task task = sweeping(gpu, "head with exponentials", 1, (gemm.m + gemm.n) * gemm.k + gemm.m * gemm.n);
    hopper_gemm::run(gpu, task, gemm, epilogue);
}

} // namespace

bool hopper_head(Gpu *gpu, const Head &op, const HeadLoss &loss) {
    const Chunk chunk = chunk_in_workspace(gpu, op, loss);
    const LayerShape layer = {.tokens = op.tokens, .inputs = op.width, .outputs = chunk.padded};
    const Gemm gemm = forward_gemm(chunk.exponentials, op.in, op.weight, layer);
    if (!gpu->fast[HOPPER_HEAD] || !loss.d_in || loss.hits || !hopper_gemm::takes(gemm)) return false;

    const int64_t elements = op.tokens * op.width;
    launch<find_shifts>(gpu, sweeping(gpu, "head: shifts", 2, elements), thread_each(op.tokens * WARP), chunk);
    if (op.cap != 0)
        exponentiate</*CAPPED=*/true>(gpu, gemm, chunk);
    else
        exponentiate</*CAPPED=*/false>(gpu, gemm, chunk);
    const Grid block_each = {.blocks = op.tokens, .threads = GROUP_THREADS, .shared_bytes = sizeof(float[WARP])};
    launch<finish_softmax>(gpu, sweeping(gpu, "head: softmax", 2, elements), block_each, chunk);
    matmul(gpu, "head: d_in", input_gradient_gemm(loss.d_in, chunk.exponentials, op.weight, layer));
    launch<scale_d_in>(gpu, sweeping(gpu, "head: scaling d_in", 2, elements), thread_each(elements / WIDE), chunk);
    matmul(gpu, "head: d_weight", weight_gradient_gemm(loss.d_weight, chunk.exponentials, chunk.scaled_in, layer));
    return true;
}

int64_t hopper_head_workspace(const Device *device, int64_t tokens, int64_t width, int64_t padded_vocab) {
    if (!static_cast<const Gpu *>(device)->fast[HOPPER_HEAD]) return 0;
    const int64_t floats = ceil_div(padded_vocab, TILE_COLUMNS) + 2;
    return tokens * (width * (int64_t)sizeof(bf16) + floats * (int64_t)sizeof(float));
}
