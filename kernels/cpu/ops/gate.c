/* Adds groups of values under gates that each token sets. The gates have few inputs, so only the values take vectors.
 */
#include "kernels/cpu/ops/kernels.h"

#include <math.h>

static float element(const void *array, int64_t at) { return dtype_load(array, at, 1)[0]; }

typedef struct {
    float x_hat[GATE_INPUTS];
    float rstd;
} Inputs;

static Inputs inputs_of(const Gate *op, int64_t token) {
    Inputs inputs = {0};
    float squares = 0;
    for (int64_t i = 0; i < gate_inputs(op->width); i++) {
        inputs.x_hat[i] = element(op->in, token * op->width + i);
        squares += inputs.x_hat[i] * inputs.x_hat[i];
    }
    inputs.rstd = 1 / sqrtf(squares / (float)gate_inputs(op->width) + GATE_EPSILON);
    for (int64_t i = 0; i < GATE_INPUTS; i++) inputs.x_hat[i] *= inputs.rstd;
    return inputs;
}

static float gate_of(const Gate *op, const Inputs *inputs, int64_t token, int64_t group) {
    const int64_t position = op->positions ? op->positions[token] : token % op->length;
    if (op->shuts_at_start && position == 0) return 0;
    const int64_t count = gate_inputs(op->width);
    float logit = 0;
    for (int64_t i = 0; i < count; i++) logit += element(op->weight, group * count + i) * inputs->x_hat[i];
    return 2 / (1 + expf(-logit));
}

static void add_tokens(const void *context, int64_t begin, int64_t end) {
    const Gate *op = context;
    for (int64_t t = begin; t < end; t++) {
        const Inputs inputs = inputs_of(op, t);
        for (int64_t group = 0; group < op->groups; group++) {
            const float gate = gate_of(op, &inputs, t, group);
            for (int64_t i = group * op->size, left = op->size; left > 0; i += LANES, left -= LANES) {
                const Vec x = dtype_load(op->from.data, t * op->from.stride + i, left);
                dtype_add_to(op->to.data, t * op->to.stride + i, x * gate, left);
            }
        }
    }
}

void cpu_gate(Device *device, const Gate *op) {
    cpu_run_ranges(device, op->rows * op->length, ROW_GROUP, add_tokens, op);
}

typedef struct {
    const Gate *op;
    const GateGrad *grad;
} Backward;

/* Writes a group's d_from, and returns the gradient of its gate's logit. */
static float group_gradient(const Gate *op, const GateGrad *grad, int64_t token, int64_t group, float gate) {
    Vec d_gate = {0};
    for (int64_t i = group * op->size, left = op->size; left > 0; i += LANES, left -= LANES) {
        const Vec d = dtype_load(grad->d_to, token * op->to.stride + i, left);
        d_gate += d * dtype_load(op->from.data, token * op->from.stride + i, left);
        dtype_store(grad->d_from, token * op->from.stride + i, d * gate, left);
    }
    return vec_sum(d_gate) * gate * (1 - gate / 2);
}

static void token_gradients(const void *context, int64_t begin, int64_t end) {
    const Gate *op = ((const Backward *)context)->op;
    const GateGrad *grad = ((const Backward *)context)->grad;
    const int64_t count = gate_inputs(op->width);
    for (int64_t t = begin; t < end; t++) {
        const Inputs inputs = inputs_of(op, t);
        float d_x_hat[GATE_INPUTS] = {0};
        for (int64_t group = 0; group < op->groups; group++) {
            const float d_logit = group_gradient(op, grad, t, group, gate_of(op, &inputs, t, group));
            grad->scratch[t * op->groups + group] = d_logit * inputs.rstd;
            for (int64_t i = 0; i < count; i++) d_x_hat[i] += d_logit * element(op->weight, group * count + i);
        }
        float projection = 0;
        for (int64_t i = 0; i < count; i++) projection += d_x_hat[i] * inputs.x_hat[i] / (float)count;
        for (int64_t i = 0; i < count; i++) {
            const Vec d_in = {(d_x_hat[i] - inputs.x_hat[i] * projection) * inputs.rstd};
            dtype_add_to(grad->d_in, t * op->width + i, d_in, 1);
        }
    }
}

/* The scratch holds each logit's gradient times its token's rstd. */
static void weight_gradients(const void *context, int64_t begin, int64_t end) {
    const Gate *op = ((const Backward *)context)->op;
    const GateGrad *grad = ((const Backward *)context)->grad;
    const int64_t count = gate_inputs(op->width);
    for (int64_t group = begin; group < end; group++) {
        for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
            Vec sum = {0};
            for (int64_t t = 0; t < op->rows * op->length; t++)
                sum += dtype_load(op->in, t * op->width + i, left) * grad->scratch[t * op->groups + group];
            vec_add_to_some(grad->d_weight + group * count + i, sum, left);
        }
    }
}

void cpu_gate_backward(Device *device, const Gate *op, const GateGrad *grad) {
    const Backward backward = {.op = op, .grad = grad};
    cpu_run_ranges(device, op->rows * op->length, ROW_GROUP, token_gradients, &backward);
    cpu_run_ranges(device, op->groups, 1, weight_gradients, &backward);
}
