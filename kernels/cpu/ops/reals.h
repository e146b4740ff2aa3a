/* Reals, which are floats, or with -DBF16 their upper halves. Arithmetic is always on floats.

   With -DBF16_DOTS, the products take bf16 two at a time. A "word" is what a lane of vec_dot takes: such a pair, or
   otherwise one float. */
#pragma once

#include "kernels/cpu/ops/simd.h"

#ifndef BF16
typedef float Real;

ALWAYS_INLINE Vec vec_rounded(Vec v) { return v; }
ALWAYS_INLINE Vec reals_load(const void *array, int64_t at, int64_t left) {
    return vec_load_some((const float *)array + at, left);
}
ALWAYS_INLINE void reals_store(void *array, int64_t at, Vec v, int64_t left) {
    vec_store_some((float *)array + at, v, left);
}
#else
typedef uint16_t Real;
typedef uint16_t VecHalves __attribute__((vector_size(LANES * sizeof(Real))));

/* To the nearest, and from a tie to the even one. */
ALWAYS_INLINE VecHalves vec_narrow(Vec v) {
#ifdef __AVX512BF16__
    return (VecHalves)_mm512_cvtneps_pbh(v);
#else
    const VecBits bits = (VecBits)v, is_nan = (VecBits)((VecMask)(bits & 0x7fffffff) > 0x7f800000);
    return __builtin_convertvector(((bits + 0x7fff + (bits >> 16 & 1)) | is_nan) >> 16, VecHalves);
#endif
}

/* gcc makes a poor job of the generic form. */
ALWAYS_INLINE Vec vec_widen(VecHalves halves) {
#if LANES == 16 && defined __AVX512F__
    return (Vec)((VecBits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif LANES == 8 && defined __AVX2__
    return (Vec)((VecBits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
    return (Vec)(__builtin_convertvector(halves, VecBits) << 16);
#endif
}

ALWAYS_INLINE Vec vec_rounded(Vec v) { return vec_widen(vec_narrow(v)); }

ALWAYS_INLINE Vec reals_load(const void *array, int64_t at, int64_t left) {
    VecHalves halves;
    if (__builtin_expect(left >= LANES, 1))
        return memcpy(&halves, (const Real *)array + at, sizeof halves), vec_widen(halves);
    Real lanes[LANES] = {0};
    memcpy(lanes, (const Real *)array + at, (size_t)left * sizeof(Real));
    return memcpy(&halves, lanes, sizeof halves), vec_widen(halves);
}

ALWAYS_INLINE void reals_store(void *array, int64_t at, Vec v, int64_t left) {
    const VecHalves halves = vec_narrow(v);
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy((Real *)array + at, &halves, sizeof halves);
    } else {
        Real lanes[LANES];
        memcpy(lanes, &halves, sizeof lanes);
        memcpy((Real *)array + at, lanes, (size_t)left * sizeof(Real));
    }
}

/* c plus the dot product of each lane's two pairs. */
ALWAYS_INLINE Vec vec_dot_pairs(Vec a, Vec b, Vec c) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
    c = vec_fma((Vec)((VecBits)a & 0xffff0000), (Vec)((VecBits)b & 0xffff0000), c);
    return vec_fma((Vec)((VecBits)a << 16), (Vec)((VecBits)b << 16), c);
#endif
}
#endif

#ifdef BF16_DOTS
enum { WORD_REALS = 2 };
#define vec_dot vec_dot_pairs
#else
enum { WORD_REALS = 1 };
#define vec_dot vec_fma
#endif

enum { REALS_ARE_FLOATS = sizeof(Real) == sizeof(float) };

ALWAYS_INLINE void reals_add_to(void *array, int64_t at, Vec v, int64_t left) {
    reals_store(array, at, reals_load(array, at, left) + v, left);
}

ALWAYS_INLINE float reals_dot(const Real *a, const Real *b, int64_t count) {
    Vec sum = {0};
    for (int64_t i = 0; i < count; i += LANES)
        sum = vec_fma(reals_load(a, i, count - i), reals_load(b, i, count - i), sum);
    return vec_sum(sum);
}

ALWAYS_INLINE void floats_add_reals(float *to, const Real *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_add_to_some(to + i, factor * reals_load(from, i, count - i), count - i);
}

ALWAYS_INLINE void floats_from_reals(float *to, const Real *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) vec_store_some(to + i, reals_load(from, i, count - i), count - i);
}

ALWAYS_INLINE void reals_from_floats(Real *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) reals_store(to, i, vec_load_some(from + i, count - i), count - i);
}
