/* The trainer's memory. The step itself is in step.c. */
#include "train/trainer.h"

#include "base/arith.h"

#include <stdlib.h>

static int64_t most_own_rows(const Trainer *trainer) {
    return ceil_div(trainer->order.rows_per_step, trainer->ranks->world_size);
}

int64_t trainer_micro_batches(const Trainer *trainer) { return ceil_div(most_own_rows(trainer), trainer->micro_rows); }

bool trainer_lends_arrays(const Trainer *trainer) { return trainer->optimizer.lends_arrays; }

size_t trainer_share_bytes(const Trainer *trainer, int rank) {
    const ParamTable *params = &trainer->model->params;
    int64_t floats = 0;
    for (int array = 0; array < OPTIMIZER_ARRAYS; array++) {
        for (int64_t i = 0; i < params->count; i++)
            floats += optimizer_part(&trainer->optimizer, array, &params->items[i], rank).count;
    }
    return (size_t)floats * sizeof(float);
}

size_t trainer_copy_bytes(const Trainer *trainer) {
    const ParamTable *params = &trainer->model->params;
    const bool exports_weights = trainer->options->keep_weights && trainer->options->keep;
    const size_t export_bytes = exports_weights ? (size_t)params->largest * sizeof(float) : 0;
    if (trainer_lends_arrays(trainer)) return export_bytes;
    if (trainer->optimizer.zero.stage == 0)
        return export_bytes + OPTIMIZER_ARRAYS * (size_t)params->parameters * sizeof(float);
    int64_t largest_share = 0;
    for (int rank = 0; rank < trainer->ranks->world_size; rank++)
        largest_share = max64(largest_share, (int64_t)trainer_share_bytes(trainer, rank));
    return export_bytes + (size_t)largest_share;
}

static void lay_out(void *context, Arena *arena) {
    Trainer *trainer = context;
    Model *model = trainer->model;
    model->use.tokens = trainer->micro_rows * trainer->order.length;
    model_lay_out(model, arena);
    if (trainer->scorer) model_lay_out(trainer->scorer, arena);
    if (trainer->decoder) model_lay_out(trainer->decoder, arena);
    arena_count_host(arena, FOR_SAVING, (int64_t)trainer_copy_bytes(trainer));
    optimizer_lay_out(&trainer->optimizer, arena);
}

/* Plans for micro-batches of so many rows, and returns whether that fits the device. */
static bool plan_memory(Trainer *trainer, int64_t micro_rows) {
    Device *device = trainer->model->device;
    trainer->micro_rows = micro_rows;
    trainer->arena = arena_plan(device, lay_out, trainer);
    return arena_bytes(&trainer->arena) <= device->memory_bytes;
}

/* Finds the most rows that fit, or 1, and then evens out the micro-batches that a step needs at that size. */
static void shrink_to_fit(Trainer *trainer) {
    int64_t fits = 1;
    int64_t too_many = trainer->micro_rows;
    while (too_many - fits > 1) {
        const int64_t middle = (fits + too_many) / 2;
        if (plan_memory(trainer, middle)) {
            fits = middle;
        } else {
            too_many = middle;
        }
    }
    const int64_t micro_batches = ceil_div(most_own_rows(trainer), fits);
    plan_memory(trainer, ceil_div(most_own_rows(trainer), micro_batches));
}

/* Tasks and samples need KV caches, so each has a model of its own that borrows the weights. */
static bool add_monitors(Trainer *trainer, Error *err) {
    enum { SCORED_TOKENS = 1024, PREFILL_TOKENS = 64 }; /* Each is the size of one forward pass. */
    enum { WRITTEN_ANSWERS = 8 };                       /* How many a task may have under way at once. */
    const TrainOptions *options = trainer->options;
    const ModelConfig *config = &options->model;
    Device *device = trainer->model->device;
    if (options->evals.count && options->eval_every) {
        const int64_t tokens = max64(SCORED_TOKENS, config->context);
        const ModelUse scoring = {.role = MODEL_SCORES,
                                  .tokens = tokens,
                                  .length = config->context,
                                  .lender = trainer->model,
                                  .plan = trainer->model->use.plan,
                                  .cache = tokens + config->context,
                                  .logit_rows = WRITTEN_ANSWERS};
        trainer->scorer = model_new(config, scoring, device, err);
        if (!trainer->scorer) return false;
    }
    if (options->prompts.count && options->sample_every) {
        const ModelUse decoding = {.role = MODEL_SCORES,
                                   .tokens = PREFILL_TOKENS,
                                   .length = config->context,
                                   .lender = trainer->model,
                                   .plan = trainer->model->use.plan,
                                   .cache = config->context,
                                   .logit_rows = 1};
        trainer->decoder = model_new(config, decoding, device, err);
        if (!trainer->decoder) return false;
    }
    return true;
}

static bool check_suits_fp8(const ModelConfig *config, Error *err) {
    const struct {
        const char *name;
        int64_t size;
    } sides[] = {{.name = "--width", .size = config->width},
                 {.name = "--mlp-width", .size = config->mlp_width},
                 {.name = "the size of all heads together", .size = model_q_width(config)},
                 {.name = "the size of q, k and v together", .size = model_qkv_width(config)}};
    for (int i = 0; i < COUNT_OF(sides); i++) {
        if (sides[i].size % FP8_MULTIPLE == 0) continue;
        return fail_usage(err, "--precision fp8 needs layers whose sizes are multiples of %d, but %s is %lld",
                          FP8_MULTIPLE, sides[i].name, (long long)sides[i].size);
    }
    return true;
}

bool trainer_plan(Trainer *trainer, const TrainOptions *options, const RowOrder *order, Ranks *ranks,
                  int64_t micro_rows, bool fixed, Error *err) {
    *trainer = (Trainer){.options = options,
                         .order = *order,
                         .ranks = ranks,
                         .own_rows = ranks_share_of(ranks, order->rows_per_step),
                         .prefetched_step = NOT_PREFETCHED};
    if (ranks->device->fp8 && !check_suits_fp8(&options->model, err)) return false;
    if (options->bf16_gradients && ranks->world_size > 1 && ranks->device->precision != PRECISION_BF16)
        return fail_usage(err, "--bf16-gradients needs --precision bf16 or fp8");
    const ModelUse training = {.role = MODEL_TRAINS,
                               .length = options->seq_len,
                               .recomputes = options->recompute,
                               .muon = options->optimizer == OPTIMIZER_MUON};
    trainer->model = model_new(&options->model, training, ranks->device, err);
    if (!trainer->model) return false;
    if (!optimizer_new(&trainer->optimizer, options, trainer->model, ranks, err)) return false;
    if (!add_monitors(trainer, err)) return false;

    const bool fits = plan_memory(trainer, min64(micro_rows, most_own_rows(trainer)));
    if (!fits && !fixed) shrink_to_fit(trainer);
    return true;
}

bool trainer_allocate(Trainer *trainer, Error *err) {
    if (!arena_allocate(&trainer->arena, lay_out, trainer, err))
        return fail_more(err, "; lower --micro-batch or --seq-len, pass --recompute, or train a smaller model");
    const int64_t own_tokens = most_own_rows(trainer) * trainer->order.length;
    trainer->losses = memory_new((size_t)own_tokens, sizeof *trainer->losses, err);
    trainer->rows = memory_new((size_t)trainer->order.rows_per_step, sizeof *trainer->rows, err);
    if (!trainer->losses || !trainer->rows) return false;
    return batch_new(&trainer->batch, trainer->model->use.tokens, err);
}

void trainer_free(Trainer *trainer) {
    arena_free(&trainer->arena);
    model_free(trainer->model);
    model_free(trainer->scorer);
    model_free(trainer->decoder);
    json_free(trainer->tuning);
    free(trainer->rows);
    batch_free(&trainer->batch);
    optimizer_free(&trainer->optimizer);
    free(trainer->losses);
}
