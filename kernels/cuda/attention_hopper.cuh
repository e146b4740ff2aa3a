/* The schedule of attention on Hopper, which its three passes share; attention_hopper.cu has their arithmetic.

   A tile is 64 positions of one head. Each consumer of a block keeps one tile of its own in registers, while the tiles
   that it meets stream past all of them. A tile's `rank` is the number of tiles that it meets besides the one on the
   diagonal: queries' tiles are ranked from the start of the row, and keys' from its end. In every pass, then, a tile
   meets those of its own rank and below, and takes them downwards.

   A Pass has these members:

       CONSUMERS, OWNS_KEYS
       OWN_BOXES, load_own(...)    what the producer loads of a consumer's own tile
       Pass(args, tile)            begins a tile
       take(boxes, first_row)      moves the warp's rows of those boxes to registers
       start_scores(stage)         starts the GEMMs whose results are scores
       weigh<DIAGONAL>(stage)      turns the scores into weights
       round_weights()             makes operands of them, once the GEMMs that read the last ones have ended
       start_sums(stage)           starts the GEMMs of the weights with the stage
       store(staging) */
#pragma once

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/hopper.cuh"

namespace hopper_attention {

constexpr int TILE = WGMMA_ROWS, HEAD_SIZE = BOX_COLUMNS, STAGES = 7;

using TileBox = Box<TILE>;

/* What the pass that owns queries leaves in the workspace for the one that owns keys. */
struct alignas(16) QueryStats {
    float logsumexp[TILE]; /* in base 2 */
    float deltas[TILE];
};

struct Args {
    CUtensorMap q, k, v, out, d_out;
    Attention op;
    AttentionGrad grad;
    QueryStats *stats; /* (rows, heads, tiles) */
    int tiles;         /* in a row */
    int group;         /* the query heads of each KV head */
};

struct Tile {
    int row, head;
    int index; /* along the row */

    INLINE int first_token(const Args &args) const { return (row * args.tiles + index) * TILE; }
    INLINE int64_t among_queries(const Args &args) const { return (row * args.op.heads + head) * args.tiles + index; }

    INLINE void load(TileBox &to, const Args &args, const CUtensorMap &array, Mbarrier &full) const {
        tma_load(&to, array, first_token(args), head * HEAD_SIZE, full);
    }
};

struct Stage {
    TileBox &k_or_q, &v_or_d_out; /* the second of each where the pass owns keys */
    QueryStats &stats;            /* only there */
};

template <typename Pass> struct Shared {
    TileBox own[Pass::CONSUMERS][Pass::OWN_BOXES];
    TileBox passing[STAGES][2];
    Box<WARP_ROWS> staging[Pass::CONSUMERS * GROUP_WARPS];
    QueryStats stats[STAGES];
    Pipeline<1> own_pipeline;
    Pipeline<STAGES> pipeline;

    INLINE Stage stage(int i) { return {.k_or_q = passing[i][0], .v_or_d_out = passing[i][1], .stats = stats[i]}; }
};

/* A block's consumers work on a span of neighbouring tiles, where consumer c has the rank top - c. Spans differ in
   cost, so a block takes them in pairs from the two ends of a row, which all cost the same. A head's pairs go to
   neighbouring blocks, which find each other's tiles in L2. */
template <typename Pass> struct Span {
    int row, head, top;

    static __host__ __device__ int in_a_row(const Args &args) {
        return (args.tiles + Pass::CONSUMERS - 1) / Pass::CONSUMERS;
    }
    static __host__ __device__ int heads(const Args &args) {
        return (int)(Pass::OWNS_KEYS ? args.op.kv_heads : args.op.heads);
    }
    static __host__ __device__ int pairs(const Args &args) {
        return (int)args.op.rows * heads(args) * ((in_a_row(args) + 1) / 2);
    }

    /* Calls use(span) for each of this block's. */
    template <typename Use> static INLINE void each(const Args &args, Use use) {
        const unsigned spans = in_a_row(args);
        const unsigned pairs_in_a_row = (spans + 1) / 2;
#pragma unroll 1
        for (unsigned turn = 0;; turn++) {
            const unsigned pair = turn / 2 * gridDim.x + blockIdx.x;
            if (pair >= (unsigned)pairs(args)) return;
            const unsigned longer = pair % pairs_in_a_row;
            const unsigned shorter = spans - 1 - longer;
            if (turn % 2 && shorter == longer) continue;
            const unsigned row_and_head = pair / pairs_in_a_row;
            use(Span{.row = (int)(row_and_head / heads(args)),
                     .head = (int)(row_and_head % heads(args)),
                     .top = args.tiles - 1 - (int)(turn % 2 ? shorter : longer) * Pass::CONSUMERS});
        }
    }

    /* Keys meet the query heads of their group one after another. */
    static INLINE int members(const Args &args) { return Pass::OWNS_KEYS ? args.group : 1; }

    INLINE Tile own(const Args &args, int rank) const {
        return {.row = row, .head = head, .index = Pass::OWNS_KEYS ? args.tiles - 1 - rank : rank};
    }
    INLINE Tile passing(const Args &args, int member, int rank) const {
        Tile tile = own(args, rank);
        tile.head = Pass::OWNS_KEYS ? head * args.group + member : head / args.group;
        return tile;
    }
};

template <typename Pass> INLINE void load_own_tiles(const Args &args, const Span<Pass> &span) {
    auto &shared = swizzled_as<Shared<Pass>>();
    Mbarrier &full = shared.own_pipeline.full[0];
    const int busy = min(span.top + 1, (int)Pass::CONSUMERS);
    mbarrier_arrive_expecting(full, busy * sizeof shared.own[0]);
#pragma unroll 1
    for (int consumer = 0; consumer < busy; consumer++)
        Pass::load_own(shared.own[consumer], args, span.own(args, span.top - consumer), full);
}

template <typename Pass> INLINE void load_stage(const Args &args, Tile tile, int index) {
    auto &shared = swizzled_as<Shared<Pass>>();
    const Stage stage = shared.stage(index);
    Mbarrier &full = shared.pipeline.full[index];
    mbarrier_arrive_expecting(full, 2 * sizeof(TileBox) + (Pass::OWNS_KEYS ? sizeof(QueryStats) : 0));
    tile.load(stage.k_or_q, args, Pass::OWNS_KEYS ? args.q : args.k, full);
    tile.load(stage.v_or_d_out, args, Pass::OWNS_KEYS ? args.d_out : args.v, full);
    if (Pass::OWNS_KEYS) tma_load_bytes(&stage.stats, args.stats + tile.among_queries(args), sizeof(QueryStats), full);
}

/* The own tiles and the passing ones have a producer each, so that neither waits for the other's stages. */
template <typename Pass> INLINE void produce_own(const Args &args) {
    unsigned load = 0;
    Span<Pass>::each(args, [&](const Span<Pass> &span) {
        swizzled_as<Shared<Pass>>().own_pipeline.await_empty(load++);
        if (elect_one()) load_own_tiles(args, span);
    });
}

template <typename Pass> INLINE void produce_passing(const Args &args) {
    unsigned load = 0;
    Span<Pass>::each(args, [&](const Span<Pass> &span) {
#pragma unroll 1
        for (int member = 0; member < span.members(args); member++) {
#pragma unroll 1
            for (int rank = span.top; rank >= 0; rank--) {
                const int stage = swizzled_as<Shared<Pass>>().pipeline.await_empty(load++);
                if (elect_one()) load_stage<Pass>(args, span.passing(args, member, rank), stage);
            }
        }
    });
}

/* Takes the next rank + 1 loads. While one tile's scores become weights, the tensor cores have the sums of the tile
   before to work on. The wait for the next stage stands between those weights and the wait for those sums, since
   ptxas would otherwise move that wait ahead of the weights. */
template <typename Pass> INLINE void meet_tiles(Pass &pass, int rank, unsigned &load) {
    auto &shared = swizzled_as<Shared<Pass>>();
    int stage = shared.pipeline.await_full(load++);
    wgmma_fence();
    pass.start_scores(shared.stage(stage));
    wgmma_commit();
    int next = rank > 0 ? shared.pipeline.await_full(load++) : 0;
    wgmma_wait<0>();
    pass.template weigh</*DIAGONAL=*/true>(shared.stage(stage));
    pass.round_weights();
#pragma unroll 1
    for (; rank > 0; rank--) {
        const int before = stage;
        stage = next;
        wgmma_fence();
        pass.start_scores(shared.stage(stage));
        wgmma_commit();
        pass.start_sums(shared.stage(before));
        wgmma_commit();
        wgmma_wait<1>();
        pass.template weigh</*DIAGONAL=*/false>(shared.stage(stage));
        if (rank > 1) next = shared.pipeline.await_full(load++);
        wgmma_wait<0>();
        if (Pass::OWNS_KEYS) fence_before_tma(); /* It has read the stage's stats. */
        shared.pipeline.release(before);
        pass.round_weights();
    }
    wgmma_fence();
    pass.start_sums(shared.stage(stage));
    wgmma_commit();
    wgmma_wait<0>();
    if (Pass::OWNS_KEYS) fence_before_tma();
    shared.pipeline.release(stage);
}

/* `warp` counts the consumers' warps. */
template <typename Pass> INLINE void consume(const Args &args, int warp) {
    auto &shared = swizzled_as<Shared<Pass>>();
    const int consumer = warp / GROUP_WARPS;
    unsigned own_load = 0;
    unsigned load = 0;
    const auto let_pass = [&](int tiles) {
#pragma unroll 1
        for (int i = 0; i < tiles; i++) shared.pipeline.release(shared.pipeline.await_full(load++));
    };
    Span<Pass>::each(args, [&](const Span<Pass> &span) {
        const int rank = span.top - consumer;
        if (rank < 0) {
            shared.own_pipeline.release(shared.own_pipeline.await_full(own_load++));
            return let_pass(span.members(args) * (span.top + 1));
        }
        Pass pass(args, span.own(args, rank), warp % GROUP_WARPS * WARP_ROWS);
        const int own_stage = shared.own_pipeline.await_full(own_load++);
        pass.take(shared.own[consumer]);
        fence_before_tma();
        shared.own_pipeline.release(own_stage);
#pragma unroll 1
        for (int member = 0; member < span.members(args); member++) {
            let_pass(consumer);
            meet_tiles(pass, rank, load);
        }
        pass.store(shared.staging[warp]);
    });
}

template <typename Pass> constexpr int THREADS = (Pass::CONSUMERS + 1) * GROUP_THREADS;

template <typename Pass>
__global__ void __launch_bounds__(THREADS<Pass>, 1) wgmma_attention(const __grid_constant__ Args args) {
    if (!IS_HOPPER_CODE) return;
    auto &shared = swizzled_as<Shared<Pass>>();
    if (threadIdx.x == 0) {
        shared.own_pipeline.init(Pass::CONSUMERS * GROUP_WARPS);
        shared.pipeline.init(Pass::CONSUMERS * GROUP_WARPS);
    }
    __syncthreads();
    const int warp = warp_index();
    if (warp < GROUP_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 0) produce_passing<Pass>(args);
        if (warp == 1) produce_own<Pass>(args);
    } else {
        grow_registers<consumer_registers(Pass::CONSUMERS)>();
        consume<Pass>(args, warp - GROUP_WARPS);
    }
}

template <typename Pass> void run(Gpu *gpu, const Task &task, const Args &args) {
    static_assert(sizeof(Shared<Pass>) <= HOPPER_SHARED_BYTES);
    const Grid grid = {.blocks = min64(Span<Pass>::pairs(args), gpu->multiprocessors),
                       .threads = THREADS<Pass>,
                       .shared_bytes = sizeof(Shared<Pass>)};
    launch<wgmma_attention<Pass>>(gpu, task, grid, args);
}

} // namespace hopper_attention
