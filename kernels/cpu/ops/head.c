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
    float *in, *in_t;    /* (count, width) and (width, stride) */
    float *peaks, *sums; /* (blocks, stride) */
    float *logits;       /* (vocab, stride); without gradients, only a block for each thread */
    float *d_in_parts;   /* (slices, count, width) */
} Chunk;

static float *take(float *workspace, int64_t *used, int64_t floats) {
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
    chunk->logits = take(workspace, &used, max64(extent->backward ? extent->vocab : 0, threads * BLOCK) * most);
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
    cpu_linear(device, &(Linear){.out = logits,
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

static void exponentiate_block(void *context, int64_t block, int thread) {
    Chunk *chunk = context;
    const int64_t width = chunk->op->width, stride = chunk->stride;
    const int64_t first = block * BLOCK, ids = min64(BLOCK, chunk->op->vocab - first);
    float *logits = chunk->logits + (chunk->loss->d_in ? block : thread) * BLOCK * stride;
    Matrix weight = by_rows((const float *)chunk->op->weight + first * width, width);
    gemm((Product){ids, stride, width, weight, by_rows(chunk->in_t, stride), logits, stride, {0}},
         chunk->scratch + (int64_t)thread * GEMM_SCRATCH_FLOATS);
    cap_logits(logits, ids * stride, chunk->op->cap);

    const float bend = bend_of(chunk->op);
    for (int64_t j = 0; j < chunk->count; j++) {
        int64_t row = target_row(chunk, j, first);
        if (row >= 0) chunk->target_logits[j] = logits[row * stride + j];
    }
    float *peaks = chunk->peaks + block * stride, *sums = chunk->sums + block * stride;
    floats_copy(peaks, logits, stride);
    floats_zero(sums, stride);
    for (const float *row = logits; row < logits + ids * stride; row += stride) {
        for (int64_t j = 0; j < stride; j += LANES)
            vec_store(peaks + j, vec_max(vec_load(row + j), vec_load(peaks + j)));
    }
    for (float *row = logits; row < logits + ids * stride; row += stride) {
        for (int64_t j = 0; j < stride; j += LANES) {
            const Vec logit = vec_load(row + j), relative = vec_exp(logit - vec_load(peaks + j));
            vec_store(row + j, bend != 0 ? relative * (1 - bend * logit * logit) : relative);
            vec_store(sums + j, vec_load(sums + j) + relative);
        }
    }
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
static void differentiate_block(const Chunk *chunk, int64_t block, float *logits, int64_t ids) {
    const int64_t stride = chunk->stride;
    float weights[CHUNK] = {0}, factors[CHUNK];
    for (int64_t j = 0; j < chunk->count; j++) weights[j] = chunk->loss->weights[chunk->tokens[j]];
    for (int64_t j = 0; j < stride; j += LANES) {
        Vec share = vec_exp(vec_load(chunk->peaks + block * stride + j) - vec_load(chunk->log_sums + j));
        vec_store(factors + j, share * vec_load(weights + j));
    }
    for (float *row = logits; row < logits + ids * stride; row += stride) {
        for (int64_t j = 0; j < stride; j += LANES) vec_store(row + j, vec_load(row + j) * vec_load(factors + j));
    }
    for (int64_t j = 0; j < chunk->count; j++) {
        int64_t row = target_row(chunk, j, block * BLOCK);
        if (row >= 0)
            logits[row * stride + j] -=
                weights[j] * (1 - bend_of(chunk->op) * chunk->target_logits[j] * chunk->target_logits[j]);
    }
}

static void backward_slice(void *context, int64_t slice, int thread) {
    const Chunk *chunk = context;
    const int64_t width = chunk->op->width, stride = chunk->stride, count = chunk->count;
    const int64_t begin = slice * chunk->blocks / chunk->slices, end = (slice + 1) * chunk->blocks / chunk->slices;
    float *scratch = chunk->scratch + (int64_t)thread * GEMM_SCRATCH_FLOATS;
    for (int64_t block = begin; block < end; block++) {
        const int64_t first = block * BLOCK, ids = min64(BLOCK, chunk->op->vocab - first);
        float *d_logits = chunk->logits + first * stride;
        differentiate_block(chunk, block, d_logits, ids);
        Matrix weight = by_rows((const float *)chunk->op->weight + first * width, width);
        Product d_weight = {ids,
                            width,
                            count,
                            by_rows(d_logits, stride),
                            by_rows(chunk->in, width),
                            chunk->loss->d_weight + first * width,
                            width,
                            {0}};
        Product d_in = {
            count, width, ids, by_columns(d_logits, stride), weight, chunk->d_in_parts + slice * count * width,
            width, {0}};
        gemm(accumulating(d_weight), scratch);
        gemm(block == begin ? d_in : accumulating(d_in), scratch);
    }
}

static void add_slices(const void *context, int64_t begin, int64_t end) {
    const Chunk *chunk = context;
    const int64_t width = chunk->op->width;
    for (int64_t slice = 0; slice < chunk->slices; slice++) {
        for (int64_t j = begin; j < end; j++) {
            floats_add_scaled((float *)chunk->loss->d_in + chunk->tokens[j] * width,
                              chunk->d_in_parts + (slice * chunk->count + j) * width, 1, width);
        }
    }
}

static void score_chunk(Device *device, Chunk *chunk) {
    const int64_t width = chunk->op->width;
    chunk->stride = round_up(chunk->count, TILE_COLUMNS);
    for (int64_t j = 0; j < chunk->count; j++) {
        floats_copy(chunk->in + j * width, (const float *)chunk->op->in + chunk->tokens[j] * width, width);
    }
    gemm_pack(chunk->in_t, chunk->stride, by_columns(chunk->in, width), width, chunk->count);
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
    if (loss->d_in) floats_zero(loss->d_in, op->tokens * op->width);
    for (int64_t t = 0; t < op->tokens; t++) {
        if (loss->weights[t] != 0) chunk.tokens[chunk.count++] = t;
        if (chunk.count == CHUNK || (chunk.count && t == op->tokens - 1)) {
            score_chunk(device, &chunk);
            chunk.count = 0;
        }
    }
}
