/* The self-test's experiments. Each makes the same calls whether its fast path is on or off. */
#pragma once

#include "kernels/cuda/gpu.h"

extern "C" {
#include "base/random.h"
}

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <string>
#include <vector>

struct Output {
    std::string name;
    void *array;
    int64_t count;
    std::vector<float> values; /* once they are fetched */
};

/* One run of a fast path or of its simple twin. It makes the same inputs each time, and gathers the outputs. */
class Experiment {
  public:
    Gpu *const gpu;
    std::string shape; /* of the operation whose outputs follow, for a warning */

    Experiment(Gpu *on, char *memory) : gpu(on), free(memory) {}

    void *scratch(int64_t count) {
        void *array = free;
        free += round_up(count * (int64_t)sizeof(float), DEVICE_ALIGNMENT);
        gpu_zero(gpu, array, count * sizeof(float));
        return array;
    }

    float *floats(int64_t count) { return static_cast<float *>(scratch(count)); }

    void *input(int64_t count, double deviation) {
        std::vector<float> values(count);
        random_normals(key++, deviation, values.data(), count);
        float *unrounded = floats(count);
        void *tensor = scratch(count);
        gpu_upload(gpu, unrounded, values.data(), count * sizeof(float));
        gpu_to_dtype(gpu, tensor, unrounded, count);
        return tensor;
    }

    template <typename Value> const Value *copy(const Value &value) {
        void *array = scratch(sizeof value);
        gpu_upload(gpu, array, &value, sizeof value);
        return static_cast<Value *>(array);
    }

    void *output(const char *name, int64_t count) {
        outputs.push_back({.name = std::string(name) + " (" + shape + ")", .array = scratch(count), .count = count});
        return outputs.back().array;
    }

    /* An input that is changed in place. */
    void *in_and_out(const char *name, int64_t count) {
        void *array = input(count, 1);
        outputs.push_back({.name = std::string(name) + " (" + shape + ")", .array = array, .count = count});
        return array;
    }

    /* Adds a float array to the outputs, as it is now. */
    void output_floats(const char *name, const float *array, int64_t count) {
        gpu_to_dtype(gpu, output(name, count), array, count);
    }

    std::vector<Output> fetch_outputs() {
        Error kept_by_the_device;
        for (Output &output : outputs) {
            std::vector<char> bytes(output.count * gpu->dtype_size);
            gpu_download(gpu, bytes.data(), output.array, bytes.size());
            gpu_wait(gpu, &kept_by_the_device);
            for (size_t at = 0; at < bytes.size(); at += gpu->dtype_size)
                output.values.push_back(element_at(&bytes[at]));
        }
        return outputs;
    }

  private:
    float element_at(const char *bytes) const {
        if (gpu->precision == PRECISION_BF16) return *(const __nv_bfloat16 *)bytes;
        return gpu->precision == PRECISION_FP16 ? (float)*(const __half *)bytes : *(const float *)bytes;
    }

    char *free;
    uint64_t key = 0;
    std::vector<Output> outputs;
};

/* experiments_attention.cpp */
void try_flash_attention(Experiment &experiment);
void try_decode(Experiment &experiment);
void try_cudnn(Experiment &experiment);
void try_cudnn_gqa(Experiment &experiment);
void try_hopper_attention(Experiment &experiment);

/* experiments_layers.cpp */
void try_bias_epilogue(Experiment &experiment);
void try_mlp(Experiment &experiment);
void try_fused_norm(Experiment &experiment);
void try_fused_qkv(Experiment &experiment);
void try_held_logits(Experiment &experiment);
void try_fast_accumulation(Experiment &experiment);
void try_fp8(Experiment &experiment);
void try_hopper_mlp(Experiment &experiment);
void try_hopper_head(Experiment &experiment);
