/* The stand-in's descriptors. NVIDIA's library answers these calls without a GPU, so with the setting ask-cublas each
   also goes to it, and its refusal stands. The module's dlopen and dlsym are redirected here by the linker. */
#include "tests/sim/cublaslt_descriptors.h"

#include "tests/sim/sim.h"

#include <stdio.h>

extern "C" void *__real_dlopen(const char *name, int flags);
extern "C" void *__real_dlsym(void *library, const char *name);

namespace {

CublasLt real;
char stand_in; /* Its address serves as the handle of every simulated library. */

/* `function` is null unless NVIDIA's library has been loaded. */
template <typename Function, typename... Arguments> cublasStatus_t ask_real(Function function, Arguments... arguments) {
    if (!function) return CUBLAS_STATUS_SUCCESS;
    sim::tally("answers of the real cuBLASLt");
    return function(arguments...);
}

template <typename Field> cublasStatus_t store(Field &field, const void *value, size_t bytes) {
    if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

template <typename Ours, typename Handle, typename Function>
cublasStatus_t destroy(Handle handle, Function real_destroy) {
    const cublasStatus_t status = ask_real(real_destroy, ((Ours *)handle)->real);
    delete (Ours *)handle;
    return status;
}

} // namespace

extern "C" {

void *__wrap_dlopen(const char *name, int flags) {
    if (strstr(name, "libcuda.")) return &stand_in;
    if (strstr(name, "nccl")) return sim::setting("no-nccl") ? __real_dlopen("libnccl.so.absent", flags) : &stand_in;
    if (strstr(name, "cudnn")) return sim::setting("cudnn") || sim::setting("ask-cudnn") ? &stand_in : nullptr;
    if (sim::setting("no-cublas")) return __real_dlopen((std::string("absent/") + name).c_str(), flags);
    if (sim::setting("ask-cublas") && !real.load(__real_dlopen(name, flags))) return nullptr;
    return &stand_in;
}

void *__wrap_dlsym(void *library, const char *wanted) {
    if (library != &stand_in) return __real_dlsym(library, wanted);
#define X(name)                                                                                                        \
    if (strcmp(wanted, "cublasLt" #name) == 0) return (void *)cublasLt##name;
    CUBLASLT_FUNCTIONS(X)
#undef X
    if (void *function = sim::driver_function(wanted)) return function;
    return strstr(wanted, "cudnn") ? sim::cudnn_function(wanted) : sim::nccl_function(wanted);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    *handle = (cublasLtHandle_t)&stand_in;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t) { return CUBLAS_STATUS_SUCCESS; }
size_t cublasLtGetVersion() { return sim::setting("cublas-version", CUBLAS_VERSION); }
const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_INVALID_VALUE ? "invalid value" : "refused by the simulator";
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t ld) {
    auto *layout = new sim::Layout{.type = type, .rows = (int64_t)rows, .columns = (int64_t)columns, .ld = ld};
    *handle = (cublasLtMatrixLayout_t)layout;
    return ask_real(real.MatrixLayoutCreate, &layout->real, type, rows, columns, ld);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *handle, cublasComputeType_t compute,
                                        cudaDataType scale_type) {
    auto *operation = new sim::MatmulDesc{.compute = compute, .scale_type = scale_type};
    *handle = (cublasLtMatmulDesc_t)operation;
    return ask_real(real.MatmulDescCreate, &operation->real, compute, scale_type);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *handle) {
    auto *preference = new sim::Preference{};
    *handle = (cublasLtMatmulPreference_t)preference;
    return ask_real(real.MatmulPreferenceCreate, &preference->real);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
    return destroy<sim::Layout>(handle, real.MatrixLayoutDestroy);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
    return destroy<sim::MatmulDesc>(handle, real.MatmulDescDestroy);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
    return destroy<sim::Preference>(handle, real.MatmulPreferenceDestroy);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void *value,
                                                size_t bytes) {
    sim::Layout &layout = *(sim::Layout *)handle;
    if (const cublasStatus_t refusal = ask_real(real.MatrixLayoutSetAttribute, layout.real, attribute, value, bytes))
        return refusal;
    switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return store(layout.batch, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return store(layout.batch_stride, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
    }
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t bytes) {
    sim::MatmulDesc &operation = *(sim::MatmulDesc *)handle;
    if (const cublasStatus_t refusal = ask_real(real.MatmulDescSetAttribute, operation.real, attribute, value, bytes))
        return refusal;
    switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return store(operation.transpose_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return store(operation.transpose_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return store(operation.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return store(operation.bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return store(operation.aux, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD: return store(operation.aux_ld, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return store(operation.a_scale, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return store(operation.b_scale, value, bytes);
    case CUBLASLT_MATMUL_DESC_FAST_ACCUM: return store(operation.fast_accumulation, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
    }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void *value,
                                                    size_t bytes) {
    sim::Preference &preference = *(sim::Preference *)handle;
    if (const cublasStatus_t refusal =
            ask_real(real.MatmulPreferenceSetAttribute, preference.real, attribute, value, bytes))
        return refusal;
    switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return store(preference.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return store(preference.reductions, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return store(preference.alignments[0], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return store(preference.alignments[1], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return store(preference.alignments[2], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return store(preference.alignments[3], value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
    }
}

} // extern "C"
