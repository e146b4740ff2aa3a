/* What the kernels for Hopper share. They are in bf16, and are persistent: a block stays on its multiprocessor and
   takes one piece of work after another. Its first warp is the producer, which has TMA fill a pipeline of stages in
   shared memory. The warpgroups after the first are consumers, which multiply the stages with wgmma. */
#pragma once

#include "kernels/cuda/hopper_ptx.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/tensor_map.h"

constexpr int GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WARP; /* of a warpgroup */
constexpr int WGMMA_ROWS = 64, WGMMA_DEPTH = 16;
constexpr int WARP_ROWS = WGMMA_ROWS / GROUP_WARPS;
constexpr int BOX_STEPS = BOX_COLUMNS / WGMMA_DEPTH; /* the wgmmas that sum over a box's width */
constexpr int PRODUCER_REGISTERS = 24;

using Bf16Pack = Pack<bf16, WIDE>;

/* What is left of a multiprocessor's 64K registers for a consumer's thread. setmaxnreg takes multiples of 8. */
__host__ __device__ constexpr int consumer_registers(int consumers) {
    const int at_launch = (64 << 10) / ((consumers + 1) * GROUP_THREADS) / 8 * 8;
    return (at_launch * (consumers + 1) - PRODUCER_REGISTERS) / consumers / 8 * 8;
}

template <typename Layout> INLINE Layout &swizzled_as() { return *static_cast<Layout *>(swizzled_shared_memory()); }

/* Rows of 64 values under the 128-byte swizzle, which puts the eight rows of an ldmatrix in different banks. */
template <int ROWS> struct alignas(1024) Box {
    uint4 packs[ROWS][BOX_COLUMNS / WIDE];

    INLINE uint4 &pack(int row, int index) { return packs[row][index ^ row % 8]; }
};

/* wgmma's view of boxes that lie end to end. Eight rows take 1,024 bytes. Where the rows run along n, the next 64 of n
   are in the next box of 64 rows. */
struct Descriptor {
    uint64_t bits;

    explicit INLINE Descriptor(const void *box) {
        constexpr uint64_t SWIZZLE_128_BYTES = 1;
        const uint64_t start = shared_address(box) % (256 << 10) / 16;
        bits = start | (sizeof(Box<64>) / 16) << 16 | (sizeof(Box<8>) / 16) << 32 | SWIZZLE_128_BYTES << 62;
    }

    /* The operand of the step'th wgmma of a sum, where the boxes' rows run along k, or along n. */
    template <bool N_MAJOR> INLINE uint64_t at(int step) const {
        constexpr int STEP_BYTES = N_MAJOR ? sizeof(Box<WGMMA_DEPTH>) : WGMMA_DEPTH * sizeof(bf16);
        return bits + step * STEP_BYTES / 16;
    }
};

/* The mbarriers of a ring of stages. Each side counts the loads from 0, and load i goes to stage i % STAGES. */
template <int STAGES> struct Pipeline {
    Mbarrier full[STAGES], empty[STAGES];

    INLINE void init(int consumer_warps) {
        for (int stage = 0; stage < STAGES; stage++) {
            mbarrier_init(full[stage], 1);
            mbarrier_init(empty[stage], consumer_warps);
        }
    }

    /* Each returns the load's stage. */
    INLINE int await_empty(unsigned load) {
        mbarrier_wait(empty[load % STAGES], (load / STAGES + 1) % 2);
        return load % STAGES;
    }
    INLINE int await_full(unsigned load) {
        mbarrier_wait(full[load % STAGES], load / STAGES % 2);
        return load % STAGES;
    }

    INLINE void release(int stage) {
        __syncwarp();
        if (elect_one()) mbarrier_arrive(empty[stage]);
    }
};

/* A warp's 16 rows of wgmma's sums. Of each 8 x 8 square a lane has two neighbours, so it has parts of two rows, which
   are its two `slots`. Four neighbouring lanes hold a whole row. */
template <int COLUMNS> struct Sums {
    static constexpr int COUNT = COLUMNS / 2;
    float at[COUNT];

    static INLINE int slot_of(int i) { return i / 2 % 2; }
    static INLINE int row_of(int slot) { return slot * 8 + threadIdx.x % WARP / 4; }
    static INLINE int column_of(int i) { return threadIdx.x % 4 * 2 + columns_past_first(i); }

    /* A comparison with this constant takes no register, where one with column_of would take one for each i. */
    static INLINE int columns_past_first(int i) { return i / 4 * 8 + i % 2; }

    /* The columns from 64 * index. */
    INLINE Sums<BOX_COLUMNS> box(int index) const {
        Sums<BOX_COLUMNS> part;
        unrolled_for (int i = 0; i < part.COUNT; i++) part.at[i] = at[index * part.COUNT + i];
        return part;
    }

    INLINE void pin() {
        unrolled_for (float &value : at) pin_register(value);
    }
};

/* A warp's 16 rows of 64 values in bf16, which lie in its lanes as the sums do. So they can be wgmma's left operand. */
struct Fragments {
    uint32_t at[BOX_STEPS][4];

    static INLINE Fragments rounding(const Sums<BOX_COLUMNS> &sums) {
        Fragments rounded;
        unrolled_for (int i = 0; i < BOX_STEPS * 4; i++) {
            const int first = 2 * i;
            rounded.at[i / 4][i % 4] = pack_pair<bf16>(sums.at[first], sums.at[first + 1]);
        }
        return rounded;
    }

    template <int ROWS> static INLINE Fragments load(Box<ROWS> &box, int first_row) {
        const int lane = threadIdx.x % WARP;
        Fragments loaded;
        unrolled_for (int step = 0; step < BOX_STEPS; step++)
            load_matrices</*TRANSPOSED=*/false>(loaded.at[step],
                                                &box.pack(first_row + lane % 16, 2 * step + lane / 16));
        return loaded;
    }

    /* Element i, counted as in Sums. */
    INLINE float operator[](int i) const { return half_of_pair<bf16>(at[i / 8][i / 2 % 4], i % 2); }

    INLINE void pin() {
        unrolled_for (int i = 0; i < BOX_STEPS * 4; i++) pin_register(at[i / 4][i % 4]);
    }
};

/* The same values as global memory wants them: a lane has four packs, and eight lanes have the 128 bytes of a row. */
struct RowPacks {
    static constexpr int COUNT = 4;
    uint4 at[COUNT];

    static constexpr int ROW_STEP = WARP_ROWS / COUNT;
    static INLINE int row_of(int i) { return i * ROW_STEP + threadIdx.x % WARP / 8; }
    static INLINE int column() { return threadIdx.x % 8 * WIDE; }

    /* `staging` is the warp's own. */
    static INLINE RowPacks from(const Fragments &fragments, Box<WARP_ROWS> &staging) {
        const int lane = threadIdx.x % WARP;
        __syncwarp();
        unrolled_for (int step = 0; step < BOX_STEPS; step++)
            store_matrices(&staging.pack(lane % 16, 2 * step + lane / 16), fragments.at[step]);
        __syncwarp();
        RowPacks packs;
        unrolled_for (int i = 0; i < COUNT; i++) packs.at[i] = staging.pack(row_of(i), lane % 8);
        return packs;
    }
};
