/* cuBLASLt is column-major, and so sees each of our matrices as its transpose. It computes out^T = right^T left^T:
   its A is our `right`, and its B our `left`. */
#include "kernels/cuda/matmul.h"

#include "kernels/cuda/cublaslt.h"
#include "kernels/cuda/profile.h"

#include <array>
#include <map>
#include <string>

namespace {

struct Plan {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, out;
    cublasLtMatmulAlgo_t algorithm;
    bool offered;
};

/* All that an algorithm's choice depends on. */
using PlanKey = std::array<int64_t, 12>;

} // namespace

struct Matmuls {
    CublasLt lt;
    cublasLtHandle_t handle;
    void *workspace;
    uint64_t workspace_bytes;
    std::map<PlanKey, Plan> plans;

    ~Matmuls() {
        for (auto &[key, plan] : plans) {
            if (plan.operation) lt.MatmulDescDestroy(plan.operation);
            for (cublasLtMatrixLayout_t layout : {plan.a, plan.b, plan.out}) {
                if (layout) lt.MatrixLayoutDestroy(layout);
            }
        }
        if (handle) lt.Destroy(handle);
        if (workspace) cudaFree(workspace);
    }
};

namespace {

bool check(Gpu *gpu, cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS ? !gpu->failed
                                           : gpu_fail(gpu, "cuBLASLt", gpu->matmuls->lt.GetStatusString(status));
}

/* An attribute's size must be exact, so each call names the type that the header gives. */
template <typename Value> bool set(Gpu *gpu, const Plan &plan, cublasLtMatmulDescAttributes_t attribute, Value value) {
    return check(gpu, gpu->matmuls->lt.MatmulDescSetAttribute(plan.operation, attribute, &value, sizeof value));
}

template <typename Value>
bool prefer(Gpu *gpu, cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
            Value value) {
    return check(gpu, gpu->matmuls->lt.MatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
}

uint32_t alignment(const void *pointer) {
    const uintptr_t bits = (uintptr_t)pointer | DEVICE_ALIGNMENT;
    return (uint32_t)(bits & -bits);
}

uint32_t code_of(const Epilogue &epilogue) {
    const uint32_t gelu = epilogue.before ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU;
    if (epilogue.gelu == GELU_SLOPE) return CUBLASLT_EPILOGUE_DGELU;
    if (epilogue.gelu == GELU) return epilogue.bias ? gelu | CUBLASLT_EPILOGUE_BIAS : gelu;
    return epilogue.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

bool set_pointers(Gpu *gpu, const Plan &plan, const Epilogue &epilogue) {
    return (!epilogue.bias || set<const void *>(gpu, plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, epilogue.bias)) &&
           (!epilogue.before || set<void *>(gpu, plan, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, epilogue.before));
}

bool describe(Gpu *gpu, Plan &plan, const Product &p, const Epilogue &epilogue) {
    const CublasLt &lt = gpu->matmuls->lt;
    const cudaDataType real = gpu->precision == PRECISION_BF16   ? CUDA_R_16BF
                              : gpu->precision == PRECISION_FP16 ? CUDA_R_16F
                                                                 : CUDA_R_32F;
    const cublasComputeType_t compute =
        gpu->precision == PRECISION_TF32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    const auto lay_out = [&](cublasLtMatrixLayout_t *layout, cudaDataType type, int64_t rows, int64_t columns,
                             bool transposed) {
        if (transposed) std::swap(rows, columns);
        return check(gpu, lt.MatrixLayoutCreate(layout, type, columns, rows, columns));
    };
    return lay_out(&plan.a, real, p.depth, p.columns, p.right_transposed) &&
           lay_out(&plan.b, real, p.rows, p.depth, p.left_transposed) &&
           lay_out(&plan.out, p.output == REALS ? real : CUDA_R_32F, p.rows, p.columns, false) &&
           check(gpu, lt.MatmulDescCreate(&plan.operation, compute, CUDA_R_32F)) &&
           set<int32_t>(gpu, plan, CUBLASLT_MATMUL_DESC_TRANSA, p.right_transposed ? CUBLAS_OP_T : CUBLAS_OP_N) &&
           set<int32_t>(gpu, plan, CUBLASLT_MATMUL_DESC_TRANSB, p.left_transposed ? CUBLAS_OP_T : CUBLAS_OP_N) &&
           set<uint32_t>(gpu, plan, CUBLASLT_MATMUL_DESC_EPILOGUE, code_of(epilogue)) &&
           (!epilogue.before || set<int64_t>(gpu, plan, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, p.columns)) &&
           set_pointers(gpu, plan, epilogue); /* the heuristic reads their alignment */
}

/* Takes the heuristic's first choice, untimed, so that the same run gets the same bits. */
bool choose(Gpu *gpu, Plan &plan, const Product &p) {
    const Matmuls &all = *gpu->matmuls;
    cublasLtMatmulPreference_t preference;
    if (!check(gpu, all.lt.MatmulPreferenceCreate(&preference))) return false;
    cublasLtMatmulHeuristicResult_t result = {};
    int found = 0;
    const bool ok = prefer<uint64_t>(gpu, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, all.workspace_bytes) &&
                    /* The other schemes keep partial sums in the output's type. */
                    prefer<uint32_t>(gpu, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                     CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) &&
                    prefer<uint32_t>(gpu, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.right)) &&
                    prefer<uint32_t>(gpu, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.left)) &&
                    prefer<uint32_t>(gpu, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(p.out)) &&
                    prefer<uint32_t>(gpu, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(p.out)) &&
                    all.lt.MatmulAlgoGetHeuristic(all.handle, plan.operation, plan.a, plan.b, plan.out, plan.out,
                                                  preference, 1, &result, &found) == CUBLAS_STATUS_SUCCESS;
    all.lt.MatmulPreferenceDestroy(preference);
    plan.algorithm = result.algo;
    return ok && found > 0 && result.state == CUBLAS_STATUS_SUCCESS;
}

/* Returns whether the product is offered. */
bool run(Gpu *gpu, const char *name, const Product &p, const Epilogue &epilogue) {
    Matmuls &all = *gpu->matmuls;
    if (gpu->failed) return false;
    const PlanKey key = {p.rows,
                         p.columns,
                         p.depth,
                         p.left_transposed,
                         p.right_transposed,
                         p.output,
                         code_of(epilogue),
                         alignment(p.left),
                         alignment(p.right),
                         alignment(p.out),
                         alignment(epilogue.bias),
                         alignment(epilogue.before)};
    const auto [entry, is_new] = all.plans.try_emplace(key);
    Plan &plan = entry->second;
    if (is_new) plan.offered = describe(gpu, plan, p, epilogue) && choose(gpu, plan, p);
    if (!plan.offered || !set_pointers(gpu, plan, epilogue)) return false;

    const float alpha = 1, beta = p.output == ADDED_TO_FLOATS;
    Timed timed(gpu, name);
    const cublasStatus_t status =
        all.lt.Matmul(all.handle, plan.operation, &alpha, p.right, plan.a, p.left, plan.b, &beta, p.out, plan.out,
                      p.out, plan.out, &plan.algorithm, all.workspace, all.workspace_bytes, gpu->stream);
    return plan.offered = status != CUBLAS_STATUS_NOT_SUPPORTED && check(gpu, status);
}

} // namespace

bool matmuls_open(Gpu *gpu) {
    const std::string library = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
    Matmuls &all = *(gpu->matmuls = std::make_shared<Matmuls>());
    if (!all.lt.load(dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL))) {
        return fail(
            &gpu->failure,
            "cannot load cuBLASLt (%s); install CUDA %d's cuBLAS, or add the folder that holds %s to LD_LIBRARY_PATH",
            dlerror(), CUBLAS_VER_MAJOR, library.c_str());
    }
    all.workspace_bytes = (gpu->capability >= 90 ? 32 : 4) << 20; /* as NVIDIA recommends */
    return check(gpu, all.lt.Create(&all.handle)) &&
           gpu_check(gpu, cudaMalloc(&all.workspace, all.workspace_bytes), "cuBLASLt's workspace");
}

void matmul(Gpu *gpu, const char *name, const Product &p) {
    if (run(gpu, name, p, {})) return;
    const std::string shape =
        std::to_string(p.rows) + " x " + std::to_string(p.depth) + " x " + std::to_string(p.columns);
    gpu_fail(
        gpu, name,
        ("cuBLASLt offers no algorithm for " + shape + "; try another --precision, or a width that is a multiple of 8")
            .c_str());
}

bool matmul_fused(Gpu *gpu, const char *name, const Product &p, const Epilogue &epilogue) {
    /* The library does not say how exact its GELU is, and fp32 is asked for by those who need exactness. */
    if (!gpu->fast[EPILOGUES] || (epilogue.gelu != NO_GELU && gpu->precision == PRECISION_FP32)) return false;
    return (!epilogue.before || p.columns % 8 == 0) && run(gpu, name, p, epilogue);
}
