/* A model, its optimizer and the rows that it learns from. It knows nothing of files or time.
   trainer.c plans and allocates its memory, and step.c is the training step. */
#pragma once

#include "ckpt/checkpoint.h"
#include "data/order.h"
#include "train/optimizer.h"
#include "train/state.h"

typedef struct {
    const TrainOptions *options;
    RowOrder order;
    Ranks *ranks;
    Share own_rows;     /* This rank's rows of each step. */
    int64_t micro_rows; /* The most rows in a micro-batch. */

    struct Contrastive *contrastive; /* NULL for the next-token loss. The caller sets it. */

    Model *model;
    Model *scorer, *decoder; /* They run tasks and samples on the model's weights, and are NULL if not needed. */
    Arena arena;

    /* A checkpoint holds these three. */
    Optimizer optimizer;
    RunState state;
    Json *tuning; /* The choices of --tune, as state_tuning reads them, or NULL. */

    sem_t *borrowed; /* While a checkpoint is being written from the arrays themselves, the update waits for this. */
    bool diverging;  /* The last step's loss or gradient was not finite. */

    /* If this is set, every rank calls it before each micro-batch but the first, until it returns true. If it does so
       on any rank, all abandon the step. */
    bool (*wants_to_stop)(void *stop_context);
    void *stop_context;

    /* These describe the step that trainer_find_rows was last given. */
    Row *rows;                  /* (rows_per_step) The rows of all ranks. */
    int64_t tokens;             /* It leaves out padding. */
    int64_t targets[ROW_KINDS]; /* The tokens of each kind of row that have a loss. */

    int32_t end_of_text; /* It begins each document, for --mask-documents. The caller sets it. */
    double own_flops;    /* Of this rank's micro-batches so far in this step. */

    Batch batch;             /* The current micro-batch. */
    int64_t prefetched_step; /* The step whose first micro-batch is in `batch`, or NOT_PREFETCHED. */
    float *losses;           /* (own rows, length) The loss of each target of the step, on the host. */
} Trainer;

enum { NOT_PREFETCHED = -1 };

/* Plans memory, and takes none. Unless `micro_rows` is `fixed`, it shrinks until the plan fits the device.
   `trainer` must not move afterwards. Free it whether or not this succeeds. */
bool trainer_plan(Trainer *trainer, const TrainOptions *options, const RowOrder *order, Ranks *ranks,
                  int64_t micro_rows, bool fixed, Error *err);

/* Takes the planned memory. The caller then fills in the weights and the state. */
bool trainer_allocate(Trainer *trainer, Error *err);

void trainer_free(Trainer *trainer);

/* Every rank runs this many micro-batches in a step, though some may have no rows for the last. */
int64_t trainer_micro_batches(const Trainer *trainer);

/* Whether the host can read the optimizer's arrays where they lie, so that checkpoints need no copy. */
bool trainer_lends_arrays(const Trainer *trainer);

/* The size of the values of a checkpoint that this rank keeps. */
size_t trainer_share_bytes(const Trainer *trainer, int rank);

/* The most host memory that saving takes on any rank: its copy of what it writes, and the tensor that --keep-weights
   passes through. */
size_t trainer_copy_bytes(const Trainer *trainer);

/* Sets trainer->rows, and their counts, to those of a step. */
bool trainer_find_rows(Trainer *trainer, int64_t step, Error *err);

/* Gives every rank's device the `earlier` choices of GEMM algorithms, which may be NULL. If none fit and --tune is
   given, it uses those that rank 0 finds by timing the micro-batches of `step`. */
bool trainer_tune(Trainer *trainer, const char *earlier, int64_t step, Error *err);

typedef struct {
    double loss, lr, grad_norm, loss_scale;
    double kinds[ROW_KINDS]; /* The mean loss of each kind of row, or NaN if the step had none. */
    int64_t tokens;
    int64_t targets;        /* Those that have a loss, unless the rows are pack-icl's. */
    double flops_per_token; /* As MFU counts them, in this rank's rows. */
    const char *skipped;    /* Why the update was skipped, or NULL. */
    bool abandoned; /* wants_to_stop ended the step early. Nothing has changed, and the other fields mean nothing. */
} StepResult;

/* Runs forward and backward on the step's rows, and updates the weights unless the step is judged to be bad.
   If it fails, the weights, the moments and `state` are still those of the step before. Rows that one rank cannot read
   make it fail on all ranks together, so that they can go on to save. */
bool trainer_step(Trainer *trainer, int64_t step, StepResult *result, Error *err);
