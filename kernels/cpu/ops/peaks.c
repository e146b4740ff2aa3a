/* The processor's limits on all the device's threads: the best of a few bursts of multiplying, and of reading memory.
 */
#include "base/memory.h"
#include "base/progress.h"
#include "kernels/cpu/ops/kernels.h"

enum { TRIALS = 5, CHAINS = 12, TURNS = 1 << 22, STREAMS = 4, MEMORY_BYTES = 512 << 20, TASK_FLOATS = 1 << 20 };

static void multiply(void *context, int64_t task, int thread) {
    volatile float seed = 1; /* or the compiler would do the work */
    const Vec factor = vec_splat(seed);
    Vec sums[CHAINS];
    for (int i = 0; i < CHAINS; i++) sums[i] = vec_splat(seed);
    for (int turn = 0; turn < TURNS; turn++) {
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++) sums[i] = vec_dot(factor, factor, sums[i]);
    }
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) seed = vec_sum(sums[i]);
}

static void fill(const void *memory, int64_t begin, int64_t end) { floats_zero((float *)memory + begin, end - begin); }

static void read_through(const void *memory, int64_t begin, int64_t end) {
    Vec sum = {0};
    for (int64_t i = begin; i < begin + TASK_FLOATS / STREAMS; i += LANES) {
        Vec all = {0};
#pragma GCC unroll 4
        for (int64_t s = 0; s < STREAMS; s++) all += vec_load((const float *)memory + i + s * (TASK_FLOATS / STREAMS));
        sum += all;
    }
    *((float *)memory + begin) = vec_sum(sum);
}

void cpu_measure_peaks(Device *device, double *flops, double *bandwidth) {
    float *memory = pages_new(MEMORY_BYTES, &(Error){0});
    *flops = *bandwidth = 0;
    if (!memory) return;
    cpu_run_ranges(device, MEMORY_BYTES / sizeof *memory, TASK_FLOATS, fill, memory);
    for (int trial = 0; trial < TRIALS; trial++) {
        const double began = clock_seconds();
        cpu_run(device, cpu_threads(device), multiply, NULL);
        const double between = clock_seconds();
        cpu_run_ranges(device, MEMORY_BYTES / sizeof *memory, TASK_FLOATS, read_through, memory);
        *bandwidth = fmax(*bandwidth, MEMORY_BYTES / (clock_seconds() - between));
        *flops = fmax(*flops, 2.0 * WORD_REALS * LANES * CHAINS * TURNS * cpu_threads(device) / (between - began));
    }
    pages_free(memory, MEMORY_BYTES);
}
