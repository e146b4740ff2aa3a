/* The part of the CPU back end that is the same for every instruction set: threads, memory and ranks. */
#pragma once

#include "base/pool.h"
#include "kernels/cpu/mpi.h"

typedef struct {
    Device device;
    Pool *pool;
    const MpiModule *mpi;      /* NULL without a communicator */
    const DeviceOps *bf16_ops; /* Under fp8, Device.ops is fp8_ops, which call these. */
    DeviceOps fp8_ops;
} CpuDevice;

int cpu_threads(const Device *device);

/* pool_run, with subnormal numbers flushed to zero: a softmax makes many, and some processors crawl on them. */
void cpu_run(Device *device, int64_t count, PoolTask *run, const void *context);

/* Cuts 0 .. count into ranges of `stride`, and runs them in parallel. */
typedef void RangeTask(const void *context, int64_t begin, int64_t end);
void cpu_run_ranges(Device *device, int64_t count, int64_t stride, RangeTask *run, const void *context);

void cpu_close(Device *device);
void *cpu_reserve(Device *device, size_t bytes, Error *err);
void cpu_release(Device *device, void *memory, size_t bytes);
void cpu_copy(Device *device, void *to, const void *from, size_t bytes);
bool cpu_wait(Device *device, Error *err);
void cpu_zero(Device *device, void *memory, size_t bytes);

/* These do nothing: the CPU has no graphs to capture, and no algorithms to choose among by timing. */
void cpu_begin_graph(Device *device, uint64_t name);
void cpu_nothing(Device *device);
const char *cpu_end_tuning(Device *device);
bool cpu_adopt_tuning(Device *device, const char *choices);

/* The communicator is MPI_COMM_WORLD, and the caller starts and finishes MPI. */
bool cpu_comm_unique_id(Device *device, Communicator *comm, Error *err);
bool cpu_comm_init(Device *device, const Communicator *comm, Error *err);
void cpu_start_collectives(Device *device, const Collective *collectives, int64_t count);
void cpu_await_collectives(Device *device);
void cpu_comm_destroy(Device *device, bool together);
