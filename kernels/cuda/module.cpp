/* The module's entry: opening and closing the device, and its table of operations. */
#include "kernels/cuda/graphs.h"
#include "kernels/cuda/matmul.h"

extern "C" {
#include "base/options.h"
}

#include <algorithm>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <string>
#include <vector>

bool gpu_fail(Gpu *gpu, const char *doing, const char *cause) {
    if (!gpu->failed) fail(&gpu->failure, "the GPU failed in %s: %s", doing, cause);
    gpu->failed = true;
    return false;
}

bool gpu_check(Gpu *gpu, cudaError_t status, const char *doing) {
    return status == cudaSuccess ? !gpu->failed : gpu_fail(gpu, doing, cudaGetErrorString(status));
}

static std::vector<std::string> words_in(const char *variable) {
    const char *list = getenv(variable);
    std::vector<std::string> words;
    while (list && *list) {
        const size_t length = strcspn(list, ", ");
        if (length) words.emplace_back(list, length);
        list += length ? length : 1;
    }
    return words;
}

static bool lists(const char *variable, const char *word) {
    const std::vector<std::string> words = words_in(variable);
    return std::find(words.begin(), words.end(), word) != words.end();
}

bool is_turned_off(const char *word) { return lists("LMPIPE_CUDA_OFF", word); }

void note_version(Gpu *gpu, const char *library, int64_t version) {
    const size_t used = strlen(gpu->versions);
    snprintf(gpu->versions + used, sizeof gpu->versions - used, ", %s %d.%d.%d", library, (int)(version / 10000),
             (int)(version / 100 % 100), (int)(version % 100));
}

namespace {

size_t workspace_bytes(const Device *device, const Extent *extent) {
    return std::max({embed_workspace(extent), norm_workspace(extent), linear_workspace(device, extent),
                     prepare_qkv_workspace(extent), gate_workspace(extent), attention_workspace(extent),
                     cudnn_workspace(device, extent), head_workspace(device, extent), squares_workspace(),
                     muon_workspace(extent)});
}

void close_gpu(Device *device) {
    Gpu *gpu = gpu_of(device);
    gpu_comm_destroy(gpu, /* together */ false);
    profile_report(gpu);
    if (gpu->stream) cudaStreamSynchronize(gpu->stream);
    gpu->cudnn.reset(); /* cuDNN's handle must go before its stream does. */
    if (gpu->stream) cudaStreamDestroy(gpu->stream);
    delete gpu;
}

const DeviceOps OPS = {
    .close = close_gpu,
    .reserve = gpu_reserve,
    .release = gpu_release,
    .workspace_bytes = workspace_bytes,
    .upload = gpu_upload,
    .download = gpu_download,
    .wait = gpu_wait,
    .zero = gpu_zero,
    .to_dtype = gpu_to_dtype,
    .to_fp8 = gpu_to_fp8,
    .embed = gpu_embed,
    .embed_backward = gpu_embed_backward,
    .norm = gpu_norm,
    .norm_backward = gpu_norm_backward,
    .linear = gpu_linear,
    .linear_backward = gpu_linear_backward,
    .swiglu = gpu_swiglu,
    .swiglu_backward = gpu_swiglu_backward,
    .drop = gpu_drop,
    .rope = gpu_rope,
    .qk_norm = gpu_qk_norm,
    .qk_norm_backward = gpu_qk_norm_backward,
    .shortcut = gpu_shortcut,
    .shortcut_backward = gpu_shortcut_backward,
    .gate = gpu_gate,
    .gate_backward = gpu_gate_backward,
    .prepare_qkv = gpu_prepare_qkv,
    .prepare_qkv_backward = gpu_prepare_qkv_backward,
    .attention = gpu_attention,
    .attention_backward = gpu_attention_backward,
    .attention_cached = gpu_attention_cached,
    .head_loss = gpu_head_loss,
    .head_logits = gpu_head_logits,
    .accumulate = gpu_accumulate,
    .sum_squares = gpu_sum_squares,
    .adamw = gpu_adamw,
    .muon = gpu_muon,
    .begin_graph = gpu_begin_graph,
    .end_graph = gpu_end_graph,
    .begin_tuning = gpu_begin_tuning,
    .end_tuning = gpu_end_tuning,
    .adopt_tuning = gpu_adopt_tuning,
    .comm_unique_id = gpu_comm_unique_id,
    .comm_init = gpu_comm_init,
    .start_collectives = gpu_start_collectives,
    .await_collectives = gpu_await_collectives,
    .comm_destroy = gpu_comm_destroy,
};

void note_cuda_versions(Gpu *gpu) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    snprintf(gpu->versions, sizeof gpu->versions, "driver for CUDA %d.%d, runtime %d.%d", driver / 1000,
             driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

bool check_words(Gpu *gpu, const char *variable, const char *known) {
    for (const std::string &word : words_in(variable)) {
        if (choice_index(known, word.c_str()) < 0)
            return fail(&gpu->failure, "%s has '%.40s', but it takes only %s", variable, word.c_str(), known);
    }
    return true;
}

bool choose_fast_paths(Gpu *gpu) {
    if (!check_words(gpu, "LMPIPE_CUDA_OFF", FAST_PATH_WORDS "|graphs|self-test")) return false;
    if (!check_words(gpu, "LMPIPE_CUDA_ON", "hopper")) return false;
    for (int path = 0; path < FAST_PATHS; path++)
        gpu->fast[path] = !getenv("LMPIPE_CUDA_SIMPLE") && !is_turned_off(choice_word(FAST_PATH_WORDS, path).text);
    if (gpu->dtype_size != 2 || !gpu->has_tensor_code) gpu->fast[FLASH_ATTENTION] = false;
    if (!gpu->has_tensor_code) gpu->fast[HELD_LOGITS] = false; /* It needs cp.async. */
    if (!gpu->fp8) gpu->fast[FAST_ACCUMULATION] = false;

    /* These take work from NVIDIA's libraries, and have not been timed beside them, so they must be asked for. */
    const bool wants_hopper = lists("LMPIPE_CUDA_ON", "hopper");
    const bool can_run_hopper = gpu->has_hopper_code && gpu->precision == PRECISION_BF16;
    if (wants_hopper && !can_run_hopper)
        gpu->warn(
            "LMPIPE_CUDA_ON=hopper has no effect, since it needs bf16 or fp8, an sm_90 card, and a build for that");
    if (!wants_hopper || !can_run_hopper) {
        for (const FastPath path : {HOPPER_MLP, HOPPER_HEAD, HOPPER_ATTENTION}) gpu->fast[path] = false;
    }
    return true;
}

/* Returns false with the reason in gpu->failure. */
bool start_gpu(Gpu *gpu, const DeviceRequest *request) {
    if (!card_open(gpu, request)) return false;
    note_cuda_versions(gpu);
    if (!choose_fast_paths(gpu)) return false;
    if (!gpu_check(gpu, cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking), "starting")) return false;
    if (!graphs_open(gpu, request)) return false;
    if (!staging_open(gpu)) return false;
    if (!matmuls_open(gpu)) return false;
    cudnn_open(gpu);
    if (!is_turned_off("self-test") && !self_test(gpu)) return false;
    if (gpu->fast[CUDNN_ATTENTION])
        strncat(gpu->description, " with cuDNN", sizeof gpu->description - strlen(gpu->description) - 1);
    return gpu_measure_memory(gpu);
}

Device *open_gpu(const DeviceRequest *request, Error *err) {
    Gpu *gpu = new Gpu();
    gpu->ops = &OPS;
    gpu->warn = request->warn;
    gpu->any_order = request->any_order;
    gpu->pass_tokens = 16384;
    if (!start_gpu(gpu, request)) {
        *err = gpu->failure;
        close_gpu(gpu);
        return nullptr;
    }
    profile_start(gpu);
    return gpu;
}

int count_gpus(Error *why) {
    Gpu gpu = {};
    const DeviceRequest first = {};
    if (!card_open(&gpu, &first)) {
        *why = gpu.failure;
        return 0;
    }
    int count = 0;
    cudaGetDeviceCount(&count);
    if (count > 1 && !collectives_load(why)) return 1;
    return count;
}

} // namespace

extern "C" __attribute__((visibility("default")))
const DeviceModule lmpipe_device_module = {.version = DEVICE_MODULE_VERSION, .open = open_gpu, .count = count_gpus};
