#include "kernels/cpu/cpu.h"

#include "base/label.h"
#include "base/machine.h"
#include "base/memory.h"
#include "kernels/cpu/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

/* ops/ is compiled once for each. */
extern const DeviceOps cpu_ops_avx512, cpu_ops_avx2, cpu_ops_portable;

int cpu_instruction_sets(CpuInstructionSet sets[CPU_INSTRUCTION_SETS]) {
    int count = 0;
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f")) sets[count++] = (CpuInstructionSet){"AVX512", &cpu_ops_avx512};
    if (avx2) sets[count++] = (CpuInstructionSet){"AVX2", &cpu_ops_avx2};
#endif
    sets[count++] = (CpuInstructionSet){"portable", &cpu_ops_portable};
    return count;
}

Device *cpu_open_with(const CpuInstructionSet *set, const DeviceRequest *request, Error *err) {
    if (request->precision > PRECISION_FP32)
        return fail(err, "the CPU computes in fp32 only, so this --precision needs a GPU"), NULL;
    Pool *pool = pool_new(request->threads, err);
    CpuDevice *cpu = pool ? memory_new(1, sizeof *cpu, err) : NULL;
    if (!cpu) return pool_free(pool), NULL;
    cpu->pool = pool;
    cpu->device = (Device){.ops = set->ops,
                           .precision = PRECISION_FP32,
                           .real_size = sizeof(float),
                           .memory_bytes = machine_memory(""),
                           .uses_host_memory = true,
                           .pass_tokens = 2048};
    snprintf(cpu->device.description, sizeof cpu->device.description, "CPU (%s, %s)", set->name,
             label_counted(pool_threads(pool), "thread").text);
    return &cpu->device;
}

Device *cpu_open(const DeviceRequest *request, Error *err) {
    CpuInstructionSet sets[CPU_INSTRUCTION_SETS];
    int count = cpu_instruction_sets(sets);
    const char *wanted = getenv("LMPIPE_CPU");
    for (int i = 0; i < count; i++) {
        if (!wanted || !*wanted || strcasecmp(wanted, sets[i].name) == 0) return cpu_open_with(&sets[i], request, err);
    }
    fail(err, "LMPIPE_CPU is '%s', but this processor runs only:", wanted);
    for (int i = 0; i < count; i++) fail_more(err, " %s", sets[i].name);
    return NULL;
}
