/* The passes over all parameters: making the working weights, accumulating gradients, their norm, and AdamW. */
#include "kernels/cpu/ops/kernels.h"

enum { SUM_PARTS = 256, SUM_RUN = 1024, UPDATE_STRIDE = 1 << 15 };

typedef struct {
    Dtype *to;
    const float *floats;
} Cast;

static void cast_range(const void *context, int64_t begin, int64_t end) {
    const Cast *job = context;
    dtype_from_floats(job->to + begin, job->floats + begin, end - begin);
}

void cpu_to_dtype(Device *device, void *to, const float *floats, int64_t count) {
    if (to != floats) cpu_run_ranges(device, count, UPDATE_STRIDE, cast_range, &(Cast){.to = to, .floats = floats});
}

static void accumulate_range(const void *context, int64_t begin, int64_t end) {
    const Accumulate op = *(const Accumulate *)context;
    for (int64_t i = begin; i < end; i += LANES) {
        Vec sum = op.from_dtype ? dtype_load(op.from, i, LANES) : vec_load((const float *)op.from + i);
        if (!op.overwrites) sum += vec_load(op.to + i);
        vec_store(op.to + i, sum);
    }
}

void cpu_accumulate(Device *device, const Accumulate *op) {
    cpu_run_ranges(device, op->count, UPDATE_STRIDE, accumulate_range, op);
}

typedef struct {
    const float *values;
    int64_t stride;
    double *parts;
} Squares;

/* Short runs are summed in floats, for speed, and the runs in doubles. */
static void sum_part(const void *context, int64_t begin, int64_t end) {
    const Squares *job = context;
    double sum = 0;
    for (int64_t i = begin; i < end; i += SUM_RUN)
        sum += floats_dot(job->values + i, job->values + i, min64(SUM_RUN, end - i));
    job->parts[begin / job->stride] = sum;
}

void cpu_sum_squares(Device *device, double *sum, const float *values, int64_t count) {
    double parts[SUM_PARTS] = {0};
    Squares job = {.values = values, .stride = round_up(ceil_div(count, SUM_PARTS), SUM_RUN), .parts = parts};
    cpu_run_ranges(device, count, job.stride, sum_part, &job);
    *sum = 0;
    for (int i = 0; i < SUM_PARTS; i++) *sum += parts[i];
}

typedef struct {
    const AdamW *op;
    const AdamSpan *span;
    float clip_value;     /* the limit on each element of the gradient */
    float gradient_scale; /* undoes the loss scale, and clips the norm */
    float decay;          /* 1 - lr * weight_decay */
    float step_size;      /* lr / (1 - beta1^t) */
    float v_correction;   /* 1 / sqrt(1 - beta2^t) */
} Update;

static void update_range(const void *context, int64_t begin, int64_t end) {
    const Update job = *(const Update *)context;
    const AdamW op = *job.op;
    const AdamSpan span = *job.span;
    const float beta1 = (float)op.beta1;
    const float beta2 = (float)op.beta2;
    const float one_minus_beta1 = (float)(1 - op.beta1);
    const float one_minus_beta2 = (float)(1 - op.beta2);
    for (int64_t i = begin, left = end - begin; left > 0; i += LANES, left -= LANES) {
        Vec g = vec_load_some(span.gradients + i, left) * job.gradient_scale;
        g = vec_min(vec_max(g, vec_splat(-job.clip_value)), vec_splat(job.clip_value));
        Vec m = vec_load_some(span.first_moment + i, left) * beta1 + g * one_minus_beta1;
        Vec v = vec_load_some(span.second_moment + i, left) * beta2 + g * g * one_minus_beta2;
        const Vec change = job.step_size * m / (vec_sqrt(v) * job.v_correction + (float)op.epsilon);
        Vec w = vec_load_some(span.weights + i, left);
        Vec decay = vec_splat(job.decay);
        if (op.cautious) decay = vec_select(change * w > 0, decay, vec_splat(1));
        w = w * decay - change;
        vec_store_some(span.gradients + i, (Vec){0}, left);
        vec_store_some(span.first_moment + i, m, left);
        vec_store_some(span.second_moment + i, v, left);
        vec_store_some(span.weights + i, w, left);
        if (span.working != span.weights) dtype_store(span.working, i, w, left);
    }
}

void cpu_adamw(Device *device, const AdamW *op) {
    const double unscale = op->loss_scale != 0 ? 1 / op->loss_scale : 1;
    const double norm = sqrt(*op->grad_squares) * unscale;
    const double clip_factor = op->clip > 0 ? fmin(1, op->clip / (norm + 1e-6)) : 1;
    Update job = {.op = op,
                  .clip_value = op->clip_value != 0 ? (float)op->clip_value : INFINITY,
                  .gradient_scale = (float)(unscale * clip_factor),
                  .step_size = (float)(op->lr / (1 - pow(op->beta1, (double)op->update))),
                  .v_correction = (float)(1 / sqrt(1 - pow(op->beta2, (double)op->update)))};
    for (const AdamSpan *span = op->spans; span < op->spans + op->span_count; span++) {
        job.span = span;
        job.decay = (float)(1 - op->lr * span->weight_decay);
        if (isfinite(norm)) {
            cpu_run_ranges(device, span->count, UPDATE_STRIDE, update_range, &job);
        } else {
            floats_zero(span->gradients, span->count);
        }
    }
}
