#include "kernels/cpu/ops/kernels.h"

/* The head's share includes every thread's scratch for products, which is all that a linear layer needs. */
static size_t workspace_bytes(const Device *device, const Extent *extent) {
    return (size_t)max64(cpu_attention_floats(device, extent),
                         max64(cpu_head_floats(device, extent), cpu_muon_floats(device, extent))) *
           sizeof(float);
}

const DeviceOps PER_ISA(cpu_ops) = {
    .close = cpu_close,
    .reserve = cpu_reserve,
    .release = cpu_release,
    .workspace_bytes = workspace_bytes,
    .upload = cpu_copy,
    .download = cpu_copy,
    .wait = cpu_wait,
    .zero = cpu_zero,
    .to_reals = cpu_to_reals,
    .embed = cpu_embed,
    .embed_backward = cpu_embed_backward,
    .norm = cpu_norm,
    .norm_backward = cpu_norm_backward,
    .linear = cpu_linear,
    .linear_backward = cpu_linear_backward,
    .swiglu = cpu_swiglu,
    .swiglu_backward = cpu_swiglu_backward,
    .drop = cpu_drop,
    .rope = cpu_rope,
    .attention = cpu_attention,
    .attention_backward = cpu_attention_backward,
    .attention_cached = cpu_attention_cached,
    .head_loss = cpu_head_loss,
    .head_logits = cpu_head_logits,
    .sum_squares = cpu_sum_squares,
    .adamw = cpu_adamw,
    .qk_norm = cpu_qk_norm,
    .qk_norm_backward = cpu_qk_norm_backward,
    .shortcut = cpu_shortcut,
    .shortcut_backward = cpu_shortcut_backward,
    .muon = cpu_muon,
    .begin_routine = cpu_begin_routine,
    .end_routine = cpu_nothing,
    .begin_tuning = cpu_nothing,
    .end_tuning = cpu_end_tuning,
    .adopt_tuning = cpu_adopt_tuning,
    .name_team = cpu_name_team,
    .join = cpu_join,
    .exchange = cpu_exchange,
    .settle = cpu_settle,
    .leave = cpu_leave,
};
