#include "kernels/cuda/experiment.h"

#include <array>
#include <math.h>

namespace {

/* The tokens end inside a tile of the cast to FP8, and need padding there. */
constexpr int64_t TOKENS = 136, NARROW = 64, WIDE = 128;

Linear new_layer(Experiment &experiment, const void *in, int64_t inputs, int64_t outputs) {
    return {.in = in,
            .weight = experiment.input(outputs * inputs, 0.1),
            .bias = experiment.input(outputs, 1),
            .tokens = TOKENS,
            .inputs = inputs,
            .outputs = outputs,
            .fp8 = experiment.gpu->fp8};
}

void norm_both_ways(Experiment &experiment, int64_t tokens, int64_t width) {
    const int64_t count = tokens * width;
    experiment.shape = std::to_string(tokens) + " tokens, width " + std::to_string(width);
    const Norm op = {.out = experiment.output("out", count),
                     .residual = experiment.output("residual", count),
                     .stats = experiment.floats(2 * tokens),
                     .in = experiment.input(count, 1),
                     .addend = experiment.input(count, 1),
                     .weight = experiment.input(width, 1),
                     .bias = experiment.input(width, 1),
                     .tokens = tokens,
                     .width = width,
                     .epsilon = 1e-5F,
                     .dropout = {.rate = 0.25F, .key = 1},
                     .shortcut = experiment.input(count, 1),
                     .shortcut_gain = experiment.input(width, 1)};
    const NormGrad grad = {.d_residual = experiment.output("d_residual", count),
                           .d_weight = experiment.floats(width),
                           .d_bias = experiment.floats(width),
                           .d_out = experiment.input(count, 1),
                           .d_addend = experiment.output("d_addend", count),
                           .d_addend_bias = experiment.floats(width),
                           .d_shortcut = experiment.output("d_shortcut", count),
                           .d_shortcut_gain = experiment.floats(width)};
    gpu_norm(experiment.gpu, &op);
    gpu_norm_backward(experiment.gpu, &op, &grad);
    experiment.output_floats("d_weight", grad.d_weight, width);
    experiment.output_floats("d_bias", grad.d_bias, width);
    experiment.output_floats("d_addend_bias", grad.d_addend_bias, width);
    experiment.output_floats("d_shortcut_gain", grad.d_shortcut_gain, width);
}

enum QkGains { NO_GAINS, GAINS };

/* Heads of 48 leave one of their four lanes idle. */
void prepare_qkv_both_ways(Experiment &experiment, QkGains gains) {
    const int64_t tokens = 35;
    const int64_t size = 48;
    const int64_t count = tokens * 4 * size;
    experiment.shape = std::string("35 tokens, 2 heads of 48 on 1 KV head") + (gains ? ", with gains" : "");
    std::array<float, tokens * size> cos_sin;
    random_normals(0, 0.7, cos_sin.data(), cos_sin.size());
    const PrepareQkv op = {.qkv = experiment.in_and_out("qkv", count),
                           .rows = 1,
                           .length = tokens,
                           .heads = 2,
                           .kv_heads = 1,
                           .head_size = size,
                           .cos_sin = (const float *)experiment.copy(cos_sin),
                           .scales = experiment.floats(tokens * 3),
                           .x_hat = gains ? experiment.scratch(count) : nullptr,
                           .q_gain = gains ? experiment.input(size, 1) : nullptr,
                           .k_gain = gains ? experiment.input(size, 1) : nullptr,
                           .epsilon = 1e-5F,
                           .first_v = experiment.in_and_out("first_v", tokens * size),
                           .value_gain = experiment.input(size, 1),
                           .is_first = gains == GAINS};
    float *d_gains = experiment.floats(3 * size);
    const PrepareQkvGrad grad = {.d_qkv = experiment.in_and_out("d_qkv", count),
                                 .d_q_gain = d_gains,
                                 .d_k_gain = d_gains + size,
                                 .d_value_gain = d_gains + 2 * size,
                                 .d_first_v = experiment.in_and_out("d_first_v", tokens * size)};
    gpu_prepare_qkv(experiment.gpu, &op);
    gpu_prepare_qkv_backward(experiment.gpu, &op, &grad);
    experiment.output_floats("the gradients of q's, k's and v's gains", d_gains, 3 * size);
}

/* A norm and an MLP, forward and backward, as the model runs them. Without an activation, the MLP is a SwiGLU. */
void mlp_both_ways(Experiment &experiment, Activation activation) {
    Gpu *gpu = experiment.gpu;
    const bool is_gated = activation == ACTIVATION_NONE;
    const int64_t up_width = is_gated ? 2 * WIDE : WIDE;
    const char *const name = activation == ACTIVATION_RELU_SQUARED ? "squared ReLU" : "GELU";
    experiment.shape = std::string("136 tokens, 64 to 128 to 64, ") + (is_gated ? "SwiGLU" : name);
    void *pre_activation = experiment.output("pre_activation", TOKENS * up_width);
    void *hidden = experiment.scratch(TOKENS * WIDE);
    const Norm norm = {.out = experiment.scratch(TOKENS * NARROW),
                       .stats = experiment.floats(2 * TOKENS),
                       .in = experiment.input(TOKENS * NARROW, 1),
                       .weight = experiment.input(NARROW, 1),
                       .tokens = TOKENS,
                       .width = NARROW,
                       .epsilon = 1e-5F,
                       .fp8 = gpu->fp8};
    Linear up = new_layer(experiment, norm.out, NARROW, up_width);
    up.out = is_gated ? pre_activation : hidden;
    up.pre_activation = is_gated ? nullptr : pre_activation;
    up.activation = activation;
    const Swiglu swiglu = {.out = hidden, .in = pre_activation, .tokens = TOKENS, .width = WIDE, .fp8 = gpu->fp8};
    Linear down = new_layer(experiment, hidden, WIDE, NARROW);
    down.out = experiment.output("the down projection's out", TOKENS * NARROW);
    gpu_norm(gpu, &norm);
    gpu_linear(gpu, &up);
    if (is_gated) gpu_swiglu(gpu, &swiglu);
    gpu_linear(gpu, &down);

    const NormGrad d_norm = {.d_residual = experiment.scratch(TOKENS * NARROW),
                             .d_weight = experiment.floats(NARROW),
                             .d_out = experiment.input(TOKENS * NARROW, 1),
                             .d_addend = experiment.scratch(TOKENS * NARROW),
                             .fp8 = gpu->fp8};
    float *d_up_bias = experiment.floats(up_width);
    void *d_pre_activation = experiment.scratch(TOKENS * up_width);
    const LinearGrad d_down = {.d_in = is_gated ? experiment.scratch(TOKENS * WIDE) : d_pre_activation,
                               .d_weight = experiment.floats(NARROW * WIDE),
                               .d_out = d_norm.d_addend,
                               .source = is_gated ? nullptr : &up,
                               .d_source_bias = gpu->fp8 ? d_up_bias : nullptr};
    const SwigluGrad d_swiglu = {.d_in = d_pre_activation, .d_out = d_down.d_in, .d_source_bias = d_down.d_source_bias};
    const LinearGrad d_up = {.d_in = experiment.output("the up projection's d_in", TOKENS * NARROW),
                             .d_weight = experiment.floats(up_width * NARROW),
                             .d_bias = gpu->fp8 ? nullptr : d_up_bias,
                             .d_out = d_pre_activation};
    gpu_norm_backward(gpu, &norm, &d_norm);
    gpu_linear_backward(gpu, &down, &d_down);
    if (is_gated) gpu_swiglu_backward(gpu, &swiglu, &d_swiglu);
    gpu_linear_backward(gpu, &up, &d_up);
    experiment.output_floats("the down projection's d_weight", d_down.d_weight, NARROW * WIDE);
    experiment.output_floats("the up projection's d_weight", d_up.d_weight, up_width * NARROW);
    experiment.output_floats("the up projection's d_bias", d_up_bias, up_width);
}

void one_layer(Experiment &experiment, const void *in, Activation activation) {
    experiment.shape = "136 tokens, 128 to 64";
    Linear op = new_layer(experiment, in, WIDE, NARROW);
    op.out = experiment.output("out", TOKENS * NARROW);
    op.activation = activation;
    gpu_linear(experiment.gpu, &op);
}

/* `op` has its width, vocabulary and cap. The logits' deviation is 1. */
void head_both_ways(Experiment &experiment, Head op) {
    constexpr int64_t HEAD_TOKENS = 2;
    const int64_t weights = round_up(op.vocab, VOCAB_MULTIPLE) * op.width;
    const std::array<int32_t, HEAD_TOKENS> targets = {7, (int32_t)op.vocab - 1};
    experiment.shape = "2 tokens, " + std::to_string(op.vocab) + " ids" + (op.cap != 0 ? ", with a soft cap" : "");
    op.tokens = HEAD_TOKENS;
    op.in = experiment.input(op.tokens * op.width, 1);
    op.weight = experiment.input(weights, 1 / sqrt((double)op.width));
    const HeadLoss loss = {.losses = experiment.floats(op.tokens),
                           .targets = (const int32_t *)experiment.copy(targets),
                           .weights = (const float *)experiment.copy(std::array<float, HEAD_TOKENS>{1, 2}),
                           .d_in = experiment.output("d_in", op.tokens * op.width),
                           .d_weight = experiment.floats(weights)};
    gpu_head_loss(experiment.gpu, &op, &loss);
    experiment.output_floats("losses", loss.losses, op.tokens);
    experiment.output_floats("d_weight", loss.d_weight, weights);
}

} // namespace

void try_bias_epilogue(Experiment &experiment) {
    one_layer(experiment, experiment.input(TOKENS * WIDE, 1), ACTIVATION_NONE);
}

/* Inference has a GELU epilogue of its own, which keeps no pre-activation. */
void try_mlp(Experiment &experiment) {
    mlp_both_ways(experiment, ACTIVATION_GELU_TANH);
    one_layer(experiment, experiment.input(TOKENS * WIDE, 1), ACTIVATION_GELU_TANH);
}

/* Each width has a kernel of its own. */
void try_fused_norm(Experiment &experiment) {
    norm_both_ways(experiment, 43, 264);
    for (const int64_t width : {35, 2056, 4104}) norm_both_ways(experiment, 3, width);
}

void try_fused_qkv(Experiment &experiment) {
    prepare_qkv_both_ways(experiment, NO_GAINS);
    prepare_qkv_both_ways(experiment, GAINS);
}

/* A row takes more shared memory than a block has without asking. */
void try_held_logits(Experiment &experiment) { head_both_ways(experiment, {.width = 8, .vocab = 25001}); }

void try_hopper_mlp(Experiment &experiment) {
    mlp_both_ways(experiment, ACTIVATION_GELU_TANH);
    mlp_both_ways(experiment, ACTIVATION_RELU_SQUARED);
}

/* Four tiles of two steps give each consumer two turns, and go round the ring of stages. */
void try_hopper_head(Experiment &experiment) {
    head_both_ways(experiment, {.width = 72, .vocab = 600});
    head_both_ways(experiment, {.width = 72, .vocab = 600, .cap = 3});
}

void try_fast_accumulation(Experiment &experiment) {
    const ToFp8 in = {.to = experiment.scratch(TOKENS * WIDE),
                      .from = experiment.input(TOKENS * WIDE, 1),
                      .tokens = TOKENS,
                      .width = WIDE,
                      .format = FP8_E4M3};
    gpu_to_fp8(experiment.gpu, &in);
    one_layer(experiment, in.to, ACTIVATION_NONE);
}

void try_fp8(Experiment &experiment) {
    mlp_both_ways(experiment, ACTIVATION_GELU_TANH);
    mlp_both_ways(experiment, ACTIVATION_NONE);
}
