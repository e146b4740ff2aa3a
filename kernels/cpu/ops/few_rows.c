/* Products that only stream their weights, as decoding's do. */
#include "kernels/cpu/ops/gemm.h"

#include "base/arith.h"

/* Columns of b are read side by side, far apart, and asked for early, so that many loads are in flight. */
enum { STREAMS = 4, AHEAD_BYTES = 1024, STEP = sizeof(Vec) / sizeof(Real) };

ALWAYS_INLINE Vec bytes_at(const Real *at, int64_t left) {
    if (left >= STEP) return vec_load((const float *)at);
    float lanes[LANES] = {0};
    return vec_load(memcpy(lanes, at, (size_t)left * sizeof *at));
}

ALWAYS_INLINE void add_terms(Vec sums[STREAMS], const Real *a, const Real *const b[STREAMS], int64_t k, int64_t left) {
    const Vec x = bytes_at(a + k, left);
#pragma GCC unroll 8
    for (int s = 0; s < STREAMS; s++) {
        __builtin_prefetch((const char *)(b[s] + k) + AHEAD_BYTES);
#ifdef BF16
        sums[s] = vec_dot_pairs(x, bytes_at(b[s] + k, left), sums[s]);
#else
        sums[s] = vec_fma(x, bytes_at(b[s] + k, left), sums[s]);
#endif
    }
}

void gemm_few_rows(Product p) {
    const int64_t share = ceil_div(p.n, STREAMS);
    for (int64_t first = 0; first < share; first++) {
        const Real *b[STREAMS]; /* past the end, the last is computed again */
        for (int s = 0; s < STREAMS; s++)
            b[s] = (const Real *)p.b.data + min64(first + s * share, p.n - 1) * p.b.column_stride;
        for (int64_t i = 0; i < p.m; i++) {
            const Real *a = (const Real *)p.a.data + i * p.a.row_stride;
            const float *addend = p.addend.data ? matrix_from(p.addend, i, 0).data : NULL;
            Vec sums[STREAMS] = {{0}};
            int64_t k = 0;
            for (; k + STEP <= p.k; k += STEP) add_terms(sums, a, b, k, STEP);
            if (k < p.k) add_terms(sums, a, b, k, p.k - k);
#pragma GCC unroll 8
            for (int s = 0; s < STREAMS; s++) {
                const int64_t column = first + s * share;
                if (column < p.n) p.c[i * p.c_stride + column] = vec_sum(sums[s]) + (addend ? addend[column] : 0);
            }
        }
    }
}
