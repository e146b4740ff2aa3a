/* The training step: a model, its optimizer and the rows that it learns from. It knows nothing of files or time. */
#pragma once

#include "ckpt/checkpoint.h"
#include "data/order.h"
#include "train/options.h"

enum { WEIGHTS_ARRAY, FIRST_MOMENT, SECOND_MOMENT, TRAINER_ARRAYS };

typedef struct {
    const TrainOptions *options;
    RowOrder order;
    int64_t micro_rows;
    Model *model;
    Arena arena;
    NamedArray arrays[TRAINER_ARRAYS]; /* all that a checkpoint needs */
    double *grad_squares;              /* on the device */
    AdamSpan *spans;
    int64_t span_count;
    Batch batch;
    int64_t staged_step; /* whose first rows the batch holds, or -1 */
    float *losses;       /* of one step's targets */
} Trainer;

/* Plans memory, and takes none. `micro_rows` shrinks until the plan fits the device, unless it is `fixed`.
   Free the trainer either way. */
bool trainer_plan(Trainer *trainer, const TrainOptions *options, const ModelConfig *config, const Mix *mix,
                  Device *device, int64_t micro_rows, bool fixed, Error *err);

/* Takes the planned memory. The weights are then the caller's to fill. */
bool trainer_allocate(Trainer *trainer, Error *err);

typedef struct {
    double loss, lr, grad_norm;
} StepResult;

/* Forward and backward, as MFU counts them: 6 for each parameter, and causal attention's. */
double trainer_flops_per_token(const Trainer *trainer);

/* Accumulates and updates. If the gradient's norm is not finite, weights and moments stay as they were. */
bool trainer_step(Trainer *trainer, int64_t step, StepResult *result, Error *err);
void trainer_free(Trainer *trainer);
