#include "dist/binding.h"

#include "base/arith.h"
#include "base/machine.h"
#include "base/progress.h"

#include <stdlib.h>
#include <string.h>

int binding_threads(int local_size) {
    return (int)max64(1, min64(machine_processors(""), machine_unbound_processors("") / local_size));
}

/* Open MPI 4 passes on --bind-to and --map-by in these variables. */
static bool user_chose_binding(void) {
    const char *mapping = getenv("OMPI_MCA_rmaps_base_mapping_policy");
    return getenv("OMPI_MCA_hwloc_base_binding_policy") || (mapping && strcasestr(mapping, "pe="));
}

/* Unless told otherwise, Open MPI binds each of one or two ranks to one core. */
static void warn_of_idle_processors(const Launch *launch, int64_t threads) {
    const int own = machine_processors("");
    if (!launch->local_size || user_chose_binding() || (threads && threads <= own)) return;
    const int share = machine_unbound_processors("") / launch->local_size;
    if (own < share)
        warning("%s has bound this rank to %s, where it could have %d; pass %s --bind-to none", launch->name,
                label_counted(own, "processor").text, share, launch->name);
}

static void warn_of_one_processor(void) {
    if (machine_processors("") == 1)
        warning("srun has given this rank one processor, which training, NCCL's threads and saving must share; pass "
                "srun --cpus-per-task=4");
}

/* Slurm lists a rank's GPUs in CUDA_VISIBLE_DEVICES, whether or not it also hides the others by a cgroup. */
static void warn_of_hidden_gpus(const Launch *launch) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list || !*list) return;
    int visible = 1;
    for (const char *at = list; *at; at++) visible += *at == ',';
    if (visible < launch->node_gpus)
        warning("this rank sees only %d of the job's %d GPUs on its machine, so NCCL may fail, or do without NVLink; "
                "ask Slurm for --gpus-per-node=%d, without --gpus-per-task or --gpu-bind",
                visible, launch->node_gpus, launch->node_gpus);
}

void binding_warn(const Launch *launch, DeviceKind kind, int64_t threads) {
    if (launch->rank != 0) return;
    if (launch->kind == LAUNCHED_BY_MPI) warn_of_idle_processors(launch, threads);
    if (launch->kind != LAUNCHED_BY_SLURM || launch->world_size == 1 || kind != DEVICE_CUDA) return;
    warn_of_one_processor();
    warn_of_hidden_gpus(launch);
}
