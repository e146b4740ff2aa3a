/* What a kernel sees of the simulated GPU: CUDA's built-ins, and a twin of each function in kernels/cuda/ptx.cuh.
   hopper_twins.h has those of hopper_ptx.cuh.
   The simulator's build includes this before each of the back end's files. */
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <tuple>

#define __launch_bounds__(...)

namespace sim {

struct Kernel {
    const char *name;
    int64_t launches;
};

struct Launch {
    Kernel *kernel;
    const void *function;
    unsigned blocks, threads, cluster;
    size_t shared_bytes;
    void (*call)(const void *arguments);
    alignas(128) char arguments[4096];
};

Kernel *enrol(const char *name);
cudaError_t enqueue(const Launch &launch, cudaStream_t stream);

/* Every kernel that some line launches is enrolled as the module loads, so those that never run can be named. */
template <auto Function> const char *name_of() { return __PRETTY_FUNCTION__; }
template <auto Function> Kernel *const enrolled = enrol(name_of<Function>());

extern uint3 thread_index, block_index;
extern dim3 block_size, grid_size;

uint64_t shuffle_xor(uint64_t bits, unsigned mask, int step, int line);
void copy_async(void *to, const void *from, int bytes, bool wanted);
void load_matrices(uint32_t (&to)[4], const void *row, bool transposed);
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bf16);

} // namespace sim

#define threadIdx sim::thread_index
#define blockIdx sim::block_index
#define blockDim sim::block_size
#define gridDim sim::grid_size
using std::max;
using std::min;

/* The line tells one barrier from another. */
void __syncthreads(int line = __builtin_LINE());
void __syncwarp(int line = __builtin_LINE());

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int step, int line = __builtin_LINE()) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = sim::shuffle_xor(bits, mask, step, line);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <auto Kernel, typename... Arguments>
cudaError_t start_kernel(unsigned blocks, unsigned threads, unsigned cluster, size_t shared_bytes, cudaStream_t stream,
                         Arguments... arguments) {
    using Tuple = std::tuple<Arguments...>;
    static_assert(sizeof(Tuple) <= sizeof(sim::Launch::arguments));
    sim::Launch launch = {sim::enrolled<Kernel>,
                          (const void *)Kernel,
                          blocks,
                          threads,
                          cluster,
                          shared_bytes,
                          [](const void *bytes) { std::apply(Kernel, *static_cast<const Tuple *>(bytes)); },
                          {}};
    new (launch.arguments) Tuple(arguments...);
    return sim::enqueue(launch, stream);
}

void *shared_memory();
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
template <int BYTES> void copy_async(void *to, const void *from, bool wanted) {
    sim::copy_async(to, from, BYTES, wanted);
}
void wait_for_copies();
template <bool TRANSPOSED> void load_matrices(uint32_t (&to)[4], const void *row) {
    sim::load_matrices(to, row, TRANSPOSED);
}
template <bool BF16> void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    sim::multiply_add(c, a, b0, b1, BF16);
}

#include "tests/sim/hopper_twins.h"
