/* Each operation of kernels/ops.h as its definition reads, in double precision, with nothing fused or tiled.
   Every output is added to, and starts as the caller made it. */
#pragma once

#include "kernels/ops.h"

#include <stdbool.h>

typedef struct {
    int64_t tokens, width;
    double epsilon;
    bool rms;
} NormShape;

void reference_norm(double *out, const double *x, const double *weight, const double *bias, NormShape shape);
void reference_norm_backward(double *d_x, double *d_weight, double *d_bias, const double *d_out, const double *x,
                             const double *weight, NormShape shape);

double reference_activation(double x, Activation activation);
double reference_derivative(double x, Activation activation);

/* Dropout's factor on one element of an array of (tokens, width). */
double reference_mask(Dropout dropout, int64_t index, int64_t width);

/* Both passes. These two outputs are overwritten. */
void reference_swiglu(double *out, double *d_in, const double *d_out, const double *in, int64_t tokens, int64_t width,
                      Dropout dropout);

/* Rounds a tensor in place to the real values of an FP8 operand. */
void reference_fp8(double *values, int64_t count, Fp8Format format);

/* The nearest value to x that is within `limit` of zero. A limit of 0 is none. */
double reference_clamp(double x, double limit);

typedef enum { ROPE_FORWARD, ROPE_BACKWARD } RopeDirection;

/* Rotates one query or key in place. `cos_sin` holds the cosines, then the sines. */
void reference_rope(double *vector, const double *cos_sin, int64_t size, RopeDirection direction);

typedef struct {
    int64_t tokens, inputs, outputs;
} LinearShape;

/* `bias` and `d_bias` may be NULL. */
void reference_linear(double *out, const double *in, const double *weight, const double *bias, LinearShape shape);
void reference_linear_backward(double *d_in, double *d_weight, double *d_bias, const double *d_out, const double *in,
                               const double *weight, LinearShape shape);

typedef struct {
    int64_t rows, length, heads, head_size;
    int64_t kv_heads, window;
    const int32_t *documents; /* (rows, length): a number that only the tokens of one document share; or NULL */
    double scale;
    Dropout dropout;
} AttentionShape;

/* `qkv` is (tokens, heads + 2 kv_heads, head_size). With `d_out`, this gives `d_qkv` too. */
void reference_attention(double *out, double *logsumexp, double *d_qkv, const double *d_out, const double *qkv,
                         AttentionShape shape);

/* Replaces one token's logits by the gradient of weight * loss, and returns the loss. */
double reference_cross_entropy(double *logits, int64_t vocab, int32_t target, double weight);

typedef struct {
    double lr, beta1, beta2, epsilon, weight_decay;
    int64_t update;
    bool cautious;
} AdamRules;

/* Updates one weight and its moments in place. */
void reference_adamw(double *weight, double *m, double *v, double gradient, AdamRules rules);

typedef struct {
    int64_t rows, columns;
    double lr, momentum, weight_decay, normuon_beta;
    bool polar_express, normuon, cautious;
} MuonRules;

/* The same for one matrix. It spoils `gradient`. Only NorMuon uses `second_moment`. */
void reference_muon(double *weight, double *momentum, double *second_moment, double *gradient, MuonRules rules);
