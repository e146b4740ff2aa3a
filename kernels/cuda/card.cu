/* Finding the card, and saying plainly why there is none to use. */
#include "kernels/cuda/launch.cuh"

extern "C" {
#include "base/options.h"
}

#include <stdio.h>
#include <string.h>

namespace {

/* Never launched: whether the card can load it tells whether this build has code for the card. */
__global__ void probe() {}

bool explain_absence(cudaError_t status, Error *err) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (status == cudaErrorStubLibrary)
        return fail(err, "the libcuda that was found is the toolkit's stub, not a driver; take its stubs folder out of "
                         "LD_LIBRARY_PATH");
    if (!driver) return fail(err, "no NVIDIA driver is installed");
    if (status == cudaErrorInsufficientDriver) {
        return fail(err,
                    "the NVIDIA driver is too old: it runs CUDA %d.%d, but this build needs %d; update the driver, or "
                    "build with an older toolkit",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    }
    if (status == cudaErrorNoDevice)
        return fail(err, "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    return fail(err, "CUDA cannot start: %s", cudaGetErrorString(status));
}

bool explain_no_code(cudaError_t status, const char *name, int capability, Error *err) {
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
        status == cudaErrorUnsupportedPtxVersion) {
        return fail(err,
                    "this build has no code that runs on the %s; build it with make CUDA_ARCH=%d, and a toolkit that "
                    "knows sm_%d",
                    name, capability, capability);
    }
    return fail(err, "cannot use the %s: %s", name, cudaGetErrorString(status));
}

/* Dense FLOPs per multiprocessor and clock, with float sums, as NVIDIA's data sheets imply. Hopper's sheets assume a
   clock below the highest that the card reports. */
double peak_flops(const cudaDeviceProp &card, int index, Precision precision) {
    static const struct {
        int capability;
        double fp32, half, tensor_clock;
    } RATES[] = {
        {.capability = 70, .fp32 = 128, .half = 1024, .tensor_clock = 1},
        {.capability = 75, .fp32 = 128, .half = 1024, .tensor_clock = 1},
        {.capability = 80, .fp32 = 128, .half = 2048, .tensor_clock = 1},
        {.capability = 86, .fp32 = 256, .half = 1024, .tensor_clock = 1},
        {.capability = 89, .fp32 = 256, .half = 1024, .tensor_clock = 1},
        {.capability = 90, .fp32 = 256, .half = 4096, .tensor_clock = 12.0 / 13},
        {.capability = 100, .fp32 = 256, .half = 8192, .tensor_clock = 1},
        {.capability = 120, .fp32 = 256, .half = 1024, .tensor_clock = 1},
    };
    int kilohertz = 0;
    cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, index);
    for (const auto &rate : RATES) {
        if (rate.capability != 10 * card.major + card.minor) continue;
        const double half = rate.half * rate.tensor_clock / (strstr(card.name, "GeForce") ? 2 : 1);
        const double clocks = 1e3 * kilohertz * card.multiProcessorCount;
        if (precision >= PRECISION_BF16) return clocks * half;
        if (precision == PRECISION_TF32) return clocks * (half / 2);
        return clocks * rate.fp32;
    }
    return 0;
}

/* Memory moves data on both edges of its clock. */
double peak_bandwidth(int index) {
    int kilohertz = 0;
    int bus_bits = 0;
    cudaError_t status = cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index);
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, index);
    if (status != cudaSuccess) {
        forget_last_error();
        return 0;
    }
    return 2e3 * kilohertz * bus_bits / 8;
}

} // namespace

bool card_open(Gpu *gpu, const DeviceRequest *request) {
    const Precision wanted = request->precision;
    Error *err = &gpu->failure;
    int count;
    cudaDeviceProp card;
    cudaFuncAttributes code;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess) return explain_absence(status, err);
    const int index = count > 1 ? request->index : 0; /* A launcher may show each rank only its own. */
    if (index >= count)
        return fail(err, "this machine has more ranks than its %d visible GPUs; start one for each", count);
    status = cudaSetDevice(index);
    if (status == cudaSuccess) status = cudaGetDeviceProperties(&card, index);
    if (status != cudaSuccess) return explain_absence(status, err);
    gpu->capability = 10 * card.major + card.minor;
    gpu->multiprocessors = card.multiProcessorCount;
    gpu->shared_bytes = card.sharedMemPerBlockOptin;
    status = cudaFuncGetAttributes(&code, (const void *)probe);
    if (status != cudaSuccess) return explain_no_code(status, card.name, gpu->capability, err);

    /* A new card may be running PTX that was written for an old one. */
    const bool has_bf16 = code.ptxVersion >= 80;
    gpu->has_tensor_code = has_bf16;
    gpu->has_hopper_code = gpu->capability == 90 && code.ptxVersion == 90 && gpu->shared_bytes >= HOPPER_SHARED_BYTES;
    gpu->precision = wanted;
    if (wanted == PRECISION_AUTO) gpu->precision = has_bf16 ? PRECISION_BF16 : PRECISION_FP32;
    const Label precision = choice_word(TRAINING_PRECISION_CHOICES, gpu->precision);
    gpu->fp8 = wanted == PRECISION_FP8;
    if (gpu->fp8 && code.ptxVersion < 89) {
        return fail(err, "--precision fp8 needs sm_89 or later, but the %s runs this build as sm_%d; use %s", card.name,
                    code.ptxVersion, has_bf16 ? "bf16" : "fp16 or fp32");
    }
    if (gpu->fp8) gpu->precision = PRECISION_BF16;
    if (!has_bf16 && (gpu->precision == PRECISION_BF16 || gpu->precision == PRECISION_TF32)) {
        return fail(err, "--precision %s needs sm_80 or later, but the %s runs this build as sm_%d; use fp16 or fp32",
                    precision.text, card.name, code.ptxVersion);
    }
    gpu->dtype_size = gpu->precision >= PRECISION_BF16 ? 2 : sizeof(float);
    gpu->peak_flops = peak_flops(card, index, gpu->precision);
    gpu->peak_bandwidth = peak_bandwidth(index);
    snprintf(gpu->description, sizeof gpu->description, "%.100s (sm_%d, %.4s)", card.name, gpu->capability,
             precision.text);
    return true;
}
