/* Linear layers. The bias, GELU and the bias's gradient are epilogues of the GEMMs where cuBLASLt offers that, and are
   kernels of ours where it does not. d_weight and d_bias are added to, and d_in is overwritten. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/matmul.h"

namespace {

template <typename Packed> struct Biased {
    using P = Packed;
    static constexpr int PACKS = 1, READS = 1;
    const void *in, *bias;
    int64_t width;

    INLINE void get(P (&values)[PACKS], int64_t token, int64_t column) const {
        values[0] = P::load(in, token * width + column);
        values[0] += P::load(bias, column);
    }
};

/* What the two Sources below need to know of a layer. */
struct ActivationInput {
    const void *pre_activation;
    int64_t width;
    Activation activation;
    Mask mask;
};

ActivationInput activation_input(Gpu *gpu, const Linear &op, const void *pre_activation, int64_t width) {
    return {.pre_activation = pre_activation,
            .width = width,
            .activation = op.activation,
            .mask = mask_of(gpu, op.dropout)};
}

template <typename Packed> struct Activated {
    using P = Packed;
    static constexpr int PACKS = 1, READS = 1;
    ActivationInput input;

    INLINE void get(P (&values)[PACKS], int64_t token, int64_t column) const {
        P x = P::load(input.pre_activation, token * input.width + column);
        unrolled_for (int i = 0; i < P::SIZE; i++) x[i] *= activation_gate(x[i], input.activation);
        values[0] = input.mask.apply(x, token, column);
    }
};

/* The gradient of the pre-activation, from that of the activation. */
template <typename Packed> struct ActivationGradient {
    using P = Packed;
    static constexpr int PACKS = 1, READS = 2;
    ActivationInput input;
    const void *d_out;

    INLINE void get(P (&values)[PACKS], int64_t token, int64_t column) const {
        const P x = P::load(input.pre_activation, token * input.width + column);
        P d = P::load(d_out, token * input.width + column);
        unrolled_for (int i = 0; i < P::SIZE; i++) d[i] *= activation_derivative(x[i], input.activation);
        values[0] = input.mask.apply(d, token, column);
    }
};

LayerShape shape_of(const Linear *op) { return {.tokens = op->tokens, .inputs = op->inputs, .outputs = op->outputs}; }
bool has_library_gelu(const Linear *op) { return op->activation == ACTIVATION_GELU_TANH && op->dropout.rate == 0; }

void matmul_with_bias(Gpu *gpu, const Gemm &gemm, const void *bias) {
    if (bias && matmul_fused(gpu, "linear", gemm, {.bias = bias})) return;
    matmul(gpu, "linear", gemm);
    if (!bias) return;
    with_packs(gpu, gemm.n, [&](auto pack) {
        const Biased<decltype(pack)> biased = {.in = gemm.out, .bias = bias, .width = gemm.n};
        store(gpu, "bias", biased, gemm.out, gemm.m, gemm.n);
    });
}

/* In the dtype. */

void linear_in_dtype(Gpu *gpu, const Linear *op) {
    Gemm gemm = forward_gemm(op->out, op->in, op->weight, shape_of(op));
    if (hopper_linear(gpu, gemm, *op)) return;
    const Epilogue gelu = {.bias = op->bias, .gelu = GELU, .pre_activation = op->pre_activation};
    if (has_library_gelu(op) && matmul_fused(gpu, "linear", gemm, gelu)) return;
    const bool activates = op->activation != ACTIVATION_NONE;
    if (activates && op->pre_activation) gemm.out = op->pre_activation;
    matmul_with_bias(gpu, gemm, op->bias);
    if (!activates) return;
    with_packs(gpu, op->outputs, [&](auto pack) {
        const Activated<decltype(pack)> activated = {.input = activation_input(gpu, *op, gemm.out, op->outputs)};
        store(gpu, "activation", activated, op->out, op->tokens, op->outputs);
    });
}

/* cuBLASLt's bias gradient overwrites, so it goes to the workspace, and is added from there. */
void parameter_gradients(Gpu *gpu, const Linear *op, const LinearGrad *grad) {
    const Gemm gemm = weight_gradient_gemm(grad->d_weight, grad->d_out, op->in, shape_of(op));
    float *sums = static_cast<float *>(gpu->workspace);
    if (grad->d_bias && matmul_fused(gpu, "linear: d_weight", gemm, {.bias_gradient = sums})) {
        add_partial_sums(gpu,
                         {.parts = sums, .count = 1, .kinds = 1, .columns = op->outputs, .gradients = {grad->d_bias}});
        return;
    }
    matmul(gpu, "linear: d_weight", gemm);
    if (grad->d_bias) add_bias_gradient(gpu, grad->d_bias, grad->d_out, op->tokens, op->outputs);
}

void input_gradient(Gpu *gpu, const Linear *op, const LinearGrad *grad) {
    const Gemm gemm = input_gradient_gemm(grad->d_in, grad->d_out, op->weight, shape_of(op));
    const Linear *source = grad->source;
    if (source && hopper_input_gradient(gpu, gemm, *source)) return;
    if (source && has_library_gelu(source)) {
        const Epilogue epilogue = {.gelu = GELU_DERIVATIVE, .pre_activation = source->pre_activation};
        if (matmul_fused(gpu, "linear: d_in", gemm, epilogue)) return;
    }
    matmul(gpu, "linear: d_in", gemm);
    if (!source) return;
    with_packs(gpu, op->inputs, [&](auto pack) {
        const ActivationGradient<decltype(pack)> gradient = {
            .input = activation_input(gpu, *source, source->pre_activation, op->inputs), .d_out = grad->d_in};
        store(gpu, "activation: d_in", gradient, grad->d_in, op->tokens, op->inputs);
    });
}

/* In FP8. The weight is cast each time, so that nothing need be kept from one update or all-gather to the next. The
   workspace holds what making an operand takes, then the weight's operand, and then a d_in that is yet to be cast. */

Operand weight_operand(Gpu *gpu, const Linear *op) {
    const char *memory = static_cast<char *>(gpu->workspace) + operand_workspace(op->inputs);
    return operand_at(memory, op->outputs, op->inputs, FP8_E4M3);
}

void *uncast_d_in(Gpu *gpu, const Linear *op) {
    return (char *)weight_operand(gpu, op).scale + fp8_operand_bytes(op->outputs, op->inputs);
}

/* out = left right^T, which is the only form that FP8 has. */
Gemm over_columns(void *out, const Operand &left, const Operand &right) {
    return {.out = out,
            .left = left.by_rows,
            .right = right.by_rows,
            .m = left.rows,
            .n = right.rows,
            .k = left.columns,
            .right_transposed = true,
            .fp8 = {.left_scale = left.scale, .right_scale = right.scale, .left_format = left.format}};
}

Operand transposed(const Operand &operand) {
    return {.scale = operand.scale,
            .by_rows = operand.by_columns,
            .rows = operand.columns,
            .columns = operand.padded_rows,
            .format = operand.format};
}

void linear_in_fp8(Gpu *gpu, const Linear *op) {
    Operand weight = weight_operand(gpu, op);
    weight.by_columns = nullptr;
    array_to_operand(gpu, weight, op->weight, nullptr);
    const bool activates = op->activation != ACTIVATION_NONE;
    const Operand in = operand_at(op->in, op->tokens, op->inputs, FP8_E4M3);
    Gemm gemm = over_columns(activates ? op->pre_activation : op->out, in, weight);
    gemm.fp8.fast_accumulation = gpu->fast[FAST_ACCUMULATION];
    matmul_with_bias(gpu, gemm, op->bias);
    if (!activates) return;
    const Activated<Fp8Pack> activated = {.input = activation_input(gpu, *op, op->pre_activation, op->outputs)};
    to_operand(gpu, "activation", activated, operand_at(op->out, op->tokens, op->outputs, FP8_E4M3));
}

void linear_backward_in_fp8(Gpu *gpu, const Linear *op, const LinearGrad *grad) {
    const Operand in = operand_at(op->in, op->tokens, op->inputs, FP8_E4M3);
    const Operand d_out = operand_at(grad->d_out, op->tokens, op->outputs, FP8_E5M2);
    Gemm d_weight = over_columns(grad->d_weight, transposed(d_out), transposed(in));
    d_weight.output = ADD_TO_FLOATS;
    matmul(gpu, "linear: d_weight", d_weight);

    Operand weight = weight_operand(gpu, op);
    weight.by_rows = nullptr;
    array_to_operand(gpu, weight, op->weight, nullptr);
    const Linear *source = grad->source;
    void *d_in = source ? uncast_d_in(gpu, op) : grad->d_in;
    matmul(gpu, "linear: d_in", over_columns(d_in, d_out, transposed(weight)));
    if (!source) return;
    const ActivationGradient<Fp8Pack> gradient = {
        .input = activation_input(gpu, *source, source->pre_activation, op->inputs), .d_out = d_in};
    to_operand(gpu, "activation: d_in", gradient, operand_at(grad->d_in, op->tokens, op->inputs, FP8_E5M2),
               grad->d_source_bias);
}

} // namespace

void gpu_linear(Device *device, const Linear *op) {
    if (op->fp8) {
        linear_in_fp8(gpu_of(device), op);
    } else {
        linear_in_dtype(gpu_of(device), op);
    }
}

void gpu_linear_backward(Device *device, const Linear *op, const LinearGrad *grad) {
    Gpu *gpu = gpu_of(device);
    if (op->fp8) return linear_backward_in_fp8(gpu, op, grad);
    parameter_gradients(gpu, op, grad);
    input_gradient(gpu, op, grad);
}

int64_t linear_workspace(const Device *device, const Extent *extent) {
    const int64_t widest = widest_layer(extent);
    if (!extent->backward) return 0;
    if (!device->fp8) return column_sums_workspace(1, widest);
    const int64_t d_in = extent->tokens * extent->mlp_width * (int64_t)device->dtype_size;
    return operand_workspace(widest) + fp8_operand_bytes(widest, extent->width) + d_in;
}
