/* The output layer and its loss, for CHUNK scored tokens at a time.

   Logits are transposed, a row for each id and a column for each token, and are made in blocks of BLOCK ids. While a
   block is in cache it becomes exp(logit - the block's maximum), times the cap's slope; once every block's sum is
   known, one factor per block and token turns that into the gradient. So each logit is exponentiated once, and read
   back once.

   The gradient of the input is a sum over all ids. It is made in SLICES fixed parts that are added in order. */
#include "kernels/cpu/ops/gemm.h"
#include "kernels/cpu/ops/kernels.h"

enum { CHUNK = 256, BLOCK = 240, SLICES = 32 };

typedef struct {
    const Head *op;
    const HeadLoss *loss;
    int64_t blocks, slices;
    int64_t count, stride; /* tokens in this chunk, and that rounded up to whole tiles */
    int64_t tokens[CHUNK];
    float target_logits[CHUNK], log_sums[CHUNK];

    /* In the workspace. */
    float *scratch;
    Real *in, *in_t;     /* (count, width) and (width, stride) */
    float *peaks, *sums; /* (blocks, stride) */
    float *blocks_made;  /* a block of logits for each thread */
    Real *logits;        /* (vocab, stride), for the gradients */
    float *d_in_parts;   /* (slices, count, width) */
} Chunk;

static void *take(float *workspace, int64_t *used, int64_t floats) {
    float *taken = workspace ? workspace + *used : NULL;
    *used += round_up(floats, DEVICE_ALIGNMENT / sizeof(float));
    return taken;
}

/* Divides the workspace, which may be NULL, and returns the floats needed. */
static int64_t lay_out(Chunk *chunk, float *workspace, int64_t threads, const Extent *extent) {
    int64_t used = 0, most = min64(CHUNK, round_up(extent->tokens, TILE_COLUMNS));
    chunk->blocks = ceil_div(extent->vocab, BLOCK);
    chunk->slices = min64(SLICES, chunk->blocks);
    chunk->scratch = take(workspace, &used, threads * GEMM_SCRATCH_FLOATS);
    chunk->in = take(workspace, &used, most * extent->width);
    chunk->in_t = take(workspace, &used, most * extent->width);
    chunk->peaks = take(workspace, &used, chunk->blocks * most);
    chunk->sums = take(workspace, &used, chunk->blocks * most);
    chunk->d_in_parts = take(workspace, &used, extent->backward ? chunk->slices * most * extent->width : 0);
    chunk->blocks_made = take(workspace, &used, threads * BLOCK * most);
    chunk->logits =
        take(workspace, &used, extent->backward ? extent->vocab * most / (sizeof(float) / sizeof(Real)) : 0);
    return used;
}

int64_t cpu_head_floats(const Device *device, const Extent *extent) {
    return lay_out(&(Chunk){0}, NULL, cpu_threads(device), extent);
}

static void cap_logits(float *logits, int64_t count, float cap) {
    for (int64_t i = 0; cap != 0 && i < count; i += LANES) {
        const Vec grown = vec_exp(vec_load_some(logits + i, count - i) * (2 / cap));
        vec_store_some(logits + i, (grown - 1) / (grown + 1) * cap, count - i);
    }
}

void cpu_head_logits(Device *device, const Head *op, float *logits) {
    cpu_linear_to_floats(device, &(Linear){.out = logits,
                                           .in = op->in,
                                           .weight = op->weight,
                                           .tokens = op->tokens,
                                           .inputs = op->width,
                                           .outputs = op->vocab});
    cap_logits(logits, op->tokens * op->vocab, op->cap);
}

/* The cap's slope is 1 - this x capped logit^2. */
static float bend_of(const Head *op) { return op->cap != 0 ? 1 / (op->cap * op->cap) : 0; }

/* The row of the block from `first` that holds a token's target, or -1. */
static int64_t target_row(const Chunk *chunk, int64_t column, int64_t first) {
    int64_t row = chunk->loss->targets[chunk->tokens[column]] - first;
    return row >= 0 && row < BLOCK ? row : -1;
}

static Matrix weight_from(const Head *op, int64_t id) {
    return reals_by_rows((const Real *)op->weight + id * op->width, op->width);
}

/* TILE_COLUMNS tokens at a time, so that their peaks and sums stay in registers. */
static void exponentiate_columns(const Chunk *chunk, int64_t block, const float *logits, int64_t ids, int64_t column) {
    const int64_t stride = chunk->stride, end = column + ids * stride;
    const float bend = bend_of(chunk->op);
    Real *kept = chunk->loss->d_in ? chunk->logits + block * BLOCK * stride : NULL;
    Vec peaks[TILE_VECS], sums[TILE_VECS];
    EACH_TILE_VEC(v) peaks[v] = vec_load(logits + column + v * LANES), sums[v] = (Vec){0};
    for (int64_t at = column; at < end; at += stride) {
        EACH_TILE_VEC(v) peaks[v] = vec_max(vec_load(logits + at + v * LANES), peaks[v]);
    }
    for (int64_t at = column; at < end; at += stride) {
        EACH_TILE_VEC(v) {
            const Vec logit = vec_load(logits + at + v * LANES), relative = vec_exp(logit - peaks[v]);
            sums[v] += relative;
            if (kept)
                reals_store(kept, at + v * LANES, bend != 0 ? relative * (1 - bend * logit * logit) : relative, LANES);
        }
    }
    EACH_TILE_VEC(v) {
        vec_store(chunk->peaks + block * stride + column + v * LANES, peaks[v]);
        vec_store(chunk->sums + block * stride + column + v * LANES, sums[v]);
    }
}

static void exponentiate_block(void *context, int64_t block, int thread) {
    Chunk *chunk = context;
    const int64_t stride = chunk->stride, first = block * BLOCK, ids = min64(BLOCK, chunk->op->vocab - first);
    const bool trains = chunk->loss->d_in;
    float *logits = trains && REALS_ARE_FLOATS ? (float *)chunk->logits + first * stride
                                               : chunk->blocks_made + thread * stride * BLOCK;
    gemm_reals((Product){ids, stride, chunk->op->width, weight_from(chunk->op, first),
                         reals_by_rows(chunk->in_t, stride), logits, stride},
               chunk->scratch + (int64_t)thread * GEMM_SCRATCH_FLOATS);
    for (int64_t at = 0; trains && !REALS_ARE_FLOATS && at < ids * stride; at += LANES)
        vec_store(logits + at, vec_rounded(vec_load(logits + at)));
    cap_logits(logits, ids * stride, chunk->op->cap);
    for (int64_t j = 0; j < chunk->count; j++) {
        int64_t row = target_row(chunk, j, first);
        if (row >= 0) chunk->target_logits[j] = logits[row * stride + j];
    }
    for (int64_t column = 0; column < stride; column += TILE_COLUMNS)
        exponentiate_columns(chunk, block, logits, ids, column);
}

/* Joins the blocks' sums into each token's loss. */
static void finish_losses(const void *context, int64_t begin, int64_t end) {
    Chunk *chunk = (Chunk *)context;
    const float *peaks = chunk->peaks + begin, *sums = chunk->sums + begin;
    Vec top = vec_load(peaks), total = {0};
    for (int64_t at = 0; at < chunk->blocks * chunk->stride; at += chunk->stride)
        top = vec_max(vec_load(peaks + at), top);
    for (int64_t at = 0; at < chunk->blocks * chunk->stride; at += chunk->stride) {
        total = vec_fma(vec_load(sums + at), vec_exp(vec_load(peaks + at) - top), total);
    }
    for (int64_t j = begin; j < end; j++) {
        float log_total = logf(total[j - begin]);
        if (chunk->loss->hits)
            chunk->loss->hits[chunk->tokens[j]] = chunk->target_logits[j] == top[j - begin] ? 1.0F : 0;
        chunk->log_sums[j] = top[j - begin] + log_total;
        chunk->loss->losses[chunk->tokens[j]] = top[j - begin] - chunk->target_logits[j] + log_total;
    }
}

/* Turns a block into the gradient of its logits: weight (probability - 1 at the target). */
static void differentiate_block(const Chunk *chunk, int64_t block, Real *logits, int64_t ids) {
    const int64_t stride = chunk->stride;
    float weights[CHUNK] = {0}, factors[CHUNK];
    for (int64_t j = 0; j < chunk->count; j++) weights[j] = chunk->loss->weights[chunk->tokens[j]];
    for (int64_t j = 0; j < stride; j += LANES) {
        Vec share = vec_exp(vec_load(chunk->peaks + block * stride + j) - vec_load(chunk->log_sums + j));
        vec_store(factors + j, share * vec_load(weights + j));
    }
    for (Real *row = logits; row < logits + ids * stride; row += stride) {
        for (int64_t j = 0; j < stride; j += LANES)
            reals_store(row, j, reals_load(row, j, LANES) * vec_load(factors + j), LANES);
    }
    for (int64_t j = 0; j < chunk->count; j++) {
        int64_t row = target_row(chunk, j, block * BLOCK);
        if (row < 0) continue;
        const float logit = chunk->target_logits[j], slope = 1 - bend_of(chunk->op) * logit * logit;
        reals_store(logits, row * stride + j, vec_splat(weights[j] * expm1f(logit - chunk->log_sums[j]) * slope), 1);
    }
}

static void backward_slice(void *context, int64_t slice, int thread) {
    const Chunk *chunk = context;
    const int64_t width = chunk->op->width, stride = chunk->stride, count = chunk->count;
    const int64_t begin = slice * chunk->blocks / chunk->slices, end = (slice + 1) * chunk->blocks / chunk->slices;
    float *scratch = chunk->scratch + (int64_t)thread * GEMM_SCRATCH_FLOATS;
    for (int64_t block = begin; block < end; block++) {
        const int64_t first = block * BLOCK, ids = min64(BLOCK, chunk->op->vocab - first);
        differentiate_block(chunk, block, chunk->logits + first * stride, ids);
        const Matrix d_logits = reals_by_rows(chunk->logits + first * stride, stride);
        const Product d_weight = {
            ids, width, count, d_logits, reals_by_rows(chunk->in, width), chunk->loss->d_weight + first * width, width};
        const Product d_in = {count,
                              width,
                              ids,
                              transposed(d_logits),
                              weight_from(chunk->op, first),
                              chunk->d_in_parts + slice * count * width,
                              width};
        gemm_reals(accumulating(d_weight), scratch);
        gemm_reals(block == begin ? d_in : accumulating(d_in), scratch);
    }
}

static void add_slices(const void *context, int64_t begin, int64_t end) {
    const Chunk *chunk = context;
    const int64_t width = chunk->op->width;
    for (int64_t j = begin; j < end; j++) {
        float *sum = chunk->d_in_parts + j * width;
        for (int64_t slice = 1; slice < chunk->slices; slice++)
            floats_add_scaled(sum, sum + slice * chunk->count * width, 1, width);
        reals_from_floats((Real *)chunk->loss->d_in + chunk->tokens[j] * width, sum, width);
    }
}

static void score_chunk(Device *device, Chunk *chunk) {
    const int64_t width = chunk->op->width;
    chunk->stride = round_up(chunk->count, TILE_COLUMNS);
    for (int64_t j = 0; j < chunk->count; j++)
        memcpy(chunk->in + j * width, (const Real *)chunk->op->in + chunk->tokens[j] * width,
               (size_t)width * sizeof(Real));
    for (int64_t i = 0; i < width; i++) {
        for (int64_t j = 0; j < chunk->stride; j++)
            chunk->in_t[i * chunk->stride + j] = j < chunk->count ? chunk->in[j * width + i] : 0;
    }
    cpu_run(device, chunk->blocks, exponentiate_block, chunk);
    cpu_run_ranges(device, chunk->count, LANES, finish_losses, chunk);
    if (!chunk->loss->d_in) return;
    cpu_run(device, chunk->slices, backward_slice, chunk);
    cpu_run_ranges(device, chunk->count, ROW_GROUP, add_slices, chunk);
}

void cpu_head_loss(Device *device, const Head *op, const HeadLoss *loss) {
    Chunk chunk = {.op = op, .loss = loss};
    Extent extent = {.tokens = op->tokens, .width = op->width, .vocab = op->vocab, .backward = loss->d_in != NULL};
    lay_out(&chunk, device->workspace, cpu_threads(device), &extent);
    floats_zero(loss->losses, op->tokens);
    if (loss->hits) floats_zero(loss->hits, op->tokens);
    if (loss->d_in) memset(loss->d_in, 0, (size_t)(op->tokens * op->width) * sizeof(Real));
    for (int64_t t = 0; t < op->tokens; t++) {
        if (loss->weights[t] != 0) chunk.tokens[chunk.count++] = t;
        if (chunk.count == CHUNK || (chunk.count && t == op->tokens - 1)) {
            score_chunk(device, &chunk);
            chunk.count = 0;
        }
    }
}
