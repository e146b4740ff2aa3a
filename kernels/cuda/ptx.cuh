/* All that only nvcc can compile: inline PTX, shared memory and the launch itself. The simulator has a twin of each
   function here, and compiles every other line of the back end as it stands. */
#pragma once

#ifdef __CUDACC__

#include <stdint.h>

template <auto Kernel, typename... Arguments>
cudaError_t start_kernel(unsigned blocks, unsigned threads, unsigned cluster, size_t shared_bytes, cudaStream_t stream,
                         Arguments... arguments) {
    cudaLaunchAttribute clustered = {.id = cudaLaunchAttributeClusterDimension};
    clustered.val.clusterDim = {.x = cluster, .y = 1, .z = 1};
    const cudaLaunchConfig_t config = {.gridDim = blocks,
                                       .blockDim = threads,
                                       .dynamicSmemBytes = shared_bytes,
                                       .stream = stream,
                                       .attrs = &clustered,
                                       .numAttrs = cluster > 1 ? 1U : 0U};
    cudaLaunchKernelEx(&config, Kernel, arguments...);
    return cudaGetLastError();
}

__device__ __forceinline__ void *shared_memory() {
    extern __shared__ uint4 memory[];
    return memory;
}

/* 2 to the power x, within 2 ulp; results below 2^-126 are 0. */
__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* 1 / x, within 1 ulp, in one instruction where a division takes about ten. */
__device__ __forceinline__ float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* The rest needs sm_80. Code for older cards holds a trap in its place, and never calls it. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define SINCE_SM80(...) __trap()
#else
#define SINCE_SM80(...) asm volatile(__VA_ARGS__)
#endif

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts a copy of 4 or 16 bytes from global to shared memory, or if not `wanted`, of zeros. */
template <int BYTES> __device__ __forceinline__ void copy_async(void *to, const void *from, bool wanted) {
    if constexpr (BYTES == 16) {
        SINCE_SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                   "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
                   : "memory");
    } else {
        SINCE_SM80("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                   "l"(__cvta_generic_to_global(from)), "r"(wanted ? 4 : 0)
                   : "memory");
    }
}

/* Waits for this thread's copies. Other threads see them after a barrier. */
__device__ __forceinline__ void wait_for_copies() { SINCE_SM80("cp.async.wait_all;" ::: "memory"); }

/* Loads four 8 x 8 matrices of 16-bit values. Lane l points to row l % 8 of matrix l / 8. Of each matrix it gets row
   l / 4, at columns 2 (l % 4) and the next; or those places of the transpose. */
template <bool TRANSPOSED> __device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void *row) {
    if constexpr (TRANSPOSED) {
        SINCE_SM80("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(shared_address(row))
                   : "memory");
    } else {
        SINCE_SM80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(shared_address(row))
                   : "memory");
    }
}

#define MMA(type)                                                                                                      \
    SINCE_SM80("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                          \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                       \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* c (16 x 8, float) += a (16 x 16) b (16 x 8), in bf16 or fp16, spread over the warp. */
template <bool BF16>
__device__ __forceinline__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (BF16) {
        MMA("bf16");
    } else {
        MMA("f16");
    }
}

#endif
