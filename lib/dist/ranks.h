/* The processes of one job, each with its device. With one rank, every call here does nothing and succeeds.

   All ranks make the same calls in the same order. Only rank 0 speaks. lmpipe-ranks(7) has the user's side. */
#pragma once

#include "base/file.h"
#include "dist/launcher.h"
#include "kernels/cpu/mpi.h"
#include "model/device.h"

#include <stdatomic.h>

typedef struct {
    int64_t gpus;
    double timeout;
    bool alone;
} RankOptions;

/* Rows for the option table of a Struct that has a RankOptions named `ranks`. */
#define OPTIONS_RANKS(Struct)                                                                                          \
    OPTION(Struct, COUNT, ranks.gpus, "gpus", "N", "GPUs of this machine to use (default: all visible)", .min = 1,     \
           .max = MAX_RANKS, .flags = OPTION_NOT_SAVED),                                                               \
        OPTION(Struct, DURATION, ranks.timeout, "rank-timeout", "TIME",                                                \
               "end the job if a rank is silent this long (default: 10m)", .min = 1, .flags = OPTION_NOT_SAVED),       \
        OPTION(Struct, FLAG, ranks.alone, "alone", NULL, "ignore mpirun, srun or torchrun around this process",        \
               .flags = OPTION_NOT_SAVED)

typedef struct {
    const RankOptions *options;
    const DeviceOptions *device;
    const char *folder; /* for the rendezvous; NULL means a temporary one, or under a launcher the current one */
    bool only_plans;    /* start and join nobody, but set `world_size` to what it would be */
    const char *pipe;   /* an input that only one process could read, or NULL */

    /* The models' names, where there is no `folder`. They keep apart the launches that share a working directory. */
    char *const *models;
    int model_count;
} RankRequest;

enum { RANKS_BUFFER_BYTES = 4 << 20 };

typedef struct {
    int rank, world_size;
    Device *device; /* NULL in a process that has nothing to do but exit with `status` */
    int status;
    DeviceKind kind;
    void *buffer; /* of RANKS_BUFFER_BYTES on the device, once they have joined; the calls below overwrite it */

    Launch launch;
    const MpiModule *mpi;
    Path folder;
    bool made_folder;
    atomic_long own_step, *step; /* The step under way, for messages. A parent of ranks shares it with them. */
    bool failed_together;        /* All ranks know of the failure. A caller that carries on after it clears this. */

    /* Whether this process has been told to drop long work. It is NULL unless the caller sets it. */
    bool (*interrupted)(void);
    bool called_off;  /* ranks_keep_working has said no */
    double polled_at; /* when the ranks last asked each other whether to keep working */

    /* This is set while a forward pass needs the other ranks' shards of the weights, though they may have no rows for
       it. It takes part in the collectives of one such pass. */
    void (*join_forward)(void *join_context);
    void *join_context;
} Ranks;

/* Finds or starts the other ranks, opens this one's device, and joins them. Call it before any thread is started, and
   ranks_leave and ranks_finish either way. `ranks` must not move. */
bool ranks_start(Ranks *ranks, const RankRequest *request, Error *err);

/* Releases nothing, so that the device can first be given its memory back. If this rank failed by itself it stops
   waiting for the others, and the message gains its rank and step. Returns `ok`, unless leaving fails. */
bool ranks_leave(Ranks *ranks, bool ok, Error *err);
void ranks_finish(Ranks *ranks);

/* As in ops.h, but timed: from a collective to the next wait, each call must follow the last within the timeout. */
void ranks_start_collectives(Ranks *ranks, const Collective *collectives, int64_t count);
void ranks_show_life(Ranks *ranks);
bool ranks_wait(Ranks *ranks, Error *err);

/* These work on host memory, and wait. The first sums over the ranks; the second gives rank `root`'s bytes to all. */
bool ranks_all_reduce(Ranks *ranks, double *values, int64_t count, Error *err);
bool ranks_broadcast(Ranks *ranks, int root, void *data, int64_t bytes, Error *err);

/* Rank 0's value to all. The others get a new one, and all release theirs. */
bool ranks_broadcast_json(Ranks *ranks, Json **value, Error *err);

/* Gives every rank the smallest of their values. */
bool ranks_all_reduce_min(Ranks *ranks, int64_t *value, Error *err);

/* Fails on every rank if it failed on any, with the first one's error. */
bool ranks_agree(Ranks *ranks, bool ok, Error *err);

/* Fails on every rank unless all have the same checksum of `what`. */
bool ranks_have_same(Ranks *ranks, uint64_t checksum, const char *what, Error *err);

/* For long work that the ranks share out, such as a validation. Each rank calls ranks_keep_working between its forward
   passes, however many it has, and stops if that fails: some rank was interrupted, or has failed. Every rank then calls
   ranks_end_work exactly once, before any other collective. It fails on all of them if the work is not whole. */
bool ranks_keep_working(Ranks *ranks, Error *err);
bool ranks_end_work(Ranks *ranks, bool ok, Error *err);

/* Under `join_forward`, it comes before each forward pass of such work. It returns once every other rank has a pass to
   make too, or has ended its share and will join in. A failure shows in the next wait. */
void ranks_announce_forward(Ranks *ranks);

/* This rank's part of `count` things is first .. end. */
typedef struct {
    int64_t first, end;
} Share;

static inline Share ranks_share_of(const Ranks *ranks, int64_t count) {
    return (Share){.first = count * ranks->rank / ranks->world_size,
                   .end = count * (ranks->rank + 1) / ranks->world_size};
}
