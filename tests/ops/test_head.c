/* The output layer with its cross-entropy against the reference. The sizes fall on and beside the edges of chunks. */
#include "tests/ops/harness.h"
#include "tests/ops/reference.h"

typedef struct {
    int64_t tokens, width, vocab;
    double logit_size;
    int64_t unweighted_every; /* one token in so many has the weight 0 */
    float cap;
} HeadCase;

enum { MOST_TOKENS = 9000 };

static double capped(double logit, float cap) { return cap != 0 ? cap * tanh(logit / cap) : logit; }
static double cap_derivative(double logit, float cap) { return cap != 0 ? 1 / pow(cosh(logit / cap), 2) : 1; }

static bool none_is_above(const double *logits, int64_t vocab, int32_t target) {
    for (int64_t id = 0; id < vocab; id++) {
        if (logits[id] > logits[target]) return false;
    }
    return true;
}

/* One token's loss from its uncapped logits, which training may have rounded. With `d_logits`, also their gradient. */
static double training_loss(double *d_logits, const double *logits, HeadCase shape, int32_t target, double weight,
                            bool rounded) {
    double *d_capped = test_malloc((size_t)shape.vocab * sizeof *d_capped);
    for (int64_t id = 0; id < shape.vocab; id++)
        d_capped[id] = capped(rounded ? round_to_dtype(logits[id]) : logits[id], shape.cap);
    const double loss = reference_cross_entropy(d_capped, shape.vocab, target, weight);
    for (int64_t id = 0; d_logits && id < shape.vocab; id++)
        d_logits[id] = d_capped[id] * cap_derivative(rounded ? round_to_dtype(logits[id]) : logits[id], shape.cap);
    test_free(d_capped);
    return weight != 0 ? loss : 0;
}

/* A device rounds all of a call's logits or none. Its losses show which. */
static bool has_rounded_logits(Array losses, const double *logits, HeadCase shape, const int32_t *targets,
                               const double *weights) {
    float found[MOST_TOKENS];
    Error err;
    device->ops->download(device, found, losses.on_device, (size_t)shape.tokens * sizeof *found);
    if (!device->ops->wait(device, &err)) return true; /* expect_matches will report it. */
    double gap_if_rounded = 0;
    double gap_if_not = 0;
    for (int64_t t = 0; t < shape.tokens; t++) {
        const double *row = logits + t * shape.vocab;
        gap_if_rounded += fabs(found[t] - training_loss(NULL, row, shape, targets[t], weights[t], /*rounded=*/true));
        gap_if_not += fabs(found[t] - training_loss(NULL, row, shape, targets[t], weights[t], /*rounded=*/false));
    }
    return gap_if_rounded <= gap_if_not;
}

static void check_head(HeadCase shape) {
    const int64_t tokens = shape.tokens;
    const int64_t width = shape.width;
    const int64_t vocab = shape.vocab;
    if (!begin_case("head: %ld tokens, width %ld, vocabulary %ld, cap %g", tokens, width, vocab, shape.cap)) return;
    int32_t targets[MOST_TOKENS];
    Array in = random_tensor(tokens * width, 1);
    Array weights = random_floats(tokens, 1);
    Array table = random_tensor(round_up(vocab, VOCAB_MULTIPLE) * width, shape.logit_size / sqrt((double)width));
    for (int64_t i = vocab * width; i < table.count; i++) table.host[i] = 0;
    for (int64_t t = shape.unweighted_every - 1; t < tokens; t += shape.unweighted_every) weights.host[t] = 0;
    upload(table);
    upload(weights);
    Array logits = output_floats(tokens * vocab);
    Array losses = output_floats(tokens);
    Array losses_alone = output_floats(tokens);
    Array d_in = output_tensor(in.count);
    Array d_table = random_floats(table.count, 1);
    Array hits = output_floats(tokens);
    const Head op = {.in = in.on_device,
                     .weight = table.on_device,
                     .tokens = tokens,
                     .width = width,
                     .vocab = vocab,
                     .cap = shape.cap};
    const HeadLoss training = {.losses = losses.on_device,
                               .targets = random_ids(targets, tokens, vocab),
                               .weights = weights.on_device,
                               .d_in = d_in.on_device,
                               .d_weight = d_table.on_device};
    const HeadLoss scoring = {.losses = losses_alone.on_device,
                              .targets = training.targets,
                              .weights = training.weights,
                              .hits = hits.on_device};
    provide_workspace(training_extent(tokens, width, vocab));
    device->ops->head_loss(device, &op, &training);
    provide_workspace(
        (Extent){.tokens = tokens, .length = tokens, .width = width, .heads = 1, .mlp_width = width, .vocab = vocab});
    device->ops->head_loss(device, &op, &scoring);
    device->ops->head_logits(device, &op, logits.on_device);

    const LinearShape gemm = {.tokens = tokens, .inputs = width, .outputs = vocab};
    double *d_logits = test_calloc((size_t)logits.count, sizeof *d_logits); /* It starts as the uncapped logits. */
    reference_linear(d_logits, in.host, table.host, NULL, gemm);
    for (int64_t i = 0; i < logits.count; i++) logits.host[i] = capped(d_logits[i], shape.cap);
    expect_matches(logits, after_sum_of(width, EXACT));
    const bool rounded = has_rounded_logits(losses, d_logits, shape, targets, weights.host);
    for (int64_t t = 0; t < tokens; t++) {
        double *row = d_logits + t * vocab;
        losses.host[t] = training_loss(row, row, shape, targets[t], weights.host[t], rounded);
        if (weights.host[t] == 0) continue;
        hits.host[t] = none_is_above(logits.host + t * vocab, vocab, targets[t]);
        losses_alone.host[t] = reference_cross_entropy(logits.host + t * vocab, vocab, targets[t], 0);
    }
    reference_linear_backward(d_in.host, d_table.host, NULL, d_logits, in.host, table.host, gemm);
    test_free(d_logits);
    expect_matches(losses, after_sum_of(width, ROUNDED));
    expect_matches(losses_alone, after_sum_of(width, EXACT));
    expect_matches(hits, 0);
    expect_matches(d_in, after_sum_of(vocab, ROUNDED));
    expect_matches(d_table, after_sum_of(tokens, ROUNDED));
    end_case();
}

static void head_gives_logits_losses_and_gradients_without_the_padding(void **state) {
    check_head((HeadCase){.tokens = 1, .width = 1, .vocab = 1, .logit_size = 1, .unweighted_every = 9});
    check_head((HeadCase){.tokens = 3, .width = 5, .vocab = 7, .logit_size = 1, .unweighted_every = 2});
    check_head((HeadCase){.tokens = 17, .width = 300, .vocab = 241, .logit_size = 2, .unweighted_every = 5});
    check_head((HeadCase){.tokens = 256, .width = 16, .vocab = 480, .logit_size = 2, .unweighted_every = 999});
    check_head((HeadCase){.tokens = 700, .width = 9, .vocab = 515, .logit_size = 2, .unweighted_every = 7});
    check_head((HeadCase){.tokens = 300, .width = 392, .vocab = 600, .logit_size = 2, .unweighted_every = 7});
    check_head((HeadCase){.tokens = 8200, .width = 8, .vocab = 20, .logit_size = 2, .unweighted_every = 7});
    check_head((HeadCase){.tokens = 19, .width = 12, .vocab = 50257, .logit_size = 3, .unweighted_every = 4});
    check_head((HeadCase){.tokens = 2, .width = 8, .vocab = 26000, .logit_size = 3, .unweighted_every = 9});
    check_head((HeadCase){.tokens = 3, .width = 4, .vocab = 151665, .logit_size = 3, .unweighted_every = 9});
}

static void head_caps_its_logits_softly(void **state) {
    check_head((HeadCase){.tokens = 37, .width = 24, .vocab = 515, .logit_size = 4, .unweighted_every = 5, .cap = 5});
}

static void head_survives_logits_whose_exponentials_overflow(void **state) {
    check_head((HeadCase){.tokens = 20, .width = 8, .vocab = 1000, .logit_size = 30, .unweighted_every = 99});
    check_head((HeadCase){.tokens = 9, .width = 8, .vocab = 300, .logit_size = 30, .unweighted_every = 4, .cap = 70});
}

static void head_with_no_weighted_token_gives_zeros(void **state) {
    check_head((HeadCase){.tokens = 40, .width = 8, .vocab = 300, .logit_size = 1, .unweighted_every = 1});
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(head_gives_logits_losses_and_gradients_without_the_padding),
    cmocka_unit_test(head_caps_its_logits_softly),
    cmocka_unit_test(head_survives_logits_whose_exponentials_overflow),
    cmocka_unit_test(head_with_no_weighted_token_gives_zeros),
};

const TestList HEAD_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
