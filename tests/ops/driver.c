/* Runs the tests of the operations on a back end.

   A fault on a GPU spoils its whole process, and a kernel may also crash or hang. So the tests run in a child process,
   and when one is cut short, a new child goes on from the next case. One failure then hides no other. */
#include "tests/ops/driver.h"

#include "kernels/cpu/cpu.h"
#include "model/device.h"
#include "tests/ops/harness.h"

#include <fnmatch.h>
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char USAGE[] =
    "Usage: ops-driver [OPTION...] [MODULE [PRECISION [PATTERN...]]]\n"
    "  MODULE       a back end's shared object, or cpu for each instruction set that this processor has, or for the\n"
    "               one that LMPIPE_CPU names (default: cpu)\n"
    "  PRECISION    " TRAINING_PRECISION_CHOICES "; for cpu, auto means both fp32 and bf16 (default: auto)\n"
    "               fp8 has tests of its own, and shares the rest with bf16\n"
    "  PATTERN      runs the tests of this name, in which * and ? are wild; tests run in the order of the patterns\n"
    "  --list       prints the names of the tests, and runs none\n"
    "  --describe   prints the device and its libraries' versions, and runs no test\n"
    "  --fail-fast  stops at the first failure\n"
    "  --timeout S  fails a case that takes more than S seconds\n"
    "  --no-fork    runs the tests in this process, for a debugger or a sanitizer; a fault ends them\n"
    "The exit status is 1 if a test fails, and 2 if the command is wrong.\n";

enum { MAX_TESTS = 256, EXIT_USAGE = 2 };

static struct {
    const char *module; /* NULL for the CPU */
    const CpuInstructionSet *instruction_set;
    Precision precision;
    bool list, describe, fail_fast, no_fork;
    unsigned timeout;
    const struct CMUnitTest *tests[MAX_TESTS];
    int test_count;
} run;

/* This lies in memory that the parent shares with its children, so it outlives a crash. */
typedef struct {
    int test;        /* the index of the one that is running */
    int cases_begun; /* of that test, by any child */
    bool device_open, in_case, failed_outside_tests;
    bool failed[MAX_TESTS];
    char case_name[256];
    char device[512];
} Progress;

Device *device;
static Progress *progress;
static int cases_met; /* of the current test, by this child */

static bool in_test(void) { return progress->device_open && progress->test < run.test_count; }

static void print_failure(const char *cause) {
    if (in_test())
        progress->failed[progress->test] = true;
    else
        progress->failed_outside_tests = true;
    printf("FAILED: %s\n", in_test() ? run.tests[progress->test]->name : "opening or closing the device");
    if (progress->in_case) printf("  case:   %s\n", progress->case_name);
    printf("  cause:  %s\n", cause);
    if (*progress->device) printf("  device: %s\n", progress->device);
}

void driver_report_failure(const char *format, ...) {
    char cause[4096];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    print_failure(cause);
    if (run.fail_fast) _exit(EXIT_FAILURE);
}

bool driver_enter_case(const char *name) {
    cases_met++;
    if (cases_met <= progress->cases_begun) return false;
    progress->cases_begun = cases_met;
    progress->in_case = true;
    snprintf(progress->case_name, sizeof progress->case_name, "%s", name);
    alarm(run.timeout);
    return true;
}

void driver_leave_case(void) { progress->in_case = false; }

/* A warning is a failure, since a back end that has fallen back on a slower way would hide a broken fast one. */
Device *open_device_under_test(int threads) {
    Error err;
    const DeviceRequest request = {.threads = threads, .precision = run.precision, .warn = driver_report_failure};
    Device *opened = run.module ? device_open_module(run.module, &request, &err)
                                : cpu_open_with(run.instruction_set, &request, &err);
    if (opened) return opened;
    print_failure(err.message);
    _exit(EXIT_FAILURE);
}

static void go_to_next_test(void) {
    progress->test++;
    progress->cases_begun = 0;
}

static bool test_returned;

static void run_current_test(void **state) {
    run.tests[progress->test]->test_func(state);
    test_returned = true;
    if (progress->failed[progress->test]) _fail(__FILE__, __LINE__);
}

static void run_remaining_tests(void) {
    alarm(run.timeout);
    device = open_device_under_test(3);
    snprintf(progress->device, sizeof progress->device, "%s%s%s", device->description, *device->versions ? "; " : "",
             device->versions);
    puts(progress->device);
    progress->device_open = true;
    for (; progress->test < run.test_count; go_to_next_test()) {
        const struct CMUnitTest test[] = {{.name = run.tests[progress->test]->name, .test_func = run_current_test}};
        cases_met = 0;
        test_returned = false;
        alarm(run.timeout);
        const bool failed = cmocka_run_group_tests(test, NULL, NULL) != 0;
        if (failed && !test_returned) {
            print_failure("the error above ended it");
            _exit(EXIT_FAILURE);
        }
        progress->failed[progress->test] |= failed; /* cmocka also fails a test that leaks. */
    }
    device_close(device);
}

/* Returns whether another child should follow. */
static bool run_child(void) {
    progress->device_open = false;
    progress->in_case = false;
    const pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_remaining_tests();
        exit(EXIT_SUCCESS);
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0) {
        perror("ops-driver");
        exit(EXIT_FAILURE);
    }
    if (status == 0 && !in_test()) return false;

    const bool reported = in_test() ? progress->failed[progress->test] : progress->failed_outside_tests;
    if (WIFSIGNALED(status))
        print_failure(WTERMSIG(status) == SIGALRM ? "it timed out" : strsignal(WTERMSIG(status)));
    else if (!reported)
        print_failure("the process exited");
    if (run.fail_fast || !in_test()) return false;
    if (!progress->in_case) go_to_next_test();
    return progress->test < run.test_count;
}

/* Runs the chosen tests on one device in one precision, and returns whether all passed. */
static bool run_chosen_tests(void) {
    *progress = (Progress){0};
    if (run.no_fork)
        run_remaining_tests();
    else
        while (run_child()) continue;
    int failures = progress->failed_outside_tests;
    for (int i = 0; i < run.test_count; i++) failures += progress->failed[i];
    if (!failures) return true;
    printf("These failed on %s:\n", *progress->device ? progress->device : "the device");
    if (progress->failed_outside_tests) puts("  opening or closing it");
    for (int i = 0; i < run.test_count; i++) {
        if (progress->failed[i]) printf("  %s\n", run.tests[i]->name);
    }
    if (run.fail_fast) exit(EXIT_FAILURE);
    return false;
}

static _Noreturn void refuse(const char *problem, const char *word) {
    fprintf(stderr, "ops-driver: %s%s\n%s", problem, word, USAGE);
    exit(EXIT_USAGE);
}

static bool run_tests_on_the_cpu(void) {
    const Precision wanted = run.precision;
    const char *only = getenv("LMPIPE_CPU");
    static CpuInstructionSet sets[CPU_INSTRUCTION_SETS];
    const int count = cpu_instruction_sets(sets);
    bool found = false;
    bool passed = true;
    for (int i = 0; i < count; i++) {
        if (only && strcasecmp(only, sets[i].name) != 0) continue;
        found = true;
        run.instruction_set = &sets[i];

        /* A set that adds only to bf16 leaves fp32 to the next set, whose own turn will come. */
        const bool fp32_repeats_the_next = !sets[i].fp32 && !only;
        if (wanted == PRECISION_AUTO && !fp32_repeats_the_next) {
            run.precision = PRECISION_FP32;
            passed &= run_chosen_tests();
        }
        if (wanted == PRECISION_FP32 && fp32_repeats_the_next) continue;
        run.precision = wanted == PRECISION_AUTO ? PRECISION_BF16 : wanted;
        passed &= run_chosen_tests();
    }
    if (!found) refuse("this processor has no instruction set named ", only);
    return passed;
}

static void choose_test(const struct CMUnitTest *test) {
    for (int i = 0; i < run.test_count; i++) {
        if (run.tests[i] == test) return;
    }
    if (run.test_count == MAX_TESTS) refuse("MAX_TESTS leaves no room for ", test->name);
    run.tests[run.test_count++] = test;
}

static void choose_tests(const char *pattern) {
    const TestList lists[] = {MEMORY_TESTS,      EMBEDDING_TESTS, NORM_TESTS,       LINEAR_TESTS, ATTENTION_TESTS,
                              KV_CACHE_TESTS,    HEAD_TESTS,      POINTWISE_TESTS,  ADAMW_TESTS,  MUON_TESTS,
                              PREPARE_QKV_TESTS, GATE_TESTS,      COLLECTIVE_TESTS, MODEL_TESTS,  FP8_TESTS};
    bool found = false;
    for (const TestList *list = lists; list < lists + COUNT_OF(lists); list++) {
        if ((list->tests == FP8_TESTS.tests) != (run.precision == PRECISION_FP8)) continue;
        for (int i = 0; i < list->count; i++) {
            if (fnmatch(pattern, list->tests[i].name, 0) != 0) continue;
            choose_test(&list->tests[i]);
            found = true;
        }
    }
    if (!found) refuse("no test is named ", pattern);
}

static void read_arguments(int argc, char **argv) {
    static const struct option OPTIONS[] = {{.name = "list", .val = 'l'},
                                            {.name = "describe", .val = 'd'},
                                            {.name = "no-fork", .val = 'n'},
                                            {.name = "fail-fast", .val = 'f'},
                                            {.name = "timeout", .has_arg = required_argument, .val = 't'},
                                            {0}};
    for (;;) {
        const int letter = getopt_long(argc, argv, "", OPTIONS, NULL);
        if (letter == -1) break;
        if (letter == 'l')
            run.list = true;
        else if (letter == 'd')
            run.describe = true;
        else if (letter == 'n')
            run.no_fork = true;
        else if (letter == 'f')
            run.fail_fast = true;
        else if (letter == 't')
            run.timeout = (unsigned)strtoul(optarg, NULL, 10);
        else
            refuse("the options are these", "");
    }
    char **words = argv + optind;
    const int count = argc - optind;
    if (count > 0 && strcmp(words[0], "cpu") != 0) run.module = words[0];
    const int precision = count > 1 ? choice_index(TRAINING_PRECISION_CHOICES, words[1]) : PRECISION_AUTO;
    if (precision < 0) refuse("there is no precision named ", words[1]);
    run.precision = (Precision)precision;
    if (run.describe) return;
    for (int i = 2; i < count; i++) choose_tests(words[i]);
    if (count <= 2) choose_tests("*");
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    if (run.list) {
        for (int i = 0; i < run.test_count; i++) puts(run.tests[i]->name);
        return EXIT_SUCCESS;
    }
    setvbuf(stdout, NULL, _IOLBF, 0); /* A child must neither inherit buffered lines nor lose its own. */
    cmocka_set_message_output(CM_OUTPUT_SUBUNIT);
    progress = mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (progress == MAP_FAILED) {
        perror("ops-driver");
        return EXIT_FAILURE;
    }
    const bool passed = run.module ? run_chosen_tests() : run_tests_on_the_cpu();
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
