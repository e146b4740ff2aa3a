/* Linear layers and their epilogues against the reference. The sizes fall on and beside the edges of tiles. */
#include "tests/ops/harness.h"
#include "tests/ops/reference.h"

static const char *const ACTIVATIONS[] = {[ACTIVATION_NONE] = "no activation",
                                          [ACTIVATION_GELU_TANH] = "tanh GELU",
                                          [ACTIVATION_GELU] = "exact GELU",
                                          [ACTIVATION_RELU_SQUARED] = "squared ReLU"};

typedef enum { NO_BIAS, BIAS, BIAS_AND_DROPOUT } BiasUse;
static const char *const BIAS_USES[] = {"no bias", "bias", "bias and dropout"};

/* With an activation, the layer also follows a layer whose derivative it applies. */
static void check_linear_with(LinearShape shape, BiasUse bias_use, Activation activation) {
    const bool biased = bias_use != NO_BIAS;
    const Dropout dropout = {.rate = bias_use == BIAS_AND_DROPOUT ? 0.3F : 0, .key = 3, .first = 9};
    if (!begin_case("linear: %ld tokens, %ld to %ld, %s, %s", shape.tokens, shape.inputs, shape.outputs,
                    BIAS_USES[bias_use], ACTIVATIONS[activation]))
        return;
    const bool fused = activation != ACTIVATION_NONE;
    Array in = random_tensor(shape.tokens * shape.inputs, 1);
    Array bias = random_tensor(shape.outputs, 1);
    Array weight = random_tensor(shape.outputs * shape.inputs, 2 / sqrt((double)shape.inputs));
    Array out = output_tensor(shape.tokens * shape.outputs);
    Array pre_activation = output_tensor(out.count);
    Array d_out = random_tensor(out.count, 1);
    Array d_in = output_tensor(in.count);
    Array d_weight = random_floats(weight.count, 1);
    Array d_bias = random_floats(bias.count, 1);
    Array source_pre_activation = random_tensor(in.count, 3);
    const Linear source = {
        .pre_activation = source_pre_activation.on_device, .activation = activation, .dropout = dropout};
    const Linear op = {.out = out.on_device,
                       .pre_activation = fused ? pre_activation.on_device : NULL,
                       .in = in.on_device,
                       .weight = weight.on_device,
                       .bias = biased ? bias.on_device : NULL,
                       .tokens = shape.tokens,
                       .inputs = shape.inputs,
                       .outputs = shape.outputs,
                       .activation = activation,
                       .dropout = dropout};
    const LinearGrad grad = {.d_in = d_in.on_device,
                             .d_weight = d_weight.on_device,
                             .d_bias = biased ? d_bias.on_device : NULL,
                             .d_out = d_out.on_device,
                             .source = fused ? &source : NULL};
    provide_workspace(training_extent(shape.tokens, shape.inputs, shape.outputs));
    device->ops->linear(device, &op);
    device->ops->linear_backward(device, &op, &grad);

    reference_linear(pre_activation.host, in.host, weight.host, biased ? bias.host : NULL, shape);
    reference_linear_backward(d_in.host, d_weight.host, biased ? d_bias.host : NULL, d_out.host, in.host, weight.host,
                              shape);
    for (int64_t i = 0; i < out.count; i++)
        out.host[i] =
            reference_activation(pre_activation.host[i], activation) * reference_mask(dropout, i, shape.outputs);
    if (fused) {
        for (int64_t i = 0; i < in.count; i++)
            d_in.host[i] *= reference_derivative(source_pre_activation.host[i], activation) *
                            reference_mask(dropout, i, shape.inputs);
        expect_matches(pre_activation, after_sum_of(shape.inputs, ROUNDED));
    }
    expect_matches(out, after_sum_of(shape.inputs, biased || fused ? ROUNDED : EXACT));
    expect_matches(d_in, after_sum_of(shape.outputs, fused ? ROUNDED : EXACT));
    expect_matches(d_weight, after_sum_of(shape.tokens, EXACT));
    expect_matches(d_bias, after_sum_of(shape.tokens, EXACT));
    end_case();
}

static void check_linear(int64_t tokens, int64_t inputs, int64_t outputs) {
    const LinearShape shape = {.tokens = tokens, .inputs = inputs, .outputs = outputs};
    check_linear_with(shape, NO_BIAS, ACTIVATION_NONE);
    for (Activation activation = 0; activation < COUNT_OF(ACTIVATIONS); activation++)
        check_linear_with(shape, BIAS, activation);
}

static void linear_matches_plain_and_with_bias_and_gelu(void **state) {
    check_linear(1, 1, 1);
    check_linear(1, 67, 131);
    check_linear(4, 33, 5);
    check_linear(5, 3, 17);
    check_linear(12, 32, 32);
    check_linear(23, 31, 33);
    check_linear(49, 257, 47);
    check_linear(97, 50, 259);
    check_linear(530, 21, 101);
    check_linear(13, 790, 300);
    check_linear(96, 128, 384);
}

/* On Hopper these have ragged tiles both ways, with either side the longer, and more steps along k than stages. */
static void linear_matches_with_activations_across_many_tiles(void **state) {
    static const LinearShape shapes[] = {{.tokens = 1, .inputs = 8, .outputs = 8},
                                         {.tokens = 600, .inputs = 200, .outputs = 392},
                                         {.tokens = 270, .inputs = 392, .outputs = 584}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        check_linear_with(shapes[i], BIAS, ACTIVATION_GELU_TANH);
        check_linear_with(shapes[i], NO_BIAS, ACTIVATION_RELU_SQUARED);
    }
}

static void linear_applies_dropout_after_its_activation(void **state) {
    for (Activation activation = ACTIVATION_GELU_TANH; activation < COUNT_OF(ACTIVATIONS); activation++) {
        check_linear_with((LinearShape){.tokens = 3, .inputs = 24, .outputs = 16}, BIAS_AND_DROPOUT, activation);
        check_linear_with((LinearShape){.tokens = 101, .inputs = 263, .outputs = 261}, BIAS_AND_DROPOUT, activation);
    }
}

static void check_gelu_at(double x, Activation activation) {
    if (!begin_case("linear: %s of %g", ACTIVATIONS[activation], x)) return;
    Array in = output_tensor(1);
    Array one = output_tensor(1);
    Array out = output_tensor(1);
    Array d_in = output_tensor(1);
    in.host[0] = x;
    one.host[0] = 1;
    upload(in);
    upload(one);
    const Linear source = {.pre_activation = in.on_device, .activation = activation};
    const Linear op = {.out = out.on_device,
                       .in = in.on_device,
                       .weight = one.on_device,
                       .tokens = 1,
                       .inputs = 1,
                       .outputs = 1,
                       .activation = activation};
    const LinearGrad grad = {
        .d_in = d_in.on_device, .d_weight = random_floats(1, 1).on_device, .d_out = one.on_device, .source = &source};
    provide_workspace(training_extent(1, 1, 1));
    device->ops->linear(device, &op);
    device->ops->linear_backward(device, &op, &grad);
    out.host[0] = reference_activation(in.host[0], activation);
    d_in.host[0] = reference_derivative(in.host[0], activation);
    expect_matches(out, ROUNDED);
    expect_matches(d_in, ROUNDED);
    end_case();
}

static void gelu_holds_from_far_below_zero_to_far_above(void **state) {
    static const double inputs[] = {-6e4, -200, -11, -5, -1e-3, 0, 1e-3, 0.5, 3, 11, 200, 6e4};
    for (int i = 0; i < COUNT_OF(inputs); i++) {
        check_gelu_at(inputs[i], ACTIVATION_GELU_TANH);
        check_gelu_at(inputs[i], ACTIVATION_GELU);
    }
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(linear_matches_plain_and_with_bias_and_gelu),
    cmocka_unit_test(linear_matches_with_activations_across_many_tiles),
    cmocka_unit_test(linear_applies_dropout_after_its_activation),
    cmocka_unit_test(gelu_holds_from_far_below_zero_to_far_above),
};

const TestList LINEAR_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
