/* Vectors of floats. This folder is compiled once for each instruction set and dtype, with -DISA=name and
   -DLANES=width; all intrinsics are in this file and dtype.h. Vec is the compiler's vector type, so the arithmetic
   operators work on it, also with a scalar on either side.

   No array needs padding: a function that takes `left`, the number of elements that remain, touches no more. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* These give a function a different name in each build. A bf16 build takes the PER_FLOAT_ISA functions from the fp32
   build of its instruction set. */
#define PER_ISA(name) PER_ISA_JOIN(name, ISA)
#define PER_FLOAT_ISA(name) PER_ISA_JOIN(name, FLOAT_ISA)
#define PER_ISA_JOIN(name, isa) PER_ISA_PASTE(name, isa)
#define PER_ISA_PASTE(name, isa) name##_##isa

#define ALWAYS_INLINE static inline __attribute__((always_inline))

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t VecMask __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t VecBits __attribute__((vector_size(LANES * sizeof(float))));

ALWAYS_INLINE Vec vec_select(VecMask mask, Vec a, Vec b) { return (Vec)((mask & (VecMask)a) | (~mask & (VecMask)b)); }

/* vec_max and vec_min give `b` if either is NaN. */
#if LANES == 16 && defined __AVX512F__
#include <immintrin.h>
ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE Vec vec_max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
ALWAYS_INLINE Vec vec_min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
ALWAYS_INLINE Vec vec_sqrt(Vec a) { return _mm512_sqrt_ps(a); }
#elif LANES == 8 && defined __AVX2__
#include <immintrin.h>
ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE Vec vec_max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
ALWAYS_INLINE Vec vec_min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
ALWAYS_INLINE Vec vec_sqrt(Vec a) { return _mm256_sqrt_ps(a); }
#else
ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return a * b + c; }
ALWAYS_INLINE Vec vec_max(Vec a, Vec b) { return vec_select(a > b, a, b); }
ALWAYS_INLINE Vec vec_min(Vec a, Vec b) { return vec_select(a < b, a, b); }
ALWAYS_INLINE Vec vec_sqrt(Vec a) {
    for (int i = 0; i < LANES; i++) a[i] = sqrtf(a[i]);
    return a;
}
#endif

ALWAYS_INLINE Vec vec_splat(float x) { return x - (Vec){0}; } /* x - 0 is exactly x, so only a broadcast is left */

ALWAYS_INLINE Vec vec_load(const float *from) {
    Vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

ALWAYS_INLINE void vec_store(float *to, Vec v) { memcpy(to, &v, sizeof v); }

/* For the loops whose last vector may be partial: `left` elements remain. Missing lanes read as 0. */
ALWAYS_INLINE Vec vec_load_some(const float *from, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) return vec_load(from);
#if LANES == 16 && defined __AVX512F__
    return _mm512_maskz_loadu_ps((__mmask16)((1U << left) - 1), from);
#else
    float lanes[LANES] = {0};
    memcpy(lanes, from, (size_t)left * sizeof *from);
    return vec_load(lanes);
#endif
}

ALWAYS_INLINE void vec_store_some(float *to, Vec v, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) {
        vec_store(to, v);
    } else {
#if LANES == 16 && defined __AVX512F__
        _mm512_mask_storeu_ps(to, (__mmask16)((1U << left) - 1), v);
#else
        float lanes[LANES];
        vec_store(lanes, v);
        memcpy(to, lanes, (size_t)left * sizeof *to);
#endif
    }
}

/* Keeps the first `left` lanes, and makes the others 0. */
ALWAYS_INLINE Vec vec_first(Vec v, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) return v;
    float lanes[LANES];
    vec_store(lanes, v);
    return vec_load_some(lanes, left);
}

ALWAYS_INLINE void vec_add_to_some(float *to, Vec v, int64_t left) {
    vec_store_some(to, vec_load_some(to, left) + v, left);
}

ALWAYS_INLINE float vec_sum(Vec v) {
#if LANES == 16 && defined __AVX512F__
    return _mm512_reduce_add_ps(v);
#else
    float lanes[LANES];
    vec_store(lanes, v);
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2) {
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return lanes[0];
#endif
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r from its series; the relative error is under 3e-7.
   It is exactly 0 from -88 down, which masks rely on, and stops growing at 88. NaN stays NaN. */
ALWAYS_INLINE Vec vec_exp(Vec x) {
    const float rounder = 0x1.8p23F + 127; /* adding it leaves n + 127, the exponent field, in the low bits */
    const float ln2_high = 0x1.62e4p-1F;
    const float ln2_low = (float)(M_LN2 - 0x1.62e4p-1);
    x = vec_min(vec_splat(88), vec_max(vec_splat(-88), x));
    Vec shifted = vec_fma(x, vec_splat((float)M_LOG2E), vec_splat(rounder));
    Vec n = shifted - rounder;
    Vec r = vec_fma(n, vec_splat(-ln2_low), vec_fma(n, vec_splat(-ln2_high), x));
    Vec series = vec_fma(r, vec_splat(1.0F / 720), vec_splat(1.0F / 120));
    series = vec_fma(series, r, vec_splat(1.0F / 24));
    series = vec_fma(series, r, vec_splat(1.0F / 6));
    series = vec_fma(series, r, vec_splat(0.5F));
    series = vec_fma(series, r, vec_splat(1));
    series = vec_fma(series, r, vec_splat(1));
    return series * (Vec)((VecBits)shifted << 23);
}

ALWAYS_INLINE float floats_dot(const float *a, const float *b, int64_t count) {
    Vec sum = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        sum = vec_fma(vec_load_some(a + i, count - i), vec_load_some(b + i, count - i), sum);
    }
    return vec_sum(sum);
}

/* to += factor * from */
ALWAYS_INLINE void floats_add_scaled(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_add_to_some(to + i, factor * vec_load_some(from + i, count - i), count - i);
}

ALWAYS_INLINE void floats_copy(float *to, const float *from, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof *to);
}
ALWAYS_INLINE void floats_zero(float *to, int64_t count) { memset(to, 0, (size_t)count * sizeof *to); }

/* Writes the transpose of a SQUARE x SQUARE block.
   Each round interleaves the first half of the rows with the second. */
#if LANES == 16 && defined __AVX512F__
enum { SQUARE = 16 };
#else
enum { SQUARE = 4 };
#endif
ALWAYS_INLINE void floats_transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    typedef float Row __attribute__((vector_size(SQUARE * sizeof(float))));
#if LANES == 16 && defined __AVX512F__
#define INTERLEAVE(a, b, i)                                                                                            \
    _mm512_permutex2var_ps(a, (__m512i)((VecMask){0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + (i)), b)
#else
#define INTERLEAVE(a, b, i) ((Row){(a)[i], (b)[i], (a)[(i) + 1], (b)[(i) + 1]})
#endif
    Row rows[2][SQUARE];
#pragma GCC unroll 16
    for (int i = 0; i < SQUARE; i++) memcpy(&rows[0][i], from + i * from_stride, sizeof(Row));
#pragma GCC unroll 4
    for (int round = 0; round < (SQUARE == 16 ? 4 : 2); round++) {
        const Row *in = rows[round % 2];
        Row *out = rows[1 - round % 2];
#pragma GCC unroll 8
        for (int64_t i = 0; i < SQUARE / 2; i++) {
            out[2 * i] = INTERLEAVE(in[i], in[i + SQUARE / 2], 0);
            out[2 * i + 1] = INTERLEAVE(in[i], in[i + SQUARE / 2], SQUARE / 2);
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < SQUARE; i++) memcpy(to + i * to_stride, &rows[0][i], sizeof(Row));
}
