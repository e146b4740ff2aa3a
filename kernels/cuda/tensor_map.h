/* Tensor maps, which tell Hopper's TMA how to copy a box of a matrix to shared memory. */
#pragma once

#include "kernels/cuda/gpu.h"

#include <cuda.h>

/* A box's rows are 128 bytes of bf16, which is what one swizzle spans. */
constexpr int BOX_COLUMNS = 64;

/* A row-major matrix of bf16. `data` and the stride are multiples of 16 bytes. */
struct MappedMatrix {
    const void *data;
    int64_t rows, columns;
    int64_t stride; /* in elements */
    int box_rows;
};

CUtensorMap tensor_map(Gpu *gpu, const MappedMatrix &matrix);
