/* The activations of linear layers, and their derivatives. */
#pragma once

#include "kernels/cuda/dtype.cuh"

/* activation(x) / x */
INLINE float activation_gate(float x, Activation activation) {
    if (activation == ACTIVATION_RELU_SQUARED) return x < 0 ? 0 : x;
    if (activation == ACTIVATION_GELU) return (1 + erff(x * (float)M_SQRT1_2)) / 2;
    return fast_reciprocal(1 + fast_exp2(x * (-LOG2_E * GELU_LINEAR - LOG2_E * GELU_CUBIC * (x * x))));
}

/* GELU_LINEAR / 4 is 1 / sqrt(2 pi), the factor of the normal density. */
INLINE float activation_derivative(float x, Activation activation) {
    const float gate = activation_gate(x, activation);
    if (activation == ACTIVATION_RELU_SQUARED) return 2 * gate;
    if (activation == ACTIVATION_GELU) return gate + x * fast_exp(x * x / -2) * (GELU_LINEAR / 4);
    return gate + (gate - gate * gate) * (x * (GELU_LINEAR + 3 * GELU_CUBIC * (x * x)));
}
