/* Each fast path beside the simple one, on this card with this driver and library, before any work is trusted to it. */
#include "kernels/cuda/experiment.h"

extern "C" {
#include "base/options.h"
}

#include <math.h>
#include <stdio.h>
#include <utility>

namespace {

struct Trial {
    const char *name;
    void (*run)(Experiment &);
};

/* These are in the order of FastPath. */
const Trial TRIALS[FAST_PATHS] = {{.name = "flash attention", .run = try_flash_attention},
                                  {.name = "the decode kernel", .run = try_decode},
                                  {.name = "cuBLASLt's epilogues", .run = try_bias_epilogue},
                                  {.name = "cuBLASLt's GELU", .run = try_mlp},
                                  {.name = "cuBLASLt's bias gradient", .run = try_mlp},
                                  {.name = "the fused norm", .run = try_fused_norm},
                                  {.name = "the fused RoPE, QK-norm and value residual", .run = try_fused_qkv},
                                  {.name = "cross-entropy from shared memory", .run = try_held_logits},
                                  {.name = "FP8's fast accumulation", .run = try_fast_accumulation},
                                  {.name = "cuDNN's attention", .run = try_cudnn},
                                  {.name = "cuDNN's attention with shared keys and values", .run = try_cudnn_gqa},
                                  {.name = "the MLP's GEMMs for Hopper", .run = try_hopper_mlp},
                                  {.name = "the output layer for Hopper", .run = try_hopper_head},
                                  {.name = "attention for Hopper", .run = try_hopper_attention}};

/* As a share of an array's largest value. */
double allowed_difference(Precision precision) {
    if (precision == PRECISION_FP32) return 1e-4;
    return precision == PRECISION_BF16 ? 2e-2 : 4e-3;
}

/* FP8's own rounding makes up to about half of this, and a wrong layout or scale makes several times as much. */
constexpr double ALLOWED_IN_FP8 = 0.25;

/* Says how far an array is from its twin, or nothing if that is within the share that is allowed. */
std::string difference_between(const Gpu *gpu, const Output &fast, const Output &simple, double share) {
    double largest = 0;
    for (const float value : simple.values) largest = fmax(largest, fabsf(value));
    const double allowed = share * largest;
    long long first = -1;
    long long worst = -1;
    double worst_gap = 0;
    for (long long i = 0; i < simple.count; i++) {
        const double difference = (double)fast.values[i] - simple.values[i];
        const double gap = isfinite(difference) ? fabs(difference) : INFINITY;
        if (isfinite(gap) && gap <= allowed) continue;
        if (first < 0) first = i;
        if (gap <= worst_gap) continue;
        worst = i;
        worst_gap = gap;
    }
    if (first < 0) return "";
    char text[512];
    snprintf(
        text, sizeof text,
        "off by %.2g. On %s, in %s, the first wrong element is [%lld], %g for %g, and the worst is [%lld], %g for %g",
        worst_gap / largest, gpu->description, fast.name.c_str(), first, fast.values[first], simple.values[first],
        worst, fast.values[worst], simple.values[worst]);
    return text;
}

std::vector<Output> run_experiment(Gpu *gpu, const Trial &trial, char *memory) {
    constexpr int64_t WORKSPACE_FLOATS = 1 << 17;
    Experiment experiment(gpu, memory);
    gpu->workspace = experiment.floats(WORKSPACE_FLOATS);
    trial.run(experiment);
    return experiment.fetch_outputs();
}

/* Runs a trial with a switch off and then on, and returns the first difference. If the device has failed, which cannot
   be undone in this process, its failure has `remedy`. */
std::string compare(Gpu *gpu, const Trial &trial, bool &is_on, double share, const std::string &remedy, char *memory) {
    is_on = false;
    const std::vector<Output> simple = run_experiment(gpu, trial, memory);
    if (gpu->failed) {
        fail_more(&gpu->failure, ". That was in the self-test, in the simple twin of %s", trial.name);
        return "";
    }
    is_on = true;
    const std::vector<Output> fast = run_experiment(gpu, trial, memory);
    if (gpu->failed) {
        fail_more(&gpu->failure, ". That was in the self-test of %s; %s does without", trial.name, remedy.c_str());
        return "";
    }
    std::string difference;
    for (size_t i = 0; i < simple.size() && is_on && difference.empty(); i++)
        difference = difference_between(gpu, fast[i], simple[i], share);
    return difference;
}

void test_path(Gpu *gpu, int path, char *memory) {
    const std::string remedy = std::string("LMPIPE_CUDA_OFF=") + choice_word(FAST_PATH_WORDS, path).text;
    const std::string difference =
        compare(gpu, TRIALS[path], gpu->fast[path], allowed_difference(gpu->precision), remedy, memory);
    if (difference.empty()) return;
    gpu->fast[path] = false;
    gpu->warn("the self-test found %s %s. So this falls back on a simpler, slower way", TRIALS[path].name,
              difference.c_str());
}

/* FP8 was asked for, so there is no falling back from it. */
void test_fp8(Gpu *gpu, char *memory) {
    const Trial trial = {.name = "FP8", .run = try_fp8};
    const std::string difference = compare(gpu, trial, gpu->fp8, ALLOWED_IN_FP8, "--precision bf16", memory);
    if (!difference.empty()) gpu_fail(gpu, "the self-test", ("beside bf16, FP8 is " + difference).c_str());
}

bool is_in_use(const Gpu *gpu, int path) {
    if (path == CUDNN_GQA && !gpu->fast[CUDNN_ATTENTION]) return false;
    if ((path == GELU_EPILOGUE || path == BIAS_GRADIENT_EPILOGUE) && !gpu->fast[EPILOGUES]) return false;
    return gpu->fast[path];
}

} // namespace

/* A path stays off until its turn, so that one which is wrong does not spoil the trial of another. The card passes for
   a very small one, so that a persistent block takes several tiles even of these small problems. */
bool self_test(Gpu *gpu) {
    constexpr size_t BYTES = 12 << 20;
    char *memory = static_cast<char *>(gpu_reserve(gpu, BYTES, &gpu->failure));
    if (!memory) return false;
    const bool has_fp8 = gpu->fp8;
    const int multiprocessors = std::exchange(gpu->multiprocessors, 2);
    bool is_wanted[FAST_PATHS];
    for (int path = 0; path < FAST_PATHS; path++) is_wanted[path] = std::exchange(gpu->fast[path], false);
    for (int path = 0; path < FAST_PATHS && !gpu->failed; path++) {
        gpu->fast[path] = is_wanted[path];
        gpu->fp8 = path == FAST_ACCUMULATION;
        if (is_in_use(gpu, path)) test_path(gpu, path, memory);
    }
    gpu->fp8 = has_fp8;
    if (has_fp8 && !gpu->failed) test_fp8(gpu, memory);
    gpu->multiprocessors = multiprocessors;
    gpu->workspace = nullptr;
    gpu_release(gpu, memory, BYTES);
    return !gpu->failed;
}
