/* Accumulating gradients, their norm and AdamW against the reference. */
#include "tests/ops/driver.h"
#include "tests/ops/harness.h"
#include "tests/ops/reference.h"

static void check_accumulate(Accumulate op) {
    if (!begin_case("accumulate: %ld values, from_dtype %d, overwrites %d", op.count, op.from_dtype, op.overwrites))
        return;
    Array from = op.from_dtype ? random_tensor(op.count, 1) : random_floats(op.count, 1);
    Array to = op.overwrites ? output_floats(op.count) : random_floats(op.count, 1);
    op.to = to.on_device;
    op.from = from.on_device;
    device->ops->accumulate(device, &op);
    for (int64_t i = 0; i < op.count; i++) to.host[i] = (float)(to.host[i] + from.host[i]);
    expect_matches(to, 0);
    expect_matches(from, 0);
    end_case();
}

static void accumulate_adds_or_copies_floats_and_the_dtype(void **state) {
    for (int64_t count = 128; count <= 128L * 257; count *= 257) {
        check_accumulate((Accumulate){.count = count});
        check_accumulate((Accumulate){.count = count, .overwrites = true});
        check_accumulate((Accumulate){.count = count, .from_dtype = true});
        check_accumulate((Accumulate){.count = count, .from_dtype = true, .overwrites = true});
    }
}

static void check_sum_of_squares(int64_t count) {
    if (!begin_case("sum_squares: %ld values", count)) return;
    Error err;
    Array values = random_floats(count, 3);
    Array sum = output_floats(2); /* Two floats have room for the double. */
    double found;
    provide_workspace(training_extent(1, 1, 1));
    device->ops->sum_squares(device, sum.on_device, values.on_device, count);
    device->ops->download(device, &found, sum.on_device, sizeof found);
    assert_ok(device->ops->wait(device, &err), err);
    double expected = 0;
    for (int64_t i = 0; i < count; i++) expected += values.host[i] * values.host[i];
    if (!(fabs(found - expected) <= 1e-6 * expected))
        driver_report_failure("the sum is %.9g, not %.9g", found, expected);
    end_case();
}

static void sum_of_squares_matches(void **state) {
    check_sum_of_squares(1);
    check_sum_of_squares(7);
    check_sum_of_squares(1025);
    check_sum_of_squares(2200001);
}

typedef struct {
    double norm; /* of the gradient, without the loss scale */
    double clip, clip_value, loss_scale;
    int64_t update;
    bool cautious;
} AdamCase;

/* The norm is clipped as PyTorch's clip_grad_norm_ clips it. */
static double clipped(double gradient, AdamCase settings) {
    if (settings.loss_scale != 0) gradient /= settings.loss_scale;
    if (settings.clip > 0) gradient *= fmin(1, settings.clip / (settings.norm + 1e-6));
    return reference_clamp(gradient, settings.clip_value);
}

static void check_adamw(AdamCase settings) {
    enum { COUNT = 70400 };
    static const int64_t offsets[] = {0, 128, 70144};
    if (!begin_case("adamw: norm %g, clip %g, update %ld", settings.norm, settings.clip, settings.update)) return;
    Array weights = random_floats(COUNT, 1);
    Array working = random_tensor(COUNT, 1);
    Array gradients = random_floats(COUNT, 1);
    Array first_moment = random_floats(COUNT, 0.1);
    Array second_moment = random_floats(COUNT, 0.1);
    for (int64_t i = 0; i < COUNT; i++) second_moment.host[i] = fabs(second_moment.host[i]);
    upload(second_moment);
    AdamSpan spans[] = {{.count = 3, .weight_decay = 0.5F}, {.count = 70001}, {.count = 131, .weight_decay = 0.25F}};
    for (int i = 0; i < COUNT_OF(spans); i++) {
        spans[i].weights = element_of(weights, offsets[i]);
        spans[i].gradients = element_of(gradients, offsets[i]);
        spans[i].first_moment = element_of(first_moment, offsets[i]);
        spans[i].second_moment = element_of(second_moment, offsets[i]);
        spans[i].working = element_of(working, offsets[i]);
    }
    const double squares = pow(settings.norm * fmax(settings.loss_scale, 1), 2);
    const AdamW op = {.grad_squares = copy_to_device(&squares, sizeof squares),
                      .spans = spans,
                      .span_count = COUNT_OF(spans),
                      .update = settings.update,
                      .lr = 0.1,
                      .beta1 = 0.9,
                      .beta2 = 0.95,
                      .epsilon = 1e-3,
                      .clip = settings.clip,
                      .clip_value = settings.clip_value,
                      .loss_scale = settings.loss_scale,
                      .cautious = settings.cautious};
    provide_workspace(training_extent(1, 1, 1));
    device->ops->adamw(device, &op);

    for (int s = 0; s < COUNT_OF(spans); s++) {
        const AdamRules rules = {.lr = op.lr,
                                 .beta1 = op.beta1,
                                 .beta2 = op.beta2,
                                 .epsilon = op.epsilon,
                                 .weight_decay = spans[s].weight_decay,
                                 .update = op.update,
                                 .cautious = op.cautious};
        for (int64_t i = offsets[s]; i < offsets[s] + spans[s].count; i++) {
            if (isfinite(settings.norm)) {
                reference_adamw(&weights.host[i], &first_moment.host[i], &second_moment.host[i],
                                clipped(gradients.host[i], settings), rules);
                working.host[i] = weights.host[i];
            }
            gradients.host[i] = 0;
        }
    }
    expect_matches(weights, EXACT);
    expect_matches(working, EXACT);
    expect_matches(first_moment, EXACT);
    expect_matches(second_moment, EXACT);
    expect_matches(gradients, 0);
    end_case();
}

static void adamw_clips_decays_by_span_and_clears_the_gradients(void **state) {
    check_adamw((AdamCase){.norm = 0.5, .clip = 1, .update = 1});
    check_adamw((AdamCase){.norm = 4, .clip = 1, .clip_value = 0.0375, .loss_scale = 8, .update = 2});
    check_adamw((AdamCase){.norm = 4, .update = 1000});
}

static void adamw_decays_cautiously_only_what_the_update_shrinks(void **state) {
    check_adamw((AdamCase){.norm = 0.5, .update = 7, .cautious = true});
}

static void adamw_clips_a_norm_near_zero_as_pytorch_does(void **state) {
    check_adamw((AdamCase){.norm = 5e-7, .clip = 1, .update = 1});
    check_adamw((AdamCase){.norm = 3e-6, .clip = 1e-6, .update = 1});
}

static void adamw_keeps_a_non_finite_gradient_from_the_weights(void **state) {
    check_adamw((AdamCase){.norm = NAN, .clip = 1, .update = 3});
    check_adamw((AdamCase){.norm = INFINITY, .update = 3});
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(accumulate_adds_or_copies_floats_and_the_dtype),
    cmocka_unit_test(sum_of_squares_matches),
    cmocka_unit_test(adamw_clips_decays_by_span_and_clears_the_gradients),
    cmocka_unit_test(adamw_decays_cautiously_only_what_the_update_shrinks),
    cmocka_unit_test(adamw_clips_a_norm_near_zero_as_pytorch_does),
    cmocka_unit_test(adamw_keeps_a_non_finite_gradient_from_the_weights),
};

const TestList ADAMW_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
