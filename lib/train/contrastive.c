#include "train/contrastive.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "base/random.h"
#include "model/states.h"
#include "train/contrastive_loss.h"

#include <math.h>
#include <stdlib.h>

enum { LENGTH_MULTIPLE = 16 }; /* A GPU plans its kernels for each shape, so there should be few. */

struct SortedText {
    int64_t text, length;
};

uint64_t contrastive_digest(const Contrastive *contrastive) {
    const double settings[] = {(double)contrastive->queries, (double)contrastive->hard_negatives,
                               contrastive->temperature};
    return checksum(settings, sizeof settings, contrastive->examples->digest);
}

Mix contrastive_mix(const Contrastive *contrastive, int64_t length) {
    const Portion all = {.share = 1, .rows = contrastive->examples->count * contrastive_group(contrastive)};
    return (Mix){.portions = {all}, .count = 1, .row_length = length};
}

bool contrastive_allocate(Contrastive *contrastive, const Trainer *trainer, Error *err) {
    const size_t texts = (size_t)trainer->order.rows_per_step;
    const size_t width = (size_t)trainer->model->config.width;
    contrastive->drawn = memory_new(texts, sizeof *contrastive->drawn, err);
    contrastive->tasks = memory_new(texts, sizeof *contrastive->tasks, err);
    contrastive->rows = memory_new(texts, sizeof *contrastive->rows, err);
    contrastive->pooled = memory_new(texts * width, sizeof *contrastive->pooled, err);
    contrastive->d_pooled = memory_new(texts * width, sizeof *contrastive->d_pooled, err);
    contrastive->scratch = memory_new(2 * texts, sizeof *contrastive->scratch, err);
    contrastive->states = memory_new((size_t)trainer->model->use.tokens * width, sizeof *contrastive->states, err);
    if (!contrastive->drawn || !contrastive->tasks || !contrastive->rows || !contrastive->pooled) return false;
    if (!contrastive->d_pooled || !contrastive->scratch || !contrastive->states) return false;
    return buffer_reserve(&contrastive->ids.bytes, (size_t)trainer->order.length * sizeof(int32_t), err);
}

static int longest_first(const void *left, const void *right) {
    const struct SortedText *a = left;
    const struct SortedText *b = right;
    return (int)(a->length != b->length ? b->length - a->length : a->text - b->text);
}

/* Each example is a query once in an epoch. The draws follow from the seed and the query's place in the run alone. */
static void draw_step(Contrastive *contrastive, const Trainer *trainer, int64_t step) {
    const TaskExamples *examples = contrastive->examples;
    const uint64_t order_key = random_bits(trainer->order.seed, RANDOM_ROW_ORDER);
    const uint64_t candidate_key = random_bits(trainer->order.seed, RANDOM_CANDIDATES);
    for (int64_t i = 0; i < contrastive->queries; i++) {
        const int64_t place = (step + trainer->state.skipped_data) * contrastive->queries + i;
        const uint64_t epoch_key = random_bits(order_key, (uint64_t)(place / examples->count));
        int32_t *group = contrastive->drawn + i * contrastive_group(contrastive);
        group[0] = (int32_t)random_permute(epoch_key, place % examples->count, examples->count);
        task_examples_draw(examples, group[0], random_bits(candidate_key, (uint64_t)place), contrastive->hard_negatives,
                           group + 1);
    }
    for (int64_t text = 0; text < trainer->order.rows_per_step; text++) {
        const int32_t example = contrastive->drawn[text];
        contrastive->tasks[text] = examples->tasks[example];
        contrastive->rows[text] =
            (struct SortedText){.text = text, .length = paragraph_length(&examples->texts, example)};
    }
    qsort(contrastive->rows, (size_t)trainer->order.rows_per_step, sizeof *contrastive->rows, longest_first);
}

bool contrastive_describe(Contrastive *contrastive, const Trainer *trainer, int64_t step, Buffer *text, Error *err) {
    static const char *const ROLES[] = {"query", "positive", "random negative", "hard negative"};
    draw_step(contrastive, trainer, step);
    for (int64_t row = 0; row < trainer->order.rows_per_step; row++) {
        const char *role = ROLES[min64(row % contrastive_group(contrastive), COUNT_OF(ROLES) - 1)];
        const int32_t example = contrastive->drawn[row];
        if (!buffer_printf(text, err, "%s=== %s: example %d\n", row ? "\n" : "", role, example)) return false;
        if (!paragraph_text(&contrastive->examples->texts, example, text, err)) return false;
    }
    return true;
}

/* One step on this rank. */
typedef struct {
    Contrastive *contrastive;
    Trainer *trainer;
    const struct SortedText *rows; /* Those of the micro-batch in trainer->batch. */
    bool stopped;
} Stepping;

/* Rows are padded on the right, which causal attention keeps from their own tokens. After a stop there are none. */
static bool load_micro_batch(Stepping *step, int64_t micro_batch, Error *err) {
    Contrastive *contrastive = step->contrastive;
    Trainer *trainer = step->trainer;
    Batch *batch = &trainer->batch;
    const int64_t first = trainer->own_rows.first + micro_batch * trainer->micro_rows;
    if (micro_batch > 0 && trainer->wants_to_stop && !step->stopped)
        step->stopped = trainer->wants_to_stop(trainer->stop_context);
    batch->rows = step->stopped ? 0 : max64(0, min64(trainer->micro_rows, trainer->own_rows.end - first));
    step->rows = contrastive->rows + min64(first, trainer->own_rows.end);
    if (!batch->rows) return true;

    batch->length = min64(trainer->order.length, round_up(step->rows[0].length, LENGTH_MULTIPLE));
    memset(batch->ids, 0, (size_t)(batch->rows * batch->length) * sizeof *batch->ids);
    for (int64_t row = 0; row < batch->rows; row++) {
        Ids *ids = &contrastive->ids;
        ids_resize(ids, 0);
        if (!paragraph_ids(&contrastive->examples->texts, contrastive->drawn[step->rows[row].text], batch->length, ids,
                           err))
            return false;
        memcpy(batch->ids + row * batch->length, ids_data(ids), ids->bytes.size);
    }
    return true;
}

static void mean_pool(const Stepping *step) {
    const Batch *batch = &step->trainer->batch;
    const int64_t width = step->trainer->model->config.width;
    for (int64_t row = 0; row < batch->rows; row++) {
        const struct SortedText text = step->rows[row];
        const float *states = step->contrastive->states + row * batch->length * width;
        double *pooled = step->contrastive->pooled + text.text * width;
        for (int64_t token = 0; token < text.length; token++) {
            for (int64_t i = 0; i < width; i++) pooled[i] += states[token * width + i] / (double)text.length;
        }
    }
}

static void mean_pool_backward(const Stepping *step) {
    const Batch *batch = &step->trainer->batch;
    const int64_t width = step->trainer->model->config.width;
    const double loss_scale = fmax(1, step->trainer->state.loss_scale);
    for (int64_t row = 0; row < batch->rows; row++) {
        const struct SortedText text = step->rows[row];
        const double *d_pooled = step->contrastive->d_pooled + text.text * width;
        float *d_states = step->contrastive->states + row * batch->length * width;
        for (int64_t token = 0; token < batch->length; token++) {
            const double share = token < text.length ? loss_scale / (double)text.length : 0;
            for (int64_t i = 0; i < width; i++) d_states[token * width + i] = (float)(share * d_pooled[i]);
        }
    }
}

/* Each rank leaves the others' vectors at zero, so the all-reduce gathers them. */
static bool encode_texts(Stepping *step, Error *err) {
    Trainer *trainer = step->trainer;
    const int64_t values = trainer->order.rows_per_step * trainer->model->config.width;
    memset(step->contrastive->pooled, 0, (size_t)values * sizeof(double));
    for (int64_t micro_batch = 0; micro_batch < trainer_micro_batches(trainer); micro_batch++) {
        if (!load_micro_batch(step, micro_batch, err)) return false;
        if (!trainer->batch.rows) {
            zero_join_forward(&trainer->optimizer.zero);
            continue;
        }
        if (!model_states(trainer->model, &trainer->batch, step->contrastive->states, err)) return false;
        mean_pool(step);
    }
    return ranks_all_reduce(trainer->ranks, step->contrastive->pooled, values, err);
}

static bool backpropagate(Stepping *step, Error *err) {
    Trainer *trainer = step->trainer;
    Zero *zero = &trainer->optimizer.zero;
    for (int64_t micro_batch = 0; micro_batch < trainer_micro_batches(trainer); micro_batch++) {
        if (!load_micro_batch(step, micro_batch, err)) return false;
        zero->last_micro_batch = micro_batch == trainer_micro_batches(trainer) - 1;
        if (trainer->batch.rows) {
            mean_pool_backward(step);
            model_states_backward(trainer->model, &trainer->batch, step->contrastive->states);
        } else {
            zero_join_forward(zero);
            zero_join_backward(zero);
        }
    }
    optimizer_queue_grad_squares(&trainer->optimizer);
    return true;
}

bool contrastive_accumulate(Contrastive *contrastive, Trainer *trainer, int64_t step, bool *stopped, Error *err) {
    Stepping stepping = {.contrastive = contrastive, .trainer = trainer};
    draw_step(contrastive, trainer, step);
    if (!encode_texts(&stepping, err)) return false;
    const double loss = contrastive_loss(&(ContrastiveLoss){.texts = trainer->order.rows_per_step,
                                                            .width = trainer->model->config.width,
                                                            .group = contrastive_group(contrastive),
                                                            .tasks = contrastive->tasks,
                                                            .temperature = contrastive->temperature,
                                                            .pooled = contrastive->pooled,
                                                            .d_pooled = contrastive->d_pooled,
                                                            .scratch = contrastive->scratch});
    if (!backpropagate(&stepping, err)) return false;
    *stopped = stepping.stopped;

    /* The trainer sums the losses of all ranks' targets. Here there is one target, which the step's first row has. */
    trainer->losses[0] = trainer->own_rows.first == 0 ? (float)loss : 0;
    trainer->targets[ROW_DOCUMENT] = 1;
    trainer->own_flops = NAN; /* MFU is defined for the next-token loss. */
    trainer->tokens = 0;
    for (int64_t row = 0; row < trainer->order.rows_per_step; row++) trainer->tokens += contrastive->rows[row].length;
    return true;
}

void contrastive_free(Contrastive *contrastive) {
    free(contrastive->drawn);
    free(contrastive->tasks);
    free(contrastive->rows);
    free(contrastive->pooled);
    free(contrastive->d_pooled);
    free(contrastive->scratch);
    free(contrastive->states);
    ids_free(&contrastive->ids);
}
