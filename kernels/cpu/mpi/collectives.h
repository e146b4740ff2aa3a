/* Each kind of collective, made of MPI's non-blocking calls. */
#pragma once

#include "kernels/ops.h"

bool collectives_open(const Communicator *comm, Error *err);
void collectives_close(void);

/* The GroupRunner of queue.h. */
bool collectives_run(const Collective *collectives, int64_t count, Error *err);
