/* Muon, a matrix at a time. The Newton-Schulz steps work in reals. A matrix that is a third of qkv may start anywhere,
   so the kernels take single elements. */
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/reals.cuh"

#include <utility>

namespace {

__global__ void follow_momentum(float *direction, MuonMatrix matrix, float scale, float limit, float keep, float rest) {
    const int64_t at = thread_item();
    if (at >= matrix.rows * matrix.columns) return;
    const float g = rest * fminf(fmaxf(matrix.gradients[at] * scale, -limit), limit),
                m = matrix.momentum[at] * keep + g;
    matrix.momentum[at] = m, direction[at] = m * keep + g, matrix.gradients[at] = 0;
}

template <typename Real>
__global__ void start_direction(Real *x, const float *direction, int64_t count, const double *squares) {
    const int64_t at = thread_item();
    if (at < count) x[at] = (Real)(direction[at] / (sqrtf((float)*squares) + (float)MUON_EPSILON));
}

/* `factor` holds the square of `gram`. */
template <typename Real> __global__ void make_factor(Real *factor, const Real *gram, int64_t side) {
    const int64_t at = thread_item();
    if (at < side * side)
        factor[at] = (Real)((at % (side + 1) ? 0 : MUON_A) + MUON_B * (float)gram[at] + MUON_C * (float)factor[at]);
}

template <typename Real> __global__ void take_step(MuonMatrix matrix, const Real *x, float shrink, float step) {
    const int64_t at = thread_item();
    if (at >= matrix.rows * matrix.columns) return;
    const float w = matrix.weights[at] * shrink - step * (float)x[at];
    matrix.weights[at] = w, static_cast<Real *>(matrix.working)[at] = (Real)w;
}

int64_t aligned(int64_t bytes) { return round_up(bytes, DEVICE_ALIGNMENT); }

template <typename Real> void update_matrix(Gpu *gpu, const Muon &op, const MuonMatrix &matrix) {
    const int64_t rows = matrix.rows, columns = matrix.columns, side = min64(rows, columns);
    const bool wide = rows <= columns;
    char *free = static_cast<char *>(gpu->workspace) + aligned(adamw_workspace()); /* after what sum_squares uses */
    const auto take = [&](int64_t bytes) { return std::exchange(free, free + aligned(bytes)); };
    auto *squares = (double *)take(sizeof(double));
    Real *x = (Real *)take(rows * columns * sizeof(float)), *next = (Real *)take(rows * columns * sizeof(float));
    Real *gram = (Real *)take(side * side * sizeof(Real)), *factor = (Real *)take(side * side * sizeof(Real));

    auto *direction = (float *)next;
    const Grid each = thread_each(rows * columns);
    launch<follow_momentum>(gpu, "Muon", each, direction, matrix, (float)op.gradient_scale,
                            op.clip_value ? (float)op.clip_value : INFINITY, (float)op.momentum,
                            (float)(1 - op.momentum));
    gpu_sum_squares(gpu, squares, direction, rows * columns);
    launch<start_direction<Real>>(gpu, "Muon", each, x, direction, rows * columns, squares);
    for (int step = 0; step < MUON_STEPS; step++, std::swap(x, next)) {
        matmul(gpu, "Muon: products", {gram, x, x, side, side, max64(rows, columns), !wide, wide, REALS});
        matmul(gpu, "Muon: products", {factor, gram, gram, side, side, side, false, false, REALS});
        launch<make_factor<Real>>(gpu, "Muon", thread_each(side * side), factor, gram, side);
        matmul(gpu, "Muon: products",
               {next, wide ? factor : x, wide ? x : factor, rows, columns, side, false, false, REALS});
    }
    launch<take_step<Real>>(gpu, "Muon", each, matrix, x, (float)(1 - op.lr * op.weight_decay),
                            (float)(op.lr * sqrt(fmax(1, (double)rows / (double)columns))));
}

} // namespace

void gpu_muon(Device *device, const Muon *op) {
    for (int64_t i = 0; i < op->count; i++)
        with_reals(device, [&](auto real) { update_matrix<decltype(real)>(gpu_of(device), *op, op->matrices[i]); });
}

int64_t muon_workspace(const Extent *extent) {
    const int64_t matrix = aligned(extent->width * max64(extent->width, extent->mlp_width) * (int64_t)sizeof(float));
    return extent->muon ? aligned(adamw_workspace()) + DEVICE_ALIGNMENT + 2 * matrix +
                              2 * aligned(extent->width * extent->width * (int64_t)sizeof(float))
                        : 0;
}
