/* The passes over all parameters: accumulating gradients, their norm, the update, and making the working weights. */
#include "kernels/cuda/reduce.cuh"

namespace {

constexpr int SQUARE_PARTS = 1024, SPANS_AT_ONCE = 256;

/* Calls `visit` with a Pack of floats and its place, for the WIDE elements from `at`: one by one if `end` cuts them. */
template <typename Visit> INLINE void visit_floats(int64_t at, int64_t end, Visit visit) {
    if (at + WIDE <= end) return visit(Pack<float, WIDE>{}, at);
    for (; at < end; at++) visit(Pack<float, 1>{}, at);
}

template <typename Dtype> __global__ void cast_to_dtype(void *to, const float *floats, int64_t count) {
    visit_floats(thread_item() * WIDE, count,
                 [&](auto pack, int64_t at) { pack.load(floats, at).template store<Dtype>(to, at); });
}

template <typename From> __global__ void accumulate_packs(Accumulate op) {
    const int64_t at = thread_item() * WIDE;
    if (at >= op.count) return;
    auto sum = Pack<From, WIDE>::load(op.from, at);
    if (!op.overwrites) sum += Pack<float, WIDE>::load(op.to, at);
    sum.template store<float>(op.to, at);
}

__global__ void sum_square_parts(double *parts, const float *values, int64_t count) {
    double sum = 0;
    for (int64_t first = thread_item() * WIDE; first < count; first += (int64_t)gridDim.x * BLOCK * WIDE) {
        visit_floats(first, count, [&](auto pack, int64_t at) {
            pack = pack.load(values, at);
            float squares = 0; /* A pack is summed in floats, since most cards are slow at doubles. */
            unrolled_for (int i = 0; i < pack.SIZE; i++) squares += pack[i] * pack[i];
            sum += squares;
        });
    }
    sum = block_reduce<Sum>(sum, shared_as<double[WARP]>());
    if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

__global__ void add_square_parts(double *total, const double *parts, int count) {
    double sum = 0;
    for (int i = threadIdx.x; i < count; i += BLOCK) sum += parts[i];
    sum = block_reduce<Sum>(sum, shared_as<double[WARP]>());
    if (threadIdx.x == 0) *total = sum;
}

/* A span, and the first of the blocks that update it. */
struct SpanBlocks {
    AdamSpan span;
    int64_t first_block;
    float decay; /* 1 - lr * weight_decay */
};

struct Hyperparameters {
    float beta1, beta2, one_minus_beta1, one_minus_beta2, epsilon;
    float clip, clip_value; /* the limits on the gradient's norm and on each of its elements */
    float unscale;          /* 1 / loss_scale */
    float step_size;        /* lr / (1 - beta1^t) */
    float v_correction;     /* 1 / sqrt(1 - beta2^t) */
    bool cautious;
};

/* All that changes from one update to the next. Only the spans in use are sent. */
struct Table {
    Hyperparameters hyper;
    SpanBlocks spans[SPANS_AT_ONCE];
};
static_assert(sizeof(Table) <= MAX_ARGUMENT_BYTES);

/* One launch updates up to SPANS_AT_ONCE spans. Each block finds its own by a binary search. */
template <typename Dtype> __global__ void adamw_update(const double *grad_squares, const Table *table, int count) {
    const Hyperparameters hyper = table->hyper;
    const SpanBlocks *spans = table->spans;
    int index = 0;
    for (int step = SPANS_AT_ONCE / 2; step; step /= 2) {
        if (index + step < count && spans[index + step].first_block <= blockIdx.x) index += step;
    }
    const SpanBlocks own = spans[index];
    const AdamSpan &span = own.span;
    const float norm = sqrtf((float)*grad_squares) * hyper.unscale;
    const float gradient_scale = hyper.unscale * (hyper.clip > 0 ? fminf(1, hyper.clip / (norm + 1e-6F)) : 1);
    visit_floats((thread_item() - own.first_block * BLOCK) * WIDE, span.count, [&](auto zeros, int64_t at) {
        using P = decltype(zeros);
        const P gradient = P::load(span.gradients, at);
        P w = P::load(span.weights, at);
        P m = P::load(span.first_moment, at);
        P v = P::load(span.second_moment, at);
        zeros.store(span.gradients, at);
        if (!isfinite(*grad_squares)) return;
        unrolled_for (int i = 0; i < P::SIZE; i++) {
            const float g = fminf(fmaxf(gradient[i] * gradient_scale, -hyper.clip_value), hyper.clip_value);
            m[i] = m[i] * hyper.beta1 + g * hyper.one_minus_beta1;
            v[i] = v[i] * hyper.beta2 + g * g * hyper.one_minus_beta2;
            const float change = hyper.step_size * m[i] / (sqrtf(v[i]) * hyper.v_correction + hyper.epsilon);
            const bool decays = !hyper.cautious || change * w[i] > 0;
            w[i] = w[i] * (decays ? own.decay : 1) - change;
        }
        m.store(span.first_moment, at);
        v.store(span.second_moment, at);
        w.store(span.weights, at);
        if (span.working != span.weights) w.template store<Dtype>(span.working, at);
    });
}

} // namespace

void gpu_to_dtype(Device *device, void *to, const float *floats, int64_t count) {
    if (to == floats) return;
    with_dtype(device, [&](auto dtype) {
        launch<cast_to_dtype<decltype(dtype)>>(gpu_of(device), "to dtype", thread_each(ceil_div(count, WIDE)), to,
                                               floats, count);
    });
}

void gpu_accumulate(Device *device, const Accumulate *op) {
    const auto launch_from = [&](auto from) {
        launch<accumulate_packs<decltype(from)>>(gpu_of(device),
                                                 moving("accumulate", accumulate_bytes(op, device->dtype_size)),
                                                 thread_each(op->count / WIDE), *op);
    };
    if (op->from_dtype) {
        with_dtype(device, launch_from);
    } else {
        launch_from(float{});
    }
}

void gpu_sum_squares(Device *device, double *sum, const float *values, int64_t count) {
    double *parts = static_cast<double *>(device->workspace);
    const int blocks = (int)min64(SQUARE_PARTS, ceil_div(count, int64_t{BLOCK} * WIDE));
    launch<sum_square_parts>(gpu_of(device), moving("gradient norm", count * (int64_t)sizeof(float)),
                             {.blocks = blocks, .shared_bytes = sizeof(double[WARP])}, parts, values, count);
    launch<add_square_parts>(gpu_of(device), "add parts", {.blocks = 1, .shared_bytes = sizeof(double[WARP])}, sum,
                             parts, blocks);
}

void gpu_adamw(Device *device, const AdamW *op) {
    const Hyperparameters hyper = {.beta1 = (float)op->beta1,
                                   .beta2 = (float)op->beta2,
                                   .one_minus_beta1 = (float)(1 - op->beta1),
                                   .one_minus_beta2 = (float)(1 - op->beta2),
                                   .epsilon = (float)op->epsilon,
                                   .clip = (float)op->clip,
                                   .clip_value = op->clip_value ? (float)op->clip_value : INFINITY,
                                   .unscale = op->loss_scale ? (float)(1 / op->loss_scale) : 1,
                                   .step_size = (float)(op->lr / (1 - pow(op->beta1, (double)op->update))),
                                   .v_correction = (float)(1 / sqrt(1 - pow(op->beta2, (double)op->update))),
                                   .cautious = op->cautious};
    for (int64_t first = 0; first < op->span_count; first += SPANS_AT_ONCE) {
        const int count = (int)min64(SPANS_AT_ONCE, op->span_count - first);
        Table table = {.hyper = hyper};
        int64_t blocks = 0;
        int64_t bytes = 0; /* Four arrays of floats are read and written, and the working weights written. */
        for (int i = 0; i < count; i++) {
            const AdamSpan &span = op->spans[first + i];
            table.spans[i] = {.span = span, .first_block = blocks, .decay = (float)(1 - op->lr * span.weight_decay)};
            blocks += ceil_div(span.count, int64_t{BLOCK} * WIDE);
            bytes +=
                span.count * (int64_t)(8 * sizeof(float) + (span.working != span.weights ? device->dtype_size : 0));
        }
        const void *sent =
            upload_arguments(gpu_of(device), &table, offsetof(Table, spans) + count * sizeof(SpanBlocks));
        with_dtype(device, [&](auto dtype) {
            launch<adamw_update<decltype(dtype)>>(gpu_of(device), moving("AdamW", bytes), {.blocks = blocks},
                                                  op->grad_squares, static_cast<const Table *>(sent), count);
        });
    }
}

int64_t squares_workspace() { return SQUARE_PARTS * sizeof(double); }
