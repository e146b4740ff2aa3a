/* Muon. A thread takes a whole matrix at a time. The iteration's steps go back and forth between two buffers, one of
   which is the gradient's own memory. As on a GPU, their GEMMs take the dtype. */
#include "kernels/cpu/ops/gemm.h"
#include "kernels/cpu/ops/kernels.h"

#include <stdatomic.h>

enum { MOST_AT_ONCE = 16 };

typedef struct {
    const Muon *op;
    float *workspace;
    int64_t floats_each;
    atomic_long next;
} Job;

/* The workspace of one matrix: GEMM's scratch, the second buffer, and two (side, side) matrices. */
static int64_t floats_for(int64_t rows, int64_t columns) {
    const int64_t side = min64(rows, columns);
    return GEMM_SCRATCH_FLOATS + round_up(rows * columns + 2 * side * side, LANES);
}

int64_t cpu_muon_workspace(const Device *device, const Extent *extent) {
    if (!extent->muon) return 0;
    const int64_t largest = floats_for(extent->width, max64(extent->heads * extent->head_size, extent->mlp_width));
    return min64(MOST_AT_ONCE, cpu_threads(device)) * largest;
}

/* Updates the momentum, and replaces the gradient by the Nesterov direction, scaled to norm 1. */
static void apply_momentum(const Muon *op, const MuonMatrix *matrix) {
    const int64_t count = matrix->rows * matrix->columns;
    const float beta = (float)op->momentum;
    const float one_minus_beta = (float)(1 - op->momentum);
    const float limit = op->clip_value != 0 ? (float)op->clip_value : INFINITY;
    float *x = matrix->gradients;
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        const Vec scaled = vec_load_some(x + i, left) * (float)op->gradient_scale;
        const Vec g = one_minus_beta * vec_min(vec_max(scaled, vec_splat(-limit)), vec_splat(limit));
        const Vec m = vec_load_some(matrix->momentum + i, left) * beta + g;
        vec_store_some(matrix->momentum + i, m, left);
        vec_store_some(x + i, m * beta + g, left);
    }
    double squares = 0;
    for (int64_t i = 0; i < count; i += matrix->columns) squares += floats_dot(x + i, x + i, matrix->columns);
    const MuonIteration iteration = muon_iteration(op->polar_express);
    const float inverse_norm = (float)(1 / (iteration.margin * sqrt(squares) + iteration.epsilon));
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(x + i, vec_load_some(x + i, left) * inverse_norm, left);
}

/* Rounds a matrix of floats to the dtype, in place. */
static Matrix narrowed(float *values, int64_t rows, int64_t columns) {
    if (!DTYPE_IS_FLOAT) dtype_from_floats((Dtype *)values, values, rows * columns);
    return dtype_by_rows((Dtype *)values, columns);
}

/* to = (a + b A + c A^2) X, with A = X X^T. For a tall X it takes A = X^T X, which is the smaller, and multiplies from
   the right. `squares` has room for two (side, side) matrices. `from` is spoilt. */
static void quintic_step(float *to, float *from, const MuonMatrix *shape, Quintic quintic, float *squares,
                         float *scratch) {
    const int64_t rows = shape->rows;
    const int64_t columns = shape->columns;
    const int64_t side = min64(rows, columns);
    const bool wide = rows <= columns;
    const Matrix x = narrowed(from, rows, columns);
    float *gram = squares;
    float *factor = squares + side * side;

    const Gemm make_gram = {.m = side,
                            .n = side,
                            .k = max64(rows, columns),
                            .a = wide ? x : transposed(x),
                            .b = wide ? transposed(x) : x,
                            .c = gram,
                            .c_stride = side};
    gemm_dtype(make_gram, scratch);

    const Matrix a = narrowed(gram, side, side);
    const Gemm square_gram = {.m = side, .n = side, .k = side, .a = a, .b = a, .c = factor, .c_stride = side};
    gemm_dtype(square_gram, scratch);
    for (int64_t i = 0, left = side * side; left > 0; i += LANES, left -= LANES) {
        const Vec terms = quintic.b * dtype_load(gram, i, left) + quintic.c * vec_load_some(factor + i, left);
        vec_store_some(factor + i, terms, left);
    }
    for (int64_t i = 0; i < side; i++) factor[i * side + i] += quintic.a;

    const Matrix polynomial = narrowed(factor, side, side);
    const Gemm apply_factor = {.m = rows,
                               .n = columns,
                               .k = side,
                               .a = wide ? polynomial : x,
                               .b = wide ? x : polynomial,
                               .c = to,
                               .c_stride = columns};
    gemm_dtype(apply_factor, scratch);
}

/* Sums the squares of each neuron: of each row, or in a wide matrix of each column. */
static void sum_neuron_squares(float *sums, const float *x, int64_t rows, int64_t columns) {
    if (rows >= columns) {
        for (int64_t row = 0; row < rows; row++) sums[row] = floats_dot(x + row * columns, x + row * columns, columns);
        return;
    }
    floats_zero(sums, columns);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0, left = columns; left > 0; i += LANES, left -= LANES) {
            const Vec values = vec_load_some(x + row * columns + i, left);
            vec_add_to_some(sums + i, values * values, left);
        }
    }
}

/* NorMuon: updates the second moment, and scales the neurons of `x`. `spare` has room for a float for each. */
static void normalise_neurons(const Muon *op, const MuonMatrix *matrix, float *x, float *spare) {
    const int64_t rows = matrix->rows;
    const int64_t columns = matrix->columns;
    const float beta = (float)op->normuon_beta;
    const float share = (float)((1 - op->normuon_beta) / (double)min64(rows, columns));
    float *moment = matrix->second_moment;
    sum_neuron_squares(spare, x, rows, columns);

    double squares_before = 0;
    double squares_after = 0;
    float *scales = spare; /* Each takes the place of its neuron's sum. */
    for (int64_t i = 0; i < max64(rows, columns); i++) {
        const float sum = spare[i];
        moment[i] = beta * moment[i] + share * sum;
        scales[i] = 1 / sqrtf(fmaxf(moment[i], NORMUON_FLOOR));
        squares_before += sum;
        squares_after += sum * scales[i] * scales[i];
    }

    const float restore_norm = (float)(sqrt(squares_before) / fmax(sqrt(squares_after), NORMUON_FLOOR));
    for (int64_t row = 0; row < rows; row++) {
        float *values = x + row * columns;
        for (int64_t i = 0, left = columns; left > 0; i += LANES, left -= LANES) {
            const Vec scale = rows >= columns ? vec_splat(scales[row]) : vec_load_some(scales + i, left);
            vec_store_some(values + i, vec_load_some(values + i, left) * scale * restore_norm, left);
        }
    }
}

static void update_matrix(const Muon *op, const MuonMatrix *matrix, float *scratch) {
    const int64_t count = matrix->rows * matrix->columns;
    float *const buffers[] = {matrix->gradients, scratch + GEMM_SCRATCH_FLOATS}; /* (rows, columns) each */
    float *squares = buffers[1] + count;
    apply_momentum(op, matrix);
    const MuonIteration iteration = muon_iteration(op->polar_express);
    for (int step = 0; step < MUON_STEPS; step++)
        quintic_step(buffers[(step + 1) % 2], buffers[step % 2], matrix, iteration.steps[step], squares, scratch);
    float *update = buffers[MUON_STEPS % 2];
    if (op->normuon) normalise_neurons(op, matrix, update, buffers[(MUON_STEPS + 1) % 2]);

    const float step_size = (float)(op->lr * sqrt(fmax(1, (double)matrix->rows / (double)matrix->columns)));
    const Vec full_decay = vec_splat((float)(1 - op->lr * op->weight_decay));
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        const Vec x = vec_load_some(update + i, left);
        Vec w = vec_load_some(matrix->weights + i, left);
        const Vec decay = op->cautious ? vec_select(x * w >= 0, full_decay, vec_splat(1)) : full_decay;
        w = w * decay - step_size * x;
        vec_store_some(matrix->weights + i, w, left);
        dtype_store(matrix->working, i, w, left);
    }
    floats_zero(matrix->gradients, count);
}

/* Each task has its own part of the workspace, and takes matrices until none is left. */
static void take_matrices(void *context, int64_t task, int thread) {
    Job *job = context;
    for (int64_t i = atomic_fetch_add(&job->next, 1); i < job->op->count; i = atomic_fetch_add(&job->next, 1))
        update_matrix(job->op, &job->op->matrices[i], job->workspace + task * job->floats_each);
}

void cpu_muon(Device *device, const Muon *op) {
    Job job = {.op = op, .workspace = device->workspace};
    for (int64_t i = 0; i < op->count; i++)
        job.floats_each = max64(job.floats_each, floats_for(op->matrices[i].rows, op->matrices[i].columns));
    cpu_run(device, min64(MOST_AT_ONCE, cpu_threads(device)), take_matrices, &job);
}
