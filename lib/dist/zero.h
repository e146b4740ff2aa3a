/* Data parallelism, as in PyTorch's DistributedDataParallel and FSDP, and in ZeRO.

                 gradients        when                        update       weights are all-gathered
       stage 0   all-reduce       last micro-batch            everything   never
       stage 1   reduce-scatter   last micro-batch            own shards   in the step's first forward pass
       stage 2   reduce-scatter   blocks: every micro-batch   own shards   in the step's first forward pass
       stage 3   reduce-scatter   blocks: every micro-batch   own shards   blocks: in every pass, forward or backward

   A pass calls the hooks in zero.c as it goes from bucket to bucket; partition.h shows those. A bucket's weights arrive
   while the pass works on the one before, and its gradients leave while it works on the one after. Sums are not divided
   by the world size, because each target's weight already divides by the targets of the whole step.

   model->weights and model->gradients each have one of two layouts. This one holds every bucket:

       | embeddings | block 0 | block 1 | block 2 | ... | final norm, head |

   From stage 2 on the gradients have the other, and at stage 3 the weights too. Blocks pass through two buffers: while
   the pass works in one, the other is being reduced or gathered.

       | embeddings | final norm, head | buffer: even blocks | buffer: odd blocks | own shards of all blocks |

   The own shard of a bucket that is held whole lies in its place there. */
#pragma once

#include "dist/partition.h"
#include "dist/ranks.h"
#include "model/model.h"

enum { LAST_ZERO_STAGE = 3 };

typedef struct {
    int stage;
    bool bf16_gradients; /* They are rounded to the dtype, which must be bf16, for their way between the ranks. */
} ZeroOptions;

typedef struct {
    Ranks *ranks;
    Model *model;
    int stage;           /* It is always 0 with one rank, */
    bool bf16_gradients; /* and this is false. */
    Partition partition; /* Stage 0 divides nothing, so it has a single shard, which is every rank's own. */

    /* The caller sets this before each backward pass. While it is false, gradients accumulate as under no_sync(). */
    bool last_micro_batch;

    BucketPlan plan;
    int64_t *weight_offsets, *gradient_offsets; /* (parameters) Those of the plan. */
    void *rounded_gradients;                    /* On the device: one bucket's, under bf16_gradients. */

    int64_t reducing;    /* The bucket whose sums have yet to be moved to the own shard, or NO_BUCKET. */
    bool is_stale;       /* Other ranks have changed their shards of the buckets that are held whole. */
    int64_t buffered[2]; /* The block whose weights are in each buffer or on their way there, or NO_BUCKET. */
} Zero;

/* Gives the model its BucketPlan, so call it before the model is laid out. `zero` must not move afterwards. Free it
   whether or not this succeeds. */
bool zero_new(Zero *zero, Model *model, Ranks *ranks, ZeroOptions options, Error *err);

/* Call it after the model is laid out. */
void zero_lay_out(Zero *zero, Arena *arena);
void zero_free(Zero *zero);

/* The values of a tensor that lie in a rank's shard. */
Slice zero_slice(const Zero *zero, const Param *param, int rank);

/* Where this rank's slice of a tensor lies on its device. The weights are the model's, in the compute dtype. */
void *zero_weights(const Zero *zero, const Param *param);
float *zero_gradients(const Zero *zero, const Param *param);

/* Where its shard of a bucket's gradients lies. */
float *zero_gradient_shard(const Zero *zero, int64_t bucket);

void zero_clear_gradients(Zero *zero);

/* Every rank has set its shards of the weights, so the next forward pass must gather them. */
void zero_note_new_weights(Zero *zero);

/* These take part in the collectives of a pass without running it, for a rank that has no rows. */
void zero_join_forward(Zero *zero);
void zero_join_backward(Zero *zero);

/* Between these two, the ranks need not make the same number of forward passes, as long as they keep to
   ranks_keep_working and ranks_end_work. All ranks call both. */
bool zero_begin_uneven_passes(Zero *zero, Error *err);
void zero_end_uneven_passes(Zero *zero);

/* The bytes that one rank sends in a step, if the collectives are rings. */
int64_t zero_bytes_sent(const Zero *zero, int64_t micro_batches);
