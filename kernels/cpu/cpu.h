/* The CPU back end. Its reals are floats or bf16, and the thread count never changes a result's bits. */
#pragma once

#include "kernels/ops.h"

typedef struct {
    const char *name;
    const DeviceOps *fp32, *bf16; /* the first is NULL where it would be the next set's */
} CpuInstructionSet;

enum { CPU_INSTRUCTION_SETS = 4 };

/* Lists the instruction sets that this processor runs, fastest first, and returns how many. */
int cpu_instruction_sets(CpuInstructionSet sets[CPU_INSTRUCTION_SETS]);
Device *cpu_open_with(const CpuInstructionSet *set, const DeviceRequest *request, Error *err);

/* Opens the fastest, or the one that LMPIPE_CPU names. */
Device *cpu_open(const DeviceRequest *request, Error *err);
