/* Who started this process, as its environment tells. */
#pragma once

#include "base/label.h"

#include "base/error.h"

enum { MAX_RANKS = 1 << 16 };

typedef enum { LAUNCHED_ALONE, LAUNCHED_BY_US, LAUNCHED_BY_TORCHRUN, LAUNCHED_BY_MPI, LAUNCHED_BY_SLURM } LauncherKind;

typedef struct {
    LauncherKind kind;
    const char *name;
    int rank, count; /* a count of 0: only MPI can tell */
    int local_rank;
    Label tag; /* the same on all ranks, and unlike that of a launch beside this one */
} Launch;

#define LAUNCH_ALONE ((Launch){.count = 1})

bool launch_detect(Launch *launch, Error *err);
