# The MPI module. The Makefile includes this.
#
# MPICC=path  the compiler wrapper to use; MPICC= leaves the module out

MPICC ?= mpicc
MPI_MODULE := $(BUILD)/lib/lmpipe/mpi.so
MPI_INCLUDE := $(if $(MPICC),$(dir $(firstword $(filter %/mpi.h,$(shell $(MPICC) -x c -M -include mpi.h /dev/null 2>/dev/null)))))

.PHONY: mpi
ifeq ($(MPI_INCLUDE),)
mpi:
	@echo "leaving out MPI, which mpirun needs: no mpicc was found that compiles mpi.h"
else
mpi: $(MPI_MODULE)

# Below -O3, gcc leaves the sums over the ranks unvectorised.
$(MPI_MODULE): $(wildcard kernels/cpu/mpi/*.[ch]) kernels/cpu/mpi.h kernels/ops.h $(LIBRARY)
	@mkdir -p $(@D)
	@echo "link $@"
	@$(MPICC) $(LANGUAGE) -isystem $(MPI_INCLUDE) $(WARNINGS) $(CFLAGS) -O3 $(SANITIZE) -pthread -fPIC -fvisibility=hidden \
	    -shared -Wl,--exclude-libs,ALL -o $@ $(filter %.c,$^) $(LIBRARY)
endif
