/* Muon, on batches of matrices of one shape, since one matrix's GEMMs are too small to fill a card. The
   iteration's steps work in the dtype. A matrix that is a third of qkv may start anywhere, so the kernels take single
   elements. */
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/reduce.cuh"

#include <map>
#include <utility>
#include <vector>

namespace {

constexpr int MAX_MATRICES = 64, MAX_BLOCKS_EACH = BLOCK;
constexpr int64_t BATCH_BYTES = 512 << 20; /* of workspace, unless one matrix needs more */

/* All that changes from one update to the next. Only the matrices in use are sent. */
struct Table {
    float gradient_scale, clip_value, beta, one_minus_beta;
    float decay;           /* 1 - lr * weight_decay */
    float step_size;       /* lr * sqrt(max(1, rows / columns)) */
    float margin, epsilon; /* as in MuonIteration */
    float normuon_beta;
    float normuon_share; /* (1 - normuon_beta) / the elements of a neuron */
    bool cautious;
    MuonMatrix matrices[MAX_MATRICES];
};
static_assert(sizeof(Table) <= MAX_ARGUMENT_BYTES);

/* A batch as its kernels see it. Each matrix has `size` elements, and `blocks_each` blocks of threads. */
struct Batch {
    const Table *table;
    int64_t size;
    int blocks_each;

    INLINE int64_t index() const { return blockIdx.x / blocks_each; }
    INLINE MuonMatrix matrix() const { return table->matrices[index()]; }

    /* Calls `visit` with the place of each of this thread's elements, in its matrix and in the batch. */
    template <typename Visit> INLINE void each(Visit visit) const {
        for (int64_t at = blockIdx.x % blocks_each * BLOCK + threadIdx.x; at < size; at += int64_t{BLOCK} * blocks_each)
            visit(at, index() * size + at);
    }
};

/* Updates the momentum, and writes the Nesterov direction and each block's part of its squared norm. */
__global__ void apply_momentum(Batch batch, float *directions, double *squares) {
    const MuonMatrix matrix = batch.matrix();
    const float scale = batch.table->gradient_scale;
    const float limit = batch.table->clip_value;
    const float beta = batch.table->beta;
    const float one_minus_beta = batch.table->one_minus_beta;
    float sum = 0;
    batch.each([&](int64_t at, int64_t in_batch) {
        const float g = one_minus_beta * fminf(fmaxf(matrix.gradients[at] * scale, -limit), limit);
        const float m = matrix.momentum[at] * beta + g;
        const float direction = m * beta + g;
        matrix.momentum[at] = m;
        directions[in_batch] = direction;
        matrix.gradients[at] = 0;
        sum += direction * direction;
    });
    const double total = block_reduce<Sum>((double)sum, shared_as<double[WARP]>());
    if (threadIdx.x == 0) squares[blockIdx.x] = total;
}

/* x = direction / its norm */
template <typename Dtype>
__global__ void normalise_direction(Batch batch, Dtype *x, const float *directions, const double *squares) {
    const double part =
        (int)threadIdx.x < batch.blocks_each ? squares[batch.index() * batch.blocks_each + threadIdx.x] : 0;
    const float frobenius = sqrtf((float)block_reduce<Sum>(part, shared_as<double[WARP]>()));
    const float norm = batch.table->margin * frobenius + batch.table->epsilon;
    batch.each([&](int64_t, int64_t in_batch) { x[in_batch] = (Dtype)(directions[in_batch] / norm); });
}

/* factor = a I + b A + c A^2, where A is the Gram matrix. On entry `factors` holds A^2. */
template <typename Dtype>
__global__ void make_factor(Dtype *factors, const Dtype *grams, Quintic quintic, int64_t side, int64_t count) {
    const int64_t at = thread_item();
    if (at >= count * side * side) return;
    const bool on_diagonal = at % (side * side) % (side + 1) == 0;
    const float identity = on_diagonal;
    factors[at] = (Dtype)(quintic.a * identity + quintic.b * (float)grams[at] + quintic.c * (float)factors[at]);
}

/* A block's part of the squared norm of x, before and after NorMuon scales each neuron. */
struct NormParts {
    float before, after;
};
static_assert(sizeof(NormParts) == sizeof(double), "they take the memory of the direction's squares");

INLINE float neuron_scale(float second_moment) { return 1 / sqrtf(fmaxf(second_moment, NORMUON_FLOOR)); }

/* Updates NorMuon's second moments. A warp takes a row, or in a wide matrix a thread takes a column, so that either way
   neighbouring threads read neighbouring elements. */
template <typename Dtype> __global__ void update_second_moments(Batch batch, const Dtype *x, NormParts *parts) {
    const MuonMatrix matrix = batch.matrix();
    const Dtype *own = x + batch.index() * batch.size;
    const int64_t thread = blockIdx.x % batch.blocks_each * BLOCK + threadIdx.x;
    const int64_t threads = int64_t{BLOCK} * batch.blocks_each;
    float before = 0;
    float after = 0;
    const auto update = [&](int64_t neuron, float squares) {
        const float moment =
            batch.table->normuon_beta * matrix.second_moment[neuron] + batch.table->normuon_share * squares;
        matrix.second_moment[neuron] = moment;
        before += squares;
        after += squares * neuron_scale(moment) * neuron_scale(moment);
    };
    const auto square_at = [&](int64_t row, int64_t column) {
        const float value = (float)own[row * matrix.columns + column];
        return value * value;
    };

    if (matrix.rows >= matrix.columns) {
        for (int64_t row = thread / WARP; row < matrix.rows; row += threads / WARP) {
            float squares = 0;
            for (int64_t column = thread % WARP; column < matrix.columns; column += WARP)
                squares += square_at(row, column);
            squares = warp_reduce<Sum>(squares);
            if (thread % WARP == 0) update(row, squares);
        }
    } else {
        for (int64_t column = thread; column < matrix.columns; column += threads) {
            float squares = 0;
            for (int64_t row = 0; row < matrix.rows; row++) squares += square_at(row, column);
            update(column, squares);
        }
    }
    before = block_reduce<Sum>(before, shared_as<float[WARP]>());
    after = block_reduce<Sum>(after, shared_as<float[WARP]>());
    if (threadIdx.x == 0) parts[blockIdx.x] = {.before = before, .after = after};
}

/* The factor that gives the scaled x the norm that it had. Every thread of the block takes part. */
INLINE float norm_restorer(const Batch &batch, const NormParts *parts) {
    NormParts part = {};
    if ((int)threadIdx.x < batch.blocks_each) part = parts[batch.index() * batch.blocks_each + threadIdx.x];
    const float before = block_reduce<Sum>(part.before, shared_as<float[WARP]>());
    const float after = block_reduce<Sum>(part.after, shared_as<float[WARP]>());
    return sqrtf(before) / fmaxf(sqrtf(after), NORMUON_FLOOR);
}

/* `parts` is null without NorMuon. */
template <typename Dtype> __global__ void update_weights(Batch batch, const Dtype *x, const NormParts *parts) {
    const MuonMatrix matrix = batch.matrix();
    const float decay = batch.table->decay;
    const float step_size = batch.table->step_size;
    const bool cautious = batch.table->cautious;
    const float restore_norm = parts ? norm_restorer(batch, parts) : 1;
    batch.each([&](int64_t at, int64_t in_batch) {
        float update = (float)x[in_batch];
        if (parts) {
            const int64_t neuron = matrix.rows >= matrix.columns ? at / matrix.columns : at % matrix.columns;
            update *= neuron_scale(matrix.second_moment[neuron]) * restore_norm;
        }
        const float old = matrix.weights[at];
        const bool decays = !cautious || update * old >= 0;
        const float w = old * (decays ? decay : 1) - step_size * update;
        matrix.weights[at] = w;
        static_cast<Dtype *>(matrix.working)[at] = (Dtype)w;
    });
}

/* The most that each matrix of a batch takes of the workspace, in any precision. */
int64_t bytes_for(int64_t rows, int64_t columns) {
    const int64_t side = min64(rows, columns);
    return 2 * (rows * columns + side * side) * (int64_t)sizeof(float) + MAX_BLOCKS_EACH * (int64_t)sizeof(double);
}

template <typename Dtype> void update_batch(Gpu *gpu, const Muon &op, const MuonMatrix *matrices, int64_t count) {
    const int64_t rows = matrices->rows;
    const int64_t columns = matrices->columns;
    const int64_t side = min64(rows, columns);
    const int64_t size = rows * columns;
    const bool wide = rows <= columns;
    const MuonIteration iteration = muon_iteration(op.polar_express);
    Table table = {.gradient_scale = (float)op.gradient_scale,
                   .clip_value = op.clip_value ? (float)op.clip_value : INFINITY,
                   .beta = (float)op.momentum,
                   .one_minus_beta = (float)(1 - op.momentum),
                   .decay = (float)(1 - op.lr * op.weight_decay),
                   .step_size = (float)(op.lr * sqrt(fmax(1, (double)rows / (double)columns))),
                   .margin = (float)iteration.margin,
                   .epsilon = (float)iteration.epsilon,
                   .normuon_beta = (float)op.normuon_beta,
                   .normuon_share = (float)((1 - op.normuon_beta) / (double)side),
                   .cautious = op.cautious};
    std::copy_n(matrices, count, table.matrices);
    const void *sent = upload_arguments(gpu, &table, offsetof(Table, matrices) + count * sizeof *matrices);
    const Batch batch = {.table = static_cast<const Table *>(sent),
                         .size = size,
                         .blocks_each = (int)min64(MAX_BLOCKS_EACH, ceil_div(size, 4L * BLOCK))};
    const Grid grid = {.blocks = count * batch.blocks_each, .shared_bytes = sizeof(double[WARP])};

    char *free = static_cast<char *>(gpu->workspace);
    const auto take = [&](int64_t each) {
        return std::exchange(free, free + round_up(count * each, DEVICE_ALIGNMENT));
    };
    auto *squares = (double *)take(batch.blocks_each * sizeof(double));
    Dtype *x = (Dtype *)take(size * sizeof(Dtype));
    Dtype *next = (Dtype *)take(size * sizeof(float));
    Dtype *grams = (Dtype *)take(side * side * sizeof(Dtype));
    Dtype *factors = (Dtype *)take(side * side * sizeof(Dtype));

    auto *directions = (float *)next; /* They are spent before the first step writes there. */
    launch<apply_momentum>(gpu, "Muon", grid, batch, directions, squares);
    launch<normalise_direction<Dtype>>(gpu, "Muon", grid, batch, x, directions, squares);
    for (const Quintic &quintic : iteration.steps) {
        matmul(gpu, "Muon: matmuls",
               {.out = grams,
                .left = x,
                .right = x,
                .m = side,
                .n = side,
                .k = max64(rows, columns),
                .left_transposed = !wide,
                .right_transposed = wide,
                .batch = count});
        matmul(gpu, "Muon: matmuls",
               {.out = factors, .left = grams, .right = grams, .m = side, .n = side, .k = side, .batch = count});
        launch<make_factor<Dtype>>(gpu, "Muon", thread_each(count * side * side), factors, grams, quintic, side, count);
        matmul(gpu, "Muon: matmuls",
               {.out = next,
                .left = wide ? factors : x,
                .right = wide ? x : factors,
                .m = rows,
                .n = columns,
                .k = side,
                .batch = count});
        std::swap(x, next);
    }
    NormParts *parts = op.normuon ? (NormParts *)squares : nullptr;
    if (parts) launch<update_second_moments<Dtype>>(gpu, "Muon", grid, batch, x, parts);
    launch<update_weights<Dtype>>(gpu, "Muon", grid, batch, x, parts);
}

} // namespace

void gpu_muon(Device *device, const Muon *op) {
    std::map<std::pair<int64_t, int64_t>, std::vector<MuonMatrix>> by_shape;
    for (const MuonMatrix *matrix = op->matrices; matrix < op->matrices + op->count; matrix++)
        by_shape[{matrix->rows, matrix->columns}].push_back(*matrix);
    for (const auto &group : by_shape) {
        const MuonMatrix *matrices = group.second.data();
        const int64_t count = (int64_t)group.second.size();
        const int64_t most = max64(1, min64(MAX_MATRICES, BATCH_BYTES / bytes_for(matrices->rows, matrices->columns)));
        for (int64_t first = 0; first < count; first += most) {
            with_dtype(device, [&](auto dtype) {
                update_batch<decltype(dtype)>(gpu_of(device), *op, matrices + first, min64(most, count - first));
            });
        }
    }
}

int64_t muon_workspace(const Extent *extent) {
    constexpr int64_t GAPS = 5L * DEVICE_ALIGNMENT; /* update_batch aligns five arrays. */
    const int64_t largest = bytes_for(extent->width, max64(extent->heads * extent->head_size, extent->mlp_width));
    return extent->muon ? max64(largest, min64(BATCH_BYTES, MAX_MATRICES * largest)) + GAPS : 0;
}
