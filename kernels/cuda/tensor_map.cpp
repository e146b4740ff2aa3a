#include "kernels/cuda/tensor_map.h"

#include <dlfcn.h>
#include <string>

namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

/* The runtime has loaded the driver by now. Linking with it would keep the module from loading where there is none. */
Encode find_encoder() {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    return driver ? reinterpret_cast<Encode>(dlsym(driver, "cuTensorMapEncodeTiled")) : nullptr;
}

} // namespace

CUtensorMap tensor_map(Gpu *gpu, const MappedMatrix &matrix) {
    static const Encode encode = find_encoder();
    const cuuint64_t sizes[] = {(cuuint64_t)matrix.columns, (cuuint64_t)matrix.rows};
    const cuuint64_t stride_bytes = matrix.stride * sizeof(uint16_t);
    const cuuint32_t box[] = {BOX_COLUMNS, (cuuint32_t)matrix.box_rows};
    const cuuint32_t steps[] = {1, 1};
    CUtensorMap map = {};
    CUresult status = CUDA_ERROR_NOT_FOUND;
    if (encode) {
        status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void *>(matrix.data), sizes,
                        &stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    }
    if (status == CUDA_SUCCESS) return map;
    const std::string cause = "the driver's error " + std::to_string(status) + ", for " + std::to_string(matrix.rows) +
                              " rows of " + std::to_string(matrix.columns) + " with a stride of " +
                              std::to_string(matrix.stride);
    gpu_fail(gpu, "cuTensorMapEncodeTiled", cause.c_str());
    return map;
}
