#include "kernels/cpu/ops/gemm.h"

#include "base/arith.h"

enum { LINE_FLOATS = 16, BAND = 8 };

/* One tile, all TILE_COLUMNS wide. `rows` is a constant wherever this is inlined, so the sums stay in registers. */
ALWAYS_INLINE void tile_of(const int rows, const Product *p) {
    const int64_t a_row = p->a.row_stride, a_step = p->a.column_stride, b_step = p->b.row_stride;
    const float *a = p->a.data, *b = p->b.data;
    Vec left[TILE_ROWS], right[TILE_ROWS];
#pragma GCC unroll 12
    for (int i = 0; i < rows; i++) {
        left[i] = right[i] = (Vec){0};
        __builtin_prefetch(p->c + i * p->c_stride, 1);
        __builtin_prefetch(p->c + i * p->c_stride + TILE_COLUMNS - 1, 1);
    }
#pragma GCC unroll 4
    for (int64_t k = p->k; k > 0; k--, a += a_step, b += b_step) {
        Vec b_left = vec_load(b), b_right = vec_load(b + LANES);
#pragma GCC unroll 12
        for (int i = 0; i < rows; i++) {
            Vec factor = vec_splat(a[i * a_row]);
            left[i] = vec_fma(factor, b_left, left[i]);
            right[i] = vec_fma(factor, b_right, right[i]);
        }
    }
    const float *addend = p->addend.data;
    const int64_t addend_stride = p->addend.row_stride, c_stride = p->c_stride;
    float *c = p->c;
#pragma GCC unroll 12
    for (int i = 0; i < rows; i++) {
        if (addend) {
            left[i] += vec_load(addend + i * addend_stride);
            right[i] += vec_load(addend + i * addend_stride + LANES);
        }
        vec_store(c + i * c_stride, left[i]);
        vec_store(c + i * c_stride + LANES, right[i]);
    }
}

static __attribute__((noinline)) void tile_full(const Product *p) { tile_of(TILE_ROWS, p); }

/* A tile at the bottom edge, as a sum of smaller ones. */
static void tile_short(const Product *p) {
    for (int64_t row = 0, rows; row < p->m; row += rows) {
        rows = p->m - row >= 4 ? 4 : min64(p->m - row, 2);
        Product part = product_part(*p, row, 0, rows, TILE_COLUMNS);
        if (rows == 4) tile_of(4, &part);
        if (rows == 2) tile_of(2, &part);
        if (rows == 1) tile_of(1, &part);
    }
}

/* A tile at the right edge goes through a buffer of full width. */
static void tile_narrow(const Product *p) {
    float buffer[TILE_ROWS * TILE_COLUMNS];
    Product wide = *p;
    wide.c = buffer, wide.c_stride = TILE_COLUMNS;
    if (p->addend.data) {
        gemm_pack(buffer, TILE_COLUMNS, p->addend, p->m, p->n);
        wide = accumulating(wide);
    }
    (p->m == TILE_ROWS ? tile_full : tile_short)(&wide);
    for (int64_t i = 0; i < p->m; i++) floats_copy(p->c + i * p->c_stride, buffer + i * TILE_COLUMNS, p->n);
}

/* Walks the cache lines of the strip of A that comes next, a few for every tile of this one. */
typedef struct {
    const float *run;
    int64_t runs_left, run_stride, run_length, at, lines_per_tile;
} Prefetcher;

static Prefetcher prefetcher_for(Matrix strip, int64_t rows, int64_t depth, int64_t tiles) {
    Prefetcher ahead = strip.column_stride == 1 ? (Prefetcher){strip.data, rows, strip.row_stride, depth, 0, 0}
                                                : (Prefetcher){strip.data, depth, strip.column_stride, rows, 0, 0};
    ahead.lines_per_tile = ceil_div(ahead.runs_left * ceil_div(ahead.run_length, LINE_FLOATS), tiles);
    return ahead;
}

ALWAYS_INLINE void prefetch_some(Prefetcher *ahead) {
    for (int64_t i = 0; i < ahead->lines_per_tile && ahead->runs_left; i++) {
        __builtin_prefetch(ahead->run + ahead->at, 0, 2);
        ahead->at += LINE_FLOATS;
        if (ahead->at >= ahead->run_length && --ahead->runs_left) ahead->at = 0, ahead->run += ahead->run_stride;
    }
}

/* Every tile of a product. Neighbouring tiles' operands lie a_step and b_step floats apart, packed or not. */
static void tiles(const Product *p, int64_t a_step, int64_t b_step, Prefetcher ahead) {
    for (int64_t row = 0; row < p->m; row += TILE_ROWS) {
        Product tile = product_part(*p, row, 0, min64(TILE_ROWS, p->m - row), TILE_COLUMNS);
        tile.a.data = p->a.data + row / TILE_ROWS * a_step;
        for (int64_t left = p->n;; left -= TILE_COLUMNS) {
            prefetch_some(&ahead);
            tile.n = min64(TILE_COLUMNS, left);
            (tile.n < TILE_COLUMNS ? tile_narrow : tile.m < TILE_ROWS ? tile_short : tile_full)(&tile);
            if (left <= TILE_COLUMNS) break;
            tile.b.data += b_step;
            tile.c += TILE_COLUMNS;
            if (tile.addend.data) tile.addend.data += TILE_COLUMNS;
        }
    }
}

void gemm_in_cache(Product p) { tiles(&p, TILE_ROWS * p.a.row_stride, TILE_COLUMNS, (Prefetcher){0}); }

void gemm_pack(float *to, int64_t stride, Matrix from, int64_t rows, int64_t columns) {
    int64_t done_rows = 0, done_columns = 0;
    if (from.column_stride != 1) {
        done_rows = rows / 4 * 4, done_columns = columns / 4 * 4;
        for (int64_t i = 0; i < done_rows; i += 4) {
            for (int64_t j = 0; j < done_columns; j += 4) {
                floats_transpose4(to + i * stride + j, stride, from.data + i + j * from.column_stride,
                                  from.column_stride);
            }
        }
    }
    for (int64_t i = done_columns == stride ? done_rows : 0; i < rows; i++) {
        const float *row = from.data + i * from.row_stride;
        int64_t j = i < done_rows ? done_columns : 0;
        for (; from.column_stride == 1 && j + LANES <= columns; j += LANES)
            vec_store(to + i * stride + j, vec_load(row + j));
        for (; j < stride; j++) to[i * stride + j] = j < columns ? row[j * from.column_stride] : 0;
    }
}

/* Cuts a matrix into panels of `width` columns, each dense, one after the other. It goes through the source in bands of
   rows, so that both reads and writes come in runs, and asks for each band while it copies the one before. */
ALWAYS_INLINE void pack_panels(float *to, const int width, Matrix from, int64_t depth, int64_t columns) {
    const int64_t whole = from.column_stride == 1 ? columns / width * width : 0,
                  banded = whole ? depth / BAND * BAND : 0;
    for (int64_t k = 0; k < banded; k += BAND) {
        const int64_t ahead = k + BAND < banded ? BAND * from.row_stride : 0;
        for (int64_t j = 0; j < whole; j += width) {
            const float *source = from.data + k * from.row_stride + j;
            float *target = to + j * depth + k * width;
#pragma GCC unroll 8
            for (int i = 0; i < BAND; i++, source += from.row_stride, target += width) {
                if (width == TILE_COLUMNS) {
                    __builtin_prefetch(source + ahead);
                    vec_store(target, vec_load(source));
                    vec_store(target + LANES, vec_load(source + LANES));
                } else {
                    memcpy(target, source, width * sizeof *to);
                }
            }
        }
    }
    for (int64_t j = 0; j < columns; j += width) {
        int64_t done = j < whole ? banded : 0;
        if (done < depth)
            gemm_pack(to + j * depth + done * width, width, matrix_from(from, done, j), depth - done,
                      min64(width, columns - j));
    }
}

/* A product whose b fits one block. A by rows is read in place: its elements are broadcast one at a time anyway. */
static void gemm_block(Product p, float *scratch) {
    float *packed_b = scratch, *packed_a = scratch + (int64_t)GEMM_DEPTH * GEMM_COLUMNS;
    pack_panels(packed_b, TILE_COLUMNS, p.b, p.k, p.n);
    int64_t strip_tiles = GEMM_STRIP / TILE_ROWS * ceil_div(p.n, TILE_COLUMNS);
    for (int64_t row = 0; row < p.m; row += GEMM_STRIP) {
        Product strip = product_part(p, row, 0, min64(GEMM_STRIP, p.m - row), p.n);
        strip.b = by_rows(packed_b, TILE_COLUMNS);
        int64_t a_step = TILE_ROWS * p.a.row_stride, next = row + GEMM_STRIP;
        if (p.a.column_stride != 1) {
            pack_panels(packed_a, TILE_ROWS, by_rows(strip.a.data, p.a.column_stride), p.k, strip.m);
            strip.a = by_columns(packed_a, TILE_ROWS);
            a_step = TILE_ROWS * p.k;
        }
        Prefetcher ahead = {0};
        if (next < p.m)
            ahead = prefetcher_for(matrix_from(p.a, next, 0), min64(GEMM_STRIP, p.m - next), p.k, strip_tiles);
        tiles(&strip, a_step, TILE_COLUMNS * p.k, ahead);
    }
}

void gemm(Product p, float *scratch) {
    int64_t depth = ceil_div(p.k, ceil_div(p.k, GEMM_DEPTH)); /* equal blocks, with no thin one at the end */
    for (int64_t column = 0; column < p.n; column += GEMM_COLUMNS) {
        for (int64_t k = 0; k < p.k; k += depth) {
            Product block = product_part(p, 0, column, p.m, min64(GEMM_COLUMNS, p.n - column));
            block.k = min64(depth, p.k - k);
            block.a = matrix_from(block.a, 0, k);
            block.b = matrix_from(block.b, k, 0);
            gemm_block(k ? accumulating(block) : block, scratch);
        }
    }
}

void gemm_few_rows(Product p) {
    enum { STREAMS = 4 }; /* columns of b read side by side, far apart, so that more loads are in flight */
    int64_t share = ceil_div(p.n, STREAMS);
    for (int64_t first = 0; first < share; first++) {
        int64_t columns[STREAMS]; /* past the end, the last is computed again */
        for (int s = 0; s < STREAMS; s++) columns[s] = min64(first + s * share, p.n - 1);
        for (int64_t i = 0; i < p.m; i++) {
            Vec sums[STREAMS] = {{0}};
            for (int64_t k = 0; k < p.k; k += LANES) {
                Vec a = vec_load_some(p.a.data + i * p.a.row_stride + k, p.k - k);
#pragma GCC unroll 4
                for (int s = 0; s < STREAMS; s++) {
                    sums[s] =
                        vec_fma(a, vec_load_some(p.b.data + columns[s] * p.b.column_stride + k, p.k - k), sums[s]);
                }
            }
#pragma GCC unroll 4
            for (int s = 0; s < STREAMS; s++) {
                if (first + s * share >= p.n) break;
                float addend = p.addend.data ? *matrix_from(p.addend, i, columns[s]).data : 0;
                p.c[i * p.c_stride + columns[s]] = vec_sum(sums[s]) + addend;
            }
        }
    }
}
