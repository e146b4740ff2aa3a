/* A transformer on a device.

   To make one, call model_new, give it memory by passing model_lay_out to an arena, and set its weights with
   model_fill or model_load. What it computes is in forward.c, backward.c and decode.c, and the buffers that it computes
   in are in activations.h. */
#pragma once

#include "data/batch.h"
#include "model/activations.h"
#include "model/decode_batch.h"
#include "model/params.h"

typedef enum { MODEL_TRAINS, MODEL_SCORES } ModelRole;

/* How lib/dist/zero.c keeps the weights and the gradients, so that they can travel between ranks while a pass runs.
   params.h defines the buckets. */
typedef struct {
    int64_t weight_count, gradient_count;             /* the lengths of Model.weights and Model.gradients */
    const int64_t *weight_offsets, *gradient_offsets; /* where each parameter starts in them */

    void (*on_forward_begin)(void *context);

    /* The forward pass asks for each bucket's weights in turn, once it is done with those of the last but one, and
       awaits them before it uses them. */
    void (*prefetch_weights)(void *context, int64_t bucket);
    void (*await_weights)(void *context);

    /* The backward pass calls this once it is done with a bucket, whose gradients are then complete. The buckets come
       in the order `layers`, `layers` - 1, ... 0, EMBEDDING_BUCKET. */
    void (*on_bucket_ready)(void *context, int64_t bucket);

    /* It calls this before it first uses a block's weights or gradients. That is just before the bucket after it is
       ready. */
    void (*on_bucket_begin)(void *context, int64_t block);
    void *context;
} BucketPlan;

/* What the model's memory is planned for. */
typedef struct {
    ModelRole role;
    int64_t tokens;             /* the most in one micro-batch or DecodeBatch */
    int64_t length;             /* the longest row or sequence */
    bool recomputes;            /* keep only each block's input, and run the block again before its backward pass */
    const struct Model *lender; /* a model, laid out before this one, whose weights it uses; or NULL */
    const BucketPlan *plan;     /* the lender's, if there is one; NULL puts each tensor at its Param.offset */
    int64_t cache;              /* slots in the KV cache; 0 if the model does not decode */
    int64_t logit_rows;         /* the most picks that model_decode_logits is given */
    bool muon;                  /* Muon uses this model's workspace too */
} ModelUse;

typedef enum {
    DROP_EMBEDDING,
    DROP_ATTENTION, /* attention's probabilities */
    DROP_ATTENTION_OUT,
    DROP_ACTIVATION,
    DROP_MLP_OUT,
    DROP_PLACES
} DropPlace;

/* The dropout of one micro-batch. */
typedef struct {
    double rates[DROP_PLACES];
    uint64_t key;      /* random, and the same for the whole step */
    int64_t first_row; /* the number, within the whole step, of the micro-batch's first row */
} StepDropout;

typedef struct Model {
    ModelConfig config;
    ParamTable params;
    ModelUse use;
    Device *device;

    const Batch *staged; /* the batch that model_prefetch has put on the device, until a pass uses it; or NULL */

    /* For --smear with a KV cache: the id in each slot, and room for a DecodeBatch's previous ids. */
    int32_t *slot_ids, *previous_ids;

    /* The pointers from here on are the device's. */
    void *weights;       /* the parameters, in the device's dtype */
    float *gradients;    /* only if it trains */
    float *rope_cos_sin; /* as in Rope; only under --positions rope */
    void *workspace;
    size_t workspace_bytes;
    ModelInputs inputs;
    Activations acts;
    ActivationGrads grads;     /* only if it trains */
    BlockActivations blocks[]; /* (layers) */
} Model;

/* Weights are converted to the device's dtype through the workspace, so it is at least this large. */
enum { MIN_WORKSPACE_BYTES = 1 << 16 };

Model *model_new(const ModelConfig *config, ModelUse use, Device *device, Error *err);

/* An ArenaLayout whose context is a Model. The arena must outlive the model's use. */
void model_lay_out(void *context, Arena *arena);

/* The device memory that such a model would take, or 0 if the host lacks the memory even to plan it. */
int64_t model_bytes(const ModelConfig *config, ModelUse use, Device *device);

/* How many positions it has room for. A model that trains may lend its RoPE table, so it has the whole context's. */
int64_t model_positions(const Model *model);

/* Where a parameter's values are on the device. */
void *model_weight(const Model *model, const Param *param);

/* Puts a tensor's values in `values`, on the host. */
typedef bool TensorSource(void *context, const Param *param, float *values, Error *err);

/* Sets the weights, asking the source for one tensor after another. */
bool model_fill(Model *model, TensorSource *source, void *context, Error *err);

/* The same, and faster, for a source that several threads may call at once. */
bool model_load(Model *model, TensorSource *source, void *context, Error *err);

/* The steps of model_fill, for a caller that sets only some of the weights. `to` is an aligned place among them. */
void model_upload_weights(Model *model, void *to, const float *values, int64_t count);
bool model_finish_loading(Model *model, Error *err);

/* The calls below only queue their work. Their results are on the host, and their faults are reported, after this. */
bool model_wait(const Model *model, Error *err);

/* Uploads a batch early. If the next pass is given that batch, which must not have changed, it skips the upload. */
void model_prefetch(Model *model, const Batch *batch);

/* A forward pass without dropout. It gives each target's loss, not weighted, or 0 where the target's weight is 0.
   `hits` is as in HeadLoss, and may be NULL. */
void model_score(Model *model, const Batch *batch, float *losses, float *hits);

/* A forward and a backward pass over one micro-batch. It gives the losses as model_score does, and adds the gradient of
   their weighted sum to model->gradients. */
void model_forward_backward(Model *model, const Batch *batch, const StepDropout *step_dropout, float *losses);

/* Prefill or decode: a forward pass that adds the batch's tokens to the KV cache. */
void model_decode(Model *model, const DecodeBatch *batch);

/* After model_decode, these give for each of the batch's picks its target's loss and hit; its logits (vocab); or its
   final hidden state (width), in the device's dtype. */
void model_decode_losses(Model *model, const DecodeBatch *batch, float *losses, float *hits);
void model_decode_logits(Model *model, const DecodeBatch *batch, float *logits);
void model_decode_states(Model *model, const DecodeBatch *batch, void *states);

void model_free(Model *model);
