/* Who started this process, as its environment tells. */
#pragma once

#include "base/error.h"
#include "base/label.h"

enum { MAX_RANKS = 1 << 16 };

typedef enum { LAUNCHED_ALONE, LAUNCHED_BY_US, LAUNCHED_BY_TORCHRUN, LAUNCHED_BY_MPI, LAUNCHED_BY_SLURM } LauncherKind;

typedef struct {
    LauncherKind kind;
    const char *name;
    int rank;
    int world_size; /* It is 0 where only MPI can tell. */
    int local_rank; /* The rank's number among those of its machine. */
    int local_size; /* How many ranks share that machine. It is 0 under any launcher but Open MPI's. */
    int node_gpus;  /* How many GPUs srun gave the ranks of this machine. It is 0 under other launchers. */
    bool has_pmi;   /* Whether srun offers PMI or PMIx, without which MPI cannot start under it. */
    Label tag;      /* It is the same on all ranks, and tells them from other launches in the same folder. */
} Launch;

#define LAUNCH_ALONE ((Launch){.world_size = 1})

bool launch_detect(Launch *launch, Error *err);

/* Sets this launch apart from those that add another text. All its ranks must add the same. */
void launch_add_to_tag(Launch *launch, const char *text);
