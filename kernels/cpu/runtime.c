#include "kernels/cpu/runtime.h"

#include "base/arith.h"
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

int cpu_threads(const Device *device) { return pool_threads(((const CpuDevice *)device)->pool); }

typedef struct {
    PoolTask *run;
    const void *context;
} Job;

static void run_without_subnormals(void *context, int64_t task, int thread) {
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
    pool_run(((CpuDevice *)device)->pool, count, run_without_subnormals, &(Job){.run = run, .context = context});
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
    cpu_run(device, ceil_div(count, stride), run_range,
            &(RangeJob){.run = run, .context = context, .count = count, .stride = stride});
}

void cpu_close(Device *device) {
    cpu_comm_destroy(device, /* together */ false);
    pool_free(((CpuDevice *)device)->pool);
    free(device);
}

void *cpu_reserve(Device *device, size_t bytes, Error *err) { return pages_new(bytes, err); }

/* A rank that fails by itself may release its memory before it leaves, and cannot wait for the others then. */
void cpu_release(Device *device, void *memory, size_t bytes) {
    const CpuDevice *cpu = (CpuDevice *)device;
    if (cpu->mpi && cpu->mpi->uses(memory, bytes)) cpu->mpi->abort();
    pages_free(memory, bytes);
}

void cpu_copy(Device *device, void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

bool cpu_wait(Device *device, Error *err) {
    const CpuDevice *cpu = (CpuDevice *)device;
    return !cpu->mpi || cpu->mpi->check(err);
}

void cpu_zero(Device *device, void *memory, size_t bytes) { memset(memory, 0, bytes); }

void cpu_begin_graph(Device *device, uint64_t name) {}
void cpu_nothing(Device *device) {}
const char *cpu_end_tuning(Device *device) { return ""; }
bool cpu_adopt_tuning(Device *device, const char *choices) { return !*choices; }

bool cpu_comm_unique_id(Device *device, Communicator *comm, Error *err) { return true; }

bool cpu_comm_init(Device *device, const Communicator *comm, Error *err) {
    CpuDevice *cpu = (CpuDevice *)device;
    cpu->mpi = mpi_load(err);
    return cpu->mpi != NULL;
}

void cpu_start_collectives(Device *device, const Collective *collectives, int64_t count) {
    ((CpuDevice *)device)->mpi->start_collectives(collectives, count);
}

void cpu_await_collectives(Device *device) {
    const CpuDevice *cpu = (CpuDevice *)device;
    if (cpu->mpi) cpu->mpi->await_collectives();
}

void cpu_comm_destroy(Device *device, bool together) {
    CpuDevice *cpu = (CpuDevice *)device;
    if (cpu->mpi && !together) cpu->mpi->abort();
    cpu->mpi = NULL;
}
