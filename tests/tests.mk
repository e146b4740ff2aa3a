# The tests, linters and benchmarks. The Makefile includes this.

UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(wildcard tests/unit/test_*.c))
OPS_DRIVER := $(BUILD)/tests/ops-driver
WIDE_MODULE := $(BUILD)/tests/wide.so
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

# Public files for check-reference and bench; pipelines/fetch.sh gets what it can of those that are not there.
DATA ?= ../shared/data
FETCHED := $(or $(LMPIPE_DATA),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lmpipe)

C_FILES = $(shell find kernels lib tools tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
SHELL_FILES = .ci/run $(shell find lib pipelines tests -name '*.sh' -o -name '*.bash' -o -name '*.bats')

include tests/sim/sim.mk
include tests/fuzz/fuzz.mk
include tests/mutants/mutants.mk
include tests/gpu/gpu.mk

.PHONY: check test test-broken-tools test-network test-cluster test-programs run-tests cuda-test-programs \
        one-card-module run-tests-sanitized run-tests-plain run-cuda-tests lint lint-statements format check-reference bench \
        bench-network

# Tests also wait, for the disk and for each other's processes, so one more job than cores keeps the cores busy.
TEST_JOBS = $(if $(findstring -j,$(MAKEFLAGS)),,-j$(shell expr $$(nproc) + 1)) --output-sync

# The tests on the CPU, but for the slow ones. It leaves the sanitizers, the fuzzers and CUDA to make test.
check:
	@pipelines/setup.sh build test
	@$(MAKE) $(JOBS) test-programs NVCC=
	@$(MAKE) $(TEST_JOBS) run-tests TAGS='!slow' WIDE_TESTS= NVCC=
	@echo "The quick tests pass. make test runs them all."

# All is built first. Then each test program and each bats file is a job of its own, so that they run side by side.
test:
	@pipelines/setup.sh build test
	@$(MAKE) $(JOBS) test-programs cuda-test-programs fuzz-programs sanitized-test-programs
	@$(MAKE) $(TEST_JOBS) run-cuda-tests run-tests-sanitized run-tests-plain run-fuzz-tests
	@echo "All tests pass."

run-tests-sanitized:
	@$(MAKE) sanitized-run-tests TAGS='$(SANITIZED_TAGS)'

run-tests-plain:
	@$(MAKE) run-tests TAGS='$(PLAIN_TAGS)'

# This tests the tests: each one that runs a tool must fail when the tools are broken.
test-broken-tools:
	@pipelines/setup.sh build test
	@$(MAKE) $(JOBS) test-programs cuda-test-programs
	@$(MAKE) $(TEST_JOBS) --keep-going $(addprefix broken/,$(CLI_TESTS) $(filter %.bats,$(CUDA_TESTS)))

broken/%.bats:
	@tests/broken_tools.sh $(BUILD) $*.bats

# Any target again, under AddressSanitizer and UndefinedBehaviorSanitizer.
sanitized-%:
	@$(MAKE) $* BUILD=$(BUILD)/sanitized SANITIZE="$(SANITIZERS)" CFLAGS="-O2 -g1"

test-network:
	@pipelines/setup.sh build test network
	@$(MAKE) $(JOBS) programs
	LMPIPE_BUILD="$(abspath $(BUILD))" bats --print-output-on-failure tests/network

bench-network:
	@pipelines/setup.sh build test network python
	@$(MAKE) $(JOBS) programs
	python3 -B tests/bench/slow_link.py $(BUILD)/bin

test-cluster:
	@pipelines/setup.sh build test network cluster python
	@$(MAKE) $(JOBS) programs $(BUILD)/tests/faults.so $(SIM_MODULE)
	LMPIPE_BUILD="$(abspath $(BUILD))" bats --print-output-on-failure tests/cluster

# A sanitizer's report must not pass for a tool's own status 1.
export ASAN_OPTIONS = exitcode=99
export UBSAN_OPTIONS = exitcode=99:print_stacktrace=1

CLI_TESTS := $(wildcard tests/cli/*.bats)

# A test of a bats file runs if it matches one word of TAGS, or if there is none. tests/cli/common.bash explains them.
# SANITIZED_TAGS and PLAIN_TAGS together match every test.
TAGS :=
SANITIZED_TAGS := !no-sanitizers,!no-tools
PLAIN_TAGS := !slow no-sanitizers no-tools

# The stand-in for AVX-512 is not repeated under the sanitizers where they can watch the real thing.
WIDE_TESTS := $(if $(and $(SANITIZE),$(shell grep -ls avx512_bf16 /proc/cpuinfo)),,wide-fp32 wide-bf16)

test-programs: programs $(BUILD)/tests/faults.so $(BUILD)/tests/faulty.so $(UNIT_TESTS) $(OPS_DRIVER) $(if $(WIDE_TESTS),$(WIDE_MODULE))
run-tests: $(addprefix run/,$(CLI_TESTS) tests/ops/driver.bats $(OPS_DRIVER) $(WIDE_TESTS) $(UNIT_TESTS))

run/%.bats: test-programs
	LMPIPE_BUILD="$(abspath $(BUILD))" bats --print-output-on-failure $(TAGS:%=--filter-tags '%') $*.bats

run/wide-%: test-programs
	$(OPS_DRIVER) $(WIDE_MODULE) $*

run/%: test-programs
	$*

ifneq ($(CUDA_INCLUDE),)
CUDA_TESTS := $(wildcard tests/sim/*.bats $(if $(CUDA_MISSING),,tests/gpu/*.bats)) $(SIM_TESTS)
cuda-test-programs: $(SIM_MODULE) $(SIM_TESTS) $(BUILD)/tests/exclusive.so one-card-module
run-cuda-tests: $(addprefix run/,$(CUDA_TESTS))
$(addprefix run/,$(CUDA_TESTS)): cuda-test-programs

# The module for every card takes five minutes to compile, so that is left to lint.
one-card-module: $(LIBRARY)
	@$(MAKE) cuda CUDA_ARCH=90 CUDA_MODULE=$(BUILD)/tests/cuda.so CUDA_OBJECTS=$(BUILD)/obj/one-card
else
run-cuda-tests:
	@echo "SKIPPED: the simulator and every CUDA test need CUDA's headers, but $(CUDA_MISSING)" >&2
	@test -z "$(REQUIRE_CUDA)"
endif

$(BUILD)/tests/test_%: $(BUILD)/obj/tests/unit/test_%.o $(BUILD)/obj/tests/unit/scratch.o $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) -o $@ $^ $(LIBS) -lcmocka

$(OPS_DRIVER): $(call objects,$(filter-out %_module.c,$(wildcard tests/ops/*.c))) $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) -o $@ $^ $(LIBS) -lcmocka

$(BUILD)/tests/grades: $(BUILD)/obj/tests/reference/grades.o $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) -o $@ $^ $(LIBS)

test-programs: $(BUILD)/tests/mpi-ranks
$(BUILD)/tests/mpi-ranks: $(BUILD)/obj/tests/cli/mpi_ranks.o $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) -o $@ $^ $(LIBS)

test-programs: $(BUILD)/tests/meanwhile.so
$(BUILD)/tests/faults.so $(BUILD)/tests/meanwhile.so: $(BUILD)/tests/%.so: tests/cli/%.c
	@mkdir -p $(@D)
	@$(CC) $(LANGUAGE) $(WARNINGS) -fPIC -shared -o $@ $<

$(BUILD)/tests/faulty.so: $(BUILD)/obj/tests/ops/faulty_module.o $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) -shared -Wl,--exclude-libs,ALL -o $@ $^ $(LIBS)

$(BUILD)/tests/exclusive.so: $(BUILD)/obj/tests/cli/exclusive_module.o $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) -shared -Wl,--exclude-libs,ALL -o $@ $^ $(LIBS)

ISA_wide := -DFLOAT_ISA=wide -DLANES=16 -ffp-contract=off -Wno-psabi
ISA_wide_dots := $(ISA_wide) -DBF16 -DBF16_DOTS
$(foreach isa,wide wide_dots,$(eval $(call isa_rule,$(isa))))
$(WIDE_MODULE): $(BUILD)/obj/tests/ops/wide_module.o $(call isa_objects,wide) $(call isa_objects,wide_dots) $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) -shared -Wl,--exclude-libs,ALL -o $@ $^ $(LIBS)

# The CPU operations are analysed as the portable and the widest build see them, and the CUDA ones as the simulator does.
AS_PORTABLE = $(LANGUAGE) -isystem $(MPI_INCLUDE) -DISA=portable $(ISA_portable)
AS_WIDEST = $(LANGUAGE) -DISA=wide_dots $(ISA_wide_dots)
CPU_KERNELS = $(wildcard kernels/cpu/ops/*.c)
CXX_FILES = $(if $(CUDA_INCLUDE),$(CUDA_SOURCES) $(wildcard tests/sim/*.cpp))

# $(call for_each,FILES,COMMAND) runs the command on all cores, with each file in place of its {}.
for_each = echo $1 | tr ' ' '\n' | xargs -P $(shell nproc) -I{} $2
TIDY := clang-tidy --quiet --extra-arg=-fno-caret-diagnostics

# One thing to a statement, and no assertion that cannot fail.
lint-statements:
	@echo tests/statements.sh
	@$(call for_each,$(filter %.c,$(C_FILES)),tests/statements.sh {} -- $(AS_PORTABLE))
	@$(call for_each,$(CPU_KERNELS),tests/statements.sh {} -- $(AS_WIDEST))
	@$(call for_each,$(CXX_FILES),tests/statements.sh {} -- $(SIM_LANGUAGE))
	tests/assertions.sh tests/*/*.bats tests/*/*.bash

lint:
	@pipelines/setup.sh build test lint python
	@$(MAKE) $(JOBS) all $(if $(CUDA_INCLUDE),sim) $(if $(CUDA_MISSING),,gpu-kit) BUILD=$(BUILD)/strict WERROR=1
	$(if $(CUDA_MISSING),,test $$(stat -c %s $(BUILD)/strict/gpu-kit.tar.gz) -lt 50000000)
	clang-format --dry-run --Werror $(C_FILES)
	@echo clang-tidy
	@$(call for_each,$(filter %.c,$(C_FILES)),$(TIDY) {} -- $(AS_PORTABLE))
	@$(call for_each,$(CPU_KERNELS),$(TIDY) {} -- $(AS_WIDEST))
	@$(call for_each,$(CXX_FILES),$(TIDY) --config-file=tests/sim/clang-tidy.yaml {} -- $(SIM_LANGUAGE))
	@$(MAKE) lint-statements
	tests/layers.sh
	shellcheck -x $(SHELL_FILES)
	mandoc -T lint -W warning man/*
	tests/venv.sh lint ruff check --no-cache --config tests/ruff.toml lib pipelines tests
	tests/venv.sh lint ruff format --no-cache --config tests/ruff.toml --check lib pipelines tests
	tests/venv.sh lint mypy --strict --ignore-missing-imports --cache-dir $(BUILD)/mypy $(shell find lib pipelines -name '*.py')

format:
	clang-format -i $(C_FILES)
	tests/venv.sh lint ruff format --no-cache --config tests/ruff.toml lib pipelines tests

check-reference:
	@pipelines/setup.sh build prose python
	@$(MAKE) $(JOBS) programs $(BUILD)/tests/grades
	LMPIPE_BUILD="$(abspath $(BUILD))" DATA="$(abspath $(DATA))" FETCHED="$(FETCHED)" PYTHONPATH=tests/bench CUDA_INCLUDE="$(CUDA_INCLUDE)" CUDA_VISIBLE_DEVICES= \
	    tests/venv.sh reference pytest -p no:cacheprovider -v -rP --show-capture=stdout tests/reference

bench:
	@pipelines/setup.sh build test demo prose python
	@$(MAKE) $(JOBS) programs
	@pipelines/fetch.sh gpt2 smollm2
	tests/venv.sh reference python tests/bench/tokenizing.py $(BUILD)/bin "$(FETCHED)/gpt2"
	tests/venv.sh reference python tests/bench/learning.py $(BUILD)/bin
	tests/venv.sh reference python tests/bench/training.py $(BUILD)/bin
	tests/venv.sh reference python tests/bench/sampling.py $(BUILD)/bin "$(FETCHED)/gpt2"
	tests/venv.sh reference python tests/bench/sampling.py $(BUILD)/bin "$(FETCHED)/smollm2"
	tests/venv.sh reference python tests/bench/finetuning.py $(BUILD)/bin "$(FETCHED)/smollm2"
	tests/venv.sh reference python tests/bench/windows.py $(BUILD)/bin
	tests/venv.sh reference python tests/bench/ranks.py $(BUILD)/bin
	tests/venv.sh reference python tests/bench/evaluating.py $(BUILD)/bin "$(FETCHED)" "$(DATA)"
	tests/venv.sh reference python tests/bench/tasks.py $(BUILD)/bin "$(FETCHED)"
	tests/venv.sh reference python tests/bench/packing.py $(BUILD)/bin
	tests/venv.sh reference python tests/bench/tokens.py $(BUILD)/bin "$(FETCHED)/gpt2"
	tests/venv.sh reference python tests/bench/ablations.py $(BUILD)/bin "$(FETCHED)/gpt2"
	tests/venv.sh reference python tests/bench/fp8_losses.py $(BUILD)/bin "$(FETCHED)/gpt2"
