/* Writing checkpoints on threads of their own, while training goes on. All ranks make the same calls.

   At ZeRO stage 0, rank 0 has everything and writes alone. At higher stages the ranks fill a draft together
   (sharded_save.h), and rank 0 then publishes it. If they do not all see the folder, or it has lost their writes, rank
   0 gathers their parts instead.

   A save that fails is tried again, because the cause may have passed or the folder may have had to be made again. Two
   failures in a row end the run. */
#pragma once

#include "train/run.h"
#include "train/sharded_save.h"

typedef enum {
    SAVE_PLANNED,
    SAVE_SUDDEN,   /* An unbroken run would not have it, so it must not take the place of that run's best. */
    SAVE_DOUBTFUL, /* The run may be diverging, so no earlier checkpoint is pruned for it either. */
} SaveKind;

/* One save, on rank 0. It belongs to the thread while that runs. */
typedef struct {
    Checkpoint checkpoint;
    bool prunes;
    int64_t best_step; /* Pruning spares it. It is -1 if there is none. */
    bool has_draft;    /* The ranks write the values into `draft`. */
    AtomicFile draft;
    bool written;
    bool has_error; /* With `written`, the error is about the metrics or about pruning. */
    Error error;
    double seconds; /* What it took before the thread began, without the steps in between. */
} SaveJob;

typedef struct {
    Run *run;
    Snapshot snapshot;
    ShardedSave shards;

    /* The rest is rank 0's. */
    int64_t saved_step; /* That of the newest checkpoint that is known to have been written, or -1. */
    bool outdated;      /* The caller sets this if the run's state has changed since, without a step. */
    int failures;       /* In a row. */
    double longest_seconds, tended_at;
    bool has_warned_of_gathering;
    SaveJob job;
    Background thread;
    bool busy; /* The thread has been started, and its save has not been reported yet. */
} Saver;

/* Free it either way. It must not move. */
bool saver_new(Saver *saver, Run *run, Error *err);
void saver_free(Saver *saver);

/* Starts to write the run as it is after `step`, once the save before has ended. Afterwards the thread prunes the
   checkpoints that --keep does not keep. */
bool saver_start(Saver *saver, int64_t step, SaveKind kind, Error *err);

/* Returns once the checkpoint of `step` is in the folder, which it may already be. */
bool saver_secure(Saver *saver, int64_t step, SaveKind kind, Error *err);

/* Writes the weights before step 0 as initial.bin, and waits for that. */
bool saver_write_initial(Saver *saver, Error *err);

/* Moves a save on, or reports one that has ended and tends the folder. On rank 0, `save_is_needed` says whether either
   calls for a new save. It has collectives only while the ranks write together. */
bool saver_poll(Saver *saver, bool *save_is_needed, Error *err);

/* Waits until rank 0's thread can end the save under way by itself. A save moves on only between steps, so call this
   before long work of another kind. It fails only if the ranks can no longer talk. */
bool saver_finish_ranks_part(Saver *saver, Error *err);

/* For a run that has failed, and will save no more. The save under way is completed if the ranks have failed together
   or rank 0 needs no help with it. Otherwise it is dropped, and there are no collectives. */
void saver_wind_up(Saver *saver);

/* How long it would take to end the save under way and make one more. It is 0 until a save has been timed. */
double saver_seconds_needed(const Saver *saver);
