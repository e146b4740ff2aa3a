/* AdamW and Muon. optimizer.c holds the update and its parameter groups, and optimizer_state.c the arrays.

   The optimizer has three arrays of floats: the master weights and the two moments. Muon keeps its momentum in the
   first moment, and has no part in the second, which checkpoints hold as zeros. NorMuon has a float for each neuron
   there, at the start of the tensor. Under ZeRO a rank keeps the values in its shards (dist/partition.h), except that
   Muon's matrices are kept whole by their owners (dist/owners.h). */
#pragma once

#include "dist/owners.h"
#include "train/options.h"

enum { WEIGHTS_ARRAY, FIRST_MOMENT, SECOND_MOMENT, OPTIMIZER_ARRAYS };

/* What each array's tensors are prefixed with in a checkpoint. The weights have no prefix, so theirs is NULL. */
extern const char *const OPTIMIZER_STATES[OPTIMIZER_ARRAYS];

typedef struct {
    const TrainOptions *options;
    Zero zero;
    Owners owners;
    bool
        lends_arrays; /* Checkpoints are written from the arrays themselves. At stage 0 their tensors are then whole. */

    /* These are on the device. In fp32 the model's own weights are the master weights, and that array is NULL. */
    float *arrays[OPTIMIZER_ARRAYS];
    double *grad_squares; /* (buckets) Each own shard's sum of squares; during an update, the whole sum comes first. */

    /* These are on the host. */
    int64_t floats[OPTIMIZER_ARRAYS];   /* The most that any rank has of each array. */
    int64_t *offsets[OPTIMIZER_ARRAYS]; /* (parameters) Where this rank's part of each tensor lies in it. */
    double *host_grad_squares;
    AdamSpan *spans;
    MuonMatrix *matrices;
} Optimizer;

/* Call it before the model is laid out. `optimizer` must not move afterwards. Free it whether or not this succeeds. */
bool optimizer_new(Optimizer *optimizer, const TrainOptions *options, Model *model, Ranks *ranks, Error *err);
void optimizer_lay_out(Optimizer *optimizer, Arena *arena);
void optimizer_free(Optimizer *optimizer);

bool optimizer_uses_muon(const TrainOptions *options, const Param *param);

/* The values of one tensor that one rank keeps in one of the arrays. They are a range, which is often empty. No two
   ranks keep the same value, except at stage 0, where every rank keeps all. A value that no rank keeps is zero. */
typedef struct {
    int64_t first, count; /* Within the tensor. */
    float *values;        /* On the device. It is NULL for another rank's part, and before the memory is laid out. */
} TensorPart;

TensorPart optimizer_part(const Optimizer *optimizer, int array, const Param *param, int rank);

/* `values` has room for the whole tensor. It must fill in at least the range, which may be empty. */
typedef bool RangeSource(void *context, const Param *param, TensorRange range, float *values, Error *err);

/* Loads this rank's part of one array, a tensor at a time. Loading the weights also sets the model's. All ranks call
   it, and it fails on all or none. */
bool optimizer_fill(Optimizer *optimizer, int array, RangeSource *source, void *context, Error *err);

/* The gradient's norm takes two calls. The first queues the sums of squares after the last backward pass. Once the
   device has been waited for, the second gives this rank's share, and the shares of all ranks add up to norm^2. */
void optimizer_queue_grad_squares(Optimizer *optimizer);
double optimizer_own_grad_squares(const Optimizer *optimizer);

typedef struct {
    int64_t number; /* Updates count from 1, for Adam's bias correction. A skipped step has none. */
    int64_t step;
    double lr, loss_scale;
    double grad_squares; /* The squared norm of the whole gradient, with the loss scale still in it. */
} Update;

/* The name of the update's CUDA graph. */
enum { UPDATE_GRAPH };

/* PyTorch's unscale_(), clip_grad_norm_(), optimizer.step() and zero_grad(). */
void optimizer_step(Optimizer *optimizer, const Update *update);
