/* A GEMM for Hopper, with an epilogue of the caller's own.

   Two consumers take turns at the tensor cores, each with a tile of its own, so that one's epilogue is hidden behind
   the other's sums. The two blocks of a cluster work on tiles that lie one above the other. Those have the same part of
   `right`, so each block loads half of it for both.

   An Epilogue has GemmEpilogue's members, and store(at, pack, loaded). That takes a pack of the result, whose index in
   an (m, n) array is `at`, and what `load` gave for the same place. */
#pragma once

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/matmul.h"

namespace hopper_gemm {

constexpr int CONSUMERS = 2, CLUSTER = 2, STAGES = 5;
constexpr int THREADS = (CONSUMERS + 1) * GROUP_THREADS;
constexpr int TILE_HALVES = 2, TILE_BOXES = 3;
constexpr int TILE_ROWS = TILE_HALVES * WGMMA_ROWS, TILE_COLUMNS = TILE_BOXES * BOX_COLUMNS;
constexpr int PIECE_ROWS = 32, PIECES = TILE_COLUMNS / PIECE_ROWS; /* `right` travels in these */

using TileSums = Sums<TILE_COLUMNS>;
using BoxSums = Sums<BOX_COLUMNS>;

struct Place {
    int row, column;
};

struct GemmEpilogue {
    static constexpr bool RIGHT_TRANSPOSED = true; /* as in Gemm */

    /* Changes a box's worth of a warp's sums before they are rounded. Their rows in the tile start at `corner`, and the
       boxes come in order. */
    INLINE void on_sums(BoxSums &sums, Place corner, int box) {}

    /* It is called early enough to hide the wait for the pack. */
    INLINE uint4 load(int64_t at) const { return {}; }
};

struct Stage {
    Box<WGMMA_ROWS> left[TILE_HALVES];
    Box<PIECE_ROWS> right[PIECES];
};

struct Shared {
    Stage stages[STAGES];
    Box<WARP_ROWS> staging[CONSUMERS * GROUP_WARPS];
    Pipeline<STAGES> pipeline;
    Mbarrier turns[CONSUMERS];
};

struct Operands {
    CUtensorMap left, right;
    int m, n;
    int steps;        /* of BOX_COLUMNS, along k */
    int down, across; /* the clusters' pairs of tiles */

    /* How many tiles this block has. */
    INLINE int tiles() const {
        const int clusters = gridDim.x / CLUSTER;
        return (down * across - (int)blockIdx.x / CLUSTER + clusters - 1) / clusters;
    }

    /* Neighbouring clusters go along the shorter side. So its operand stays in L2, and the other is read once. */
    INLINE Place place_of(int tile) const {
        const int pair = (tile * gridDim.x + blockIdx.x) / CLUSTER;
        const int y = n < m ? pair / across : pair % down;
        const int x = n < m ? pair % across : pair / down;
        return {.row = (y * CLUSTER + (int)blockIdx.x % CLUSTER) * TILE_ROWS, .column = x * TILE_COLUMNS};
    }
};

template <bool RIGHT_TRANSPOSED> INLINE void load_stage(const Operands &operands, Place tile, int k, int index) {
    auto &shared = swizzled_as<Shared>();
    Stage &stage = shared.stages[index];
    Mbarrier &full = shared.pipeline.full[index];
    mbarrier_arrive_expecting(full, sizeof stage);
    tma_load(stage.left, operands.left, tile.row, k, full);
    unrolled_for (int i = 0; i < PIECES / CLUSTER; i++) {
        const int piece = i * CLUSTER + blockIdx.x % CLUSTER;
        const Place transposed = {.row = tile.column + piece * PIECE_ROWS, .column = k};
        const Place plain = {.row = k + piece % 2 * PIECE_ROWS, .column = tile.column + piece / 2 * BOX_COLUMNS};
        const Place from = RIGHT_TRANSPOSED ? transposed : plain;
        tma_multicast(&stage.right[piece], operands.right, from.row, from.column, full);
    }
}

template <bool RIGHT_TRANSPOSED> INLINE void produce(const Operands &operands) {
    auto &pipeline = swizzled_as<Shared>().pipeline;
    const int tiles = operands.tiles();
    unsigned load = 0;
    for (int tile = 0; tile < tiles; tile++) {
        const Place place = operands.place_of(tile);
#pragma unroll 1
        for (int step = 0; step < operands.steps; step++) {
            const int stage = pipeline.await_empty(load++);
            if (elect_one()) load_stage<RIGHT_TRANSPOSED>(operands, place, step * BOX_COLUMNS, stage);
        }
    }
}

/* Both producers write to a stage, so both are told that it is free. */
INLINE void release_in_cluster(unsigned load) {
    const int lane = threadIdx.x % WARP;
    if (lane < CLUSTER) mbarrier_arrive_in(swizzled_as<Shared>().pipeline.empty[load % STAGES], lane);
}

template <bool RIGHT_TRANSPOSED> INLINE void start_step(TileSums (&sums)[TILE_HALVES], unsigned load, bool adds) {
    constexpr bool N_MAJOR = !RIGHT_TRANSPOSED;
    auto &shared = swizzled_as<Shared>();
    Stage &stage = shared.stages[shared.pipeline.await_full(load)];
    const Descriptor right(stage.right);
    wgmma_fence();
    unrolled_for (int step = 0; step < BOX_STEPS; step++) {
        unrolled_for (int half = 0; half < TILE_HALVES; half++) {
            const Descriptor left(&stage.left[half]);
            wgmma<N_MAJOR>(sums[half].at, left.at<false>(step), right.at<N_MAJOR>(step), adds || step > 0);
        }
    }
    wgmma_commit();
}

template <bool RIGHT_TRANSPOSED> INLINE void multiply(TileSums (&sums)[TILE_HALVES], int tile, int steps) {
    Mbarrier(&turns)[CONSUMERS] = swizzled_as<Shared>().turns;
    const unsigned first = (unsigned)tile * steps;
    if (tile > 0) mbarrier_wait(turns[tile % CONSUMERS], (tile - 1) / CONSUMERS % 2);
    start_step<RIGHT_TRANSPOSED>(sums, first, /*adds=*/false);
#pragma unroll 1
    for (int step = 1; step < steps; step++) {
        start_step<RIGHT_TRANSPOSED>(sums, first + step, /*adds=*/true);
        wgmma_wait<1>();
        release_in_cluster(first + step - 1);
    }
    if (elect_one()) mbarrier_arrive(turns[(tile + 1) % CONSUMERS]);
    wgmma_wait<0>();
    release_in_cluster(first + steps - 1);
    unrolled_for (TileSums &half : sums) half.pin();
}

/* `corner` is that of the warp's rows in the tile's upper half. A part is one box's width of one half. */
template <typename Epilogue>
INLINE void finish(const Operands &operands, Epilogue epilogue, TileSums (&sums)[TILE_HALVES], Place corner,
                   Box<WARP_ROWS> &staging) {
    constexpr int PARTS = TILE_HALVES * TILE_BOXES;
    const Place first = {.row = corner.row + RowPacks::row_of(0), .column = corner.column + RowPacks::column()};
    const int64_t first_index = (int64_t)first.row * operands.n + first.column;
    const int rows_left = operands.m - first.row;
    const int columns_left = operands.n - first.column;
    const auto each_pack = [&](int part, auto visit) {
        const int across = part % TILE_BOXES * BOX_COLUMNS;
        unrolled_for (int i = 0; i < RowPacks::COUNT; i++) {
            const int down = part / TILE_BOXES * WGMMA_ROWS + i * RowPacks::ROW_STEP;
            if (down < rows_left && across < columns_left)
                visit(i, first_index + (unsigned)(down * operands.n + across));
        }
    };
    RowPacks loaded[PARTS] = {};
    const auto load = [&](int part) {
        if (part < PARTS) each_pack(part, [&](int i, int64_t at) { loaded[part].at[i] = epilogue.load(at); });
    };
    unrolled_for (int part = 0; part < PARTS; part++) {
        const int half = part / TILE_BOXES;
        const int box = part % TILE_BOXES;
        if (corner.row + half * WGMMA_ROWS >= operands.m) return;
        BoxSums box_sums = sums[half].box(box);
        epilogue.on_sums(box_sums, {.row = corner.row + half * WGMMA_ROWS, .column = corner.column}, box);
        const RowPacks packs = RowPacks::from(Fragments::rounding(box_sums), staging);

        /* A part's sums leave registers for the loads of two parts. */
        load(2 * part);
        load(2 * part + 1);
        each_pack(part, [&](int i, int64_t at) { epilogue.store(at, packs.at[i], loaded[part].at[i]); });
    }
}

/* `warp` counts the consumers' warps. */
template <typename Epilogue> INLINE void consume(const Operands &operands, const Epilogue &epilogue, int warp) {
    const int tiles = operands.tiles();
    for (int tile = warp / GROUP_WARPS; tile < tiles; tile += CONSUMERS) {
        TileSums sums[TILE_HALVES];
        multiply<Epilogue::RIGHT_TRANSPOSED>(sums, tile, operands.steps);
        Place corner = operands.place_of(tile);
        corner.row += warp % GROUP_WARPS * WARP_ROWS;
        finish(operands, epilogue, sums, corner, swizzled_as<Shared>().staging[warp]);
    }
}

template <typename Epilogue>
__global__ void __launch_bounds__(THREADS, 1)
    wgmma_matmul(const __grid_constant__ Operands operands, const __grid_constant__ Epilogue epilogue) {
    if (!IS_HOPPER_CODE) return;
    auto &shared = swizzled_as<Shared>();
    if (threadIdx.x == 0) {
        shared.pipeline.init(CLUSTER * GROUP_WARPS);
        for (Mbarrier &turn : shared.turns) mbarrier_init(turn, GROUP_WARPS);
    }
    __syncwarp();
    sync_cluster();
    const int warp = warp_index();
    if (warp < GROUP_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 0) produce<Epilogue::RIGHT_TRANSPOSED>(operands);
    } else {
        grow_registers<consumer_registers(CONSUMERS)>();
        consume(operands, epilogue, warp - GROUP_WARPS);
    }

    /* A block's shared memory must last until the other's final arrival there. */
    __syncwarp();
    sync_cluster();
}

/* TMA needs rows of whole packs, and counts places in 32 bits. */
inline bool takes(const Gemm &gemm) {
    return gemm.n % WIDE == 0 && gemm.k % WIDE == 0 && gemm.m <= INT32_MAX - CLUSTER * TILE_ROWS;
}

/* The epilogue does the storing, so gemm.out is not used. */
template <typename Epilogue> void run(Gpu *gpu, Task task, const Gemm &gemm, const Epilogue &epilogue) {
    MappedMatrix right = {.data = gemm.right, .rows = gemm.k, .columns = gemm.n, .box_rows = PIECE_ROWS};
    if (Epilogue::RIGHT_TRANSPOSED) std::swap(right.rows, right.columns);
    right.stride = right.columns;
    const MappedMatrix left = {
        .data = gemm.left, .rows = gemm.m, .columns = gemm.k, .stride = gemm.k, .box_rows = TILE_ROWS};
    const Operands operands = {.left = tensor_map(gpu, left),
                               .right = tensor_map(gpu, right),
                               .m = (int)gemm.m,
                               .n = (int)gemm.n,
                               .steps = (int)ceil_div(gemm.k, BOX_COLUMNS),
                               .down = (int)ceil_div(gemm.m, (int64_t)CLUSTER * TILE_ROWS),
                               .across = (int)ceil_div(gemm.n, TILE_COLUMNS)};
    const int64_t clusters = min64((int64_t)operands.down * operands.across, gpu->multiprocessors / CLUSTER);
    task.flops = 2 * (double)(gemm.m * gemm.n) * (double)gemm.k;
    const Grid grid = {
        .blocks = clusters * CLUSTER, .threads = THREADS, .shared_bytes = sizeof(Shared), .cluster = CLUSTER};
    launch<wgmma_matmul<Epilogue>>(gpu, task, grid, operands, epilogue);
}

} // namespace hopper_gemm
