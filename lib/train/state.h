/* What a run remembers from step to step besides its tensors, and what it decides from that. Checkpoints carry it. */
#pragma once

#include "train/options.h"

typedef struct {
    int64_t updates;      /* that were not skipped */
    int64_t skipped_data; /* step s trains on the rows of step s + this */
    int64_t skips_in_row;
    double usual_loss, usual_norm; /* running means over the updates */
    double loss_scale;             /* 0 unless it trains in fp16 */
    int64_t clean_steps;           /* since the scale changed */
    double val_loss;               /* the latest; 0 before the first */
    double best_val_loss;          /* that of the checkpoint at best_step; 0 if there is none */
    int64_t best_step;
    int64_t branch; /* identifies the --resume-from that it goes on from, or 0 */
} RunState;

/* The device's choices from --tune, which may be NULL, travel with it. */
Json *state_json(const RunState *state, const char *tuning);
const char *state_tuning(const Json *json);
bool state_from_json(RunState *state, const Json *json, Error *err);

/* Starts or ends loss scaling, to suit the precision. */
void state_fit_precision(RunState *state, Precision precision);

/* Takes in a step. Returns why its update must be skipped, or NULL. */
const char *state_judge(RunState *state, const TrainOptions *options, double loss, double grad_norm);
