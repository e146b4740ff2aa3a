/* A fixed set of threads that run numbered tasks. Which thread gets which task varies, so a result that must not depend
   on the thread count lets each task write only its own output. */
#pragma once

#include "base/error.h"

#include <stdint.h>

typedef struct Pool Pool;

/* `thread` is below pool_threads(), and serves to pick per-thread scratch memory. */
typedef void PoolTask(void *context, int64_t task, int thread);

/* `threads` counts the caller; 0 is one for each processor that this process may use. */
Pool *pool_new(int threads, Error *err);
int pool_threads(const Pool *pool);

/* Runs tasks 0 .. count - 1 and returns when all have ended. One caller at a time, and not from a task. */
void pool_run(Pool *pool, int64_t count, PoolTask *run, void *context);
void pool_free(Pool *pool);
