#include "train/trainer.h"

#include "base/arith.h"

#include <math.h>
#include <stdlib.h>

static void lay_out(void *context, Arena *arena) {
    Trainer *trainer = context;
    Model *model = trainer->model;
    model->use.tokens = trainer->micro_rows * trainer->order.length;
    model_lay_out(model, arena);
    trainer->arrays[WEIGHTS_ARRAY] = (NamedArray){NULL, model->weights};
    trainer->arrays[FIRST_MOMENT] =
        (NamedArray){"adamw.m", arena_take(arena, FOR_OPTIMIZER, model->params.floats, sizeof(float))};
    trainer->arrays[SECOND_MOMENT] =
        (NamedArray){"adamw.v", arena_take(arena, FOR_OPTIMIZER, model->params.floats, sizeof(float))};
    trainer->grad_squares = arena_take(arena, FOR_OPTIMIZER, 1, sizeof(double));
}

static bool plan_fits(Trainer *trainer, int64_t micro_rows) {
    Device *device = trainer->model->device;
    trainer->micro_rows = micro_rows;
    trainer->arena = arena_plan(device, lay_out, trainer);
    return trainer->arena.used <= device->memory_bytes;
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

bool trainer_plan(Trainer *trainer, const TrainOptions *options, const ModelConfig *config, const Mix *mix,
                  Device *device, int64_t micro_rows, bool fixed, Error *err) {
    const int64_t rows = options->batch_tokens / options->seq_len;
    *trainer = (Trainer){
        .options = options,
        .order = {*mix, options->seq_len, rows, (uint64_t)options->seed, !options->no_shuffle},
        .staged_step = -1,
        .micro_rows = min64(micro_rows, rows),
        .model = model_new(config, (ModelUse){.role = MODEL_TRAINS, .length = options->seq_len}, device, err),
    };
    if (!trainer->model) return false;
    if (!plan_fits(trainer, trainer->micro_rows) && !fixed) shrink_to_fit(trainer);
    return true;
}

/* Neighbours with the same decay share a span. The gap between them has zero weights and gradients, and keeps them. */
static void list_spans(Trainer *trainer) {
    const ParamTable *params = &trainer->model->params;
    for (const Param *param = params->items; param < params->items + params->count; param++) {
        if (param == params->items || param->decays != param[-1].decays) {
            trainer->spans[trainer->span_count++] =
                (AdamSpan){param->offset, 0, param->decays ? (float)trainer->options->weight_decay : 0};
        }
        AdamSpan *span = &trainer->spans[trainer->span_count - 1];
        span->count = param->offset + param->count - span->offset;
    }
}

bool trainer_allocate(Trainer *trainer, Error *err) {
    if (!arena_allocate(&trainer->arena, lay_out, trainer, err))
        return fail_more(err, "; lower --micro-batch or --seq-len, or train a smaller model");
    trainer->spans = memory_new((size_t)trainer->model->params.count, sizeof *trainer->spans, err);
    trainer->losses = memory_new((size_t)trainer->options->batch_tokens, sizeof *trainer->losses, err);
    if (trainer->spans) list_spans(trainer);
    return trainer->spans && trainer->losses && batch_new(&trainer->batch, trainer->model->use.tokens, err);
}

/* Reads a step's micro-batch that begins at row `first`, and sends it to the device. */
static bool stage_rows(Trainer *trainer, int64_t step, int64_t first, Error *err) {
    const RowOrder *order = &trainer->order;
    const float weight = 1 / (float)trainer->options->batch_tokens;
    Batch *batch = &trainer->batch;
    batch->length = order->length;
    batch->rows = min64(trainer->micro_rows, order->rows_per_step - first);
    trainer->staged_step = -1;
    for (int64_t row = 0; row < batch->rows; row++) {
        int source;
        const Window window = order_window(order, step, first + row, &source);
        if (!batch_fill_row(batch, row, &order->mix.portions[source].tokens, window, weight, err)) return false;
    }
    model_stage(trainer->model, batch);
    if (!first) trainer->staged_step = step;
    return true;
}

static bool accumulate(Trainer *trainer, int64_t step, Error *err) {
    for (int64_t first = 0; first < trainer->order.rows_per_step; first += trainer->batch.rows) {
        if ((first || trainer->staged_step != step) && !stage_rows(trainer, step, first, err)) return false;
        model_accumulate(trainer->model, &trainer->batch, trainer->losses + first * trainer->order.length);
    }
    return true;
}

double trainer_flops_per_token(const Trainer *trainer) {
    const Model *model = trainer->model;
    return 6 * ((double)model->params.parameters +
                (double)(model->config.layers * model->config.width * trainer->order.length));
}

bool trainer_step(Trainer *trainer, int64_t step, StepResult *result, Error *err) {
    const TrainOptions *options = trainer->options;
    Model *model = trainer->model;
    Device *device = model->device;
    const AdamW update = {
        .weights = model->weights,
        .working = model->working,
        .gradients = model->gradients,
        .first_moment = trainer->arrays[FIRST_MOMENT].values,
        .second_moment = trainer->arrays[SECOND_MOMENT].values,
        .grad_squares = trainer->grad_squares,
        .spans = trainer->spans,
        .span_count = trainer->span_count,
        .update = step + 1,
        .lr = schedule_lr(&options->schedule, step),
        .beta1 = options->beta1,
        .beta2 = options->beta2,
        .epsilon = options->epsilon,
        .clip = options->clip,
    };
    double squares, sum = 0;
    if (!accumulate(trainer, step, err)) return false;
    device->ops->sum_squares(device, trainer->grad_squares, model->gradients, model->params.floats);
    device->ops->adamw(device, &update);
    device->ops->download(device, &squares, trainer->grad_squares, sizeof squares);
    stage_rows(trainer, step + 1, 0,
               err); /* while the device works; if it fails, the next step tries again and says so */
    if (!model_wait(model, err)) return false;

    for (int64_t i = 0; i < options->batch_tokens; i++) sum += trainer->losses[i];
    *result = (StepResult){sum / (double)options->batch_tokens, update.lr, sqrt(squares)};
    return true;
}

void trainer_free(Trainer *trainer) {
    arena_free(&trainer->arena);
    model_free(trainer->model);
    batch_free(&trainer->batch);
    free(trainer->spans);
    free(trainer->losses);
}
