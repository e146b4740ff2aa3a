# The CUDA module built to run on the CPU. It needs only CUDA's headers. tests.mk includes this.

SIM_MODULE := $(BUILD)/sim/cuda.so
SIM_DRIVER := $(BUILD)/sim/driver/libcuda.so.1
SIM_TESTS := $(patsubst tests/sim/%.cpp,$(BUILD)/sim/%,$(wildcard tests/sim/test_*.cpp))
sim_objects = $(patsubst %,$(BUILD)/obj/sim/%.o,$1)
SIM_OBJECTS := $(call sim_objects,$(CUDA_SOURCES) $(filter-out tests/sim/test_%,$(wildcard tests/sim/*.cpp)))

SIM_LANGUAGE := -x c++ -std=c++17 -I. -Ilib -isystem $(CUDA_INCLUDE) -include tests/sim/twins.h
SIM_COMPILE = $(CXX) $(SIM_LANGUAGE) -O2 -g1 -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-math-errno -MMD -MP \
              -Wall -Wextra -Wno-unused-parameter -Wno-unknown-pragmas -Wno-missing-field-initializers -Wno-psabi \
              $(if $(WERROR),-Werror)
SIM_LINK = $(CXX) -pthread -Wl,--wrap=dlopen,--wrap=dlsym,--enable-new-dtags,-rpath,$(dir $(CUDA_INCLUDE))lib

# These plant a call at every load and store, which accesses.cpp answers.
SIM_WATCHED := -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0

.PHONY: sim
sim: $(SIM_MODULE)

$(call sim_objects,$(filter %.cu,$(CUDA_SOURCES)) $(wildcard tests/sim/test_*faults.cpp)): SIM_EXTRA := $(SIM_WATCHED)
$(call sim_objects,kernels/cuda/self_test.cpp): SIM_EXTRA := -Dself_test=real_self_test
$(call sim_objects,tests/sim/cublaslt_matmul.cpp tests/sim/cudnn_interpreter.cpp tests/sim/warp_operations.cpp \
    tests/sim/wgmma.cpp): SIM_EXTRA := -O3

$(BUILD)/obj/sim/%.o: % tests/sim/sim.mk $(CUDA_OPTIONAL_STAMP)
	$(if $(CUDA_INCLUDE),,$(error the simulator needs CUDA's headers, but $(CUDA_MISSING); CUDA_INCLUDE=folder names them))
	@mkdir -p $(@D)
	@$(SIM_COMPILE) $(SIM_EXTRA) -c -o $@ $<

$(SIM_DRIVER): tests/sim/driver.c
	@mkdir -p $(@D)
	@$(CC) $(LANGUAGE) $(WARNINGS) -fPIC -shared -Wl,-soname,$(@F) -o $@ $<

$(SIM_MODULE): $(SIM_OBJECTS) $(LIBRARY) | $(SIM_DRIVER)
	@mkdir -p $(@D)
	@echo "link $@"
	@$(SIM_LINK) -shared -Wl,--exclude-libs,ALL,--no-undefined -o $@ $^ $(LIBS)

$(BUILD)/sim/test_%: $(BUILD)/obj/sim/tests/sim/test_%.cpp.o $(SIM_OBJECTS) $(LIBRARY) | $(SIM_DRIVER)
	@mkdir -p $(@D)
	@$(SIM_LINK) -o $@ $^ $(LIBS) -lcmocka
