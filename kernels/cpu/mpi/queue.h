/* The communication thread, which runs groups of collectives in the order in which they were started. A process has
   one, and calls these from one thread of its own. Only one of the two is ever inside MPI. */
#pragma once

#include "kernels/ops.h"

/* Runs the collectives of one start_collectives, and returns when this rank's part is done. */
typedef bool GroupRunner(const Collective *collectives, int64_t count, Error *err);

bool queue_open(GroupRunner *run, Error *err);

/* These are MpiModule's start_collectives, await_collectives, check, uses and abort. */
void queue_add(const Collective *collectives, int64_t count);
void queue_await(void);
bool queue_check(Error *err);
bool queue_uses(const void *memory, size_t bytes);
void queue_close(void);

/* For a GroupRunner, between two polls of MPI. It sleeps briefly, unless the collectives are awaited.
   It fails once the queue is closed, and the runner must then return without another call to MPI. */
bool queue_pause(Error *err);
