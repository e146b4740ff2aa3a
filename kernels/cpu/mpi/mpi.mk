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

$(MPI_MODULE): kernels/cpu/mpi/module.c kernels/cpu/mpi.h kernels/ops.h $(LIBRARY)
	@mkdir -p $(@D)
	@echo "link $@"
	@$(MPICC) $(LANGUAGE) -isystem $(MPI_INCLUDE) $(WARNINGS) $(CFLAGS) $(SANITIZE) -fPIC -shared -Wl,--exclude-libs,ALL -o $@ $< $(LIBRARY)
endif
