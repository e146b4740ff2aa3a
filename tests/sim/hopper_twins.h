/* A twin of each function in kernels/cuda/hopper_ptx.cuh. twins.h includes this. */
#pragma once

#include <cuda.h>

#undef __grid_constant__
#define __grid_constant__

namespace sim {

struct Wgmma {
    float *sums;
    int columns;
    const uint32_t *a_registers; /* or null, for a_descriptor */
    uint64_t a_descriptor, b_descriptor;
    bool n_major, adds;
};

void start_wgmma(const Wgmma &own);
void await_wgmmas(int pending);

} // namespace sim

constexpr bool IS_HOPPER_CODE = true;

inline void *swizzled_shared_memory() { return shared_memory(); }
inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)(static_cast<const char *>(pointer) - static_cast<char *>(shared_memory()));
}
inline int warp_index() { return (int)threadIdx.x / 32; }

/* A card may choose any lane. */
inline bool elect_one() { return threadIdx.x % 32 == 5; }
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}
void sync_cluster();

using Mbarrier = uint64_t;
void mbarrier_init(Mbarrier &barrier, int arrivals);
void mbarrier_arrive(Mbarrier &barrier);
void mbarrier_arrive_in(Mbarrier &barrier, int block);
void mbarrier_arrive_expecting(Mbarrier &barrier, int bytes);
void mbarrier_wait(Mbarrier &barrier, int parity, int line = __builtin_LINE());

void tma_load(void *to, const CUtensorMap &map, int row, int column, Mbarrier &barrier);
void tma_multicast(void *to, const CUtensorMap &map, int row, int column, Mbarrier &barrier);
void tma_load_bytes(void *to, const void *from, int bytes, Mbarrier &barrier);
inline void fence_before_tma() {}
void store_matrices(void *row, const uint32_t (&from)[4]);

void wgmma_fence();
void wgmma_commit();
template <int PENDING> void wgmma_wait() { sim::await_wgmmas(PENDING); }
inline void pin_register(float &) {}
inline void pin_register(uint32_t &) {}

template <bool N_MAJOR> void wgmma(float (&c)[96], uint64_t a, uint64_t b, bool adds) {
    sim::start_wgmma(
        {.sums = c, .columns = 192, .a_descriptor = a, .b_descriptor = b, .n_major = N_MAJOR, .adds = adds});
}

template <bool N_MAJOR> void wgmma(float (&c)[32], const uint32_t (&a)[4], uint64_t b, bool adds) {
    sim::start_wgmma({.sums = c, .columns = 64, .a_registers = a, .b_descriptor = b, .n_major = N_MAJOR, .adds = adds});
}
