/* Attention on Hopper, for heads of 64: the forward pass, and the two halves of the backward one. attention.cuh has the
   formulas, and attention_hopper.cuh the schedule that calls these.

   Exponentials are in base 2, which the hardware has, so `scale` and the running max include a factor of log2(e). */
#include "kernels/cuda/attention_hopper.cuh"

namespace {

using namespace hopper_attention;
using TileSums = Sums<TILE>;

/* scores = ours theirs^T */
INLINE void start_dots(TileSums &scores, const Fragments &ours, const TileBox &theirs) {
    const Descriptor right(&theirs);
    unrolled_for (int step = 0; step < BOX_STEPS; step++)
        wgmma</*N_MAJOR=*/false>(scores.at, ours.at[step], right.at<false>(step), /*adds=*/step > 0);
}

/* sums += weights theirs */
INLINE void start_product(TileSums &sums, const Fragments &weights, const TileBox &theirs) {
    const Descriptor right(&theirs);
    unrolled_for (int step = 0; step < BOX_STEPS; step++)
        wgmma</*N_MAJOR=*/true>(sums.at, weights.at[step], right.at<true>(step), /*adds=*/true);
}

/* A warp's 16 positions of the tile that its consumer owns. */
struct Strip {
    const Args &args;
    Tile tile;
    int first_row; /* in the tile */

    INLINE float scale() const { return args.op.scale * LOG2_E; }
    INLINE int row_of(int slot) const { return first_row + TileSums::row_of(slot); }
    INLINE float &logsumexp(int slot) const {
        return args.op.logsumexp[tile.among_queries(args) * TILE + row_of(slot)];
    }

    /* On the diagonal, no key may come after its query. */
    template <bool ROWS_ARE_KEYS> INLINE void mask(TileSums &scores) const {
        unrolled_for (int i = 0; i < TileSums::COUNT; i++) {
            const int row = row_of(TileSums::slot_of(i)) - TileSums::column_of(0);
            const int column = TileSums::columns_past_first(i);
            if (ROWS_ARE_KEYS ? row > column : column > row) scores.at[i] = -INFINITY;
        }
    }

    INLINE void store(Heads to, const TileSums &sums, Box<WARP_ROWS> &staging) const {
        const RowPacks packs = RowPacks::from(Fragments::rounding(sums), staging);
        bf16 *corner = static_cast<bf16 *>(to.data) + (tile.first_token(args) + first_row) * to.stride +
                       (int64_t)tile.head * HEAD_SIZE + RowPacks::column();
        unrolled_for (int i = 0; i < RowPacks::COUNT; i++)
            *(uint4 *)(corner + RowPacks::row_of(i) * to.stride) = packs.at[i];
    }
};

/* A reduction of a slot's values in this lane. A tree lets the warp's instructions overlap, where a chain would not. */
template <typename Reduce> INLINE float reduce_slot(const TileSums &sums, int slot) {
    float level[TILE / 8];
    unrolled_for (int i = 0; i < TILE / 8; i++)
        level[i] = Reduce()(sums.at[4 * i + 2 * slot], sums.at[4 * i + 2 * slot + 1]);
    unrolled_for (int half = TILE / 16; half > 0; half /= 2) {
        unrolled_for (int i = 0; i < half; i++) level[i] = Reduce()(level[i], level[i + half]);
    }
    return level[0];
}

struct Forward {
    static constexpr int CONSUMERS = 3, OWN_BOXES = 1;
    static constexpr bool OWNS_KEYS = false;

    Strip strip;
    Fragments q, p;
    TileSums scores, out = {};
    float running_max[2] = {BELOW_ANY_SCORE, BELOW_ANY_SCORE};
    float running_sum[2] = {}; /* of this lane's columns only */
    float rescale[2];

    static INLINE void load_own(TileBox (&boxes)[OWN_BOXES], const Args &args, Tile tile, Mbarrier &full) {
        tile.load(boxes[0], args, args.q, full);
    }

    INLINE Forward(const Args &args, Tile tile, int first_row)
        : strip{.args = args, .tile = tile, .first_row = first_row} {}

    INLINE void take(TileBox (&boxes)[OWN_BOXES]) { q = Fragments::load(boxes[0], strip.first_row); }
    INLINE void start_scores(Stage stage) { start_dots(scores, q, stage.k_or_q); }

    template <bool DIAGONAL> INLINE void weigh(Stage) {
        scores.pin();
        if (DIAGONAL) strip.mask<OWNS_KEYS>(scores);
        unrolled_for (int slot = 0; slot < 2; slot++) {
            const float tile_max = warp_reduce<Max, 4>(reduce_slot<Max>(scores, slot));
            const float new_max = fmaxf(running_max[slot], tile_max * strip.scale());
            rescale[slot] = fast_exp2(running_max[slot] - new_max);
            running_max[slot] = new_max;
        }
        unrolled_for (int i = 0; i < TileSums::COUNT; i++)
            scores.at[i] = fast_exp2(scores.at[i] * strip.scale() - running_max[TileSums::slot_of(i)]);
        unrolled_for (int slot = 0; slot < 2; slot++)
            running_sum[slot] = running_sum[slot] * rescale[slot] + reduce_slot<Sum>(scores, slot);
        scores.pin();
    }

    INLINE void round_weights() {
        out.pin();
        unrolled_for (int i = 0; i < TileSums::COUNT; i++) out.at[i] *= rescale[TileSums::slot_of(i)];
        p = Fragments::rounding(scores);
        out.pin();
        p.pin();
    }

    INLINE void start_sums(Stage stage) { start_product(out, p, stage.v_or_d_out); }

    INLINE void store(Box<WARP_ROWS> &staging) {
        const Attention &op = strip.args.op;
        out.pin();
        float inverse[2];
        unrolled_for (int slot = 0; slot < 2; slot++) {
            const float total = warp_reduce<Sum, 4>(running_sum[slot]);
            inverse[slot] = fast_reciprocal(total);
            if (threadIdx.x % 4 == 0) strip.logsumexp(slot) = running_max[slot] * (float)M_LN2 + logf(total);
        }
        unrolled_for (int i = 0; i < TileSums::COUNT; i++) out.at[i] *= inverse[TileSums::slot_of(i)];
        strip.store({.data = op.out, .stride = op.heads * HEAD_SIZE}, out, staging);
    }
};

struct QueryGradient {
    static constexpr int CONSUMERS = 2, OWN_BOXES = 3;
    static constexpr bool OWNS_KEYS = false;

    Strip strip;
    Fragments q, d_out, d_scores;
    TileSums scores, d, d_q = {};
    float logsumexp[2];
    float deltas[2] = {};

    static INLINE void load_own(TileBox (&boxes)[OWN_BOXES], const Args &args, Tile tile, Mbarrier &full) {
        tile.load(boxes[0], args, args.q, full);
        tile.load(boxes[1], args, args.d_out, full);
        tile.load(boxes[2], args, args.out, full);
    }

    INLINE QueryGradient(const Args &args, Tile tile, int first_row)
        : strip{.args = args, .tile = tile, .first_row = first_row} {
        unrolled_for (int slot = 0; slot < 2; slot++) logsumexp[slot] = strip.logsumexp(slot) * LOG2_E;
    }

    INLINE void take(TileBox (&boxes)[OWN_BOXES]) {
        q = Fragments::load(boxes[0], strip.first_row);
        d_out = Fragments::load(boxes[1], strip.first_row);
        const Fragments out = Fragments::load(boxes[2], strip.first_row);
        unrolled_for (int i = 0; i < TileSums::COUNT; i++) deltas[TileSums::slot_of(i)] += out[i] * d_out[i];
        unrolled_for (float &delta : deltas) delta = warp_reduce<Sum, 4>(delta);
    }

    INLINE void start_scores(Stage stage) {
        start_dots(scores, q, stage.k_or_q);
        start_dots(d, d_out, stage.v_or_d_out);
    }

    template <bool DIAGONAL> INLINE void weigh(Stage) {
        scores.pin();
        d.pin();
        if (DIAGONAL) strip.mask<OWNS_KEYS>(scores);
        unrolled_for (int i = 0; i < TileSums::COUNT; i++) {
            const int slot = TileSums::slot_of(i);
            const float p = fast_exp2(scores.at[i] * strip.scale() - logsumexp[slot]);
            d.at[i] = p * (d.at[i] - deltas[slot]);
        }
        d.pin();
    }

    INLINE void round_weights() {
        d_scores = Fragments::rounding(d);
        d_scores.pin();
        d_q.pin();
    }

    INLINE void start_sums(Stage stage) { start_product(d_q, d_scores, stage.k_or_q); }

    INLINE void store(Box<WARP_ROWS> &staging) {
        const Args &args = strip.args;
        d_q.pin();
        unrolled_for (float &value : d_q.at) value *= args.op.scale;
        strip.store(args.grad.d_q, d_q, staging);
        if (threadIdx.x % 4 != 0) return;
        QueryStats &stats = args.stats[strip.tile.among_queries(args)];
        unrolled_for (int slot = 0; slot < 2; slot++) {
            stats.logsumexp[strip.row_of(slot)] = logsumexp[slot];
            stats.deltas[strip.row_of(slot)] = deltas[slot];
        }
    }
};

/* Here the scores are transposed: a row for each key. */
struct KeyGradient {
    static constexpr int CONSUMERS = 2, OWN_BOXES = 2;
    static constexpr bool OWNS_KEYS = true;

    Strip strip;
    Fragments k, v, p, d_scores;
    TileSums scores, d, d_k = {}, d_v = {};

    static INLINE void load_own(TileBox (&boxes)[OWN_BOXES], const Args &args, Tile tile, Mbarrier &full) {
        tile.load(boxes[0], args, args.k, full);
        tile.load(boxes[1], args, args.v, full);
    }

    INLINE KeyGradient(const Args &args, Tile tile, int first_row)
        : strip{.args = args, .tile = tile, .first_row = first_row} {}

    INLINE void take(TileBox (&boxes)[OWN_BOXES]) {
        k = Fragments::load(boxes[0], strip.first_row);
        v = Fragments::load(boxes[1], strip.first_row);
    }

    INLINE void start_scores(Stage stage) {
        start_dots(scores, k, stage.k_or_q);
        start_dots(d, v, stage.v_or_d_out);
    }

    template <bool DIAGONAL> INLINE void weigh(Stage stage) {
        scores.pin();
        d.pin();
        if (DIAGONAL) strip.mask<OWNS_KEYS>(scores);
        unrolled_for (int square = 0; square < TileSums::COUNT; square += 4) {
            const float2 logsumexp = *(const float2 *)&stage.stats.logsumexp[TileSums::column_of(square)];
            const float2 deltas = *(const float2 *)&stage.stats.deltas[TileSums::column_of(square)];
            unrolled_for (int i = square; i < square + 4; i++) {
                scores.at[i] = fast_exp2(scores.at[i] * strip.scale() - (i % 2 ? logsumexp.y : logsumexp.x));
                d.at[i] = scores.at[i] * (d.at[i] - (i % 2 ? deltas.y : deltas.x));
            }
        }
        scores.pin();
        d.pin();
    }

    INLINE void round_weights() {
        p = Fragments::rounding(scores);
        d_scores = Fragments::rounding(d);
        p.pin();
        d_scores.pin();
        d_k.pin();
        d_v.pin();
    }

    INLINE void start_sums(Stage stage) {
        start_product(d_v, p, stage.v_or_d_out);
        start_product(d_k, d_scores, stage.k_or_q);
    }

    INLINE void store(Box<WARP_ROWS> &staging) {
        const Args &args = strip.args;
        d_k.pin();
        d_v.pin();
        unrolled_for (float &value : d_k.at) value *= args.op.scale;
        strip.store(args.grad.d_k, d_k, staging);
        strip.store(args.grad.d_v, d_v, staging);
    }
};

bool applies(const Gpu *gpu, const Attention &op) {
    const bool is_plain = op.window == 0 && !op.positions && op.dropout.rate == 0;
    const bool fits_tiles = op.head_size == HEAD_SIZE && op.length % TILE == 0 && op.rows * op.length <= INT32_MAX;
    return gpu->fast[HOPPER_ATTENTION] && is_plain && fits_tiles;
}

CUtensorMap map_of(Gpu *gpu, const Attention &op, Heads array, int64_t heads) {
    return tensor_map(gpu, {.data = array.data,
                            .rows = op.rows * op.length,
                            .columns = heads * HEAD_SIZE,
                            .stride = array.stride,
                            .box_rows = TILE});
}

} // namespace

bool hopper_attend(Gpu *gpu, const Attention &op, const AttentionGrad *grad) {
    if (!applies(gpu, op)) return false;
    Args args = {.q = map_of(gpu, op, op.q, op.heads),
                 .k = map_of(gpu, op, op.k, op.kv_heads),
                 .v = map_of(gpu, op, op.v, op.kv_heads),
                 .op = op,
                 .tiles = (int)(op.length / TILE),
                 .group = (int)(op.heads / op.kv_heads)};
    if (!grad) {
        run<Forward>(gpu, attending("wgmma attention", 2, op), args);
        return true;
    }
    const int64_t width = op.heads * HEAD_SIZE;
    args.out = map_of(gpu, op, {.data = op.out, .stride = width}, op.heads);
    args.d_out = map_of(gpu, op, {.data = const_cast<void *>(grad->d_out), .stride = width}, op.heads);
    args.grad = *grad;
    args.stats = static_cast<QueryStats *>(gpu->workspace);
    run<QueryGradient>(gpu, attending("wgmma attention: d_q", 3, op), args);
    run<KeyGradient>(gpu, attending("wgmma attention: d_k, d_v", 4, op), args);
    return true;
}
