/* When checkpoints are due, and writing them while training goes on. */
#pragma once

#include "train/trainer.h"

#include <pthread.h>

/* Checks the syntax of --ckpt-at and --ckpt-schedule. */
bool saving_check(const TrainOptions *options, Error *err);

/* Whether the options ask for a checkpoint after this step. */
bool saving_due(const TrainOptions *options, int64_t step);

typedef struct {
    /* The caller sets these. */
    Trainer *trainer;
    const Vocab *vocab;
    uint64_t data_digest;
    File *metrics;
    int64_t saved_step; /* of the newest checkpoint that is known to be on disk, or -1 */

    float *copy;           /* of the tensors, for the thread */
    const float **tensors; /* or where the trainer has them */
    sem_t all_read;
    Checkpoint writing;
    int64_t best_step;
    bool busy, written, ok;
    double took, seconds; /* the last save, for the thread; and the longest so far */
    pthread_t thread;
    Error error;
} Saver;

/* Starts to write the run as it is after `step`; -1 writes the initial weights. It first waits
   for the save before. All ranks call it, and rank 0 writes. Afterwards the thread removes the checkpoints that --keep
   does not keep. */
bool saver_start(Saver *saver, int64_t step, Error *err);

/* Reports a save that has ended, or with `wait`, any. */
bool saver_collect(Saver *saver, bool wait, Error *err);

void saver_free(Saver *saver);
