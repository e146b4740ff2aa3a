/* Launching kernels. Grids and blocks have one dimension, since only that one goes past 65,535, and all shared memory
   is dynamic, so that the simulator knows its bounds. */
#pragma once

#include "kernels/cuda/graphs.h"
#include "kernels/cuda/ptx.cuh"

#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr int BLOCK = 256; /* the usual number of threads in a block */

struct Grid {
    int64_t blocks;
    int threads = BLOCK;
    size_t shared_bytes = 0;
    int cluster = 1; /* blocks that run together, and can reach each other's shared memory */
};

/* A thread for each of `count` items, and a few over. thread_item tells a thread which is its own. */
inline Grid thread_each(int64_t count) { return {.blocks = ceil_div(count, BLOCK)}; }
INLINE int64_t thread_item() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }

/* The block's shared memory, which the launch must have made large enough. */
template <typename Layout> INLINE Layout &shared_as() { return *static_cast<Layout *>(shared_memory()); }

/* Kernel<<<grid>>>(arguments...), on the stream or into the CUDA graph that is being captured. */
template <auto Kernel, typename... Arguments>
void launch(Gpu *gpu, const Task &task, Grid grid, Arguments... arguments) {
    constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;
    if (grid.blocks > INT32_MAX) gpu_fail(gpu, task.name, "too many blocks; lower --micro-batch");
    if (grid.shared_bytes > DEFAULT_SHARED_BYTES) {
        gpu_check(gpu,
                  cudaFuncSetAttribute((const void *)Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       (int)grid.shared_bytes),
                  task.name);
    }
    if (gpu->failed || !grid.blocks) return;
    // NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): a tensor map among the arguments is widely aligned
    submit(gpu, task, [=] {
        return cause_of(start_kernel<Kernel>((unsigned)grid.blocks, (unsigned)grid.threads, (unsigned)grid.cluster,
                                             grid.shared_bytes, gpu->stream, arguments...));
    });
}
