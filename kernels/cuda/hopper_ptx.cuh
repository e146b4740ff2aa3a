/* The instructions that only Hopper has: mbarriers, TMA's copies, clusters and wgmma. As with ptx.cuh, the simulator
   has a twin of each function here. */
#pragma once

#ifdef __CUDACC__

#include "kernels/cuda/ptx.cuh"

#include <cuda.h>

/* A kernel that uses this file is empty in the code for any other card. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool IS_HOPPER_CODE = true;
#define ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
constexpr bool IS_HOPPER_CODE = false;
#define ON_HOPPER(...) __trap()
#endif

/* The swizzle is a function of the address, and repeats after 1,024 bytes. */
__device__ __forceinline__ void *swizzled_shared_memory() {
    extern __shared__ __align__(1024) uint4 swizzled_memory[];
    return swizzled_memory;
}

/* The shuffle tells the compiler that all lanes agree, so that wgmma's descriptors stay in uniform registers. */
__device__ __forceinline__ int warp_index() { return __shfl_sync(0xffffffff, (int)threadIdx.x / 32, 0); }

/* True for one lane of the warp. */
__device__ __forceinline__ bool elect_one() {
    uint32_t is_elected = 0;
    ON_HOPPER("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(is_elected));
    return is_elected;
}

/* A whole warpgroup gives registers back to the block, or waits until it can take them. */
template <int COUNT> __device__ __forceinline__ void shrink_registers() {
    ON_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> __device__ __forceinline__ void grow_registers() {
    ON_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* __syncthreads for all the blocks of a cluster. */
__device__ __forceinline__ void sync_cluster() {
    ON_HOPPER("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/* An mbarrier's phase ends when it has had all its arrivals, and all the bytes that they announced. */
using Mbarrier = uint64_t;

__device__ __forceinline__ void mbarrier_init(Mbarrier &barrier, int arrivals) {
    ON_HOPPER(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)),
        "r"(arrivals)
        : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(Mbarrier &barrier) {
    ON_HOPPER("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

/* Arrives at the mbarrier that has the same place in this block of the cluster. */
__device__ __forceinline__ void mbarrier_arrive_in(Mbarrier &barrier, int block) {
    ON_HOPPER("{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
              "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&barrier)),
              "r"(block)
              : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expecting(Mbarrier &barrier, int bytes) {
    ON_HOPPER("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
              : "memory");
}

/* Waits until the current phase's number has the other parity. */
__device__ __forceinline__ void mbarrier_wait(Mbarrier &barrier, int parity) {
    ON_HOPPER(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(&barrier)),
        "r"(parity)
        : "memory");
}

/* Starts a copy of the map's box at this row and column. What lies outside the matrix arrives as zeros. */
__device__ __forceinline__ void tma_load(void *to, const CUtensorMap &map, int row, int column, Mbarrier &barrier) {
    ON_HOPPER("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
              "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
              "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
              : "memory");
}

/* The same, into both blocks of a cluster of two, and counted at the mbarrier of each. */
__device__ __forceinline__ void tma_multicast(void *to, const CUtensorMap &map, int row, int column,
                                              Mbarrier &barrier) {
    ON_HOPPER("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
              "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
              "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(uint16_t{0b11})
              : "memory");
}

/* Starts a plain copy. The addresses and the size are multiples of 16 bytes. */
__device__ __forceinline__ void tma_load_bytes(void *to, const void *from, int bytes, Mbarrier &barrier) {
    ON_HOPPER("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                  shared_address(to)),
              "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(&barrier))
              : "memory");
}

/* Orders this thread's own use of shared memory before the copies that TMA is given later. */
__device__ __forceinline__ void fence_before_tma() { ON_HOPPER("fence.proxy.async.shared::cta;" ::: "memory"); }

/* The reverse of load_matrices. */
__device__ __forceinline__ void store_matrices(void *row, const uint32_t (&from)[4]) {
    ON_HOPPER("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
              "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
              : "memory");
}

/* wgmma runs beside the warps that start it. A fence comes between other use of its registers and the wgmma, a commit
   closes a group, and the wait returns when no more than the PENDING newest groups are unfinished. */
__device__ __forceinline__ void wgmma_fence() { ON_HOPPER("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { ON_HOPPER("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ __forceinline__ void wgmma_wait() {
    ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* The compiler moves no use of this register across the call, as it might across a fence or a wait. */
__device__ __forceinline__ void pin_register(float &value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin_register(uint32_t &value) { asm volatile("" : "+r"(value)::"memory"); }

#define SUMS_4(i) "+f"(c[i]), "+f"(c[(i) + 1]), "+f"(c[(i) + 2]), "+f"(c[(i) + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4((i) + 4), SUMS_4((i) + 8), SUMS_4((i) + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16((i) + 16)

/* c (64 x 192, float) = a (64 x 16) b (16 x 192), plus c if it `adds`, in bf16, spread over a warpgroup. a and b are
   descriptors. In shared memory a's rows run along k, and so do b's, unless it is N_MAJOR. */
template <bool N_MAJOR> __device__ __forceinline__ void wgmma(float (&c)[96], uint64_t a, uint64_t b, bool adds) {
    ON_HOPPER("{.reg .pred adds; setp.ne.b32 adds, %98, 0; wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 "
              "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
              " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
              " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
              " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63,"
              " %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
              " %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95}, "
              "%96, %97, adds, 1, 1, 0, %99;}"
              : SUMS_32(0), SUMS_32(32), SUMS_32(64)
              : "l"(a), "l"(b), "r"((int)adds), "n"((int)N_MAJOR));
}

/* The same with 64 columns, and with a in registers, where each warp has 16 rows as mma would. */
template <bool N_MAJOR>
__device__ __forceinline__ void wgmma(float (&c)[32], const uint32_t (&a)[4], uint64_t b, bool adds) {
    ON_HOPPER("{.reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
              "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
              " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
              "{%32, %33, %34, %35}, %36, adds, 1, 1, %38;}"
              : SUMS_32(0)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)adds), "n"((int)N_MAJOR));
}

#endif
