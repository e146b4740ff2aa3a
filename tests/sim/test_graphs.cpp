/* The rules of capture, each broken once, and graphs that replay. */
#include "kernels/cuda/launch.cuh"
#include "tests/sim/harness.h"

#include <thread>

namespace {

constexpr Grid ONE_WARP = {.blocks = 1, .threads = WARP};

__global__ void add(int *total, int amount) {
    if (threadIdx.x == 0) *total += amount;
}

__global__ void add_varying(int *total, Varying<int> amount) {
    if (threadIdx.x == 0) *total += amount.get();
}

cudaError_t start_adding(cudaStream_t stream, int *total, int amount) {
    return start_kernel<add>(1, WARP, 1, 0, stream, total, amount);
}

/* Captures what `record` does, and launches that twice. Returns how the capture ended. */
template <typename Record>
cudaError_t capture(Record record, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    assert_int_equal(cudaStreamBeginCapture(gpu->stream, mode), cudaSuccess);
    record();
    const cudaError_t ended = cudaStreamEndCapture(gpu->stream, &graph);
    assert_int_equal(cudaGetLastError(), ended);
    assert_int_equal(graph != nullptr, ended == cudaSuccess);
    if (!graph) return ended;
    cudaGraphInstantiateWithFlags(&ready, graph, 0);
    cudaGraphLaunch(ready, gpu->stream);
    cudaGraphLaunch(ready, gpu->stream);
    cudaGraphExecDestroy(ready);
    cudaGraphDestroy(graph);
    return ended;
}

/* Inside a capture, the call must fail with this code. The capture then fails too, and none of its work runs. */
template <typename Call> void assert_spoils(cudaError_t code, Call call) {
    int *total = reserve<int>(1);
    cudaError_t found = cudaSuccess;
    const cudaError_t ended = capture([&] {
        start_adding(gpu->stream, total, 1);
        found = call();
    });
    assert_int_equal(ended, cudaErrorStreamCaptureInvalidated);
    assert_int_equal(found, code);
    assert_int_equal(fetch(total, 1)[0], 0);
}

template <typename Call> cudaError_t on_another_thread(Call call) {
    cudaError_t status;
    std::thread([&] { status = call(); }).join();
    return status;
}

/* A second stream, which joins a capture at fork and leaves it at join. */
struct Side {
    cudaStream_t stream;
    cudaEvent_t event;

    Side() {
        cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
        cudaEventCreate(&event);
    }
    ~Side() {
        cudaStreamDestroy(stream);
        cudaEventDestroy(event);
    }
    void fork() const {
        cudaEventRecord(event, gpu->stream);
        cudaStreamWaitEvent(stream, event, 0);
    }
    void join() const {
        cudaEventRecord(event, stream);
        cudaStreamWaitEvent(gpu->stream, event, 0);
    }
};

void a_capture_runs_nothing_and_each_launch_runs_it_all(void **) {
    int *total = reserve<int>(1);
    const cudaError_t ended = capture([&] {
        start_adding(gpu->stream, total, 1);
        start_adding(gpu->stream, total, 10);
    });
    assert_int_equal(ended, cudaSuccess);
    assert_int_equal(fetch(total, 1)[0], 22);
}

void the_default_stream_cannot_be_captured_or_used_beside_a_capture(void **) {
    assert_int_equal(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal), cudaErrorStreamCaptureUnsupported);
    assert_int_equal(cudaGetLastError(), cudaErrorStreamCaptureUnsupported);
    assert_spoils(cudaErrorStreamCaptureImplicit, [] { return start_adding(nullptr, nullptr, 1); });
}

void waiting_or_asking_spoils_a_capture(void **) {
    const Side side;
    float time;
    assert_spoils(cudaErrorStreamCaptureUnsupported, [] { return cudaStreamSynchronize(gpu->stream); });
    assert_spoils(cudaErrorStreamCaptureUnsupported, [] { return cudaStreamQuery(gpu->stream); });
    assert_spoils(cudaErrorStreamCaptureUnsupported, [&] {
        side.fork();
        return cudaStreamSynchronize(side.stream);
    });
    assert_spoils(cudaErrorCapturedEvent, [&] {
        side.fork();
        return cudaEventElapsedTime(&time, side.event, side.event);
    });
}

void allocating_spoils_a_capture_and_in_global_mode_from_any_thread(void **) {
    void *memory;
    const auto allocate = [&] { return cudaMalloc(&memory, 1); };
    assert_spoils(cudaErrorStreamCaptureUnsupported, allocate);
    assert_spoils(cudaErrorStreamCaptureUnsupported, [&] { return cudaMallocHost(&memory, 1); });
    assert_spoils(cudaErrorStreamCaptureUnsupported, [&] { return on_another_thread(allocate); });
    assert_int_equal(capture(allocate, cudaStreamCaptureModeThreadLocal), cudaErrorStreamCaptureInvalidated);
    assert_int_equal(capture([&] { on_another_thread(allocate); }, cudaStreamCaptureModeThreadLocal), cudaSuccess);
    assert_spoils(cudaErrorStreamCaptureUnsupported, [&] { return cudaFree(memory); });
}

void a_capture_ends_on_its_own_stream_and_thread(void **) {
    const Side side;
    cudaGraph_t graph;
    assert_spoils(cudaErrorStreamCaptureUnmatched, [&] {
        side.fork();
        return cudaStreamEndCapture(side.stream, &graph);
    });
    assert_spoils(cudaErrorStreamCaptureWrongThread,
                  [&] { return on_another_thread([&] { return cudaStreamEndCapture(gpu->stream, &graph); }); });
}

void a_side_stream_must_be_joined(void **) {
    const Side side;
    int *total = reserve<int>(1);
    const auto never_joined = [&] {
        side.fork();
        start_adding(side.stream, total, 1);
    };
    const auto joined_too_soon = [&] {
        side.fork();
        side.join();
        start_adding(side.stream, total, 1);
    };
    const auto joined = [&] {
        side.fork();
        start_adding(side.stream, total, 1);
        side.join();
    };
    assert_int_equal(capture(never_joined), cudaErrorStreamCaptureUnjoined);
    assert_int_equal(capture(joined_too_soon), cudaErrorStreamCaptureUnjoined);
    assert_int_equal(capture(joined), cudaSuccess);
    assert_int_equal(fetch(total, 1)[0], 2);
}

void a_capture_cannot_wait_for_work_outside_it(void **) {
    const Side side;
    cudaEventRecord(side.event, side.stream);
    assert_spoils(cudaErrorStreamCaptureIsolation, [&] { return cudaStreamWaitEvent(gpu->stream, side.event, 0); });
}

/* The first run is launched plainly, and the second is captured. Later runs replay the second's arguments, except
   for a Varying one, which is sent anew each time. */
void a_graph_freezes_arguments_but_not_what_is_sent(void **) {
    int *totals = reserve<int>(2);
    for (int amount : {1, 10, 100, 1000}) {
        gpu_begin_graph(gpu, 0);
        launch<add>(gpu, "", ONE_WARP, totals, amount);
        launch<add_varying>(gpu, "", ONE_WARP, totals + 1, varying(gpu, amount));
        gpu_end_graph(gpu);
    }
    assert_true(fetch(totals, 2) == std::vector<int>({31, 1111}));
}

void a_copy_cuts_a_graph_in_two(void **) {
    int *total = reserve<int>(1);
    std::vector<int> halfway(3);
    std::vector<int64_t> launches;
    for (int &seen : halfway) {
        const int64_t before = gpu->launches;
        gpu_begin_graph(gpu, 0);
        for (int i = 0; i < 10; i++) {
            if (i == 4) gpu_download(gpu, &seen, total, sizeof seen);
            launch<add>(gpu, "", ONE_WARP, total, 1);
        }
        gpu_end_graph(gpu);
        launches.push_back(gpu->launches - before);
    }
    assert_int_equal(fetch(total, 1)[0], 30);
    assert_true(halfway == std::vector<int>({4, 14, 24}));
    assert_true(launches == std::vector<int64_t>({10, 2, 2}));
}

void more_numbers_than_one_copy_holds_all_arrive(void **) {
    constexpr int COUNT = 5000;
    int *total = reserve<int>(1);
    for (int run = 1; run <= 3; run++) {
        gpu_begin_graph(gpu, 0);
        for (int i = 1; i <= COUNT; i++) launch<add_varying>(gpu, "", ONE_WARP, total, varying(gpu, run * i));
        gpu_end_graph(gpu);
    }
    assert_int_equal(fetch(total, 1)[0], 6 * COUNT * (COUNT + 1) / 2);
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        gpu_test(a_capture_runs_nothing_and_each_launch_runs_it_all),
        gpu_test(the_default_stream_cannot_be_captured_or_used_beside_a_capture),
        gpu_test(waiting_or_asking_spoils_a_capture),
        gpu_test(allocating_spoils_a_capture_and_in_global_mode_from_any_thread),
        gpu_test(a_capture_ends_on_its_own_stream_and_thread),
        gpu_test(a_side_stream_must_be_joined),
        gpu_test(a_capture_cannot_wait_for_work_outside_it),
        gpu_test(a_graph_freezes_arguments_but_not_what_is_sent),
        gpu_test(a_copy_cuts_a_graph_in_two),
        gpu_test(more_numbers_than_one_copy_holds_all_arrive),
    };
    return cmocka_run_group_tests_name("graphs", tests, nullptr, nullptr);
}
