/* The training step: a model, its optimizer and the rows that it learns from. It knows nothing of files or time. */
#pragma once

#include "ckpt/checkpoint.h"
#include "data/order.h"
#include "train/optimizer.h"
#include "train/state.h"

typedef struct {
    int source;
    Window window;
} Row;

typedef struct {
    const TrainOptions *options;
    RowOrder order;
    Ranks *ranks;
    Share own_rows; /* of each step */
    int64_t micro_rows;
    Model *model, *scorer, *decoder; /* the last two share the first's weights; each is NULL unless it is needed */
    Arena arena;
    Optimizer optimizer; /* with `state`, all that a checkpoint needs */
    RunState state;
    sem_t *borrowed; /* if a checkpoint is being written from its arrays, what the next update waits for */
    Json *tuning;    /* holds the choices that checkpoints carry, as state_tuning reads them; or NULL */
    bool diverging;  /* the last step was not finite */

    Row *rows;                          /* of a step */
    int64_t tokens, targets[ROW_KINDS]; /* without padding; and those that have a loss */
    Batch batch;
    int64_t staged_step; /* whose first rows the batch holds, or -1 */
    float *losses;       /* of this rank's rows of a step */
} Trainer;

/* Plans memory, and takes none. `micro_rows` shrinks until the plan fits the device, unless it is `fixed`.
   The trainer must not move. Free it either way. */
bool trainer_plan(Trainer *trainer, const TrainOptions *options, const RowOrder *order, Ranks *ranks,
                  int64_t micro_rows, bool fixed, Error *err);

/* Takes the planned memory. The weights and the state are then the caller's to fill. */
bool trainer_allocate(Trainer *trainer, Error *err);

/* Every rank takes this many passes in a step, though some may have no rows for the last. */
int64_t trainer_passes(const Trainer *trainer);

/* Whether the host can read the optimizer's arrays, whole, where they lie. */
bool trainer_lends_arrays(const Trainer *trainer);

/* The size of the copy that checkpoints are otherwise written from, and that --keep-weights passes through. */
size_t trainer_copy_bytes(const Trainer *trainer);

/* Forward and backward, as MFU counts them: 6 for each parameter, and causal attention's. */
double trainer_flops_per_token(const Trainer *trainer);

/* Sets trainer->rows and their counts to those of a step. */
bool trainer_find_rows(Trainer *trainer, int64_t step, Error *err);

typedef struct {
    double loss, lr, grad_norm, loss_scale;
    double kinds[ROW_KINDS]; /* the loss of each, or NaN */
    int64_t tokens;
    const char *skipped; /* why the update was, or NULL */
} StepResult;

/* Gives every rank's device the `earlier` choices, which may be NULL; or without any that fit, and under --tune, those
   that rank 0 finds in the passes of `step`. */
bool trainer_tune(Trainer *trainer, const char *earlier, int64_t step, Error *err);

/* Accumulates the gradient, judges it, and updates or not. */
bool trainer_step(Trainer *trainer, int64_t step, StepResult *result, Error *err);

void trainer_free(Trainer *trainer);
