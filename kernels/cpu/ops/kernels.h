/* The operations of ops.h for one instruction set and dtype. table.c gathers them into a DeviceOps.

   Each operation cuts its work into tasks that write different outputs, and no sum's order depends on which thread
   takes a task. So the thread count changes no bit. */
#pragma once

#include "base/arith.h"
#include "kernels/cpu/ops/dtype.h"
#include "kernels/cpu/runtime.h"

#define cpu_to_dtype PER_ISA(cpu_to_dtype)
#define cpu_linear_workspace PER_ISA(cpu_linear_workspace)
#define cpu_linear_to_floats PER_ISA(cpu_linear_to_floats)
#define cpu_embed PER_ISA(cpu_embed)
#define cpu_embed_backward PER_ISA(cpu_embed_backward)
#define cpu_norm PER_ISA(cpu_norm)
#define cpu_norm_backward PER_ISA(cpu_norm_backward)
#define cpu_linear PER_ISA(cpu_linear)
#define cpu_linear_backward PER_ISA(cpu_linear_backward)
#define cpu_swiglu PER_ISA(cpu_swiglu)
#define cpu_swiglu_backward PER_ISA(cpu_swiglu_backward)
#define cpu_drop PER_ISA(cpu_drop)
#define cpu_rope PER_ISA(cpu_rope)
#define cpu_attention PER_ISA(cpu_attention)
#define cpu_attention_backward PER_ISA(cpu_attention_backward)
#define cpu_attention_cached PER_ISA(cpu_attention_cached)
#define cpu_attention_workspace PER_ISA(cpu_attention_workspace)
#define cpu_attention_backward_workspace PER_ISA(cpu_attention_backward_workspace)
#define cpu_head_loss PER_ISA(cpu_head_loss)
#define cpu_head_logits PER_ISA(cpu_head_logits)
#define cpu_head_workspace PER_ISA(cpu_head_workspace)
#define cpu_accumulate PER_ISA(cpu_accumulate)
#define cpu_sum_squares PER_ISA(cpu_sum_squares)
#define cpu_adamw PER_ISA(cpu_adamw)
#define cpu_qk_norm PER_ISA(cpu_qk_norm)
#define cpu_qk_norm_backward PER_ISA(cpu_qk_norm_backward)
#define cpu_shortcut PER_ISA(cpu_shortcut)
#define cpu_shortcut_backward PER_ISA(cpu_shortcut_backward)
#define cpu_gate PER_ISA(cpu_gate)
#define cpu_gate_backward PER_ISA(cpu_gate_backward)
#define cpu_muon PER_ISA(cpu_muon)
#define cpu_measure_peaks PER_ISA(cpu_measure_peaks)
#define cpu_muon_workspace PER_ISA(cpu_muon_workspace)

void cpu_to_dtype(Device *device, void *to, const float *floats, int64_t count);
void cpu_embed(Device *device, const Embed *op);
void cpu_embed_backward(Device *device, const Embed *op, const EmbedGrad *grad);
void cpu_norm(Device *device, const Norm *op);
void cpu_norm_backward(Device *device, const Norm *op, const NormGrad *grad);
void cpu_linear(Device *device, const Linear *op);
void cpu_linear_backward(Device *device, const Linear *op, const LinearGrad *grad);
void cpu_swiglu(Device *device, const Swiglu *op);
void cpu_swiglu_backward(Device *device, const Swiglu *op, const SwigluGrad *grad);
void cpu_drop(Device *device, const Drop *op);
void cpu_rope(Device *device, const Rope *op);
void cpu_attention(Device *device, const Attention *op);
void cpu_attention_backward(Device *device, const Attention *op, const AttentionGrad *grad);
void cpu_attention_cached(Device *device, const Attention *op, const KVCache *cache);
void cpu_head_loss(Device *device, const Head *op, const HeadLoss *loss);
void cpu_head_logits(Device *device, const Head *op, float *logits);
void cpu_accumulate(Device *device, const Accumulate *op);
void cpu_sum_squares(Device *device, double *sum, const float *values, int64_t count);
void cpu_adamw(Device *device, const AdamW *op);
void cpu_qk_norm(Device *device, const QkNorm *op);
void cpu_qk_norm_backward(Device *device, const QkNorm *op, const QkNormGrad *grad);
void cpu_shortcut(Device *device, const Shortcut *op);
void cpu_shortcut_backward(Device *device, const Shortcut *op, const ShortcutGrad *grad);
void cpu_gate(Device *device, const Gate *op);
void cpu_gate_backward(Device *device, const Gate *op, const GateGrad *grad);
void cpu_muon(Device *device, const Muon *op);
void cpu_measure_peaks(Device *device, double *flops, double *bandwidth);

/* As cpu_linear with no activation, but `out` holds floats whatever the dtype. */
void cpu_linear_to_floats(Device *device, const Linear *op);

/* The workspace that each needs, counted in floats. */
int64_t cpu_linear_workspace(const Device *device);
int64_t cpu_attention_workspace(const Device *device, const Extent *extent);
int64_t cpu_attention_backward_workspace(const Device *device, const Extent *extent);
int64_t cpu_head_workspace(const Device *device, const Extent *extent);
int64_t cpu_muon_workspace(const Device *device, const Extent *extent);

/* Work that adds down the rows of a matrix is cut into stripes of this many columns, so that no two threads share a
   sum. Work along rows is cut into groups of ROW_GROUP. */
enum { STRIPE_COLUMNS = 64, ROW_GROUP = 32 };

/* One head of one token. */
ALWAYS_INLINE Dtype *head_at(Heads heads, int64_t token, int64_t head, int64_t head_size) {
    return (Dtype *)heads.data + token * heads.stride + head * head_size;
}

/* Dropout's factors at LANES places of a stream, `step` apart. */
ALWAYS_INLINE Vec dropout_factors(DropoutStream stream, uint32_t first, uint32_t step) {
    float factors[LANES];
    for (uint32_t i = 0; i < LANES; i++) factors[i] = dropout_factor(stream, first + i * step);
    return vec_load(factors);
}

/* Dropout on LANES elements of a token, from `column` on. */
ALWAYS_INLINE Vec vec_dropout(Vec x, const Dropout *dropout, int64_t token, int64_t column) {
    if (dropout->rate == 0) return x;
    return x * dropout_factors(dropout_stream(*dropout, token), (uint32_t)column, 1);
}
