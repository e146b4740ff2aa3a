#include "train/trainer.h"

#include "base/arith.h"
#include "base/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *const TRAINER_STATES[TRAINER_ARRAYS] = {NULL, "adamw.m", "adamw.v"};

size_t trainer_copy_bytes(const Trainer *trainer) {
    return (size_t)(TRAINER_ARRAYS * trainer->model->params.parameters) * sizeof(float);
}

static void lay_out(void *context, Arena *arena) {
    Trainer *trainer = context;
    Model *model = trainer->model;
    model->use.tokens = trainer->micro_rows * trainer->order.length;
    model_lay_out(model, arena);
    if (trainer->scorer) model_lay_out(trainer->scorer, arena);
    if (trainer->decoder) model_lay_out(trainer->decoder, arena);
    arena_count_host(arena, FOR_SAVING, (int64_t)trainer_copy_bytes(trainer));
    trainer->arrays[WEIGHTS_ARRAY] = model->weights;
    trainer->arrays[FIRST_MOMENT] = arena_take(arena, FOR_OPTIMIZER, model->params.floats, sizeof(float));
    trainer->arrays[SECOND_MOMENT] = arena_take(arena, FOR_OPTIMIZER, model->params.floats, sizeof(float));
    trainer->grad_squares = arena_take(arena, FOR_OPTIMIZER, 1, sizeof(double));
}

static bool plan_fits(Trainer *trainer, int64_t micro_rows) {
    Device *device = trainer->model->device;
    trainer->micro_rows = micro_rows;
    trainer->arena = arena_plan(device, lay_out, trainer);
    return arena_bytes(&trainer->arena) <= device->memory_bytes;
}

/* Finds the most rows that fit, or 1. The passes that a step then needs share its rows evenly. */
static void shrink_to_fit(Trainer *trainer) {
    const int64_t rows = trainer->order.rows_per_step;
    int64_t fits = 1;
    for (int64_t too_many = trainer->micro_rows; too_many - fits > 1;) {
        int64_t middle = (fits + too_many) / 2;
        *(plan_fits(trainer, middle) ? &fits : &too_many) = middle;
    }
    plan_fits(trainer, ceil_div(rows, ceil_div(rows, fits)));
}

bool trainer_plan(Trainer *trainer, const TrainOptions *options, const RowOrder *order, Device *device,
                  int64_t micro_rows, bool fixed, Error *err) {
    enum { SCORED_TOKENS = 1024, PROMPT_TOKENS = 64 }; /* in one pass */
    const ModelConfig *config = &options->model;
    *trainer = (Trainer){
        .options = options, .order = *order, .staged_step = -1, .micro_rows = min64(micro_rows, order->rows_per_step)};
    trainer->model = model_new(
        config, (ModelUse){.role = MODEL_TRAINS, .length = options->seq_len, .recomputes = options->recompute}, device,
        err);
    const ModelUse scoring = {MODEL_SCORES, max64(SCORED_TOKENS, config->context), config->context, false,
                              trainer->model};
    const ModelUse decoding = {MODEL_DECODES, min64(PROMPT_TOKENS, config->context), config->context, false,
                               trainer->model};
    if (!trainer->model ||
        (options->evals.count && options->eval_every && !(trainer->scorer = model_new(config, scoring, device, err))) ||
        (options->prompts.count && options->sample_every &&
         !(trainer->decoder = model_new(config, decoding, device, err))))
        return false;
    if (!plan_fits(trainer, trainer->micro_rows) && !fixed) shrink_to_fit(trainer);
    return true;
}

/* Neighbours with the same decay share a span. The gap between them has zero weights and gradients, and keeps them. */
static void list_spans(Trainer *trainer) {
    const ParamTable *params = &trainer->model->params;
    for (const Param *param = params->items; param < params->items + params->count; param++) {
        const float decay = param->rank > 1 || trainer->options->decay_all ? (float)trainer->options->weight_decay : 0;
        if (!trainer->span_count || decay != trainer->spans[trainer->span_count - 1].weight_decay) {
            trainer->spans[trainer->span_count++] = (AdamSpan){param->offset, 0, decay};
        }
        AdamSpan *span = &trainer->spans[trainer->span_count - 1];
        span->count = param->offset + param->count - span->offset;
    }
}

bool trainer_allocate(Trainer *trainer, Error *err) {
    if (!arena_allocate(&trainer->arena, lay_out, trainer, err))
        return fail_more(err, "; lower --micro-batch or --seq-len, pass --recompute, or train a smaller model");
    trainer->spans = memory_new((size_t)trainer->model->params.count, sizeof *trainer->spans, err);
    trainer->losses = memory_new((size_t)trainer->options->batch_tokens, sizeof *trainer->losses, err);
    trainer->rows = memory_new((size_t)trainer->order.rows_per_step, sizeof *trainer->rows, err);
    if (trainer->spans) list_spans(trainer);
    return trainer->spans && trainer->losses && trainer->rows &&
           batch_new(&trainer->batch, trainer->model->use.tokens, err);
}

bool trainer_find_rows(Trainer *trainer, int64_t step, Error *err) {
    trainer->targets = 0;
    for (int64_t i = 0; i < trainer->order.rows_per_step; i++) {
        Row *row = &trainer->rows[i];
        if (!order_window(&trainer->order, step + trainer->state.skipped_data, i, &row->source, &row->window, err))
            return false;
        trainer->targets += row->window.count;
    }
    return true;
}

/* Reads a step's micro-batch that begins at row `first`, and sends it to the device. */
static bool stage_rows(Trainer *trainer, int64_t step, int64_t first, Error *err) {
    Batch *batch = &trainer->batch;
    trainer->staged_step = -1;
    if (!first && !trainer_find_rows(trainer, step, err)) return false;
    const float weight = (float)fmax(1, trainer->state.loss_scale) / (float)max64(1, trainer->targets);
    batch->length = trainer->order.length;
    batch->rows = min64(trainer->micro_rows, trainer->order.rows_per_step - first);
    for (int64_t i = 0; i < batch->rows; i++) {
        const Row *row = &trainer->rows[first + i];
        if (!batch_fill_row(batch, i, &trainer->order.mix.portions[row->source].tokens, row->window, weight, err))
            return false;
    }
    model_stage(trainer->model, batch);
    if (!first) trainer->staged_step = step;
    return true;
}

static bool accumulate(Trainer *trainer, int64_t step, Error *err) {
    Noise noise = {.key = random_bits(random_bits(trainer->order.seed, RANDOM_DROPOUT), (uint64_t)step)};
    memcpy(noise.rates, trainer->options->dropout_rates, sizeof noise.rates);
    for (int64_t first = 0; first < trainer->order.rows_per_step; first += trainer->batch.rows) {
        if ((first || trainer->staged_step != step) && !stage_rows(trainer, step, first, err)) return false;
        noise.first_row = first;
        model_accumulate(trainer->model, &trainer->batch, &noise, trainer->losses + first * trainer->order.length);
    }
    return true;
}

double trainer_flops_per_token(const Trainer *trainer) {
    const Model *model = trainer->model;
    return 6 * ((double)model->params.parameters +
                (double)(model->config.layers * model->config.width * trainer->order.length));
}

static void update(Trainer *trainer, const StepResult *result) {
    const TrainOptions *options = trainer->options;
    Model *model = trainer->model;
    const AdamW op = {
        .weights = model->weights,
        .working = model->working,
        .gradients = model->gradients,
        .first_moment = trainer->arrays[FIRST_MOMENT],
        .second_moment = trainer->arrays[SECOND_MOMENT],
        .grad_squares = trainer->grad_squares,
        .spans = trainer->spans,
        .span_count = trainer->span_count,
        .update = trainer->state.updates,
        .lr = result->lr,
        .beta1 = options->beta1,
        .beta2 = options->beta2,
        .epsilon = options->epsilon,
        .clip = options->clip,
        .clip_value = options->clip_value,
        .loss_scale = result->loss_scale,
    };
    model->device->ops->adamw(model->device, &op);
}

/* The update is queued after the step's one wait, so the device does it while the host logs. */
bool trainer_step(Trainer *trainer, int64_t step, StepResult *result, Error *err) {
    const TrainOptions *options = trainer->options;
    Model *model = trainer->model;
    Device *device = model->device;
    double squares, sum = 0;
    if (!accumulate(trainer, step, err)) return false;
    *result = (StepResult){.lr = schedule_lr(&options->schedule, step),
                           .loss_scale = trainer->state.loss_scale,
                           .targets = trainer->targets};
    device->ops->sum_squares(device, trainer->grad_squares, model->gradients, model->params.floats);
    device->ops->download(device, &squares, trainer->grad_squares, sizeof squares);
    stage_rows(trainer, step + 1, 0,
               err); /* while the device works; if it fails, the next step tries again and says so */
    if (!model_wait(model, err)) return false;

    for (int64_t i = 0; i < options->batch_tokens; i++) sum += trainer->losses[i];
    result->loss = sum / (double)max64(1, result->targets);
    result->grad_norm = sqrt(squares) / fmax(1, result->loss_scale);
    result->skipped = state_judge(&trainer->state, options, result->loss, result->grad_norm);
    trainer->diverging = !isfinite(result->loss) || (!isfinite(result->grad_norm) && result->loss_scale <= 1);
    if (trainer->state.loss_scale != result->loss_scale) trainer->staged_step = -1; /* its weights hold the old scale */
    result->skipped ? device->ops->zero(device, model->gradients, (size_t)model->params.floats * sizeof(float))
                    : update(trainer, result);
    return true;
}

void trainer_free(Trainer *trainer) {
    arena_free(&trainer->arena);
    model_free(trainer->model);
    model_free(trainer->scorer);
    model_free(trainer->decoder);
    free(trainer->rows);
    batch_free(&trainer->batch);
    free(trainer->spans);
    free(trainer->losses);
}
