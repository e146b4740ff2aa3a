/* GEMMs through cuBLASLt, each shape planned once. Every matrix here is row-major and dense. */
#pragma once

#include "kernels/cuda/gpu.h"

/* These numbers are part of the tuned choices that checkpoints carry. */
enum GemmOutput { STORE_DTYPE = 0, STORE_FLOATS = 1, ADD_TO_FLOATS = 2 };

/* For operands in FP8: where their scales are on the device. The right one is always E4M3, and is stored transposed. */
struct Fp8Inputs {
    const float *left_scale = nullptr, *right_scale = nullptr;
    Fp8Format left_format = FP8_E4M3;
    bool fast_accumulation = false;
};

/* out (m x n) = left (m x k) right (k x n). An operand may be stored as its transpose. */
struct Gemm {
    void *out;
    const void *left, *right;
    int64_t m, n, k;
    bool left_transposed = false, right_transposed = false;
    GemmOutput output = STORE_DTYPE;
    int64_t batch = 1;  /* of such GEMMs, whose operands each lie end to end */
    Fp8Inputs fp8 = {}; /* Without scales, the operands are in the dtype. */
};

/* A linear layer whose weight is (outputs, inputs). Its three GEMMs follow. */
struct LayerShape {
    int64_t tokens, inputs, outputs;
};

/* out = in weight^T */
inline Gemm forward_gemm(void *out, const void *in, const void *weight, LayerShape layer,
                         GemmOutput output = STORE_DTYPE) {
    return {.out = out,
            .left = in,
            .right = weight,
            .m = layer.tokens,
            .n = layer.outputs,
            .k = layer.inputs,
            .right_transposed = true,
            .output = output};
}

/* d_in = d_out weight */
inline Gemm input_gradient_gemm(void *d_in, const void *d_out, const void *weight, LayerShape layer) {
    return {.out = d_in, .left = d_out, .right = weight, .m = layer.tokens, .n = layer.inputs, .k = layer.outputs};
}

/* d_weight += d_out^T in */
inline Gemm weight_gradient_gemm(float *d_weight, const void *d_out, const void *in, LayerShape layer) {
    return {.out = d_weight,
            .left = d_out,
            .right = in,
            .m = layer.outputs,
            .n = layer.inputs,
            .k = layer.tokens,
            .left_transposed = true,
            .output = ADD_TO_FLOATS};
}

enum GeluUse { NO_GELU, GELU, GELU_DERIVATIVE };

/* What happens to a GEMM's result before it is stored. */
struct Epilogue {
    const void *bias; /* or null */
    GeluUse gelu;
    void *pre_activation; /* GELU writes its input here, unless this is null, and GELU_DERIVATIVE reads it */
    float *bias_gradient; /* (m), or null: gets the sum of `left` over k. It goes with no other field. */
};

/* Loads the library. That is large, so this waits until a GPU is known to be there. */
bool matmuls_open(Gpu *gpu);

void matmul(Gpu *gpu, const char *name, const Gemm &gemm);

/* Does nothing, and returns false, where the epilogue is not offered. */
bool matmul_fused(Gpu *gpu, const char *name, const Gemm &gemm, const Epilogue &epilogue);

/* linear_hopper.cu: a layer's forward GEMM with its bias and activation, and the next layer's input_gradient_gemm with
   that activation's derivative. Each does nothing, and returns false, where it does not apply. */
bool hopper_linear(Gpu *gpu, const Gemm &gemm, const Linear &op);
bool hopper_input_gradient(Gpu *gpu, const Gemm &gemm, const Linear &source);
