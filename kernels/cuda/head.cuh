/* What the two ways to the output layer's gradient share. Both take a chunk of tokens at a time. */
#pragma once

#include "kernels/cuda/matmul.h"
#include "kernels/cuda/reduce.cuh"

/* tanh(x * factor), which is 2 sigmoid(2 x factor) - 1. */
INLINE float fast_tanh(float x, float factor) {
    return 2 * fast_reciprocal(1 + fast_exp2(x * (-2 * LOG2_E * factor))) - 1;
}

/* cap tanh(logit / cap). A cap of 0 is none. */
INLINE float soft_cap(float logit, float cap) {
    return cap != 0 ? cap * fast_tanh(logit, fast_reciprocal(cap)) : logit;
}

/* The soft cap's derivative, from its result. */
INLINE float soft_cap_derivative(float capped, float cap) {
    const float inverse_squared = cap != 0 ? fast_reciprocal(cap * cap) : 0;
    return 1 - inverse_squared * capped * capped;
}

/* head_hopper.cu. `op` and `loss` are one chunk's. Where this way does not apply, it returns false, and the work is
   still to do. */
bool hopper_head(Gpu *gpu, const Head &op, const HeadLoss &loss);

/* What it needs of the workspace after a chunk's logits. */
int64_t hopper_head_workspace(const Device *device, int64_t tokens, int64_t width, int64_t padded_vocab);
