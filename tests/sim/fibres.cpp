/* A fibre for each thread of a cluster, which is usually one block. A warp runs until all its lanes are at a barrier or
   done, and only then the next, so a kernel that counts on any order between warps goes wrong. */
#include "tests/sim/sim.h"

#include <numeric>
#include <random>
#include <stdarg.h>
#include <stdio.h>
#include <ucontext.h>

namespace sim {

uint3 thread_index, block_index;
dim3 block_size, grid_size;
unsigned last_blocks_only;
Running running;
cudaError_t fault_code;
std::string fault_text;

namespace {

constexpr int MOST_THREADS = 1024;
constexpr int STACK_BYTES = (32 << 10) + 192; /* The odd size spreads the stacks over the cache. */

#ifdef __x86_64__
/* A kernel switches fibres for every shuffle and mma, and swapcontext would make a system call each time. */
using Context = void *;
extern "C" void sim_switch(Context *save, Context *load);
asm(R"(
    .pushsection .text
    .globl sim_switch
    .hidden sim_switch
sim_switch:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
    .popsection
)");

void prepare(Context &context, char *stack, void (*entry)()) {
    void **top = (void **)(stack + STACK_BYTES);
    top[-2] = (void *)entry; /* The first `ret` goes here, and leaves the stack aligned as a call would. */
    context = top - 8;       /* Six registers are popped before it. */
}
#else
using Context = ucontext_t;
void sim_switch(Context *save, Context *load) { swapcontext(save, load); }

void prepare(Context &context, char *stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, entry, 0);
}
#endif

enum State { READY, AT_WARP_BARRIER, WAITING, AT_BLOCK_BARRIER, AT_CLUSTER_BARRIER, DONE };

struct Fibre {
    Context context;
    State state;
    int line;
    WarpOperation *operation;
    void *operands; /* under WAITING, the test of whether it may go on */
};

Fibre fibres[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
Context scheduler;
Launch current;
std::minstd_rand generator;

/* The warp that runs, and its lanes' order: first, first + step, and so on, modulo the warp's size. */
struct {
    unsigned base, first, step, turn;
} warp;

unsigned fibre_index() { return running.rank * current.threads + thread_index.x; }

Context *enter_lane() {
    thread_index.x = warp.base + (warp.first + warp.turn * warp.step) % WARP_SIZE;
    running.stack_low = stacks[fibre_index()];
    running.stack_high = running.stack_low + STACK_BYTES;
    return &fibres[fibre_index()].context;
}

/* Stops the running lane. It hands straight on to the next, so that the processor predicts the return addresses. */
void stop(State state, int line, WarpOperation *operation, void *operands) {
    Fibre &self = fibres[fibre_index()];
    self.state = state;
    self.line = line;
    self.operation = operation;
    self.operands = operands;
    warp.turn++;
    sim_switch(&self.context, warp.turn < WARP_SIZE ? enter_lane() : &scheduler);
}

void run_thread() {
    current.call(current.arguments);
    stop(DONE, 0, nullptr, nullptr);
}

/* Faults unless these threads have all stopped at the same place. */
bool have_converged(unsigned first, unsigned count) {
    for (unsigned other = first; other < first + count; other++) {
        const Fibre &a = fibres[first];
        const Fibre &b = fibres[other];
        if (a.state == b.state && a.line == b.line && a.operation == b.operation) continue;
        fault(cudaErrorLaunchFailure,
              "divergent barrier in %s: thread %u waits at line %d, and thread %u at line %d (0: it has ended)",
              current.kernel->name, first, a.line, other, b.line);
        return false;
    }
    return true;
}

/* Only __syncwarp orders a warp's accesses to memory; a shuffle does not. */
void synchronise_warp(void *const[WARP_SIZE]) { running.epoch += EPOCH; }

/* Runs a warp up to a wait, the block's next barrier, or its end. `index` counts the cluster's warps. */
void run_warp(unsigned first_block, unsigned index) {
    running.rank = index * WARP_SIZE / current.threads;
    block_index.x = first_block + running.rank;
    warp.base = index * WARP_SIZE % current.threads;
    warp.first = (unsigned)generator();
    warp.step = (unsigned)generator() | 1; /* An odd step visits every lane. */
    running.epoch += EPOCH;
    running.warp_began = running.epoch;
    const Fibre *lanes = fibres + (size_t)index * WARP_SIZE;

    /* The race check does not follow who arrived at an mbarrier, so it takes a wait to order all that came before. */
    if (lanes->state == WAITING) running.block_began = running.epoch;
    for (;;) {
        warp.turn = 0;
        running.active = true;
        sim_switch(&scheduler, enter_lane());
        running.active = false;
        if (fault_code || !have_converged(index * WARP_SIZE, WARP_SIZE) || lanes->state != AT_WARP_BARRIER) return;
        void *operands[WARP_SIZE];
        for (int lane = 0; lane < WARP_SIZE; lane++) operands[lane] = lanes[lane].operands;
        lanes->operation(operands);
    }
}

bool can_run(const Fibre &lane) {
    if (lane.state == WAITING) return (*static_cast<const std::function<bool()> *>(lane.operands))();
    return lane.state == READY;
}

/* Runs the warps until each is at a barrier or done. TMA's copies land only when no warp can go on without one. */
void run_to_barrier(unsigned first_block, unsigned *order, unsigned warps) {
    for (bool has_moved = true; has_moved && !fault_code;) {
        has_moved = false;
        std::shuffle(order, order + warps, generator);
        for (unsigned i = 0; i < warps && !fault_code; i++) {
            if (!can_run(fibres[(size_t)order[i] * WARP_SIZE])) continue;
            run_warp(first_block, order[i]);
            has_moved = true;
        }
        has_moved = has_moved || land_a_tma_copy();
    }
    for (unsigned thread = 0; thread < warps * WARP_SIZE; thread += WARP_SIZE) {
        if (fibres[thread].state != WAITING) continue;
        fault(cudaErrorLaunchTimeout, "deadlock in %s: thread %u waits for ever at line %d", current.kernel->name,
              thread, fibres[thread].line);
    }
}

/* A cluster's blocks must reach their own barriers in step, which is more than a card asks. */
void run_cluster(unsigned first_block) {
    const unsigned threads = current.cluster * current.threads;
    start_shared_memory(current.shared_bytes);
    forget_copies();
    forget_mbarriers();
    forget_wgmmas();
    for (unsigned thread = 0; thread < threads; thread++) prepare(fibres[thread].context, stacks[thread], run_thread);
    unsigned order[MOST_THREADS / WARP_SIZE];
    const unsigned warps = threads / WARP_SIZE;
    std::iota(order, order + warps, 0);
    do {
        running.block_began = running.epoch + EPOCH;
        for (unsigned thread = 0; thread < threads; thread += WARP_SIZE) fibres[thread].state = READY;
        run_to_barrier(first_block, order, warps);
    } while (!fault_code && have_converged(0, threads) && fibres[0].state != DONE);
    check_no_wgmma_is_left();
    check_no_tma_copy_is_left();
}

BlockRange blocks_to_run(const Launch &launch) {
    if (takes_census) return census_sample(launch);
    const unsigned count = last_blocks_only ? min(last_blocks_only, launch.blocks) : launch.blocks;
    return {.first = launch.blocks - count, .count = count};
}

} // namespace

void run_grid(const Launch &launch) {
    current = launch;
    current.kernel->launches++;
    block_size = launch.threads;
    grid_size = launch.blocks;
    const BlockRange range = blocks_to_run(launch);
    std::vector<unsigned> clusters(range.count / launch.cluster);
    std::iota(clusters.begin(), clusters.end(), range.first / launch.cluster);
    std::shuffle(clusters.begin(), clusters.end(), generator);
    for (size_t i = 0; i < clusters.size() && !fault_code; i++) run_cluster(clusters[i] * launch.cluster);
    if (takes_census) census_finish(launch);
}

void run_across_warp(WarpOperation *operation, void *operands, int line) {
    stop(AT_WARP_BARRIER, line, operation, operands);
}

void wait_until(const std::function<bool()> &is_ready, int line) {
    stop(WAITING, line, nullptr, const_cast<std::function<bool()> *>(&is_ready));
}

unsigned cluster_size() { return current.cluster; }

void fault(cudaError_t code, const char *format, ...) {
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    if (!fault_code) {
        fault_code = code;
        fault_text = text;
    }
    if (!running.active) return;
    fault_text += ", by thread " + std::to_string(thread_index.x) + " of block " + std::to_string(block_index.x) +
                  " in " + current.kernel->name;
    sim_switch(&fibres[fibre_index()].context, &scheduler);
}

} // namespace sim

void __syncthreads(int line) { sim::stop(sim::AT_BLOCK_BARRIER, line, nullptr, nullptr); }
void __syncwarp(int line) { sim::run_across_warp(sim::synchronise_warp, nullptr, line); }
void sync_cluster() { sim::stop(sim::AT_CLUSTER_BARRIER, __LINE__, nullptr, nullptr); }
