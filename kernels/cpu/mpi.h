/* MPI, which is a module of its own so that the tools start without it. Its one communicator is MPI_COMM_WORLD. */
#pragma once

#include "kernels/ops.h"

typedef struct {
    int version; /* DEVICE_MODULE_VERSION */

    /* Initialises MPI. It sets the communicator's rank and world size, and how many of its ranks share this machine. */
    bool (*start)(Communicator *comm, int *local_count, Error *err);

    /* As in DeviceOps, on host memory. A thread of the module's own runs the collectives. */
    void (*start_collectives)(const Collective *collectives, int64_t count);
    void (*await_collectives)(void);

    /* Fails if a collective has, and waits for none. After a failure no other is run. */
    bool (*check)(Error *err);

    /* Whether an unfinished collective has an array that begins in this memory. */
    bool (*uses)(const void *memory, size_t bytes);

    /* Drops the unfinished collectives without waiting for any rank, and refuses all later ones. Their memory may then
       be released. */
    void (*abort)(void);

    /* Finalises MPI, which every rank must do or none. A rank that exits without it makes the launcher end the
       others. */
    void (*finish)(void);
} MpiModule;

#define MPI_MODULE_SYMBOL "lmpipe_mpi_module"

/* Loads the module for the life of the process. Returns NULL if it is missing or of another version. */
const MpiModule *mpi_load(Error *err);
