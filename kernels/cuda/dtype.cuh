/* Loading and storing the dtype, which is float, bf16 or fp16. Kernels compute in floats, whatever they store. */
#pragma once

#include "kernels/cuda/launch.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <string.h>
#include <type_traits>

using bf16 = __nv_bfloat16;
using fp16 = __half;

#define unrolled_for _Pragma("unroll") for

constexpr float LOG2_E = 1.44269504F;
INLINE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
INLINE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

template <typename To, typename From> INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, (const void *)&from, sizeof to);
    return to;
}

/* Rounds two floats to a 16-bit dtype, and puts them in one register. */
template <typename Dtype> INLINE uint32_t pack_pair(float low, float high) {
    if constexpr (std::is_same_v<Dtype, bf16>) {
        return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    } else {
        return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    }
}

template <typename Dtype> INLINE float half_of_pair(uint32_t pair, bool high) {
    if constexpr (std::is_same_v<Dtype, bf16>) {
        return bit_cast<float>(high ? pair & 0xffff0000 : pair << 16);
    } else {
        return __half2float(__ushort_as_half((uint16_t)(high ? pair >> 16 : pair)));
    }
}

/* The usual number of neighbours that a thread takes: 16 bytes of bf16, or twice that of floats. */
constexpr int WIDE = 8;

/* SIZE neighbouring elements of an array of Dtype, held as floats, and moved by vectorised loads and stores. `at`
   counts elements, and is a multiple of SIZE. A kernel's template parameter P is always a Pack. */
template <typename Stored, int COUNT> struct Pack {
    using Dtype = Stored;
    using Floats = Pack<float, COUNT>;
    static constexpr int SIZE = COUNT;

    float values[SIZE];

    INLINE float &operator[](int i) { return values[i]; }
    INLINE float operator[](int i) const { return values[i]; }

    template <typename Other> INLINE void operator+=(const Pack<Other, SIZE> &other) {
        unrolled_for (int i = 0; i < SIZE; i++) values[i] += other[i];
    }

    INLINE Pack operator*(const Pack &other) const {
        Pack product;
        unrolled_for (int i = 0; i < SIZE; i++) product[i] = values[i] * other[i];
        return product;
    }

    /* Eight elements of a 16-bit dtype. */
    static INLINE Pack from_bits(uint4 bits) {
        const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
        Pack pack;
        unrolled_for (int i = 0; i < SIZE; i++) pack[i] = half_of_pair<Dtype>(pairs[i / 2], i % 2);
        return pack;
    }

    static INLINE Pack load(const void *array, int64_t at) {
        const Dtype *from = static_cast<const Dtype *>(array) + at;
        Pack pack;
        if constexpr (SIZE == 1) {
            pack[0] = (float)*from;
        } else if constexpr (std::is_same_v<Dtype, float>) {
            unrolled_for (int i = 0; i < SIZE; i += 4) {
                const float4 four = *(const float4 *)(from + i);
                pack[i] = four.x;
                pack[i + 1] = four.y;
                pack[i + 2] = four.z;
                pack[i + 3] = four.w;
            }
        } else {
            pack = from_bits(*(const uint4 *)from);
        }
        return pack;
    }

    template <typename As = Dtype> INLINE void store(void *array, int64_t at) const {
        As *to = static_cast<As *>(array) + at;
        const float *v = values;
        if constexpr (SIZE == 1) {
            *to = (As)v[0];
        } else if constexpr (std::is_same_v<As, float>) {
            ((float4 *)to)[0] = {v[0], v[1], v[2], v[3]};
            ((float4 *)to)[1] = {v[4], v[5], v[6], v[7]};
        } else {
            *(uint4 *)to = {pack_pair<As>(v[0], v[1]), pack_pair<As>(v[2], v[3]), pack_pair<As>(v[4], v[5]),
                            pack_pair<As>(v[6], v[7])};
        }
    }

    /* What a load would give after a store. */
    INLINE Pack rounded() const {
        Pack pack;
        unrolled_for (int i = 0; i < SIZE; i++) pack[i] = (float)(Dtype)values[i];
        return pack;
    }
};

/* Calls `use` with a value of the device's dtype. */
template <typename Use> void with_dtype(const Device *device, Use use) {
    if (device->precision == PRECISION_BF16)
        use(bf16{});
    else if (device->precision == PRECISION_FP16)
        use(fp16{});
    else
        use(float{});
}

/* Calls `use` with the widest Pack that stays aligned in rows of `width` elements. */
template <typename Use> void with_packs(const Device *device, int64_t width, Use use) {
    with_dtype(device, [&](auto dtype) {
        if (width % WIDE == 0)
            use(Pack<decltype(dtype), WIDE>{});
        else
            use(Pack<decltype(dtype), 1>{});
    });
}

/* Where a thread's pack starts, in an array of rows of `width` that has a thread for each pack. */
struct ThreadPlace {
    int64_t row, column;
};

template <typename P> INLINE ThreadPlace thread_place(int64_t width) {
    const int64_t at = thread_item() * P::SIZE;
    return {.row = at / width, .column = at % width};
}
