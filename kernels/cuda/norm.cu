/* The residual addition and the norm. A warp takes a token, and reads it again from the cache for each pass. */
#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/reduce.cuh"

namespace {

INLINE const void *normed(const Norm &op) { return op.branch ? op.sum : op.in; }
INLINE float mean_across_warp(float sum, const Norm &op) { return across_lanes<Sum>(sum) / (float)op.width; }

/* Calls `visit` with each column of this lane's packs. */
template <typename P, typename Visit> INLINE void each_pack(const Norm &op, Visit visit) {
    for (int64_t column = threadIdx.x % WARP * P::SIZE; column < op.width; column += WARP * P::SIZE) visit(column);
}

template <typename P> __global__ void add_and_norm(Norm op) {
    const int64_t token = thread_item() / WARP, row = token * op.width;
    if (token >= op.tokens) return;
    float sum = 0, squares = 0;
    each_pack<P>(op, [&](int64_t column) {
        P x = P::load(op.in, row + column);
        if (op.branch) {
            x += P::load(op.branch, row + column);
            x.store(op.sum, row + column);
            x = x.rounded();
        }
        unrolled_for (int i = 0; i < P::SIZE; i++) sum += x[i];
    });
    const float mean = op.rms ? 0 : mean_across_warp(sum, op);
    each_pack<P>(op, [&](int64_t column) {
        const P x = P::load(normed(op), row + column);
        unrolled_for (int i = 0; i < P::SIZE; i++) squares += (x[i] - mean) * (x[i] - mean);
    });
    const float scale = 1 / sqrtf(mean_across_warp(squares, op) + op.epsilon);
    each_pack<P>(op, [&](int64_t column) {
        const P x = P::load(normed(op), row + column), weight = P::load(op.weight, column);
        P out = op.bias ? P::load(op.bias, column) : P{};
        unrolled_for (int i = 0; i < P::SIZE; i++) out[i] += (x[i] - mean) * scale * weight[i];
        out.store(op.out, row + column);
    });
    if (threadIdx.x % WARP == 0) op.stats[2 * token] = mean, op.stats[2 * token + 1] = scale;
}

/* A token's values before the weight and bias. */
template <typename P> INLINE P load_units(const Norm &op, int64_t token, int64_t column) {
    const float mean = op.stats[2 * token], scale = op.stats[2 * token + 1];
    P x = P::load(normed(op), token * op.width + column);
    unrolled_for (int i = 0; i < P::SIZE; i++) x[i] = (x[i] - mean) * scale;
    return x;
}

/* With u the units and g their gradient: d_sum += (g - mean(g) - u mean(g u)) / deviation. */
template <typename P> __global__ void norm_input_gradient(Norm op, NormGrad grad) {
    const int64_t token = thread_item() / WARP, row = token * op.width;
    if (token >= op.tokens) return;
    float sum = 0, along = 0;
    each_pack<P>(op, [&](int64_t column) {
        const P u = load_units<P>(op, token, column), d = P::load(grad.d_out, row + column),
                weight = P::load(op.weight, column);
        unrolled_for (int i = 0; i < P::SIZE; i++) sum += d[i] * weight[i], along += d[i] * weight[i] * u[i];
    });
    const float mean = op.rms ? 0 : mean_across_warp(sum, op), mean_along = mean_across_warp(along, op),
                scale = op.stats[2 * token + 1];
    each_pack<P>(op, [&](int64_t column) {
        const P u = load_units<P>(op, token, column), d = P::load(grad.d_out, row + column),
                weight = P::load(op.weight, column);
        P d_sum = P::load(grad.d_sum, row + column);
        unrolled_for (int i = 0; i < P::SIZE; i++) d_sum[i] += (d[i] * weight[i] - mean - u[i] * mean_along) * scale;
        d_sum.store(grad.d_sum, row + column);
    });
}

template <typename Packed> struct WeightAndBiasTerms {
    using P = Packed;
    static constexpr int KINDS = 2;
    Norm op;
    const void *d_out;

    INLINE void add(P (&sums)[KINDS], int64_t token, int64_t column) const {
        const P u = load_units<P>(op, token, column), d = P::load(d_out, token * op.width + column);
        unrolled_for (int i = 0; i < P::SIZE; i++) sums[0][i] += d[i] * u[i], sums[1][i] += d[i];
    }
};

} // namespace

void gpu_norm(Device *device, const Norm *op) {
    with_packs(device, op->width, [&](auto pack) {
        launch<add_and_norm<decltype(pack)>>(gpu_of(device), "norm", thread_each(op->tokens * WARP), *op);
    });
}

void gpu_norm_backward(Device *device, const Norm *op, const NormGrad *grad) {
    Gpu *gpu = gpu_of(device);
    with_packs(gpu, op->width, [&](auto pack) {
        using P = decltype(pack);
        launch<norm_input_gradient<P>>(gpu, "norm: d_in", thread_each(op->tokens * WARP), *op, *grad);
        add_column_sums(gpu, "norm: d_weight, d_bias", WeightAndBiasTerms<P>{*op, grad->d_out}, op->tokens, op->width,
                        grad->d_weight, grad->d_bias);
    });
}

int64_t norm_workspace(const Extent *extent) { return extent->backward ? column_sums_workspace(2, extent->width) : 0; }
