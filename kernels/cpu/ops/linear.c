/* Linear layers: a product cut into parts for the threads, each finished with its activation while it is in cache. */
#include "kernels/cpu/ops/gemm.h"
#include "kernels/cpu/ops/kernels.h"

/* Up to this many tokens, a forward product is bound by reading the weights. */
enum { FEW_TOKENS = 4 };

/* GELU(x) = x (1 + tanh u) / 2 = x sigmoid(2u), where 2u = x (GELU_LINEAR + GELU_CUBIC x^2). */
#define GELU_LINEAR ((float)(M_2_SQRTPI * M_SQRT2))
#define GELU_CUBIC (GELU_LINEAR * 0.044715F)

ALWAYS_INLINE Vec gelu_gate(Vec x) { return 1 / (1 + vec_exp(x * (-GELU_LINEAR - GELU_CUBIC * x * x))); }

ALWAYS_INLINE Vec gelu_slope(Vec x) {
    Vec gate = gelu_gate(x);
    return gate + x * gate * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x);
}

typedef struct {
    Product product;
    bool few_rows;
    float *activated;      /* if set, gets GELU(c); it may be c */
    const float *slope_at; /* if set, c is multiplied by GELU' of it */
    int64_t part_rows, part_columns, column_parts;
    float *scratch;
} Job;

static void finish_row(const Job *job, int64_t at, int64_t count) {
    float *c = job->product.c + at;
    for (int64_t j = 0; job->activated && j < count; j += LANES) {
        Vec x = vec_load_some(c + j, count - j);
        vec_store_some(job->activated + at + j, x * gelu_gate(x), count - j);
    }
    for (int64_t j = 0; job->slope_at && j < count; j += LANES) {
        Vec slope = gelu_slope(vec_load_some(job->slope_at + at + j, count - j));
        vec_store_some(c + j, vec_load_some(c + j, count - j) * slope, count - j);
    }
}

static void run_part(void *context, int64_t task, int thread) {
    const Job *job = context;
    const Product *whole = &job->product;
    int64_t row = task / job->column_parts * job->part_rows, column = task % job->column_parts * job->part_columns;
    Product part = product_part(*whole, row, column, min64(job->part_rows, whole->m - row),
                                min64(job->part_columns, whole->n - column));
    if (job->few_rows) {
        gemm_few_rows(part);
    } else {
        gemm(part, job->scratch + (int64_t)thread * GEMM_SCRATCH_FLOATS);
    }
    for (int64_t i = row; i < row + part.m; i++) finish_row(job, i * whole->c_stride + column, part.n);
}

/* Chooses the cut that should finish first. Each part copies its own columns of b and streams its own rows of a, which
   costs about as much as COPY_COST more rows or columns; and the threads go through the parts in rounds. */
static void choose_parts(Job *job, int threads) {
    enum { COPY_COST = 16 };
    const int64_t m = job->product.m, n = job->product.n;
    int64_t best = INT64_MAX;
    for (int64_t columns = GEMM_COLUMNS; columns >= TILE_COLUMNS; columns -= TILE_COLUMNS) {
        for (int64_t cuts = 1; cuts <= threads; cuts++) {
            int64_t rows = round_up(ceil_div(m, cuts), GEMM_STRIP);
            int64_t rounds = ceil_div(ceil_div(m, rows) * ceil_div(n, columns), threads);
            int64_t cost = rounds * (min64(rows, m) + COPY_COST) * (columns + COPY_COST);
            if (cost < best) best = cost, job->part_rows = rows, job->part_columns = columns;
        }
    }
}

static void run_job(Device *device, Job job) {
    job.scratch = device->workspace;
    if (job.few_rows) {
        job.part_rows = job.product.m;
        job.part_columns = round_up(ceil_div(job.product.n, 2 * (int64_t)cpu_threads(device)), LANES);
    } else {
        choose_parts(&job, cpu_threads(device));
    }
    job.column_parts = ceil_div(job.product.n, job.part_columns);
    cpu_run(device, ceil_div(job.product.m, job.part_rows) * job.column_parts, run_part, &job);
}

void cpu_linear(Device *device, const Linear *op) {
    bool activated = op->activation != ACTIVATION_NONE;
    Product product = {op->tokens,
                       op->outputs,
                       op->inputs,
                       by_rows(op->in, op->inputs),
                       by_columns(op->weight, op->inputs),
                       activated && op->before ? op->before : op->out,
                       op->outputs,
                       by_rows(op->bias, 0)};
    run_job(device,
            (Job){.product = product, .few_rows = op->tokens <= FEW_TOKENS, .activated = activated ? op->out : NULL});
}

void cpu_head_logits(Device *device, const Head *op, float *logits) {
    cpu_linear(device, &(Linear){.out = logits,
                                 .in = op->in,
                                 .weight = op->weight,
                                 .tokens = op->tokens,
                                 .inputs = op->width,
                                 .outputs = op->vocab});
}

typedef struct {
    const Linear *op;
    const LinearGrad *grad;
} Backward;

static void sum_bias_columns(const void *context, int64_t begin, int64_t end) {
    const Linear *op = ((const Backward *)context)->op;
    const LinearGrad *grad = ((const Backward *)context)->grad;
    float sums[STRIPE_COLUMNS] = {0};
    for (int64_t t = 0; t < op->tokens; t++) {
        floats_add_scaled(sums, (const float *)grad->d_out + t * op->outputs + begin, 1, end - begin);
    }
    floats_add_scaled(grad->d_bias + begin, sums, 1, end - begin);
}

void cpu_linear_backward(Device *device, const Linear *op, const LinearGrad *grad) {
    const int64_t tokens = op->tokens, inputs = op->inputs, outputs = op->outputs;
    Product d_in = {tokens,     inputs, outputs, by_rows(grad->d_out, outputs), by_rows(op->weight, inputs),
                    grad->d_in, inputs, {0}};
    Product d_weight = {outputs,        inputs, tokens, by_columns(grad->d_out, outputs), by_rows(op->in, inputs),
                        grad->d_weight, inputs, {0}};
    if (grad->d_bias) cpu_run_ranges(device, outputs, STRIPE_COLUMNS, sum_bias_columns, &(Backward){op, grad});
    run_job(device, (Job){.product = accumulating(d_weight)});
    run_job(device, (Job){.product = d_in, .slope_at = grad->source ? grad->source->before : NULL});
}
