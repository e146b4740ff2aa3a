#include "dist/launcher.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "base/options.h"

#include <stdlib.h>
#include <string.h>

/* A launcher, and the names of the environment variables that it sets. */
typedef struct {
    LauncherKind kind;
    const char *name;
    const char *rank, *world_size, *local_rank;
    const char *local_size;  /* It may be NULL, or not set. */
    const char *identity[3]; /* They are the same on every machine, and together tell one launch from another. */
} Launcher;

/* One launcher may start another, so the innermost come first. SLURM_NTASKS would not do for srun, because a batch
   script has it too. MASTER_ADDR is no part of torchrun's identity, because each machine may spell it differently. */
static const Launcher LAUNCHERS[] = {
    {.kind = LAUNCHED_BY_TORCHRUN,
     .name = "torchrun",
     .rank = "RANK",
     .world_size = "WORLD_SIZE",
     .local_rank = "LOCAL_RANK",
     .identity = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"}},
    {.kind = LAUNCHED_BY_MPI,
     .name = "mpirun",
     .rank = "OMPI_COMM_WORLD_RANK",
     .world_size = "OMPI_COMM_WORLD_SIZE",
     .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
     .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {.kind = LAUNCHED_BY_MPI,
     .name = "mpiexec",
     .rank = "PMI_RANK",
     .world_size = "PMI_SIZE",
     .local_rank = "MPI_LOCALRANKID"},
    {.kind = LAUNCHED_BY_SLURM,
     .name = "srun",
     .rank = "SLURM_PROCID",
     .world_size = "SLURM_STEP_NUM_TASKS",
     .local_rank = "SLURM_LOCALID",
     .identity = {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

static bool is_set(const char *name) {
    const char *value = getenv(name);
    return value && *value;
}

static bool read_number(const char *name, int least, int most, int *number, Error *err) {
    if (!is_set(name)) return fail(err, "%s is not set", name);
    const Option option = {.name = name, .type = OPTION_COUNT};
    int64_t value;
    if (!option_store(&option, getenv(name), &value, err) || value < least || value > most)
        return fail(err, "%s is '%s', but must be from %d to %d", name, getenv(name), least, most);
    *number = (int)value;
    return true;
}

static bool started_this_process(const Launcher *launcher) {
    if (!is_set(launcher->rank) || !is_set(launcher->world_size)) return false;
    /* srun --mpi=pmi2 sets mpiexec's variables as well as its own, but for the local rank. */
    const bool is_srun = !is_set(launcher->local_rank) && is_set("SLURM_STEP_NUM_TASKS");
    return launcher->kind != LAUNCHED_BY_MPI || !is_srun;
}

static Label tag_of(const Launcher *launcher) {
    uint64_t identity = 0;
    for (int i = 0; i < COUNT_OF(launcher->identity) && launcher->identity[i]; i++) {
        const char *value = getenv(launcher->identity[i]);
        if (value) identity = checksum(value, strlen(value), identity);
    }
    return label_hex(identity);
}

static bool read_slurm_step(Launch *launch, Error *err) {
    launch->has_pmi = is_set("PMIX_RANK") || is_set("PMI_RANK");
    return !is_set("SLURM_GPUS_ON_NODE") || read_number("SLURM_GPUS_ON_NODE", 0, MAX_RANKS, &launch->node_gpus, err);
}

static bool read_launch(const Launcher *launcher, Launch *launch, Error *err) {
    *launch = (Launch){.kind = launcher->kind, .name = launcher->name, .tag = tag_of(launcher)};
    if (!read_number(launcher->world_size, 1, MAX_RANKS, &launch->world_size, err)) return false;
    if (!read_number(launcher->rank, 0, launch->world_size - 1, &launch->rank, err)) return false;
    if (launcher->kind == LAUNCHED_BY_SLURM && !read_slurm_step(launch, err)) return false;
    const bool tells_local_size = launcher->local_size && is_set(launcher->local_size);
    if (tells_local_size && !read_number(launcher->local_size, 1, MAX_RANKS, &launch->local_size, err)) return false;
    if (launch->world_size == 1 && !is_set(launcher->local_rank)) return true;
    return read_number(launcher->local_rank, 0, MAX_RANKS, &launch->local_rank, err);
}

void launch_add_to_tag(Launch *launch, const char *text) {
    launch->tag = label_hex(checksum(text, strlen(text), checksum(launch->tag.text, strlen(launch->tag.text), 0)));
}

bool launch_detect(Launch *launch, Error *err) {
    *launch = LAUNCH_ALONE;
    for (int i = 0; i < COUNT_OF(LAUNCHERS); i++) {
        if (!started_this_process(&LAUNCHERS[i])) continue;
        if (read_launch(&LAUNCHERS[i], launch, err)) return true;
        error_prepend(err, "the environment is that of %s, but ", launch->name);
        return fail_more(err, "; --alone ignores it");
    }
    if (!is_set("PMIX_RANK") || is_set("SLURM_STEP_ID")) return true;
    *launch = (Launch){.kind = LAUNCHED_BY_MPI, .name = "a PMIx launcher"};
    return read_number("PMIX_RANK", 0, MAX_RANKS - 1, &launch->rank, err);
}
