/* Joining a value from each thread, in a fixed order. Every thread takes part, and each gets the result. */
#pragma once

#include "kernels/cuda/reals.cuh"

struct Sum {
    template <typename T> INLINE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/* Within each run of LANES neighbouring lanes. */
template <typename Join, int LANES = WARP, typename T> INLINE T across_lanes(T value) {
    unrolled_for (int step = LANES / 2; step; step /= 2)
        value = Join()(value, __shfl_xor_sync(0xffffffff, value, step));
    return value;
}

/* `scratch` is shared memory, and is free again on return. */
template <typename Join, typename T> INLINE T across_block(T value, T (&scratch)[WARP]) {
    value = across_lanes<Join>(value);
    if (threadIdx.x % WARP == 0) scratch[threadIdx.x / WARP] = value;
    __syncthreads();
    value = scratch[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) value = Join()(value, scratch[warp]);
    __syncthreads();
    return value;
}
