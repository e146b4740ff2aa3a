/* Gated sums against their definition. The gradients of `in` and the weights are finite differences of that. */
#include "tests/ops/harness.h"

#include <math.h>

typedef struct {
    int64_t rows, length, width, groups, size;
    bool shuts_at_start;
    int64_t document; /* the length of each, or 0 for whole rows */
} GateCase;

enum { MOST_TOKENS = 100 };

static int32_t position_of(GateCase shape, int64_t token) {
    const int64_t place = token % shape.length;
    return (int32_t)(shape.document ? place % shape.document : place);
}

static double gate_of(GateCase shape, Array in, Array weight, int64_t token, int64_t group) {
    if (shape.shuts_at_start && position_of(shape, token) == 0) return 0;
    const int64_t count = gate_inputs(shape.width);
    const double *x = in.host + token * shape.width;
    double squares = 0;
    double dot = 0;
    for (int64_t i = 0; i < count; i++) {
        squares += x[i] * x[i];
        dot += x[i] * weight.host[group * count + i];
    }
    return 2 / (1 + exp(-dot / sqrt(squares / (double)count + GATE_EPSILON)));
}

/* The derivative of a gate by one of the values that it is made from. */
static double derivative_by(double *value, GateCase shape, Array in, Array weight, int64_t token, int64_t group) {
    const double step = 1e-6;
    const double kept = *value;
    *value = kept + step;
    const double above = gate_of(shape, in, weight, token, group);
    *value = kept - step;
    const double below = gate_of(shape, in, weight, token, group);
    *value = kept;
    return (above - below) / (2 * step);
}

/* The groups of `to` come after as many other columns, and d_from takes the place of `from`. */
static void check_gate(GateCase shape) {
    if (!begin_case("gate: %ld x %ld, width %ld, %ld groups of %ld, documents of %ld", shape.rows, shape.length,
                    shape.width, shape.groups, shape.size, shape.document))
        return;
    const int64_t tokens = shape.rows * shape.length;
    const int64_t values = shape.groups * shape.size;
    const int64_t count = gate_inputs(shape.width);
    int32_t positions[MOST_TOKENS];
    for (int64_t t = 0; t < tokens; t++) positions[t] = position_of(shape, t);
    Array to = random_tensor(tokens * 2 * values, 1);
    Array from = random_tensor(tokens * values, 1);
    Array in = random_tensor(tokens * shape.width, 3);
    Array weight = random_tensor(shape.groups * count, 0.4);
    Array d_to = random_tensor(to.count, 1);
    Array d_in = random_tensor(in.count, 0.1);
    Array d_weight = random_floats(weight.count, 1);
    const Gate op = {.to = {.data = element_of(to, values), .stride = 2 * values},
                     .from = {.data = from.on_device, .stride = values},
                     .in = in.on_device,
                     .weight = weight.on_device,
                     .rows = shape.rows,
                     .length = shape.length,
                     .width = shape.width,
                     .groups = shape.groups,
                     .size = shape.size,
                     .shuts_at_start = shape.shuts_at_start,
                     .positions = shape.document ? copy_to_device(positions, sizeof positions) : NULL};
    const GateGrad grad = {.d_from = from.on_device,
                           .d_in = d_in.on_device,
                           .d_weight = d_weight.on_device,
                           .d_to = element_of(d_to, values),
                           .scratch = output_floats(tokens * shape.groups).on_device};
    provide_workspace((Extent){.tokens = tokens,
                               .length = shape.length,
                               .width = shape.width,
                               .heads = shape.groups,
                               .kv_heads = shape.groups,
                               .mlp_width = 1,
                               .vocab = 1,
                               .backward = true});
    device->ops->gate(device, &op);
    device->ops->gate_backward(device, &op, &grad);

    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t group = 0; group < shape.groups; group++) {
            const double gate = gate_of(shape, in, weight, t, group);
            double d_gate = 0;
            for (int64_t i = t * values + group * shape.size, left = shape.size; left > 0; i++, left--) {
                const int64_t at = i + (t + 1) * values;
                to.host[at] += gate * from.host[i];
                d_gate += d_to.host[at] * from.host[i];
                from.host[i] = gate * d_to.host[at];
            }
            for (int64_t i = 0; i < count; i++) {
                const int64_t x = t * shape.width + i;
                const int64_t w = group * count + i;
                d_in.host[x] += d_gate * derivative_by(&in.host[x], shape, in, weight, t, group);
                d_weight.host[w] += d_gate * derivative_by(&weight.host[w], shape, in, weight, t, group);
            }
        }
    }
    expect_matches(to, EXACT);
    expect_matches(from, EXACT);
    expect_matches(d_in, EXACT);
    expect_matches(d_weight, EXACT);
    end_case();
}

static void gates_scale_each_group_forward_and_backward(void **state) {
    check_gate((GateCase){.rows = 1, .length = 1, .width = 2, .groups = 1, .size = 1});
    check_gate((GateCase){.rows = 2, .length = 35, .width = 11, .groups = 3, .size = 37});
    check_gate((GateCase){.rows = 3, .length = 7, .width = 40, .groups = 2, .size = 264});
}

static void gates_can_shut_where_a_row_or_a_document_starts(void **state) {
    check_gate((GateCase){.rows = 3, .length = 7, .width = 24, .groups = 1, .size = 24, .shuts_at_start = true});
    check_gate((GateCase){
        .rows = 2, .length = 7, .width = 24, .groups = 1, .size = 24, .shuts_at_start = true, .document = 3});
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(gates_scale_each_group_forward_and_backward),
    cmocka_unit_test(gates_can_shut_where_a_row_or_a_document_starts),
};

const TestList GATE_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
