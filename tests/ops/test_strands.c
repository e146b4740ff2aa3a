/* Cached attention on a tree of strands, against plain attention on each path through it. */
#include "base/arith.h"
#include "model/packed.h"
#include "tests/ops/harness.h"
#include "tests/ops/reference.h"

/* A trunk; a stem on it; two leaves on the stem; a leaf on the trunk; and a strand by itself. */
enum { STRANDS = 6, NONE = -1 };
static const int ANCESTORS[STRANDS][2] = {{NONE, NONE}, {0, NONE}, {0, 1}, {0, 1}, {NONE, 0}, {NONE, NONE}};

static void expect_path(Array out, Array qkv, const Strand *strands, int leaf, AttentionShape shape) {
    const int64_t width = shape.heads * shape.head_size;
    double *path = test_calloc(3 * (size_t)out.count, sizeof *path),
           *attended = test_calloc(2 * (size_t)out.count, sizeof *attended);
    shape.length = 0;
    for (int i = 0; i < STRAND_STRETCHES; i++) {
        const int which = i < 2 ? ANCESTORS[leaf][i] : leaf;
        if (which == NONE) continue;
        memcpy(path + 3 * width * shape.length, qkv.host + 3 * width * strands[which].first,
               (size_t)(3 * width * strands[which].count) * sizeof *path);
        shape.length += strands[which].count;
    }
    reference_attention(attended, attended + out.count, NULL, NULL, path, shape);
    memcpy(out.host + width * strands[leaf].first, attended + width * (shape.length - strands[leaf].count),
           (size_t)(width * strands[leaf].count) * sizeof *path);
    test_free(path);
    test_free(attended);
}

static void check_tree(const int64_t counts[STRANDS], AttentionShape shape) {
    enum { CAPACITY = 400 };
    static const int32_t ids[CAPACITY];
    describe_case("a trunk of %ld, heads of %ld", counts[0], shape.head_size);
    Error err;
    Packed packed;
    assert_ok(packed_new(&packed, CAPACITY, &err), err);
    Slots slots[STRANDS];
    for (int64_t i = 0, end = CAPACITY; i < STRANDS; end -= counts[i++] + 2) { /* backward, with gaps that hold NaN */
        slots[i] = (Slots){end - counts[i], counts[i]};
        Before before = {.own = {slots[i].slot, 0}};
        for (int j = 0; j < 2; j++) before.shared[j] = ANCESTORS[i][j] == NONE ? (Slots){0} : slots[ANCESTORS[i][j]];
        packed_add(&packed, ids, counts[i], before);
    }
    const int64_t width = shape.heads * shape.head_size;
    Array out = output_reals(packed.tokens * width), qkv = random_reals(3 * out.count, 1.3);
    const KeyValueCache cache = {output_reals(2 * width * CAPACITY).on_device,
                                 CAPACITY,
                                 copy_to_device(packed.slots, (size_t)packed.tokens * sizeof(int32_t)),
                                 copy_to_device(packed.strands, STRANDS * sizeof(Strand)),
                                 STRANDS,
                                 packed.longest};
    const Attention op = {out.on_device, NULL,        qkv.on_device,   1,
                          packed.tokens, shape.heads, shape.head_size, (float)shape.scale};
    provide_workspace((Extent){packed.tokens, packed.tokens, width, shape.heads, width, 1, false});
    device->ops->attention_cached(device, &op, &cache);
    for (int leaf = 0; leaf < STRANDS; leaf++) expect_path(out, qkv, packed.strands, leaf, shape);
    assert_matches(out, ROUNDED);
    end_case();
    packed_free(&packed);
}

static void strands_attend_to_their_ancestors_and_to_nothing_else(void **state) {
    static const int64_t counts[][STRANDS] = {{101, 35, 1, 70, 6, 33}, {3, 4, 1, 2, 4, 1}};
    static const AttentionShape shapes[] = {
        {1, 0, 3, 5, 0.5}, {1, 0, 2, 32, 0.25}, {1, 0, 1, 64, 0.125}, {1, 0, 1, 128, 0.125}};
    for (int i = 0; i < COUNT_OF(counts) * COUNT_OF(shapes); i++) check_tree(counts[i % 2], shapes[i / 2]);
}

static const struct CMUnitTest TESTS[] = {cmocka_unit_test(strands_attend_to_their_ancestors_and_to_nothing_else)};

const TestList STRAND_TESTS = {TESTS, COUNT_OF(TESTS)};
