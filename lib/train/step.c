/* One training step. Read trainer_step beside the same step in PyTorch:

       for i, (x, y) in enumerate(micro_batches):           accumulate_gradients
           model.require_backward_grad_sync = i == last       zero->last_micro_batch
           loss = model(x, y) / len(micro_batches)            load_micro_batch puts the division in the targets' weights
           scaler.scale(loss).backward()                      model_forward_backward
                                                              ... which calls on_bucket_ready in dist/zero.c after each
                                                              block: gradients are all-reduced there, as by DDP's hooks
       dist.all_reduce(loss)                                all_reduce_totals, with the gradient's norm
       if the loss or the gradient is bad: skip             state_judge, which also does scaler.update()
       scaler.unscale_(optimizer); clip_grad_norm_(...)     optimizer_step
       optimizer.step(); optimizer.zero_grad()              optimizer_step

   Calls to the device only queue work. The host waits once, for the loss and the norm. */
#include "train/trainer.h"

#include "base/arith.h"
#include "base/progress.h"
#include "base/random.h"
#include "model/costs.h"
#include "train/contrastive.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

bool trainer_find_rows(Trainer *trainer, int64_t step, Error *err) {
    trainer->tokens = 0;
    memset(trainer->targets, 0, sizeof trainer->targets);
    for (int64_t i = 0; i < trainer->order.rows_per_step; i++) {
        Row *row = &trainer->rows[i];
        if (!order_find_row(&trainer->order, step + trainer->state.skipped_data, i, row, err)) return false;
        trainer->tokens += row->window.count;
        trainer->targets[order_kind(&trainer->order, i)] += row->window.count - row->window.unscored;
    }
    return true;
}

/* The weight that makes the summed losses of all micro-batches and ranks a mean, times the loss scale. */
static float target_weight(const Trainer *trainer, RowKind kind) {
    /* A weight of 0 would give no loss to log, so a kind that counts for nothing gets one too small to matter. */
    const double share = fmax(1e-25, mix_weight(&trainer->order.mix, kind, trainer->options->lm_ratio));
    const double loss_scale = fmax(1, trainer->state.loss_scale);
    return (float)(loss_scale * share) / (float)max64(1, trainer->targets[kind]);
}

/* The place of a micro-batch's first row among the rows of all ranks. */
static int64_t first_row_of(const Trainer *trainer, int64_t micro_batch) {
    return trainer->own_rows.first + micro_batch * trainer->micro_rows;
}

/* Reads this rank's rows of a micro-batch, which may be none, and sends them to the device. */
static bool load_micro_batch(Trainer *trainer, int64_t step, int64_t micro_batch, Error *err) {
    Batch *batch = &trainer->batch;
    const bool prefetched = micro_batch == 0 && trainer->prefetched_step == step;
    trainer->prefetched_step = NOT_PREFETCHED;
    if (prefetched) {
        /* If a validation has run since, its rows have replaced these on the device. */
        if (trainer->model->staged != batch) model_prefetch(trainer->model, batch);
        return true;
    }

    if (micro_batch == 0 && !trainer_find_rows(trainer, step, err)) return false;
    const int64_t first_row = first_row_of(trainer, micro_batch);
    batch->length = trainer->order.length;
    batch->rows = max64(0, min64(trainer->micro_rows, trainer->own_rows.end - first_row));
    /* This is the same for every micro-batch, whichever sources it draws on, since they share their CUDA graphs. */
    batch->masks_documents = trainer->options->mask_documents || mix_has_chats(&trainer->order.mix);
    for (int64_t i = 0; i < batch->rows; i++) {
        const Row *row = &trainer->rows[first_row + i];
        const Portion *portion = &trainer->order.mix.portions[row->source];
        const float weight = target_weight(trainer, order_kind(&trainer->order, first_row + i));
        if (!batch_fill_from(batch, i, portion, row->window, weight, err)) return false;
        if (trainer->options->mask_documents && !portion->chats) batch_mask_row(batch, i, trainer->end_of_text);
    }
    model_prefetch(trainer->model, batch);
    return true;
}

/* If this fails, that step reads its rows again and reports the error then. */
static void prefetch_step(Trainer *trainer, int64_t step) {
    Error ignored;
    if (load_micro_batch(trainer, step, 0, &ignored)) trainer->prefetched_step = step;
}

static StepDropout dropout_of(const Trainer *trainer, int64_t step, int64_t micro_batch) {
    const uint64_t run_key = random_bits(trainer->order.seed, RANDOM_DROPOUT);
    StepDropout dropout = {.key = random_bits(run_key, (uint64_t)step),
                           .first_row = first_row_of(trainer, micro_batch)};
    memcpy(dropout.rates, trainer->options->dropout_rates, sizeof dropout.rates);
    return dropout;
}

/* Micro-batches share a CUDA graph if they have as many rows, and agree in being the last of their step or not. */
static uint64_t graph_name(int64_t rows, bool last) { return UPDATE_GRAPH + 1 + 2 * (uint64_t)rows + (last ? 1 : 0); }

/* Runs forward and backward on the micro-batch that is loaded, and adds to the gradients. */
static void forward_backward(Trainer *trainer, int64_t step, int64_t micro_batch) {
    Device *device = trainer->model->device;
    Zero *zero = &trainer->optimizer.zero;
    const StepDropout dropout = dropout_of(trainer, step, micro_batch);
    zero->last_micro_batch = micro_batch == trainer_micro_batches(trainer) - 1;

    device->ops->begin_graph(device, graph_name(trainer->batch.rows, zero->last_micro_batch));
    if (trainer->batch.rows > 0) {
        float *losses = trainer->losses + micro_batch * trainer->micro_rows * trainer->order.length;
        model_forward_backward(trainer->model, &trainer->batch, &dropout, losses); /* It starts the all-reduces. */
    } else {
        zero_join_forward(zero);
        zero_join_backward(zero);
    }
    if (zero->last_micro_batch) optimizer_queue_grad_squares(&trainer->optimizer);
    device->ops->end_graph(device);
    trainer->own_flops += model_training_flops(trainer->model, &trainer->batch);
}

/* Why this rank has given up on a step, if it has. The other ranks expect it in every collective, so it goes on to the
   end of the step without rows, and they learn of it there. */
typedef struct {
    bool stopped, unreadable;
    Error read_error;
} Setback;

static void accumulate_gradients(Trainer *trainer, int64_t step, Setback *setback) {
    trainer->own_flops = 0;
    for (int64_t micro_batch = 0; micro_batch < trainer_micro_batches(trainer); micro_batch++) {
        if (micro_batch > 0 && trainer->wants_to_stop && !setback->stopped)
            setback->stopped = trainer->wants_to_stop(trainer->stop_context);
        if (!setback->stopped && !setback->unreadable)
            setback->unreadable = !load_micro_batch(trainer, step, micro_batch, &setback->read_error);
        if (setback->stopped || setback->unreadable) trainer->batch.rows = 0;
        forward_backward(trainer, step, micro_batch);
    }
}

/* Fails on every rank if any could not read its rows. */
static bool agree_on_reading(Trainer *trainer, const Setback *setback, Error *err) {
    if (setback->unreadable) *err = setback->read_error;
    return ranks_agree(trainer->ranks, !setback->unreadable, err);
}

/* The numbers that a step sums over the ranks, on the host. The first are the summed losses of each kind of row. */
enum { TOTAL_GRAD_SQUARES = ROW_KINDS, TOTAL_SETBACKS, TOTALS };

/* Waits for the device, and sums the losses and the squares of the gradient over the ranks. */
static bool all_reduce_totals(Trainer *trainer, const Setback *setback, double totals[TOTALS], Error *err) {
    if (!ranks_wait(trainer->ranks, err)) return false;
    const int64_t length = trainer->order.length;
    for (int64_t row = trainer->own_rows.first; row < trainer->own_rows.end; row++) {
        const RowKind kind = order_kind(&trainer->order, row);
        const float *losses = trainer->losses + (row - trainer->own_rows.first) * length;
        for (int64_t i = 0; i < length; i++) totals[kind] += losses[i];
    }
    totals[TOTAL_GRAD_SQUARES] = optimizer_own_grad_squares(&trainer->optimizer);
    totals[TOTAL_SETBACKS] = setback->stopped || setback->unreadable ? 1 : 0;
    return ranks_all_reduce(trainer->ranks, totals, TOTALS, err);
}

/* Sets the mean loss of each kind of row, and their weighted sum. */
static void average_losses(const Trainer *trainer, const double *totals, const int64_t *targets, StepResult *result) {
    for (RowKind kind = 0; kind < ROW_KINDS; kind++) {
        result->kinds[kind] = NAN;
        if (targets[kind] == 0) continue;
        result->kinds[kind] = totals[kind] / (double)targets[kind];
        result->loss += mix_weight(&trainer->order.mix, kind, trainer->options->lm_ratio) * result->kinds[kind];
    }
}

static void wait_until_arrays_are_saved(Trainer *trainer) {
    if (trainer->borrowed) TEMP_FAILURE_RETRY(sem_wait(trainer->borrowed));
    trainer->borrowed = NULL;
}

bool trainer_step(Trainer *trainer, int64_t step, StepResult *result, Error *err) {
    const TrainOptions *options = trainer->options;
    RunState *state = &trainer->state;
    const double lr = schedule_lr(&options->schedule, step);
    const double loss_scale = state->loss_scale;

    /* Forward and backward. The last backward pass all-reduces the gradients as it goes (dist/zero.c). */
    Setback setback = {0};
    if (!trainer->contrastive) {
        accumulate_gradients(trainer, step, &setback);
    } else if (!contrastive_accumulate(trainer->contrastive, trainer, step, &setback.stopped, err)) {
        return false;
    }
    const int64_t own_tokens = (trainer->own_rows.end - trainer->own_rows.first) * trainer->order.length;
    *result = (StepResult){.lr = lr,
                           .loss_scale = loss_scale,
                           .tokens = trainer->tokens,
                           .targets = trainer->targets[ROW_DOCUMENT],
                           .flops_per_token = trainer->own_flops / (double)max64(1, own_tokens)};
    int64_t targets[ROW_KINDS];
    memcpy(targets, trainer->targets, sizeof targets);

    /* The host reads the next step's rows while the device works, and then waits for the loss and the norm. */
    if (!trainer->contrastive) prefetch_step(trainer, step + 1);
    double totals[TOTALS] = {0};
    if (!all_reduce_totals(trainer, &setback, totals, err)) return false;
    if (totals[TOTAL_SETBACKS] > 0) {
        result->abandoned = true;
        zero_clear_gradients(&trainer->optimizer.zero);
        return agree_on_reading(trainer, &setback, err);
    }
    average_losses(trainer, totals, targets, result);
    result->grad_norm = sqrt(totals[TOTAL_GRAD_SQUARES]) / fmax(1, loss_scale);

    /* All ranks have the same two numbers, so all come to the same verdict. */
    result->skipped = state_judge(state, options, result->loss, result->grad_norm);
    trainer->diverging = !isfinite(result->loss) || (!isfinite(result->grad_norm) && loss_scale <= 1);
    if (state->loss_scale != loss_scale)
        trainer->prefetched_step = NOT_PREFETCHED; /* Its weights hold the old scale. */

    /* The update is only queued, so the device runs it while the host logs. */
    wait_until_arrays_are_saved(trainer);
    if (result->skipped) {
        zero_clear_gradients(&trainer->optimizer.zero);
    } else {
        const Update update = {.number = state->updates,
                               .step = step,
                               .lr = lr,
                               .loss_scale = loss_scale,
                               .grad_squares = totals[TOTAL_GRAD_SQUARES]};
        optimizer_step(&trainer->optimizer, &update);
    }
    return true;
}

/* Runs a step's micro-batches while the device times its algorithms, and throws the gradients away. */
static bool time_a_step(Trainer *trainer, int64_t step, const char **choices, Error *err) {
    Device *device = trainer->model->device;
    Setback setback = {0};
    device->ops->begin_tuning(device);
    accumulate_gradients(trainer, step, &setback);
    *choices = device->ops->end_tuning(device);
    zero_clear_gradients(&trainer->optimizer.zero);
    if (!ranks_wait(trainer->ranks, err)) return false;
    return agree_on_reading(trainer, &setback, err);
}

/* Gives rank 0's choices to every rank's device, and keeps them for the checkpoints. */
static bool broadcast_tuning(Trainer *trainer, const char *choices, Error *err) {
    Device *device = trainer->model->device;
    if (trainer->ranks->rank == 0) trainer->tuning = state_json(&trainer->state, *choices ? choices : NULL);
    if (!ranks_broadcast_json(trainer->ranks, &trainer->tuning, err)) return false;
    const char *received = state_tuning(trainer->tuning);
    const bool adopted = device->ops->adopt_tuning(device, received ? received : "");
    if (!adopted) fail(err, "--tune needs the same kind of GPU and the same cuBLASLt on every rank");
    return ranks_agree(trainer->ranks, adopted, err);
}

bool trainer_tune(Trainer *trainer, const char *earlier, int64_t step, Error *err) {
    Device *device = trainer->model->device;
    int64_t fits_everywhere = earlier && device->ops->adopt_tuning(device, earlier);
    if (!ranks_all_reduce_min(trainer->ranks, &fits_everywhere, err)) return false;
    if (earlier && fits_everywhere) return broadcast_tuning(trainer, earlier, err);

    if (earlier) warning("the run was tuned for another device or library, so that choice is dropped");
    if (!trainer->options->tune) return device->ops->adopt_tuning(device, "");
    const char *choices;
    if (!time_a_step(trainer, step, &choices, err)) return false;
    return broadcast_tuning(trainer, choices, err);
}
