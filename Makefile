# make                  build the tools into build/bin, with modules for CUDA and MPI if there is an nvcc and an mpicc
# make demo             from text to samples in a few minutes; CORPUS=file for your own text
# make install          under PREFIX, which is /usr/local; make uninstall removes it
# make dist, make deb   a source tarball, and a Debian package, in build
# make check            the quick tests, to run after each edit
# make test             every test that needs no GPU or download
# make test-broken-tools  the tools' tests against tools that do nothing; it fails if one of them passes
# make mutants          plants faults in the kernels, and lists those that the tests miss
# make test-network     ranks on two hosts, in network namespaces; it needs root
# make test-cluster     jobs under a real Slurm and torchrun, in namespaces; it needs root and CUDA's headers
# make fuzz             each parser, for ten minutes or FUZZ_SECONDS
# make lint             formatting, static analysis, and the man pages' syntax
# make check-reference  comparisons with PyTorch, transformers and tiktoken
# make bench            speed beside the peers, and of two ranks beside one
# make bench-network    two ranks on a slow link beside a fast one, in network namespaces; it needs root
# make sim              the CUDA module built to run on the CPU, for tests
# make gpu-check        everything that needs a real GPU
# make gpu-kit          the same, packed for a machine without packages or network
#
# `make` installs nothing. demo, deb, the tests, fuzz, lint and bench first install the system packages that they lack.

BUILD ?= build
CFLAGS ?= -O2 -g
MAKEFLAGS += --no-builtin-rules --no-print-directory
JOBS = $(if $(findstring -j,$(MAKEFLAGS)),,-j$(shell nproc))

WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion -Wstrict-prototypes \
            -Wmissing-prototypes -Wvla -Wno-unused-parameter -Wno-missing-field-initializers $(if $(WERROR),-Werror)
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. -Ilib
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) -fPIC -pthread -fno-math-errno $(SANITIZE) $(CPPFLAGS) $(CFLAGS) -MMD -MP
LINK = $(CC) -pthread $(SANITIZE) $(CFLAGS) $(LDFLAGS)
LIBS := -Wl,--as-needed -larchive -lzstd -lz -llzma -lbz2 -ljson-c -lpcre2-8 -lutf8proc -lxxhash -ledit -lm -ldl

# kernels/cpu/ops is compiled for each instruction set and dtype, and the tools choose among them as they start.
ISAS := portable portable_bf16 $(if $(findstring x86_64,$(shell $(CC) -dumpmachine 2>/dev/null)), \
        avx2 avx2_bf16 avx512 avx512_bf16 avx512_dots)
ISA_portable := -DFLOAT_ISA=portable -DLANES=4 -ffp-contract=fast
ISA_avx2 := -DFLOAT_ISA=avx2 -DLANES=8 -mavx2 -mfma -ffp-contract=off
ISA_avx512 := -DFLOAT_ISA=avx512 -DLANES=16 -mavx512f -mavx2 -mfma -ffp-contract=off
$(foreach isa,portable avx2 avx512,$(eval ISA_$(isa)_bf16 := $(ISA_$(isa)) -DBF16))
ISA_avx512_dots := $(ISA_avx512_bf16) -DBF16_DOTS -mavx512bw -mavx512bf16
isa_objects = $(patsubst kernels/cpu/ops/%.c,$(BUILD)/obj/$1/%.o,$(wildcard kernels/cpu/ops/*.c))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$1)

TOOLS := $(patsubst tools/%.c,$(BUILD)/bin/%,$(wildcard tools/*.c))
MANUAL := $(foreach page,$(wildcard man/*),$(BUILD)/share/man/man$(subst .,,$(suffix $(page)))/$(notdir $(page)))
LIBRARY := $(BUILD)/liblmpipe.a
LIBRARY_OBJECTS := $(call objects,$(wildcard lib/*/*.c kernels/*.c kernels/cpu/*.c)) \
                   $(foreach isa,$(ISAS),$(call isa_objects,$(isa))) \
                   $(foreach table,GPT2 JINJA MODELING PRESET TASK TEMPLATE,$(BUILD)/embedded/$(table)_FILES.o)

.PHONY: all programs demo clean
.SECONDARY:
.DELETE_ON_ERROR:

all: programs cuda
programs: $(TOOLS) $(MANUAL) $(BUILD)/share/lmpipe/pipelines mpi

demo:
	@pipelines/setup.sh build $(if $(CORPUS),,demo)
	@$(MAKE) $(JOBS) programs $(if $(shell command -v nvidia-smi),cuda)
	@PATH="$(abspath $(BUILD)/bin):$$PATH" pipelines/demo.sh $(BUILD)/demo $(if $(CORPUS),"$(CORPUS)")

clean:
	rm -rf $(BUILD)

$(BUILD)/bin/%: $(BUILD)/obj/tools/%.o $(LIBRARY)
	@mkdir -p $(@D)
	@echo "link $@"
	@$(LINK) -o $@ $^ $(LIBS)

# The build is laid out as an installation is, so the tools find the scripts in the same place.
$(BUILD)/share/lmpipe/pipelines:
	@mkdir -p $(@D)
	@ln -sfnr pipelines $@

# man looks in ../share/man from each folder on PATH.
.SECONDEXPANSION:
$(MANUAL): man/$$(@F)
	@mkdir -p $(@D)
	@cp $< $@

$(LIBRARY): $(LIBRARY_OBJECTS)
	@rm -f $@
	@$(AR) qcs $@ $^

$(BUILD)/obj/%.o: %.c Makefile | $(BUILD)/dependencies-found
	@mkdir -p $(@D)
	@$(COMPILE) -c -o $@ $<

define isa_rule
$$(BUILD)/obj/$1/%.o: kernels/cpu/ops/%.c Makefile | $$(BUILD)/dependencies-found
	@mkdir -p $$(@D)
	@$$(COMPILE) -DISA=$1 $$(ISA_$1) -c -o $$@ $$<
endef
$(foreach isa,$(ISAS),$(eval $(call isa_rule,$(isa))))

$(BUILD)/embedded/GPT2_FILES.c: lib/text/gpt2/merges.txt
$(BUILD)/embedded/JINJA_FILES.c: lib/text/chat.jinja
$(BUILD)/embedded/MODELING_FILES.c: lib/ckpt/modeling_lmpipe.py
$(BUILD)/embedded/PRESET_FILES.c: $(sort $(wildcard pipelines/presets/*.conf))
$(BUILD)/embedded/TASK_FILES.c: $(sort $(wildcard pipelines/tasks/*.conf))
$(BUILD)/embedded/TEMPLATE_FILES.c: $(sort $(wildcard pipelines/templates/*.conf))
$(BUILD)/embedded/%.c: lib/base/embed.sh
	@mkdir -p $(@D)
	@lib/base/embed.sh $* $(filter-out %.sh,$^) > $@

$(BUILD)/embedded/%.o: $(BUILD)/embedded/%.c | $(BUILD)/dependencies-found
	@$(COMPILE) -c -o $@ $<

$(BUILD)/dependencies-found:
	@CC="$(CC) $(CPPFLAGS) $(LDFLAGS)" pipelines/setup.sh --check build
	@mkdir -p $(@D)
	@echo "building for the CPU ($(filter-out %_bf16 %_dots,$(ISAS))) in $(BUILD)"
	@touch $@

include kernels/cpu/mpi/mpi.mk
include kernels/cuda/cuda.mk
include pipelines/install/install.mk
include tests/tests.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
