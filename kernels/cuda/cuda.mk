# The CUDA module. The Makefile includes this.
#
# NVCC=path         the compiler to use; NVCC= leaves the module out
# CUDA_ARCH="80 90" the cards to make machine code for; the last also gets PTX, which later cards compile for themselves

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))

# The probe lists the headers that nvcc finds. It fails if nvcc refuses this machine's C++ compiler, or if cuBLASLt's
# header is missing. NCCL's and cuDNN's are optional.
CUDA_HEADERS := $(if $(NVCC),$(shell $(NVCC) -x cu -M -I. -include cublasLt.h \
    -include kernels/cuda/nccl_library.h -include kernels/cuda/cudnn_library.h /dev/null 2>/dev/null))
CUDA_INCLUDE := $(abspath $(dir $(filter %/cublasLt.h,$(CUDA_HEADERS))))
CUDA_OPTIONAL := $(sort $(notdir $(filter %/nccl.h %/cudnn_graph.h,$(CUDA_HEADERS))))
CUDA_MISSING := $(if $(NVCC),$(if $(CUDA_INCLUDE),,$(NVCC) cannot compile a file that includes cublasLt.h),no nvcc was found)

CUDA_SOURCES := $(wildcard kernels/cuda/*.cu kernels/cuda/*.cpp)
CUDA_MODULE := $(BUILD)/lib/lmpipe/cuda.so
CUDA_OBJECTS := $(BUILD)/obj/cuda

# A stamp is an empty file whose name holds a setting, so that a new setting rebuilds what depends on it. The Makefile's
# .SECONDARY would let a missing one pass, so a stamp is phony until it exists.
if_missing = $(filter-out $(wildcard $1),$1)

# An object's list of headers cannot name one that was missing. So the files that use the optional ones also depend on a
# stamp that is named for those that are there.
CUDA_OPTIONAL_STAMP := $(BUILD)/obj/headers$(subst $() ,,$(CUDA_OPTIONAL:%=-%)).stamp
CUDA_OPTIONAL_USERS := collectives.cpp attention_cudnn.cpp cudnn_plan.cpp
$(CUDA_OPTIONAL_USERS:%=$(CUDA_OBJECTS)/%.o): $(CUDA_OPTIONAL_STAMP)
.PHONY: $(call if_missing,$(CUDA_OPTIONAL_STAMP))
$(CUDA_OPTIONAL_STAMP):
	@mkdir -p $(@D)
	@rm -f $(@D)/headers*.stamp
	@touch $@

.PHONY: cuda
ifneq ($(CUDA_MISSING),)
cuda:
	@echo "leaving out the CUDA module: $(CUDA_MISSING)"
else
cuda: $(CUDA_MODULE)
	$(if $(filter nccl.h,$(CUDA_OPTIONAL)),,@echo "leaving out NCCL, which several GPUs need: nccl.h was not found")
	$(if $(filter cudnn_graph.h,$(CUDA_OPTIONAL)),,@echo "leaving out cuDNN's attention: cudnn_graph.h was not found")

CUDA_ARCH ?= $(foreach arch,70 75 80 86 89 90 100 120,$(if $(filter compute_$(arch),$(CUDA_KNOWN)),$(arch)))
CUDA_KNOWN := $(shell $(NVCC) --list-gpu-arch)
# Hopper's wgmma needs sm_90a, whose machine code runs on the same cards as sm_90's.
CUDA_CODE := $(foreach arch,$(CUDA_ARCH:90=90a),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
             -gencode=arch=compute_$(lastword $(CUDA_ARCH)),code=compute_$(lastword $(CUDA_ARCH)) -Wno-deprecated-gpu-targets
CUDA_STAMP := $(CUDA_OBJECTS)/for-$(subst $() ,-,$(strip $(CUDA_ARCH)))

# Under WERROR, a kernel that spills registers or keeps anything in local memory fails the build.
CUDA_STRICT := -Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error
CUDA_FLAGS := -std=c++17 -O2 -I. -Ilib $(CUDA_CODE) $(if $(WERROR),$(CUDA_STRICT)) \
              -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra,-Wno-unused-parameter,-Wno-missing-field-initializers,-Wno-psabi

.PHONY: $(call if_missing,$(CUDA_STAMP))
$(CUDA_STAMP):
	@mkdir -p $(@D)
	@rm -f $(@D)/for-*
	@echo "building the CUDA module for $(addprefix sm_,$(CUDA_ARCH))"
	@touch $@

$(CUDA_OBJECTS)/%.o: kernels/cuda/% kernels/cuda/cuda.mk $(CUDA_STAMP)
	@mkdir -p $(@D)
	@$(NVCC) $(CUDA_FLAGS) -MMD -MP -c -o $@ $<

# The runtime is linked in. cuBLASLt, cuDNN and NCCL are looked for at run time: on LD_LIBRARY_PATH, in this toolkit,
# then in the system.
$(CUDA_MODULE): $(patsubst kernels/cuda/%,$(CUDA_OBJECTS)/%.o,$(CUDA_SOURCES)) $(LIBRARY)
	@mkdir -p $(@D)
	@echo "link $@"
	@$(NVCC) -shared $(CUDA_CODE) -o $@ -Xlinker=--as-needed $^ $(filter -l%,$(LIBS)) \
	    -Xlinker=--exclude-libs,ALL,--no-undefined,--enable-new-dtags,-rpath,$(dir $(CUDA_INCLUDE))lib:$(dir $(CUDA_INCLUDE))lib64
endif
