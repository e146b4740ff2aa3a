/* For tests that are linked with the simulator and the back end. */
#pragma once

#include "kernels/cuda/gpu.h"
#include "tests/sim/sim.h"

#include <vector>

extern "C" {
#include "tests/check.h"

extern const DeviceModule lmpipe_device_module;
}

inline Gpu *gpu;

inline int open_gpu(void **) {
    Error err;
    const DeviceRequest request = {0, PRECISION_BF16, print_error};
    sim::fault_code = cudaSuccess;
    sim::last_blocks_only = 0;
    gpu = gpu_of(lmpipe_device_module.open(&request, &err));
    return gpu ? 0 : -1;
}

inline int close_gpu(void **) { return gpu->ops->close(gpu), 0; }

#define gpu_test(test) cmocka_unit_test_setup_teardown(test, open_gpu, close_gpu)

/* Zeroed, and never released. */
template <typename T> T *reserve(int64_t count) {
    Error err;
    void *memory = gpu_reserve(gpu, count * sizeof(T), &err);
    assert_ok(memory, err);
    return static_cast<T *>(memory);
}

template <typename T> std::vector<T> fetch(const T *from, int64_t count) {
    Error err;
    std::vector<T> values(count);
    gpu_download(gpu, values.data(), from, count * sizeof(T));
    assert_ok(gpu_wait(gpu, &err), err);
    return values;
}
