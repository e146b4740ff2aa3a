/* The CUDA back end: its state, and its side of ops.h.

   All work but the collectives goes to one stream. The first failure is kept, later calls do nothing, and `wait`
   reports it. No sum uses atomics, and no order of summation in our kernels depends on the card. */
#pragma once

#include <cuda_runtime.h>

extern "C" {
#include "base/arith.h"
#include "kernels/ops.h"
}

#include <memory>

/* Each fast path has a simpler way to the same result, which the self-test compares it with. */
enum FastPath {
    FLASH_ATTENTION,
    DECODE_ATTENTION,
    EPILOGUES,     /* those of cuBLASLt: the bias, and the next two, which count only while this is on */
    GELU_EPILOGUE, /* GELU and its derivative */
    BIAS_GRADIENT_EPILOGUE,
    FUSED_NORM,
    FUSED_QKV,
    HELD_LOGITS,       /* cross-entropy keeps a row in shared memory */
    FAST_ACCUMULATION, /* FP8's forward GEMMs leave their sums in the tensor cores, which keep fewer bits */
    CUDNN_ATTENTION,
    CUDNN_GQA, /* where heads share keys and values; it counts only while CUDNN_ATTENTION is on */
    HOPPER_MLP,
    HOPPER_HEAD,
    HOPPER_ATTENTION,
    FAST_PATHS
};

/* Their words in LMPIPE_CUDA_OFF, in that order. */
#define FAST_PATH_WORDS                                                                                                \
    "flash|decode|epilogues|gelu|bgrad|norm|qkv|logits|fast-accum|cudnn|gqa|hopper-mlp|hopper-head|hopper-attention"

/* What a block may have on that card. */
constexpr size_t HOPPER_SHARED_BYTES = 227 << 10;

struct Staging;
struct Matmuls;
struct CudnnAttention;
struct Profile;
struct Graphs;
struct Collectives;

struct Gpu : Device {
    cudaStream_t stream;
    int capability; /* 90 for sm_90 */
    int multiprocessors;
    size_t shared_bytes;  /* the most that a block may have */
    bool any_order;       /* as in DeviceRequest */
    bool has_tensor_code; /* the code that it runs was built for sm_80 or later */
    bool has_hopper_code; /* it was built for sm_90a */
    bool fast[FAST_PATHS];
    decltype(DeviceRequest::warn) warn;

    bool failed;
    Error failure;

    /* A shared_ptr can hold a type that only one file knows. */
    std::shared_ptr<Staging> staging;
    std::shared_ptr<Graphs> graphs;
    std::shared_ptr<Matmuls> matmuls;
    std::shared_ptr<CudnnAttention> cudnn;
    std::shared_ptr<Profile> profile;         /* if LMPIPE_CUDA_PROFILE is set */
    std::shared_ptr<Collectives> collectives; /* once it has a communicator */
};

inline Gpu *gpu_of(Device *device) { return static_cast<Gpu *>(device); }

/* Whether LMPIPE_CUDA_OFF lists this word. */
bool is_turned_off(const char *word);

/* Adds to Device.versions. Version 9.10.2 is written 91002. */
void note_version(Gpu *gpu, const char *library, int64_t version);

/* Keeps the first failure. Both return whether the device is still sound. */
bool gpu_fail(Gpu *gpu, const char *doing, const char *cause);
bool gpu_check(Gpu *gpu, cudaError_t status, const char *doing);

/* Call this after a failure that is survived. The runtime keeps it, and the next launch would take it for its own. */
inline void forget_last_error() { cudaGetLastError(); }

/* The steps of opening. One that returns false has put the reason in gpu->failure. */

/* card.cu: finds the GPU, and fills in what the Device says of it. */
bool card_open(Gpu *gpu, const DeviceRequest *request);

/* self_test.cpp: turns off, aloud, each fast path that disagrees with the simple one. */
bool self_test(Gpu *gpu);

/* collectives.cpp */
bool collectives_load(Error *err);
bool gpu_comm_unique_id(Device *, Communicator *, Error *err);
bool gpu_comm_init(Device *, const Communicator *, Error *err);
void gpu_start_collectives(Device *, const Collective *, int64_t count);
void gpu_await_collectives(Device *);
void gpu_comm_destroy(Device *, bool together);

/* Waits for the stream, in the way that is safe with a communicator or without. */
bool gpu_synchronise(Gpu *gpu);

/* graphs.cpp */
void gpu_begin_graph(Device *, uint64_t name);
void gpu_end_graph(Device *);

/* matmul.cpp */
void gpu_begin_tuning(Device *);
const char *gpu_end_tuning(Device *);
bool gpu_adopt_tuning(Device *, const char *choices);

/* attention_cudnn.cpp */

/* Turns CUDNN_ATTENTION off where the library is absent or does not apply. */
void cudnn_open(Gpu *gpu);

/* Runs the backward pass, or without `grad` the forward one. Where cuDNN cannot, it returns false, and the work is
   still to do. */
bool cudnn_attend(Gpu *gpu, const Attention &op, const AttentionGrad *grad);

/* memory.cpp */
bool gpu_measure_memory(Gpu *gpu);
bool staging_open(Gpu *gpu);
void *gpu_reserve(Device *, size_t bytes, Error *err);
void gpu_release(Device *, void *memory, size_t bytes);
void gpu_upload(Device *, void *to, const void *host, size_t bytes);
void gpu_download(Device *, void *host, const void *from, size_t bytes);
bool gpu_wait(Device *, Error *err);
void gpu_zero(Device *, void *memory, size_t bytes);

/* The operations, in the .cu file of each one's name. */
void gpu_to_dtype(Device *, void *to, const float *floats, int64_t count);
void gpu_to_fp8(Device *, const ToFp8 *);
void gpu_embed(Device *, const Embed *);
void gpu_embed_backward(Device *, const Embed *, const EmbedGrad *);
void gpu_norm(Device *, const Norm *);
void gpu_norm_backward(Device *, const Norm *, const NormGrad *);
void gpu_linear(Device *, const Linear *);
void gpu_linear_backward(Device *, const Linear *, const LinearGrad *);
void gpu_swiglu(Device *, const Swiglu *);
void gpu_swiglu_backward(Device *, const Swiglu *, const SwigluGrad *);
void gpu_drop(Device *, const Drop *);
void gpu_rope(Device *, const Rope *);
void gpu_qk_norm(Device *, const QkNorm *);
void gpu_qk_norm_backward(Device *, const QkNorm *, const QkNormGrad *);
void gpu_shortcut(Device *, const Shortcut *);
void gpu_shortcut_backward(Device *, const Shortcut *, const ShortcutGrad *);
void gpu_gate(Device *, const Gate *);
void gpu_gate_backward(Device *, const Gate *, const GateGrad *);
void gpu_prepare_qkv(Device *, const PrepareQkv *);
void gpu_prepare_qkv_backward(Device *, const PrepareQkv *, const PrepareQkvGrad *);
void gpu_attention(Device *, const Attention *);
void gpu_attention_backward(Device *, const Attention *, const AttentionGrad *);
void gpu_attention_cached(Device *, const Attention *, const KVCache *);
void gpu_head_loss(Device *, const Head *, const HeadLoss *);
void gpu_head_logits(Device *, const Head *, float *logits);
void gpu_accumulate(Device *, const Accumulate *);
void gpu_sum_squares(Device *, double *sum, const float *values, int64_t count);
void gpu_adamw(Device *, const AdamW *);
void gpu_muon(Device *, const Muon *);

/* What each file needs of the workspace. No operation keeps anything there for the next. */
int64_t embed_workspace(const Extent *);
int64_t norm_workspace(const Extent *);
int64_t linear_workspace(const Device *, const Extent *);
int64_t prepare_qkv_workspace(const Extent *);
int64_t gate_workspace(const Extent *);
int64_t attention_workspace(const Extent *);
int64_t cudnn_workspace(const Device *, const Extent *);
int64_t head_workspace(const Device *, const Extent *);
int64_t squares_workspace();
int64_t muon_workspace(const Extent *);
