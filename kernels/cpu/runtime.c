#include "kernels/cpu/runtime.h"

#include "base/arith.h"
#include "base/label.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

enum { HUGE_PAGE = 2 << 20 };

int cpu_threads(const Device *device) { return pool_threads(((const CpuDevice *)device)->pool); }

typedef struct {
    PoolTask *run;
    const void *context;
} Job;

static void run_flushing(void *context, int64_t task, int thread) {
    const Job *job = context;
#ifdef __x86_64__
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#endif
    job->run((void *)job->context, task, thread);
#ifdef __x86_64__
    _mm_setcsr(mode);
#endif
}

void cpu_run(Device *device, int64_t count, PoolTask *run, const void *context) {
    pool_run(((CpuDevice *)device)->pool, count, run_flushing, &(Job){run, context});
}

typedef struct {
    RangeTask *run;
    const void *context;
    int64_t count, stride;
} RangeJob;

static void run_range(void *context, int64_t task, int thread) {
    const RangeJob *job = context;
    job->run(job->context, task * job->stride, min64(job->count, (task + 1) * job->stride));
}

void cpu_run_ranges(Device *device, int64_t count, int64_t stride, RangeTask *run, const void *context) {
    cpu_run(device, ceil_div(count, stride), run_range, &(RangeJob){run, context, count, stride});
}

void cpu_close(Device *device) {
    pool_free(((CpuDevice *)device)->pool);
    free(device);
}

/* Only aligned stretches get huge pages, so map one page more than needed and trim both ends. */
void *cpu_reserve(Device *device, size_t bytes, Error *err) {
    size_t size = (size_t)round_up((int64_t)bytes, HUGE_PAGE);
    char *mapped = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return fail_system(err, "cannot get %s of memory", label_bytes((double)bytes).text), NULL;
    size_t lead = -(uintptr_t)mapped % HUGE_PAGE;
    if (lead) munmap(mapped, lead);
    munmap(mapped + lead + size, HUGE_PAGE - lead);
    madvise(mapped + lead, size, MADV_HUGEPAGE); /* where it is refused, small pages do */
    return mapped + lead;
}

void cpu_release(Device *device, void *memory, size_t bytes) {
    munmap(memory, (size_t)round_up((int64_t)bytes, HUGE_PAGE));
}

void cpu_copy(Device *device, void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

bool cpu_wait(Device *device, Error *err) { return true; }

void cpu_zero(Device *device, void *memory, size_t bytes) { memset(memory, 0, bytes); }

void cpu_to_reals(Device *device, void *reals, const float *floats, int64_t count) {
    if (reals != floats) memcpy(reals, floats, (size_t)count * sizeof *floats);
}
