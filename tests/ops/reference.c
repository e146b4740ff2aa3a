#include "tests/ops/reference.h"

#include <complex.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
    double mean, deviation;
} Moments;

static Moments moments_of(const double *x, NormShape shape) {
    double sum = 0;
    double squares = 0;
    for (int64_t i = 0; i < shape.width; i++) sum += x[i];
    const double mean = shape.rms ? 0 : sum / (double)shape.width;
    for (int64_t i = 0; i < shape.width; i++) squares += (x[i] - mean) * (x[i] - mean);
    return (Moments){.mean = mean, .deviation = sqrt(squares / (double)shape.width + shape.epsilon)};
}

static double normalised(double x, Moments moments) { return (x - moments.mean) / moments.deviation; }

void reference_norm(double *out, const double *x, const double *weight, const double *bias, NormShape shape) {
    for (int64_t row = 0; row < shape.tokens * shape.width; row += shape.width) {
        const Moments moments = moments_of(x + row, shape);
        for (int64_t i = 0; i < shape.width; i++)
            out[row + i] += normalised(x[row + i], moments) * weight[i] + (shape.rms ? 0 : bias[i]);
    }
}

/* This goes through the whole Jacobian, not the two sums that a kernel reduces it to. */
void reference_norm_backward(double *d_x, double *d_weight, double *d_bias, const double *d_out, const double *x,
                             const double *weight, NormShape shape) {
    for (int64_t row = 0; row < shape.tokens * shape.width; row += shape.width) {
        const Moments moments = moments_of(x + row, shape);
        for (int64_t i = 0; i < shape.width; i++) {
            const double x_hat = normalised(x[row + i], moments);
            d_weight[i] += d_out[row + i] * x_hat;
            if (!shape.rms) d_bias[i] += d_out[row + i];
            for (int64_t j = 0; j < shape.width; j++) {
                const double through_moments =
                    (!shape.rms + x_hat * normalised(x[row + j], moments)) / (double)shape.width;
                const double derivative = ((i == j) - through_moments) / moments.deviation;
                d_x[row + j] += d_out[row + i] * weight[i] * derivative;
            }
        }
    }
}

double reference_activation(double x, Activation activation) {
    switch (activation) {
    case ACTIVATION_GELU_TANH: return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case ACTIVATION_GELU: return x * (1 + erf(x / sqrt(2))) / 2;
    case ACTIVATION_RELU_SQUARED: return x > 0 ? x * x : 0;
    default: return x;
    }
}

double reference_derivative(double x, Activation activation) {
    return (reference_activation(x + 1e-5, activation) - reference_activation(x - 1e-5, activation)) / 2e-5;
}

static double silu(double x) { return x / (1 + exp(-x)); }

double reference_mask(Dropout dropout, int64_t index, int64_t width) {
    return dropout_factor(dropout_stream(dropout, index / width), (uint32_t)(index % width));
}

void reference_swiglu(double *out, double *d_in, const double *d_out, const double *in, int64_t tokens, int64_t width,
                      Dropout dropout) {
    for (int64_t i = 0; i < tokens * width; i++) {
        const int64_t value = i / width * width + i;
        const int64_t gate = value + width;
        const double mask = reference_mask(dropout, i, width);
        const double derivative = (silu(in[gate] + 1e-5) - silu(in[gate] - 1e-5)) / 2e-5;
        out[i] = mask * in[value] * silu(in[gate]);
        d_in[value] = mask * d_out[i] * silu(in[gate]);
        d_in[gate] = mask * d_out[i] * in[value] * derivative;
    }
}

/* The formats are those of the Open Compute Project's specification. */
void reference_fp8(double *values, int64_t count, Fp8Format format) {
    const double largest_number = format == FP8_E4M3 ? 1.75 * 0x1p8 : 1.75 * 0x1p15;
    const int fraction_bits = format == FP8_E4M3 ? 3 : 2;
    const int least_exponent = format == FP8_E4M3 ? -6 : -14;
    double scale = 0x1p-100;
    for (int64_t i = 0; i < count; i++) {
        while (fabs(values[i]) / scale >= largest_number) scale *= 2;
    }
    for (int64_t i = 0; i < count; i++) {
        if (values[i] == 0) continue;
        const double last_place = scale * exp2(fmax(least_exponent, logb(values[i] / scale)) - fraction_bits);
        values[i] = rint(values[i] / last_place) * last_place;
    }
}

double reference_clamp(double x, double limit) { return limit != 0 ? fmax(-limit, fmin(limit, x)) : x; }

void reference_rope(double *vector, const double *cos_sin, int64_t size, RopeDirection direction) {
    for (int64_t i = 0; i < size / 2; i++) {
        const int64_t j = i + size / 2;
        const double complex rotation = cos_sin[i] + I * cos_sin[j];
        const double complex rotated =
            (vector[i] + I * vector[j]) * (direction == ROPE_BACKWARD ? conj(rotation) : rotation);
        vector[i] = creal(rotated);
        vector[j] = cimag(rotated);
    }
}

void reference_linear(double *out, const double *in, const double *weight, const double *bias, LinearShape shape) {
    for (int64_t t = 0; t < shape.tokens; t++) {
        for (int64_t o = 0; o < shape.outputs; o++) {
            double sum = bias ? bias[o] : 0;
            for (int64_t i = 0; i < shape.inputs; i++) sum += in[t * shape.inputs + i] * weight[o * shape.inputs + i];
            out[t * shape.outputs + o] += sum;
        }
    }
}

void reference_linear_backward(double *d_in, double *d_weight, double *d_bias, const double *d_out, const double *in,
                               const double *weight, LinearShape shape) {
    for (int64_t t = 0; t < shape.tokens; t++) {
        for (int64_t o = 0; o < shape.outputs; o++) {
            double d = d_out[t * shape.outputs + o];
            if (d_bias) d_bias[o] += d;
            for (int64_t i = 0; i < shape.inputs; i++) {
                d_in[t * shape.inputs + i] += d * weight[o * shape.inputs + i];
                d_weight[o * shape.inputs + i] += d * in[t * shape.inputs + i];
            }
        }
    }
}

/* Turns scores into probabilities, and returns the log of the sum of their exponentials. */
static double softmax(double *scores, int64_t count) {
    double max = -INFINITY;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) max = fmax(max, scores[i]);
    for (int64_t i = 0; i < count; i++) sum += exp(scores[i] - max);
    for (int64_t i = 0; i < count; i++) scores[i] = exp(scores[i] - max) / sum;
    return max + log(sum);
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

/* y += factor * x */
static void add_scaled(double *y, double factor, const double *x, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] += factor * x[i];
}

/* Where the vector that a query head uses starts, in a qkv. */
typedef enum { QUERY, KEY, VALUE } QkvPart;
static int64_t qkv_offset(AttentionShape shape, int64_t token, QkvPart part, int64_t head) {
    const int64_t kv_head = head * shape.kv_heads / shape.heads;
    const int64_t places[] = {
        [QUERY] = head, [KEY] = shape.heads + kv_head, [VALUE] = shape.heads + shape.kv_heads + kv_head};
    return (token * (shape.heads + 2 * shape.kv_heads) + places[part]) * shape.head_size;
}

/* The key is no later than the query, in the same row. */
static bool sees(AttentionShape shape, int64_t query, int64_t key) {
    if (shape.window && query - key >= shape.window) return false;
    return !shape.documents || shape.documents[query] == shape.documents[key];
}

void reference_attention(double *out, double *logsumexp, double *d_qkv, const double *d_out, const double *qkv,
                         AttentionShape shape) {
    const int64_t size = shape.head_size;
    double *p = calloc(3 * (size_t)shape.length, sizeof *p); /* one query's probabilities */
    double *kept = p + shape.length;                         /* what dropout multiplies them by */
    double *d_p = kept + shape.length;
    for (int64_t query = 0; query < shape.rows * shape.heads * shape.length; query++) {
        const int64_t t = query % shape.length;
        const int64_t head = query / shape.length % shape.heads;
        const int64_t row_start = query / shape.length / shape.heads * shape.length;
        const int64_t q = qkv_offset(shape, row_start + t, QUERY, head);
        const int64_t o = ((row_start + t) * shape.heads + head) * size;
        const DropoutStream stream = dropout_stream(shape.dropout, query / shape.length);

        for (int64_t s = 0; s <= t; s++) {
            p[s] = shape.scale * dot(qkv + q, qkv + qkv_offset(shape, row_start + s, KEY, head), size);
            if (!sees(shape, row_start + t, row_start + s)) p[s] = -INFINITY;
        }
        logsumexp[query] += softmax(p, t + 1);
        for (int64_t s = 0; s <= t; s++) {
            kept[s] = dropout_factor(stream, (uint32_t)(t * shape.length + s));
            add_scaled(out + o, p[s] * kept[s], qkv + qkv_offset(shape, row_start + s, VALUE, head), size);
        }
        if (!d_out) continue;

        for (int64_t s = 0; s <= t; s++)
            d_p[s] = kept[s] * dot(d_out + o, qkv + qkv_offset(shape, row_start + s, VALUE, head), size);
        const double mean_d_p = dot(p, d_p, t + 1);
        for (int64_t s = 0; s <= t; s++) {
            const int64_t k = qkv_offset(shape, row_start + s, KEY, head);
            const int64_t v = qkv_offset(shape, row_start + s, VALUE, head);
            const double d_dot = shape.scale * p[s] * (d_p[s] - mean_d_p);
            add_scaled(d_qkv + q, d_dot, qkv + k, size);
            add_scaled(d_qkv + k, d_dot, qkv + q, size);
            add_scaled(d_qkv + v, p[s] * kept[s], d_out + o, size);
        }
    }
    free(p);
}

double reference_cross_entropy(double *logits, int64_t vocab, int32_t target, double weight) {
    double target_logit = logits[target];
    double loss = softmax(logits, vocab) - target_logit;
    for (int64_t id = 0; id < vocab; id++) logits[id] = weight * (logits[id] - (id == target));
    return loss;
}

void reference_adamw(double *weight, double *m, double *v, double gradient, AdamRules rules) {
    *m = rules.beta1 * *m + (1 - rules.beta1) * gradient;
    *v = rules.beta2 * *v + (1 - rules.beta2) * gradient * gradient;
    double m_hat = *m / (1 - pow(rules.beta1, (double)rules.update));
    double v_hat = *v / (1 - pow(rules.beta2, (double)rules.update));
    const double weight_decay = rules.cautious && m_hat * *weight <= 0 ? 0 : rules.weight_decay;
    *weight -= rules.lr * (m_hat / (sqrt(v_hat) + rules.epsilon) + weight_decay * *weight);
}

/* out += square x, where `square` is (rows, rows), and the others are (rows, columns). */
static void multiply_from_the_left(double *out, const double *square, const double *x, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < rows; j++)
            add_scaled(out + i * columns, square[i * rows + j], x + j * columns, columns);
    }
}

/* X = (a + b A + c A^2) X, with A = X X^T. A kernel may instead multiply a tall X from the right. */
static void quintic_step(double *x, int64_t rows, int64_t columns, const double abc[3]) {
    const int64_t count = rows * columns;
    double *a = calloc((size_t)(rows * rows + 2 * count), sizeof *a);
    double *a_x = a + rows * rows;
    double *a_a_x = a_x + count;
    reference_linear(a, x, x, NULL, (LinearShape){.tokens = rows, .inputs = columns, .outputs = rows});
    multiply_from_the_left(a_x, a, x, rows, columns);
    multiply_from_the_left(a_a_x, a, a_x, rows, columns);
    for (int64_t i = 0; i < count; i++) x[i] = abc[0] * x[i] + abc[1] * a_x[i] + abc[2] * a_a_x[i];
    free(a);
}

/* A neuron is a row, or in a wide matrix a column. */
static void normalise_neurons(double *x, double *second_moment, MuonRules rules) {
    const int64_t count = rules.rows * rules.columns;
    const bool wide = rules.rows < rules.columns;
    const int64_t neurons = wide ? rules.columns : rules.rows;
    double norm_before = 0;
    double norm_after = 0;
    for (int64_t i = 0; i < neurons; i++) second_moment[i] *= rules.normuon_beta;
    for (int64_t i = 0; i < count; i++) {
        const int64_t neuron = wide ? i % rules.columns : i / rules.columns;
        second_moment[neuron] += (1 - rules.normuon_beta) * x[i] * x[i] * (double)neurons / (double)count;
        norm_before = hypot(norm_before, x[i]);
    }
    for (int64_t i = 0; i < count; i++) {
        x[i] /= sqrt(fmax(second_moment[wide ? i % rules.columns : i / rules.columns], 1e-10));
        norm_after = hypot(norm_after, x[i]);
    }
    for (int64_t i = 0; i < count; i++) x[i] *= norm_before / fmax(norm_after, 1e-10);
}

void reference_muon(double *weight, double *momentum, double *second_moment, double *gradient, MuonRules rules) {
    static const double NEWTON_SCHULZ[3] = {3.4445, -4.7750, 2.0315};
    static const double POLAR_EXPRESS[5][3] = {{8.156554525, -22.483292926, 15.878769915},
                                               {4.042929935, -2.808917466, 0.500017845},
                                               {3.891667802, -2.772484153, 0.506064818},
                                               {3.285753658, -2.368129493, 0.464490242},
                                               {2.346541326, -1.709782838, 0.423235512}};
    const int64_t count = rules.rows * rules.columns;
    const double beta = rules.momentum;
    double *x = gradient;
    double norm = 0;
    for (int64_t i = 0; i < count; i++) {
        momentum[i] = beta * momentum[i] + (1 - beta) * gradient[i];
        x[i] = beta * momentum[i] + (1 - beta) * gradient[i];
        norm = hypot(norm, x[i]);
    }
    for (int64_t i = 0; i < count; i++) x[i] /= rules.polar_express ? 1.02 * norm + 1e-6 : norm + 1e-7;
    for (int step = 0; step < 5; step++)
        quintic_step(x, rules.rows, rules.columns, rules.polar_express ? POLAR_EXPRESS[step] : NEWTON_SCHULZ);
    if (rules.normuon) normalise_neurons(x, second_moment, rules);

    const double scale = sqrt(fmax(1, (double)rules.rows / (double)rules.columns));
    for (int64_t i = 0; i < count; i++) {
        const double weight_decay = rules.cautious && x[i] * weight[i] < 0 ? 0 : rules.weight_decay;
        weight[i] -= rules.lr * (weight_decay * weight[i] + scale * x[i]);
    }
}
