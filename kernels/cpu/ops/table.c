/* The DeviceOps of one instruction set and dtype. */
#include "kernels/cpu/ops/kernels.h"
#include "kernels/qkv_steps.h"

static size_t workspace_bytes(const Device *device, const Extent *extent) {
    int64_t floats = cpu_linear_workspace(device);
    floats = max64(floats, cpu_attention_workspace(device, extent));
    floats = max64(floats, cpu_attention_backward_workspace(device, extent));
    floats = max64(floats, cpu_head_workspace(device, extent));
    floats = max64(floats, cpu_muon_workspace(device, extent));
    return (size_t)floats * sizeof(float);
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
    .to_dtype = cpu_to_dtype,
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
    .accumulate = cpu_accumulate,
    .sum_squares = cpu_sum_squares,
    .adamw = cpu_adamw,
    .qk_norm = cpu_qk_norm,
    .qk_norm_backward = cpu_qk_norm_backward,
    .shortcut = cpu_shortcut,
    .shortcut_backward = cpu_shortcut_backward,
    .gate = cpu_gate,
    .gate_backward = cpu_gate_backward,
    .prepare_qkv = prepare_qkv_in_steps,
    .prepare_qkv_backward = prepare_qkv_backward_in_steps,
    .muon = cpu_muon,
    .begin_graph = cpu_begin_graph,
    .end_graph = cpu_nothing,
    .begin_tuning = cpu_nothing,
    .end_tuning = cpu_end_tuning,
    .adopt_tuning = cpu_adopt_tuning,
    .comm_unique_id = cpu_comm_unique_id,
    .comm_init = cpu_comm_init,
    .start_collectives = cpu_start_collectives,
    .await_collectives = cpu_await_collectives,
    .comm_destroy = cpu_comm_destroy,
    .measure_peaks = cpu_measure_peaks,
};
