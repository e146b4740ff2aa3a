/* What the attention kernels share. attention.cu chooses among them.

   With p = softmax(scale q k^T) and delta = the row sums of d_out * out, the backward pass is

       d_scores = p * (d_out v^T - delta)      d_q = scale d_scores k      d_k = scale d_scores^T q      d_v = p^T d_out

   Dropout's factors multiply p in d_v, and d_out v^T in d_scores.

   One kernel owns queries and makes d_q; another owns keys and makes d_k and d_v. Each computes p again from the saved
   logsumexp. That is seven GEMMs in place of five, but every sum has one owner, so none needs atomics. The
   owner of some keys meets the query heads of their group one after another. */
#pragma once

#include "kernels/cuda/reduce.cuh"

/* The argument of every attention kernel. */
struct AttentionArgs {
    Attention op;
    KVCache cache; /* Without entries, attention is within rows. */
    AttentionGrad grad;
    float *deltas;            /* (rows, heads, length) */
    Varying<Dropout> dropout; /* Of op.dropout, a kernel may read only the rate. */

    /* The query heads of all rows, or of all sequences in the KV cache; the KV heads of all rows; and the most queries
       that any head has. */
    int64_t heads() const { return (cache.entries ? cache.sequence_count : op.rows) * op.heads; }
    int64_t kv_heads() const { return op.rows * op.kv_heads; }
    int64_t longest() const { return cache.entries ? cache.longest : op.length; }
};

/* With a cache, the host does not know how many keys there are, so the profile is given no cost. */
inline Task forward_task(const char *name, const AttentionArgs &args) {
    return args.cache.entries ? Task(name) : attending(name, 2, args.op);
}

/* The running max starts here. It is finite because a query may see no key of its block's first tiles. */
constexpr float BELOW_ANY_SCORE = -1e30F;

/* How many query heads share each KV head. */
INLINE int group_size(const Attention &op) { return (int)op.heads / (int)op.kv_heads; }

/* The first key that a query sees. `token` is its index among the operation's N tokens, and `place` is in its row or
   sequence. A later query's is never earlier. */
INLINE int first_key_of(const Attention &op, int64_t token, int place) {
    int earlier_keys = op.positions ? op.positions[token] : place;
    if (op.window > 0) earlier_keys = min(earlier_keys, (int)op.window - 1);
    return place - earlier_keys;
}

/* One head's vectors along one row. */
template <typename Dtype> struct Rows {
    Dtype *data;
    int stride, count;

    INLINE Dtype *operator[](int position) const { return data + (int64_t)position * stride; }
};

/* One query head of one row, as in training. `index` is row * heads + head. Kernels are templates over this and
   CachedHead. Query i stands at position past() + i. A query past the end is given the first key of the last one. */
template <typename Stored> struct RowHead {
    using Dtype = Stored;
    static constexpr bool CACHED = false;
    const AttentionArgs &args;
    int index;

    INLINE int past() const { return 0; }
    INLINE Rows<Dtype> q() const { return rows(args.op.q, head()); }
    INLINE Rows<Dtype> k() const { return rows(args.op.k, kv_head()); }
    INLINE Rows<Dtype> v() const { return rows(args.op.v, kv_head()); }
    INLINE Rows<Dtype> out() const { return rows(dense(args.op.out), head()); }
    INLINE Rows<Dtype> d_out() const { return rows(dense(args.grad.d_out), head()); }
    INLINE Rows<Dtype> d_q() const { return rows(args.grad.d_q, head()); }
    INLINE Rows<Dtype> d_k() const { return rows(args.grad.d_k, kv_head()); }
    INLINE Rows<Dtype> d_v() const { return rows(args.grad.d_v, kv_head()); }
    INLINE float *logsumexp() const { return args.op.logsumexp + index * args.op.length; }
    INLINE float *deltas() const { return args.deltas + index * args.op.length; }

    /* A query past the end has zeros here, as in its vectors, and so adds nothing to any gradient. */
    INLINE float logsumexp_of(int query) const { return query < args.op.length ? logsumexp()[query] : 0; }
    INLINE float delta_of(int query) const { return query < args.op.length ? deltas()[query] : 0; }

    INLINE DropoutStream dropout() const { return dropout_stream(args.dropout.get(), index); }
    INLINE float mask(DropoutStream stream, int query, int key) const {
        return dropout_factor(stream, dropout_place(query, key, args.op.length));
    }

    INLINE int first_key(int query) const {
        query = min(query, (int)args.op.length - 1);
        return first_key_of(args.op, first_token() + query, query);
    }

    /* One past the last query that sees this key or an earlier one, by bisection. */
    INLINE int end_of_queries(int key) const {
        int sees = min(key, (int)args.op.length - 1);
        int end = (int)args.op.length;
        if (first_key(end - 1) <= key) return end;
        while (end - sees > 1) {
            const int middle = (sees + end) / 2;
            if (first_key(middle) <= key)
                sees = middle;
            else
                end = middle;
        }
        return end;
    }

  private:
    INLINE int head() const { return index % (int)args.op.heads; }
    INLINE int kv_head() const { return head() / group_size(args.op); }
    INLINE int64_t first_token() const { return index / (int)args.op.heads * args.op.length; }
    INLINE Heads dense(const void *array) const {
        return {.data = const_cast<void *>(array), .stride = args.op.heads * args.op.head_size};
    }

    INLINE Rows<Dtype> rows(Heads heads, int which) const {
        return {.data = (Dtype *)heads.data + first_token() * heads.stride + which * args.op.head_size,
                .stride = (int)heads.stride,
                .count = (int)args.op.length};
    }
};

/* One head's keys or values along a sequence, whose three spans lie apart in the KV cache. */
template <typename Dtype> struct CachedRows {
    Dtype *data;
    int stride, count;
    int second, third;           /* the positions at which those spans start */
    int offsets[SEQUENCE_SPANS]; /* what each span adds to a position to give its slot */

    INLINE Dtype *operator[](int position) const {
        const int offset = position < second ? offsets[0] : position < third ? offsets[1] : offsets[2];
        return data + (int64_t)(position + offset) * stride;
    }
};

/* One query head of one sequence, as in prefill and decode. `index` is sequence * heads + head. The KV cache is laid
   out as (slot, 2, kv_heads, head_size). */
template <typename Stored> struct CachedHead {
    using Dtype = Stored;
    static constexpr bool CACHED = true;
    const AttentionArgs &args;
    int index;
    Sequence sequence = args.cache.sequences[index / (int)args.op.heads];

    INLINE int past() const { return k().count - sequence.count; }
    INLINE Rows<Dtype> q() const { return rows(args.op.q); }
    INLINE Rows<Dtype> out() const { return rows({.data = args.op.out, .stride = args.op.heads * args.op.head_size}); }
    INLINE CachedRows<Dtype> k() const { return cached(0); }
    INLINE CachedRows<Dtype> v() const { return cached(1); }

    INLINE int first_key(int query) const {
        query = min(query, sequence.count - 1);
        return first_key_of(args.op, sequence.first + query, past() + query);
    }

  private:
    INLINE int head() const { return index % (int)args.op.heads; }

    INLINE Rows<Dtype> rows(Heads heads) const {
        return {.data = (Dtype *)heads.data + sequence.first * heads.stride + head() * args.op.head_size,
                .stride = (int)heads.stride,
                .count = sequence.count};
    }

    INLINE CachedRows<Dtype> cached(int64_t part) const {
        const auto &spans = sequence.spans;
        const int second = spans[0].count;
        const int third = second + spans[1].count;
        const int width = (int)(args.op.kv_heads * args.op.head_size);
        const int kv_head = head() / group_size(args.op);
        return {.data = (Dtype *)args.cache.entries + part * width + kv_head * args.op.head_size,
                .stride = 2 * width,
                .count = third + spans[2].count,
                .second = second,
                .third = third,
                .offsets = {spans[0].slot, spans[1].slot - second, spans[2].slot - third}};
    }
};

/* With wgmma: the backward pass, or without `grad` the forward one. Where that does not apply, it returns false, and
   the work is still to do. */
bool hopper_attend(Gpu *gpu, const Attention &op, const AttentionGrad *grad);

/* On tensor cores, in 16 bits, for head sizes 32, 64 and 128. */
bool flash_applies(const Gpu *gpu, int64_t head_size);
void flash_forward(Gpu *gpu, const AttentionArgs &args);
void flash_backward(Gpu *gpu, const AttentionArgs &args);

/* For any dtype and head size. */
void tiled_forward(Gpu *gpu, const AttentionArgs &args);
void tiled_backward(Gpu *gpu, const AttentionArgs &args);

/* For sequences of a few queries and many keys. */
void decode_forward(Gpu *gpu, const AttentionArgs &args);
