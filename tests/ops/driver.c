/* Usage: ops-driver [MODULE...]
   Tests the back end in each module, or with none, the CPU's on every instruction set that this processor has. */
#include "kernels/cpu/cpu.h"
#include "model/device.h"
#include "tests/ops/harness.h"

#include <stdio.h>

Device *device;

static const char *module;
static CpuInstructionSet instruction_set;

Device *open_device_under_test(int threads) {
    Error err;
    DeviceRequest request = {.threads = threads};
    Device *opened =
        module ? device_open_module(module, &request, &err) : cpu_open_with(&instruction_set, &request, &err);
    if (opened) return opened;
    fprintf(stderr, "ops-driver: %s\n", err.message);
    exit(EXIT_FAILURE);
}

static int run_all(void) {
    device = open_device_under_test(3);
    printf("%s\n", device->description);
    int failures =
        _cmocka_run_group_tests("operations", OPERATION_TESTS.tests, (size_t)OPERATION_TESTS.count, NULL, NULL) +
        _cmocka_run_group_tests("model", MODEL_TESTS.tests, (size_t)MODEL_TESTS.count, NULL, NULL);
    device_close(device);
    return failures;
}

int main(int argc, char **argv) {
    CpuInstructionSet sets[CPU_INSTRUCTION_SETS];
    int failures = 0, count = argc > 1 ? argc - 1 : cpu_instruction_sets(sets);
    for (int i = 0; i < count; i++) {
        if (argc > 1) {
            module = argv[1 + i];
        } else {
            instruction_set = sets[i];
        }
        failures += run_all();
    }
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
