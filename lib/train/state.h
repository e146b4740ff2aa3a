/* What a run remembers from step to step besides its tensors, and what it decides from that. Checkpoints carry it. */
#pragma once

#include "data/order.h"
#include "train/options.h"

/* No step counts as a spike before there have been this many updates. */
enum { SETTLING_STEPS = 10 };

/* The checkpoint that a branch began from. */
typedef struct {
    Path path; /* It is empty if the run is no branch. */
    int64_t step;
    uint64_t weights_digest;
} Parent;

typedef struct {
    int64_t updates;      /* It leaves out those that were skipped. */
    int64_t skipped_data; /* Step s trains on the rows of step s + skipped_data. */
    int64_t skips_in_row;
    double usual_loss, usual_norm; /* These are running means over the updates. */
    double loss_scale;             /* It is 0 unless the run is in fp16. */
    int64_t clean_steps;           /* The updates since the loss scale last changed. */
    double val_loss;               /* The latest validation loss, or 0 before the first. */
    double best_val_loss;          /* That of the checkpoint at best_step, or 0 if there is none. */
    int64_t best_step;
    int64_t branch; /* It identifies the --resume-from that the run went back with, or is 0. See branch.h. */

    /* These are stored only when they are set, so that earlier releases can resume any other run. */
    bool unwatched;         /* A validation, task or sample that was due after this step was cut short. */
    bool rows_end_in_eot;   /* Rows are padded, and end-of-text is their last target. Up to 0.2.0 it was not. */
    uint64_t init_digest;   /* The weights_digest of the --init model, or 0 if there was none or it is unknown. */
    uint64_t branch_digest; /* Like `branch`, but from what the options meant and not how they were spelled. */
    Parent parent;
    RowOrigin origin; /* Its step counts `skipped_data` too. */
} RunState;

/* The state as a checkpoint stores it. The device's choices from --tune, which may be NULL, travel with it. */
Json *state_json(const RunState *state, const char *tuning);
const char *state_tuning(const Json *json);
bool state_from_json(RunState *state, const Json *json, Error *err);

/* Starts or ends loss scaling, to suit the precision. */
void state_fit_precision(RunState *state, Precision precision);

/* Takes in a step's loss and gradient norm, and adjusts the loss scale as PyTorch's GradScaler does.
   Returns why the update must be skipped, or NULL. */
const char *state_judge(RunState *state, const TrainOptions *options, double loss, double grad_norm);
