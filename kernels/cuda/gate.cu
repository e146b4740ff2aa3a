/* Adds groups of values under gates that each token sets. A warp takes a token, and each of its first lanes holds one
   of the gates' inputs. */
#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/reduce.cuh"

#include <numeric>

namespace {

static_assert(GATE_INPUTS <= WARP);

/* The whole warp makes one of these, and calls its functions. */
template <typename P> struct TokenGates {
    using One = Pack<typename P::Dtype, 1>;
    const Gate &op;
    int64_t token;
    int lane = threadIdx.x % WARP;
    int inputs = (int)min(op.width, (int64_t)GATE_INPUTS);
    float x = lane < inputs ? One::load(op.in, token *op.width + lane)[0] : 0;
    float rstd = 1 / sqrtf(warp_reduce<Sum>(x * x) / (float)inputs + GATE_EPSILON);
    float x_hat = x * rstd;

    INLINE float weight(int64_t group) const {
        return lane < inputs ? One::load(op.weight, group * inputs + lane)[0] : 0;
    }

    INLINE float gate(int64_t group) const {
        const int64_t position = op.positions ? op.positions[token] : token % op.length;
        const float logit = warp_reduce<Sum>(weight(group) * x_hat);
        return op.shuts_at_start && position == 0 ? 0 : 2 * fast_sigmoid(logit);
    }

    /* Calls visit(to, from) with the indices of each of this lane's packs in a group. */
    template <typename Visit> INLINE void each_pack(int64_t group, Visit visit) const {
        for (int64_t i = group * op.size + lane * P::SIZE; i < (group + 1) * op.size; i += (int64_t)WARP * P::SIZE)
            visit(token * op.to.stride + i, token * op.from.stride + i);
    }
};

template <typename P> __global__ void add_gated(Gate op) {
    if (thread_item() / WARP >= op.rows * op.length) return;
    const TokenGates<P> gates = {.op = op, .token = thread_item() / WARP};
    for (int64_t group = 0; group < op.groups; group++) {
        const float gate = gates.gate(group);
        gates.each_pack(group, [&](int64_t to, int64_t from) {
            const P x = P::load(op.from.data, from);
            P sum = P::load(op.to.data, to);
            unrolled_for (int i = 0; i < P::SIZE; i++) sum[i] += gate * x[i];
            sum.store(op.to.data, to);
        });
    }
}

/* The scratch gets each logit's gradient times its token's rstd. */
template <typename P> __global__ void gate_gradients(Gate op, GateGrad grad) {
    if (thread_item() / WARP >= op.rows * op.length) return;
    const TokenGates<P> gates = {.op = op, .token = thread_item() / WARP};
    float d_x_hat = 0;
    for (int64_t group = 0; group < op.groups; group++) {
        const float gate = gates.gate(group);
        float d_gate = 0;
        gates.each_pack(group, [&](int64_t to, int64_t from) {
            const P x = P::load(op.from.data, from);
            P d = P::load(grad.d_to, to);
            unrolled_for (int i = 0; i < P::SIZE; i++) {
                d_gate += d[i] * x[i];
                d[i] *= gate;
            }
            d.store(grad.d_from, from);
        });
        const float d_logit = warp_reduce<Sum>(d_gate) * gate * (1 - gate / 2);
        d_x_hat += d_logit * gates.weight(group);
        if (gates.lane == 0) grad.scratch[gates.token * op.groups + group] = d_logit * gates.rstd;
    }
    const float projection = warp_reduce<Sum>(d_x_hat * gates.x_hat) / (float)gates.inputs;
    if (gates.lane >= gates.inputs) return;
    const int64_t at = gates.token * op.width + gates.lane;
    auto d_in = TokenGates<P>::One::load(grad.d_in, at);
    d_in[0] += (d_x_hat - gates.x_hat * projection) * gates.rstd;
    d_in.store(grad.d_in, at);
}

/* A column is an element of d_weight. */
template <typename Dtype> struct WeightTerms {
    using P = Pack<Dtype, 1>;
    static constexpr int KINDS = 1;
    const void *in;
    const float *scratch;
    int64_t width, groups, inputs;

    INLINE void add(P (&sums)[KINDS], int64_t token, int64_t column) const {
        sums[0][0] += scratch[token * groups + column / inputs] * P::load(in, token * width + column % inputs)[0];
    }
};

/* Packs must stay aligned in each group of both arrays. */
int64_t common_width(const Gate *op) { return std::gcd(op->size, std::gcd(op->to.stride, op->from.stride)); }

Task task_of(const Device *device, const char *name, const Gate *op) {
    return sweeping(device, name, 3, op->rows * op->length * op->groups * op->size);
}

} // namespace

void gpu_gate(Device *device, const Gate *op) {
    with_packs(device, common_width(op), [&](auto pack) {
        launch<add_gated<decltype(pack)>>(gpu_of(device), task_of(device, "gate", op),
                                          thread_each(op->rows * op->length * WARP), *op);
    });
}

void gpu_gate_backward(Device *device, const Gate *op, const GateGrad *grad) {
    const int64_t tokens = op->rows * op->length;
    const int64_t inputs = gate_inputs(op->width);
    with_packs(device, common_width(op), [&](auto pack) {
        launch<gate_gradients<decltype(pack)>>(gpu_of(device), task_of(device, "gate: gradients", op),
                                               thread_each(tokens * WARP), *op, *grad);
    });
    with_dtype(device, [&](auto dtype) {
        const WeightTerms<decltype(dtype)> terms = {
            .in = op->in, .scratch = grad->scratch, .width = op->width, .groups = op->groups, .inputs = inputs};
        add_column_sums(gpu_of(device), "gate: d_weight", terms, tokens, op->groups * inputs, grad->d_weight);
    });
}

int64_t gate_workspace(const Extent *extent) {
    return extent->backward ? column_sums_workspace(1, max64(1, extent->kv_heads) * GATE_INPUTS) : 0;
}
