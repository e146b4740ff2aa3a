/* Faults planted in a small kernel for Hopper, which the simulator must catch. It multiplies a 64 x 64 matrix by its
   own transpose. */
#include "kernels/cuda/hopper.cuh"
#include "tests/sim/harness.h"

namespace {

constexpr int SIDE = BOX_COLUMNS;

enum Fault { NO_FAULT, NO_WAIT_FOR_THE_COPY, TOO_MANY_BYTES, NO_FENCE, EARLY_READ, NO_WAIT_FOR_THE_SUMS, EARLY_RELOAD };

struct Shared {
    Box<SIDE> matrix;
    Mbarrier full;
};

__global__ void square(CUtensorMap map, float *out, Fault fault) {
    auto &shared = swizzled_as<Shared>();
    const auto load = [&] {
        mbarrier_arrive_expecting(shared.full, sizeof shared.matrix + (fault == TOO_MANY_BYTES ? 16 : 0));
        tma_load(&shared.matrix, map, 0, 0, shared.full);
    };
    if (threadIdx.x == 0) mbarrier_init(shared.full, 1);
    __syncthreads();
    if (threadIdx.x == 0) load();
    if (fault != NO_WAIT_FOR_THE_COPY) mbarrier_wait(shared.full, 0);

    const Fragments left = Fragments::load(shared.matrix, warp_index() * WARP_ROWS);
    const Descriptor right(&shared.matrix);
    Sums<SIDE> sums = {};
    if (fault != NO_FENCE) wgmma_fence();
    for (int step = 0; step < BOX_STEPS; step++) wgmma<false>(sums.at, left.at[step], right.at<false>(step), step > 0);
    wgmma_commit();
    if (fault == EARLY_RELOAD) __syncthreads();
    if (fault == EARLY_RELOAD && threadIdx.x == 0) load();
    const float early = sums.at[0];
    if (fault != NO_WAIT_FOR_THE_SUMS) wgmma_wait<0>();
    if (threadIdx.x == 0) *out = fault == EARLY_READ ? early : sums.at[0];
}

/* Every element is 2, so every sum is 256. */
float *start_square(Fault fault) {
    const std::vector<bf16> twos((size_t)SIDE * SIDE, bf16(2.0F));
    bf16 *matrix = reserve<bf16>((int64_t)twos.size());
    gpu_upload(gpu, matrix, twos.data(), twos.size() * sizeof(bf16));
    const CUtensorMap map =
        tensor_map(gpu, {.data = matrix, .rows = SIDE, .columns = SIDE, .stride = SIDE, .box_rows = SIDE});
    float *out = reserve<float>(1);
    launch<square>(gpu, "", {.blocks = 1, .threads = GROUP_THREADS, .shared_bytes = sizeof(Shared)}, map, out, fault);
    return out;
}

float first_sum(Fault fault) { return fetch(start_square(fault), 1)[0]; }

void assert_fault(Fault fault, const char *kind) {
    Error err;
    start_square(fault);
    assert_refused(gpu_wait(gpu, &err), err, kind);
}

void the_kernel_is_right_without_a_fault(void **) { assert_near(first_sum(NO_FAULT), 256, 0); }
void sums_are_not_there_before_the_wait(void **) { assert_near(first_sum(EARLY_READ), 0, 0); }
void a_stage_that_is_loaded_again_too_soon_spoils_the_sums(void **) { assert_true(isnan(first_sum(EARLY_RELOAD))); }
void a_copy_lands_only_at_a_wait(void **) { assert_true(isnan(first_sum(NO_WAIT_FOR_THE_COPY))); }
void bytes_that_never_come_are_a_deadlock(void **) { assert_fault(TOO_MANY_BYTES, "deadlock"); }
void wgmma_needs_its_fence(void **) { assert_fault(NO_FENCE, "no fence"); }
void wgmma_needs_its_wait(void **) { assert_fault(NO_WAIT_FOR_THE_SUMS, "without waiting for a wgmma"); }

void the_driver_refuses_rows_that_are_not_whole_packs(void **) {
    Error err;
    tensor_map(gpu, {.data = reserve<bf16>(SIDE), .rows = 2, .columns = 12, .stride = 12, .box_rows = SIDE});
    assert_refused(gpu_wait(gpu, &err), err, "cuTensorMapEncodeTiled: the driver's error 1, for 2 rows of 12");
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        gpu_test(the_kernel_is_right_without_a_fault),
        gpu_test(sums_are_not_there_before_the_wait),
        gpu_test(a_stage_that_is_loaded_again_too_soon_spoils_the_sums),
        gpu_test(a_copy_lands_only_at_a_wait),
        gpu_test(bytes_that_never_come_are_a_deadlock),
        gpu_test(wgmma_needs_its_fence),
        gpu_test(wgmma_needs_its_wait),
        gpu_test(the_driver_refuses_rows_that_are_not_whole_packs),
    };
    return cmocka_run_group_tests_name("planted faults on Hopper", tests, nullptr, nullptr);
}
