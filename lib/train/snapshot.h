/* The optimizer's arrays as the host sees them, so that a thread can write them while training goes on.

   On a CPU they are borrowed where they lie. Nothing changes them before the next update, which waits for `all_read`,
   so the next step's forward and backward run beside the writing. From a GPU they are copied. */
#pragma once

#include "train/trainer.h"

typedef struct {
    Trainer *trainer;
    sem_t all_read; /* The thread posts this as soon as the values may change, whether or not it has failed. */

    /* These have an entry for each tensor of each array in turn, and point into the host's memory. */
    TensorPart *parts;     /* This rank's own, after snapshot_take_share. */
    const float **tensors; /* Whole tensors, on rank 0, after snapshot_take_whole. */

    float *share_copy, *whole_copy;
    size_t share_bytes, whole_bytes;
    float *zeros; /* For the tensors that the trainer lacks. Pages that are never written take no memory. */
} Snapshot;

/* All ranks call it, and it refuses a run whose copies would not fit a host. It makes room for a whole copy on rank 0
   if `must_gather`, and otherwise leaves that until one is needed. Free it either way. It must not move. */
bool snapshot_new(Snapshot *snapshot, Trainer *trainer, bool must_gather, Error *err);
void snapshot_free(Snapshot *snapshot);

/* Takes this rank's parts of the first `array_count` arrays. */
bool snapshot_take_share(Snapshot *snapshot, int array_count, Error *err);

/* Gives rank 0 those arrays whole. All ranks call it, since under ZeRO it gathers their parts. */
bool snapshot_take_whole(Snapshot *snapshot, int array_count, Error *err);
