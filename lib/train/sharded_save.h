/* Under ZeRO the ranks fill one draft of a checkpoint together, each on a thread of its own, in two phases:

     writing   Each rank writes the values that it keeps.
     summing   Each reads an even share of the tensors back, for their checksums. A tensor is cut among several ranks,
               and XXH3 cannot be put together from parts.

   The threads never call collectives. The main threads agree, between steps, that a phase has ended. */
#pragma once

#include "ckpt/draft.h"
#include "train/background.h"
#include "train/snapshot.h"

typedef enum { SHARDS_IDLE, SHARDS_WRITING, SHARDS_SUMMING } ShardsPhase;

typedef struct {
    Snapshot *snapshot;
    ShardsPhase phase; /* It is the same on all ranks. */
    Background thread;
    bool has_lost_writes; /* Whether the ranks have ever read back something else than they wrote. */
    atomic_bool abandoned;

    /* These belong to the thread during a phase. Once the last has ended, all but the draft are alike on all ranks. */
    Draft draft;
    int array_count;
    bool ok;
    Error error;
    uint64_t *checksums; /* (tensors) */
    uint64_t word_gap;   /* The sum of the words that were written, less that of those that were read back. */
    double seconds;      /* The time of the slowest rank in each phase, added up. */
} ShardedSave;

/* Free it either way. It must not move. */
bool sharded_save_new(ShardedSave *save, Snapshot *snapshot, Error *err);
void sharded_save_free(ShardedSave *save);

/* All ranks call these three, which fail only if the ranks can no longer talk. `save->ok` and `save->error` tell how
   the save itself has fared, once the phase is SHARDS_IDLE. It is so straight after the start if some rank could not
   open the draft. Polling goes on to the next phase if every rank's thread has ended, and finishing waits for them all.
 */
bool sharded_save_start(ShardedSave *save, const DraftAddress *address, int array_count, Error *err);
bool sharded_save_poll(ShardedSave *save, Error *err);
bool sharded_save_finish(ShardedSave *save, Error *err);

/* Stops this rank's thread, without a word to the others. */
void sharded_save_abandon(ShardedSave *save);
