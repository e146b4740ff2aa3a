/* Causal attention against the reference. The head sizes choose among the kernels, and the lengths fall on and beside
   the edges of their tiles. */
#include "base/random.h"
#include "tests/ops/harness.h"
#include "tests/ops/reference.h"

enum { MOST_TOKENS = 1024 };

/* A case that gives no kv_heads has one for each head. */
static AttentionShape completed(AttentionShape shape) {
    if (!shape.kv_heads) shape.kv_heads = shape.heads;
    return shape;
}

static bool begin_attention_case(const char *name, AttentionShape shape) {
    const int32_t documents = shape.documents ? shape.documents[shape.rows * shape.length - 1] + 1 : 0;
    return begin_case("%s: %ld x %ld, %ld heads of %ld on %ld KV heads, window %ld, %d documents, dropout %g", name,
                      shape.rows, shape.length, shape.heads, shape.head_size, shape.kv_heads, shape.window, documents,
                      shape.dropout.rate);
}

static int64_t qkv_count(AttentionShape shape) {
    return shape.rows * shape.length * (shape.heads + 2 * shape.kv_heads) * shape.head_size;
}

static const int32_t *positions_on_device(AttentionShape shape) {
    if (!shape.documents) return NULL;
    int32_t positions[MOST_TOKENS];
    for (int64_t t = 0; t < shape.rows * shape.length; t++) {
        const bool goes_on = t % shape.length > 0 && shape.documents[t] == shape.documents[t - 1];
        positions[t] = goes_on ? positions[t - 1] + 1 : 0;
    }
    return copy_to_device(positions, (size_t)(shape.rows * shape.length) * sizeof *positions);
}

static void point_at(Attention *op, Array qkv, int64_t first_token) {
    const QkvViews views = views_of(qkv, first_token, op->heads, op->kv_heads, op->head_size);
    op->q = views.q;
    op->k = views.k;
    op->v = views.v;
}

static Attention prepare_attention(AttentionShape shape, Array out, Array logsumexp, Array qkv) {
    provide_workspace((Extent){.tokens = shape.rows * shape.length,
                               .length = shape.length,
                               .width = 1,
                               .heads = shape.heads,
                               .kv_heads = shape.kv_heads,
                               .head_size = shape.head_size,
                               .mlp_width = 1,
                               .vocab = 1,
                               .backward = true});
    Attention op = {.out = out.on_device,
                    .logsumexp = logsumexp.on_device,
                    .rows = shape.rows,
                    .length = shape.length,
                    .heads = shape.heads,
                    .kv_heads = shape.kv_heads,
                    .head_size = shape.head_size,
                    .window = shape.window,
                    .positions = positions_on_device(shape),
                    .scale = (float)shape.scale,
                    .dropout = shape.dropout};
    point_at(&op, qkv, 0);
    return op;
}

static void check_attention(AttentionShape shape) {
    shape = completed(shape);
    if (!begin_attention_case("attention", shape)) return;
    Array out = output_tensor(shape.rows * shape.length * shape.heads * shape.head_size);
    Array d_out = random_tensor(out.count, 1);
    Array qkv = random_tensor(qkv_count(shape), 1.3);
    Array d_qkv = output_tensor(qkv.count);
    Array logsumexp = output_floats(out.count / shape.head_size);
    const Attention op = prepare_attention(shape, out, logsumexp, qkv);
    const QkvViews d = views_of(d_qkv, 0, shape.heads, shape.kv_heads, shape.head_size);
    device->ops->attention(device, &op);
    device->ops->attention_backward(device, &op,
                                    &(AttentionGrad){.d_q = d.q, .d_k = d.k, .d_v = d.v, .d_out = d_out.on_device});
    reference_attention(out.host, logsumexp.host, d_qkv.host, d_out.host, qkv.host, shape);
    expect_matches(out, ROUNDED);
    expect_matches(logsumexp, EXACT);
    expect_matches(d_qkv, ROUNDED);
    end_case();
}

static void attention_matches_across_many_tiles(void **state) {
    static const AttentionShape cases[] = {
        {.rows = 1, .length = 1, .heads = 1, .head_size = 1, .scale = 1},
        {.rows = 2, .length = 5, .heads = 3, .head_size = 3, .scale = 0.5},
        {.rows = 1, .length = 32, .heads = 2, .head_size = 32, .scale = 0.125},
        {.rows = 2, .length = 33, .heads = 2, .head_size = 17, .scale = 0.25},
        {.rows = 1, .length = 97, .heads = 1, .head_size = 80, .scale = 0.125},
        {.rows = 2, .length = 200, .heads = 2, .head_size = 8, .scale = 0.375},
        {.rows = 1, .length = 64, .heads = 1, .head_size = 300, .scale = 0.0625},
        {.rows = 2, .length = 129, .heads = 2, .head_size = 64, .scale = 0.125},
        {.rows = 2, .length = 150, .heads = 3, .head_size = 128, .scale = 0.125},
        {.rows = 1, .length = 300, .heads = 2, .head_size = 32, .scale = 0.25},
        {.rows = 3, .length = 1, .heads = 2, .head_size = 64, .scale = 0.125},
        {.rows = 1, .length = 1024, .heads = 1, .head_size = 64, .scale = 0.125},
        {.rows = 2,
         .length = 70,
         .heads = 2,
         .head_size = 9,
         .scale = 0.25,
         .dropout = {.rate = 0.5F, .key = 1, .first = 4}},
        {.rows = 2, .length = 135, .heads = 1, .head_size = 32, .scale = 0.25, .dropout = {.rate = 0.1F, .key = 2}},
        {.rows = 1,
         .length = 135,
         .heads = 2,
         .head_size = 64,
         .scale = 0.125,
         .dropout = {.rate = 0.3F, .key = 3, .first = 9}},
        {.rows = 1, .length = 135, .heads = 1, .head_size = 128, .scale = 0.125, .dropout = {.rate = 0.3F, .key = 4}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) check_attention(cases[i]);
}

static void attention_matches_beside_the_head_sizes_that_have_their_own_kernels(void **state) {
    static const int64_t head_sizes[] = {31, 33, 63, 65, 127, 129};
    for (int i = 0; i < COUNT_OF(head_sizes); i++)
        check_attention(
            (AttentionShape){.rows = 1, .length = 3, .heads = 1, .head_size = head_sizes[i], .scale = 0.125});
}

/* Hopper's kernels take these. A block there owns two or three tiles, and takes such spans in pairs. */
static void attention_matches_in_whole_tiles_of_64(void **state) {
    static const AttentionShape cases[] = {
        {.rows = 3, .length = 64, .heads = 2, .head_size = 64, .scale = 0.125},
        {.rows = 2, .length = 128, .heads = 6, .kv_heads = 2, .head_size = 64, .scale = 0.25},
        {.rows = 2, .length = 192, .heads = 3, .head_size = 64, .scale = 0.125},
        {.rows = 1, .length = 320, .heads = 4, .kv_heads = 2, .head_size = 64, .scale = 0.125},
        {.rows = 1, .length = 448, .heads = 3, .head_size = 64, .scale = 0.125},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) check_attention(cases[i]);
}

/* These take the tiled kernel, and each of the two strip heights of the one on tensor cores. */
static const int64_t HEAD_SIZES[] = {6, 32, 128};

static void attention_matches_where_heads_share_keys_and_values(void **state) {
    static const AttentionShape cases[] = {
        {.rows = 2, .length = 1, .heads = 2, .kv_heads = 1, .head_size = 1, .scale = 1},
        {.rows = 2, .length = 100, .heads = 6, .kv_heads = 2, .head_size = 6, .scale = 0.5},
        {.rows = 2, .length = 128, .heads = 4, .kv_heads = 2, .head_size = 32, .scale = 0.25},
        {.rows = 1, .length = 135, .heads = 3, .kv_heads = 1, .head_size = 64, .scale = 0.125},
        {.rows = 1, .length = 70, .heads = 2, .kv_heads = 1, .head_size = 128, .scale = 0.125},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) check_attention(cases[i]);
}

static void attention_matches_within_a_window(void **state) {
    static const int64_t windows[] = {1, 2, 33, 64, 97, 169, 170};
    for (int i = 0; i < COUNT_OF(windows); i++) {
        for (int j = 0; j < COUNT_OF(HEAD_SIZES); j++) {
            check_attention((AttentionShape){.rows = 1,
                                             .length = 170,
                                             .heads = 1,
                                             .head_size = HEAD_SIZES[j],
                                             .window = windows[i],
                                             .scale = 0.125});
        }
    }
}

/* Numbers the tokens by their document. The lengths end with a 0. */
static const int32_t *documents_of(const int32_t *lengths, int32_t documents[MOST_TOKENS]) {
    int32_t *next = documents;
    for (int32_t number = 0; lengths[number]; number++) {
        for (int32_t i = 0; i < lengths[number]; i++) *next++ = number;
    }
    return documents;
}

/* In each row, a document that is longer than any tile ends inside a block of queries. */
static void attention_matches_within_documents(void **state) {
    static const int32_t lengths[] = {1, 1, 139, 1, 18, 40, /* the second row */ 32, 96, 1, 70, 1, 0};
    int32_t documents[MOST_TOKENS];
    for (int i = 0; i < COUNT_OF(HEAD_SIZES); i++) {
        check_attention((AttentionShape){.rows = 2,
                                         .length = 200,
                                         .heads = 1,
                                         .head_size = HEAD_SIZES[i],
                                         .documents = documents_of(lengths, documents),
                                         .scale = 0.125});
    }
}

static int64_t drawn(uint64_t seed, uint64_t index, int64_t limit) {
    return (int64_t)(random_bits(seed, index) % (uint64_t)limit);
}

static void attention_matches_in_seeded_combinations(void **state) {
    static const int64_t head_sizes[] = {5, 32, 64, 72, 128};
    for (uint64_t seed = 0; seed < 10; seed++) {
        AttentionShape shape = {.rows = 1 + drawn(seed, 0, 2),
                                .length = 60 + drawn(seed, 1, 90),
                                .kv_heads = 1 + drawn(seed, 2, 2),
                                .head_size = head_sizes[seed % COUNT_OF(head_sizes)],
                                .window = drawn(seed, 3, 3) ? 1 + drawn(seed, 4, 100) : 0,
                                .scale = 0.125,
                                .dropout = {.rate = seed % 2 ? 0.2F : 0, .key = seed}};
        shape.heads = shape.kv_heads * (1 + drawn(seed, 5, 2));
        int32_t documents[MOST_TOKENS] = {0};
        const int64_t mean_length = 2 + drawn(seed, 6, 80);
        for (int64_t t = 1; t < MOST_TOKENS; t++)
            documents[t] = documents[t - 1] + (drawn(seed, 100 + (uint64_t)t, mean_length) == 0);
        if (drawn(seed, 7, 4)) shape.documents = documents;
        check_attention(shape);
    }
}

/* Each view is an array of its own, with gaps between its tokens that must stay as they are. */
static void attention_takes_q_k_and_v_wherever_they_lie(void **state) {
    const AttentionShape shape = {.rows = 2, .length = 37, .heads = 2, .kv_heads = 1, .head_size = 32, .scale = 0.25};
    if (!begin_attention_case("attention on separate arrays", shape)) return;
    const int64_t tokens = shape.rows * shape.length;
    const int64_t widths[] = {64, 32, 32};
    const int64_t firsts[] = {0, 64, 96};
    const int64_t strides[] = {64, 96, 32};
    const int64_t d_strides[] = {96, 32, 64};
    Array out = output_tensor(tokens * widths[0]);
    Array d_out = random_tensor(out.count, 1);
    Array qkv = random_tensor(qkv_count(shape), 1.3);
    Array d_qkv = output_tensor(qkv.count);
    Array logsumexp = output_floats(tokens * shape.heads);
    reference_attention(out.host, logsumexp.host, d_qkv.host, d_out.host, qkv.host, shape);
    Attention op = prepare_attention(shape, out, logsumexp, qkv);
    AttentionGrad grad = {.d_out = d_out.on_device};
    Heads *views[] = {&op.q, &op.k, &op.v};
    Heads *d_views[] = {&grad.d_q, &grad.d_k, &grad.d_v};
    Array gradients[3];
    for (int part = 0; part < 3; part++) {
        Array input = random_tensor(tokens * strides[part], 1);
        gradients[part] = random_tensor(tokens * d_strides[part], 1);
        for (int64_t t = 0; t < tokens; t++) {
            const int64_t from = t * qkv.count / tokens + firsts[part];
            const size_t bytes = (size_t)widths[part] * sizeof(double);
            memcpy(input.host + t * strides[part], qkv.host + from, bytes);
            memcpy(gradients[part].host + t * d_strides[part], d_qkv.host + from, bytes);
        }
        upload(input);
        *views[part] = (Heads){.data = input.on_device, .stride = strides[part]};
        *d_views[part] = (Heads){.data = gradients[part].on_device, .stride = d_strides[part]};
    }
    device->ops->attention(device, &op);
    device->ops->attention_backward(device, &op, &grad);
    expect_matches(out, ROUNDED);
    for (int part = 0; part < 3; part++) expect_matches(gradients[part], ROUNDED);
    end_case();
}

/* Zero times NaN is NaN, so this shows that the values far before a window or a document are not even multiplied. */
static void check_skipping(int64_t head_size, int64_t window, const int32_t *documents) {
    enum { LENGTH = 384, POISONED = 32, SOUND_FROM = 256 };
    const AttentionShape shape = {.rows = 1,
                                  .length = LENGTH,
                                  .heads = 1,
                                  .kv_heads = 1,
                                  .head_size = head_size,
                                  .window = window,
                                  .documents = documents,
                                  .scale = 0.125};
    if (!begin_attention_case("attention after NaNs", shape)) return;
    Array out = output_tensor(LENGTH * head_size);
    Array d_out = random_tensor(out.count, 1);
    Array qkv = random_tensor(qkv_count(shape), 1.3);
    Array d_qkv = output_tensor(qkv.count);
    Array logsumexp = output_floats(LENGTH);
    reference_attention(out.host, logsumexp.host, d_qkv.host, d_out.host, qkv.host, shape);
    unsigned char nans[sizeof(float) * POISONED * 3 * 128];
    memset(nans, 0xff, sizeof nans);
    device->ops->upload(device, qkv.on_device, nans, (size_t)(head_size * POISONED * 3) * qkv.size);
    const Attention op = prepare_attention(shape, out, logsumexp, qkv);
    const QkvViews d = views_of(d_qkv, 0, 1, 1, head_size);
    device->ops->attention(device, &op);
    device->ops->attention_backward(device, &op,
                                    &(AttentionGrad){.d_q = d.q, .d_k = d.k, .d_v = d.v, .d_out = d_out.on_device});
    const Array results[] = {out, d_qkv};
    for (int i = 0; i < COUNT_OF(results); i++) {
        const int64_t first = results[i].count / LENGTH * SOUND_FROM;
        const Array sound_part = {.on_device = element_of(results[i], first),
                                  .host = results[i].host + first,
                                  .count = results[i].count - first,
                                  .size = results[i].size};
        expect_matches(sound_part, ROUNDED);
    }
    end_case();
}

static void attention_skips_the_tiles_that_are_masked(void **state) {
    int32_t documents[MOST_TOKENS];
    for (int i = 0; i < 2; i++) {
        check_skipping(HEAD_SIZES[i], 40, NULL);
        check_skipping(HEAD_SIZES[i], 0, documents_of((const int32_t[]){220, 164, 0}, documents));
    }
}

static void attention_survives_scores_whose_exponentials_overflow(void **state) {
    const AttentionShape shape = {.rows = 1, .length = 130, .heads = 1, .kv_heads = 1, .head_size = 32, .scale = 0.75};
    if (!begin_attention_case("attention", shape)) return;
    Array out = output_tensor(shape.length * shape.head_size);
    Array qkv = random_tensor(3 * out.count, 4);
    Array logsumexp = output_floats(shape.length);
    const Attention op = prepare_attention(shape, out, logsumexp, qkv);
    device->ops->attention(device, &op);
    reference_attention(out.host, logsumexp.host, NULL, NULL, qkv.host, shape);
    assert_true(logsumexp.host[shape.length - 1] > 89); /* exp(89) is more than a float holds. */
    expect_matches(out, fmax(ROUNDED, 10 * EXACT));     /* A score of 300 is itself rounded by 3e-5. */
    expect_matches(logsumexp, EXACT);
    end_case();
}

/* Prefills and decodes one sequence through the KV cache, a piece at a time. */
static void check_attention_in_pieces(AttentionShape shape) {
    enum { LENGTH = 265 };
    static const int32_t pieces[] = {1, 1, 3, 40, 1, 5, 70, 4, 1, 97, 1, 40, 1};
    shape = completed(shape);
    shape.rows = 1;
    shape.length = LENGTH;
    if (!begin_attention_case("attention_cached, in pieces", shape)) return;
    const int64_t width = shape.heads * shape.head_size;
    Array out = output_tensor(LENGTH * width);
    Array qkv = random_tensor(qkv_count(shape), 1.3);
    Array logsumexp = output_floats(LENGTH * shape.heads);
    Array entries = output_tensor(2 * shape.kv_heads * shape.head_size * LENGTH);
    Attention op = prepare_attention(shape, out, logsumexp, qkv);
    int32_t slots[LENGTH];
    for (int32_t i = 0; i < LENGTH; i++) slots[i] = i;
    int32_t past = 0;
    for (int i = 0; i < COUNT_OF(pieces); i++) {
        const int32_t count = pieces[i];
        const Sequence sequence = {.count = count,
                                   .spans = {[SEQUENCE_SPANS - 1] = {.slot = 0, .count = past + count}}};
        const KVCache cache = {.entries = entries.on_device,
                               .capacity = LENGTH,
                               .slots = copy_to_device(slots + past, (size_t)count * sizeof *slots),
                               .sequences = copy_to_device(&sequence, sizeof sequence),
                               .sequence_count = 1,
                               .longest = count};
        op.length = count;
        point_at(&op, qkv, past);
        op.out = element_of(out, width * past);
        device->ops->attention_cached(device, &op, &cache);
        if (op.positions) op.positions += count;
        past += count;
    }
    reference_attention(out.host, logsumexp.host, NULL, NULL, qkv.host, shape);
    expect_matches(out, ROUNDED);
    end_case();
}

static void cached_attention_in_pieces_equals_attention_on_the_whole(void **state) {
    check_attention_in_pieces((AttentionShape){.heads = 3, .head_size = 5, .scale = 0.5});
    check_attention_in_pieces((AttentionShape){.heads = 2, .head_size = 64, .scale = 0.125});
    check_attention_in_pieces((AttentionShape){.heads = 1, .head_size = 80, .scale = 0.125});
}

static void cached_attention_keeps_to_its_groups_windows_and_documents(void **state) {
    int32_t documents[MOST_TOKENS];
    documents_of((const int32_t[]){1, 2, 1, 118, 1, 130, 12, 0}, documents);
    for (int i = 0; i < 2; i++) {
        const int64_t size = HEAD_SIZES[i];
        check_attention_in_pieces((AttentionShape){.heads = 4, .kv_heads = 2, .head_size = size, .scale = 0.25});
        check_attention_in_pieces((AttentionShape){.heads = 1, .head_size = size, .window = 3, .scale = 0.25});
        check_attention_in_pieces(
            (AttentionShape){.heads = 1, .head_size = size, .documents = documents, .scale = 0.25});
        check_attention_in_pieces((AttentionShape){
            .heads = 2, .kv_heads = 1, .head_size = size, .window = 100, .documents = documents, .scale = 0.25});
    }
}

/* Which threads get work is chance, so running the operation would not show a workspace too small for them all. The
   rows are so long that k, v and their gradients are nearly all of it. */
static void cpu_attention_has_room_for_a_whole_head_on_each_thread(void **state) {
    if (!device->uses_host_memory) skip(); /* tests/sim/test_workspace.cpp checks the GPU's. */
    enum { LENGTH = 16384, HEAD_SIZE = 64 };
    Extent extent = training_extent(LENGTH, 3L * HEAD_SIZE, 1);
    extent.heads = 3;
    extent.kv_heads = 3;
    extent.head_size = HEAD_SIZE;
    const size_t needed = (size_t)device->host_threads * 4 * LENGTH * HEAD_SIZE * sizeof(float);
    assert_in_range(device->ops->workspace_bytes(device, &extent), needed, needed + needed / 50);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(attention_matches_across_many_tiles),
    cmocka_unit_test(attention_matches_beside_the_head_sizes_that_have_their_own_kernels),
    cmocka_unit_test(attention_matches_in_whole_tiles_of_64),
    cmocka_unit_test(attention_matches_where_heads_share_keys_and_values),
    cmocka_unit_test(attention_matches_within_a_window),
    cmocka_unit_test(attention_matches_within_documents),
    cmocka_unit_test(attention_matches_in_seeded_combinations),
    cmocka_unit_test(attention_takes_q_k_and_v_wherever_they_lie),
    cmocka_unit_test(attention_skips_the_tiles_that_are_masked),
    cmocka_unit_test(attention_survives_scores_whose_exponentials_overflow),
    cmocka_unit_test(cached_attention_in_pieces_equals_attention_on_the_whole),
    cmocka_unit_test(cached_attention_keeps_to_its_groups_windows_and_documents),
    cmocka_unit_test(cpu_attention_has_room_for_a_whole_head_on_each_thread),
};

const TestList ATTENTION_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
