/* Matrix products through cuBLASLt, each shape planned once. Everything here is row-major and dense. */
#pragma once

#include "kernels/cuda/gpu.h"

enum Output { REALS, FLOATS, ADDED_TO_FLOATS };

/* out (rows x columns) = left (rows x depth) right (depth x columns). An operand may be stored as its transpose. */
struct Product {
    void *out;
    const void *left, *right;
    int64_t rows, columns, depth;
    bool left_transposed, right_transposed;
    Output output;
    int64_t batch = 1; /* of such products, whose operands each lie end to end */
};

/* The three products of a layer whose weight is (outputs, inputs). */
struct Layer {
    int64_t tokens, inputs, outputs;
};

inline Product forward_product(void *out, const void *in, const void *weight, Layer layer, Output output = REALS) {
    return {out, in, weight, layer.tokens, layer.outputs, layer.inputs, false, true, output};
}

inline Product input_gradient_product(void *d_in, const void *d_out, const void *weight, Layer layer) {
    return {d_in, d_out, weight, layer.tokens, layer.inputs, layer.outputs, false, false, REALS};
}

inline Product weight_gradient_product(float *d_weight, const void *d_out, const void *in, Layer layer) {
    return {d_weight, d_out, in, layer.outputs, layer.inputs, layer.tokens, true, false, ADDED_TO_FLOATS};
}

enum GeluUse { NO_GELU, GELU, GELU_SLOPE };

/* What happens to a product before it is stored. */
struct Epilogue {
    const void *bias; /* or null */
    GeluUse gelu;
    void *before; /* GELU's input: written by GELU unless it is null, and read by GELU_SLOPE */
};

/* Loads the library, which is large, so only once a GPU is known to be there. */
bool matmuls_open(Gpu *gpu);

void matmul(Gpu *gpu, const char *name, const Product &product);

/* Does nothing, and returns false, where the epilogue is not offered. */
bool matmul_fused(Gpu *gpu, const char *name, const Product &product, const Epilogue &epilogue);
