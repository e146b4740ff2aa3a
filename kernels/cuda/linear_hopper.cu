/* On Hopper, an MLP's activation and its derivative are epilogues of a GEMM of ours. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/hopper_gemm.cuh"

namespace {

using hopper_gemm::BoxSums;
using hopper_gemm::GemmEpilogue;
using hopper_gemm::Place;

template <Activation ACTIVATION> struct Activate : GemmEpilogue {
    bf16 *out, *pre_activation;
    const bf16 *bias;
    int outputs;

    /* Columns past the last are never stored, and so may have any bias. */
    INLINE void on_sums(BoxSums &sums, Place corner, int box) {
        if (!bias) return;
        unrolled_for (int square = 0; square < BoxSums::COUNT; square += 4) {
            const int column = min(corner.column + box * BOX_COLUMNS + BoxSums::column_of(square), outputs - 2);
            const uint32_t pair = *(const uint32_t *)(bias + column);
            unrolled_for (int i = 0; i < 4; i++) sums.at[square + i] += half_of_pair<bf16>(pair, i % 2);
        }
    }

    INLINE void store(int64_t at, uint4 bits, uint4) const {
        *(uint4 *)(pre_activation + at) = bits;
        Bf16Pack x = Bf16Pack::from_bits(bits);
        unrolled_for (int i = 0; i < WIDE; i++) x[i] *= activation_gate(x[i], ACTIVATION);
        x.store(out, at);
    }
};

template <Activation ACTIVATION> struct TimesDerivative : GemmEpilogue {
    static constexpr bool RIGHT_TRANSPOSED = false;
    bf16 *d_in;
    const bf16 *pre_activation;

    INLINE uint4 load(int64_t at) const { return *(const uint4 *)(pre_activation + at); }

    INLINE void store(int64_t at, uint4 bits, uint4 loaded) const {
        const Bf16Pack x = Bf16Pack::from_bits(loaded);
        Bf16Pack d = Bf16Pack::from_bits(bits);
        unrolled_for (int i = 0; i < WIDE; i++) d[i] *= activation_derivative(x[i], ACTIVATION);
        d.store(d_in, at);
    }
};

/* Only training keeps a pre-activation. */
bool applies(const Gpu *gpu, const Gemm &gemm, const Linear &activated) {
    const Activation activation = activated.activation;
    const bool is_built = activation == ACTIVATION_GELU_TANH || activation == ACTIVATION_RELU_SQUARED;
    const bool is_plain_training = activated.pre_activation && activated.dropout.rate == 0;
    return gpu->fast[HOPPER_MLP] && is_built && is_plain_training && hopper_gemm::takes(gemm);
}

Task task_of(const Gpu *gpu, const char *name, const Gemm &gemm) {
    return sweeping(gpu, name, 1, (gemm.m + gemm.n) * gemm.k + 2 * gemm.m * gemm.n);
}

template <Activation ACTIVATION> void activate(Gpu *gpu, const Gemm &gemm, const Linear &op) {
    Activate<ACTIVATION> epilogue;
    epilogue.out = static_cast<bf16 *>(op.out);
    epilogue.pre_activation = static_cast<bf16 *>(op.pre_activation);
    epilogue.bias = static_cast<const bf16 *>(op.bias);
    epilogue.outputs = (int)op.outputs;
    hopper_gemm::run(gpu, task_of(gpu, "linear with activation", gemm), gemm, epilogue);
}

template <Activation ACTIVATION> void times_derivative(Gpu *gpu, const Gemm &gemm, const Linear &source) {
    TimesDerivative<ACTIVATION> epilogue;
    epilogue.d_in = static_cast<bf16 *>(gemm.out);
    epilogue.pre_activation = static_cast<const bf16 *>(source.pre_activation);
    hopper_gemm::run(gpu, task_of(gpu, "linear: d_in with derivative", gemm), gemm, epilogue);
}

} // namespace

bool hopper_linear(Gpu *gpu, const Gemm &gemm, const Linear &op) {
    if (!applies(gpu, gemm, op)) return false;
    if (op.activation == ACTIVATION_GELU_TANH)
        activate<ACTIVATION_GELU_TANH>(gpu, gemm, op);
    else
        activate<ACTIVATION_RELU_SQUARED>(gpu, gemm, op);
    return true;
}

bool hopper_input_gradient(Gpu *gpu, const Gemm &gemm, const Linear &source) {
    if (!applies(gpu, gemm, source)) return false;
    if (source.activation == ACTIVATION_GELU_TANH)
        times_derivative<ACTIVATION_GELU_TANH>(gpu, gemm, source);
    else
        times_derivative<ACTIVATION_RELU_SQUARED>(gpu, gemm, source);
    return true;
}
