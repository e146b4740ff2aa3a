/* Hopper's wgmma. Each warp has 16 rows of it. It runs as late as it can, at the wait, and reads its operands only
   then. So using its sums before that, or changing its operands, gives a wrong result. */
#include "tests/sim/fragments.h"
#include "tests/sim/sim.h"

#include <array>
#include <cuda_bf16.h>
#include <deque>
#include <vector>

namespace sim {
namespace {

constexpr int ROWS = 16, DEPTH = 16, MOST_COLUMNS = 256;

using Instruction = std::array<Wgmma, WARP_SIZE>; /* as each lane gave it */
using Group = std::vector<Instruction>;

struct Queue {
    bool is_fenced;
    Group open;
    std::deque<Group> committed;
};

std::map<unsigned, Queue> queues;

Queue &own_queue() { return queues[(cluster_rank() * blockDim.x + threadIdx.x) / WARP_SIZE]; }

float float_at(const void *bf16) { return *static_cast<const __nv_bfloat16 *>(bf16); }

float operand(uint64_t descriptor, int row, int k, bool n_major) {
    const auto field = [&](int bit) { return (unsigned)(descriptor >> bit & 0x3fff) * 16; };
    const unsigned address = swizzled(field(0) + wgmma_operand_byte(row, k, n_major, field(16), field(32)));
    return float_at(shared_memory_of(cluster_rank()) + address);
}

void execute(const Instruction &lanes) {
    const Wgmma &first = lanes[0];
    const int first_row = warp_index() % 4 * ROWS;
    float a[ROWS][DEPTH];
    float b[DEPTH][MOST_COLUMNS];
    float c[ROWS][MOST_COLUMNS] = {};
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        const auto *held = reinterpret_cast<const uint16_t *>(lanes[lane].a_registers);
        for (int value = 0; value < 8; value++) {
            const auto [row, k] = mma_a(lane, value);
            a[row][k] = held ? float_at(held + value) : operand(first.a_descriptor, first_row + row, k, false);
        }
    }
    for (int k = 0; k < DEPTH; k++) {
        for (int n = 0; n < first.columns; n++) b[k][n] = operand(first.b_descriptor, n, k, first.n_major);
        for (int m = 0; m < ROWS; m++) {
            for (int n = 0; n < first.columns; n++) c[m][n] += a[m][k] * b[k][n];
        }
    }
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        float *sums = lanes[lane].sums;
        for (int i = 0; i < first.columns / 2; i++)
            sums[i] = (first.adds ? sums[i] : 0) + c[wgmma_c(lane, i).row][wgmma_c(lane, i).column];
    }
}

void start(void *const lanes[WARP_SIZE]) {
    Queue &queue = own_queue();
    Instruction instruction;
    for (int lane = 0; lane < WARP_SIZE; lane++) instruction[lane] = *static_cast<const Wgmma *>(lanes[lane]);
    if (!queue.is_fenced) fault(cudaErrorLaunchFailure, "race: a wgmma follows a wait with no fence between");
    if (instruction[0].b_descriptor >> 46 != 1 << 16)
        fault(cudaErrorNotSupported, "the simulator takes only the 128-byte swizzle, with no base offset");
    queue.open.push_back(instruction);
}

void fence(void *const[WARP_SIZE]) { own_queue().is_fenced = true; }

void commit(void *const[WARP_SIZE]) {
    Queue &queue = own_queue();
    queue.committed.push_back(std::move(queue.open));
    queue.open.clear();
}

void wait(void *const lanes[WARP_SIZE]) {
    Queue &queue = own_queue();
    queue.is_fenced = false;
    for (; (int)queue.committed.size() > *static_cast<int *>(lanes[0]); queue.committed.pop_front()) {
        for (const Instruction &instruction : queue.committed.front()) execute(instruction);
    }
}

} // namespace

void forget_wgmmas() { queues.clear(); }

void check_no_wgmma_is_left() {
    for (const auto &[warp, queue] : queues) {
        if (!queue.open.empty() || !queue.committed.empty())
            fault(cudaErrorLaunchFailure, "warp %u ended without waiting for a wgmma", warp);
    }
}

void start_wgmma(const Wgmma &own) { run_across_warp(start, const_cast<Wgmma *>(&own), __LINE__); }
void await_wgmmas(int pending) { run_across_warp(wait, &pending, __LINE__); }

} // namespace sim

void wgmma_fence() { sim::run_across_warp(sim::fence, nullptr, __LINE__); }
void wgmma_commit() { sim::run_across_warp(sim::commit, nullptr, __LINE__); }
