/* AdamW and Muon. optimizer.c holds the update and its parameter groups, and optimizer_state.c the arrays.

   The optimizer has three arrays of floats: the master weights and the two moments. Muon keeps its momentum in the
   first moment, and has no part in the second, which checkpoints hold as zeros. NorMuon has a float for each neuron
   there, at the start of the tensor. Under ZeRO a rank holds only the pieces that it owns, end to end; dist/partition.h
   describes those. */
#pragma once

#include "dist/zero.h"
#include "train/options.h"

enum { WEIGHTS_ARRAY, FIRST_MOMENT, SECOND_MOMENT, OPTIMIZER_ARRAYS };

/* What each array's tensors are prefixed with in a checkpoint. The weights have no prefix, so theirs is NULL. */
extern const char *const OPTIMIZER_STATES[OPTIMIZER_ARRAYS];

typedef struct {
    const TrainOptions *options;
    Zero zero;
    bool lends_arrays; /* Checkpoints are written from the arrays themselves, so any tensor that they have is whole. */

    /* These are on the device. In fp32 the model's own weights are the master weights, and that array is NULL. */
    float *arrays[OPTIMIZER_ARRAYS];
    double *grad_squares; /* (pieces) Each owned piece's sum of squares; during an update, the whole sum comes first. */

    /* These are on the host. */
    int64_t *second_offsets; /* (slices) Where each lies in its owner's second moment. */
    int64_t second_floats;   /* The most that any rank has of that. */
    double *host_grad_squares;
    AdamSpan *spans;
    MuonMatrix *matrices;
} Optimizer;

/* Call it before the model is laid out. `optimizer` must not move afterwards. Free it whether or not this succeeds. */
bool optimizer_new(Optimizer *optimizer, const TrainOptions *options, Model *model, Ranks *ranks, Error *err);
void optimizer_lay_out(Optimizer *optimizer, Arena *arena);
void optimizer_free(Optimizer *optimizer);

bool optimizer_uses_muon(const TrainOptions *options, const Param *param);

/* Where a slice that this rank owns lies in one of the arrays, on the device, if that array has it. */
float *optimizer_values(const Optimizer *optimizer, int array, const Slice *slice);

/* The values of one tensor that one rank keeps in one of the arrays. They are a range, which is often empty. No two
   ranks keep the same value, except at stage 0, where every rank keeps all. A value that no rank keeps is zero. */
typedef struct {
    int64_t first, count; /* Within the tensor. */
    float *values;        /* On the device. It is NULL for another rank's part, and before the memory is laid out. */
} TensorPart;

TensorPart optimizer_part(const Optimizer *optimizer, int array, const Param *param, int rank);

/* Loads one array from a source. Loading the weights also sets the model's, and checks that all ranks have the same. */
bool optimizer_fill(Optimizer *optimizer, int array, TensorSource *source, void *context, Error *err);

/* Gathers one array, tensor after tensor, into `values` on rank 0's host. All ranks call it. What the array lacks
   is left as it is, so `values` must start as zeros. */
bool optimizer_collect(Optimizer *optimizer, int array, float *values, Error *err);

/* Lists where each tensor of each array lies, for a single rank, which has every tensor whole. One that an array
   lacks is said to lie at `zeros`. */
void optimizer_locate(const Optimizer *optimizer, const float *zeros, const float **tensors);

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

/* PyTorch's unscale_(), clip_grad_norm_(), optimizer.step() and zero_grad(). Every rank then has the new weights. */
void optimizer_step(Optimizer *optimizer, const Update *update);
