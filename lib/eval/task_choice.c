/* The `hellaswag` task. acc takes the ending of the lowest summed loss, and acc_norm that of the lowest mean per token.
 */
#include "base/arith.h"
#include "base/progress.h"
#include "eval/choice_items.h"
#include "eval/task.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    Model *model;
    const ChoiceItems *items;
    Batch batch;
    float *losses;
    int64_t right, right_norm, truncated;
} Scorer;

/* A row that is longer than the context loses its start. */
static Window window_of(const ChoiceRow *row, int64_t context) {
    int64_t count = min64(row->count - 1, context);
    return (Window){
        .first = row->first + row->count - 1 - count, .count = count, .unscored = max64(0, count - row->ending)};
}

static int64_t longest_window(const ChoiceItem *item, int64_t context) {
    int64_t longest = 1;
    for (int64_t i = 0; i < item->count; i++) longest = max64(longest, window_of(&item->rows[i], context).count);
    return longest;
}

static void print_item(int64_t index, const ChoiceItem *item, const double *sums, int64_t best, int64_t best_norm) {
    Json *json = json_object_new_object(), *losses = json_object_new_array();
    for (int64_t i = 0; i < item->count; i++) json_object_array_add(losses, json_new_real(sums[i]));
    json_put_int(json, "item", index);
    json_put_int(json, "gold", item->gold);
    json_put_int(json, "choice", best);
    json_put_int(json, "choice_norm", best_norm);
    json_put(json, "losses", losses);
    json_print(json);
}

static bool score_item(Scorer *scorer, int64_t index, double *sums, Error *err) {
    const ChoiceItem *item = choice_item(scorer->items, index);
    const int64_t context = scorer->model->config.context;
    const Tokens tokens = tokens_in_memory(ids_data(&scorer->items->ids), ids_count(&scorer->items->ids));
    Batch *batch = &scorer->batch;
    batch->length = longest_window(item, context);
    for (int64_t first = 0; first < item->count; first += batch->rows) {
        batch->rows = min64(item->count - first, scorer->model->use.tokens / batch->length);
        for (int64_t i = 0; i < batch->rows; i++) {
            if (!batch_fill_row(batch, i, &tokens, window_of(&item->rows[first + i], context), 1, err)) return false;
        }
        model_score(scorer->model, batch, scorer->losses, NULL);
        if (!model_wait(scorer->model, err)) return false;
        for (int64_t i = 0; i < batch->rows * batch->length; i++) sums[first + i / batch->length] += scorer->losses[i];
    }
    return true;
}

static bool judge_item(Scorer *scorer, int64_t index, const double *sums, bool print, Error *err) {
    const ChoiceItem *item = choice_item(scorer->items, index);
    const int64_t context = scorer->model->config.context;
    double means[MAX_CHOICES];
    int64_t best = 0, best_norm = 0;
    for (int64_t i = 0; i < item->count; i++) {

        if (!isfinite(sums[i]))
            return fail(err, "the model's loss on item %lld is not finite; look at its weights with ckpt-inspect",
                        (long long)index);
        means[i] = sums[i] / (double)min64(item->rows[i].ending, context);
        if (sums[i] < sums[best]) best = i;
        if (means[i] < means[best_norm]) best_norm = i;
    }
    scorer->right += best == item->gold;
    scorer->right_norm += best_norm == item->gold;
    scorer->truncated += longest_window(item, INT64_MAX) > context;
    if (print) print_item(index, item, sums, best, best_norm);
    return true;
}

static void put_accuracy(Json *result, const char *key, int64_t right, int64_t count) {
    double accuracy = (double)right / (double)count;
    json_put_real(result, key, accuracy);
    json_put_real(result, path_of("%s_stderr", key).text,
                  sqrt(accuracy * (1 - accuracy) / (double)max64(1, count - 1)));
}

static bool score_items(const TaskJob *job, const ChoiceItems *items, Json *result, Error *err) {
    ModelUse use = {.role = MODEL_SCORES};
    for (int64_t i = 0; i < items->count; i++) {
        int64_t length = longest_window(choice_item(items, i), job->file->config.context);
        use.length = max64(use.length, length);
        use.tokens = max64(use.tokens, length * choice_item(items, i)->count);
    }
    LoadedModel loaded;
    bool ok = loaded_model_new(&loaded, job->file, use, job->ranks->device, err);
    Scorer scorer = {
        .model = loaded.model, .items = items, .losses = memory_new((size_t)use.tokens, sizeof(float), err)};
    ok = ok && scorer.losses && batch_new(&scorer.batch, use.tokens, err);
    Progress progress = progress_start(30);
    double *sums = memory_new((size_t)items->count * MAX_CHOICES, sizeof *sums, err);
    ok = ok && sums && ranks_have_same(job->ranks, items->checksum, "data", err);
    for (int64_t i = job->ranks->rank; ok && i < items->count; i += job->ranks->count) {
        ok = score_item(&scorer, i, sums + i * MAX_CHOICES, err);
        progress_update(&progress, (double)(i + 1) / (double)items->count, "%s", label_counted(i + 1, "item").text);
    }
    ok = ok && ranks_sum(job->ranks, sums, items->count * MAX_CHOICES, err);
    for (int64_t i = 0; ok && i < items->count; i++)
        ok = judge_item(&scorer, i, sums + i * MAX_CHOICES, job->options->per_item && !job->ranks->rank, err);
    free(sums);
    json_put_int(result, "items", items->count);
    put_accuracy(result, "acc", scorer.right, items->count);
    put_accuracy(result, "acc_norm", scorer.right_norm, items->count);
    json_put_int(result, "truncated", scorer.truncated);
    batch_free(&scorer.batch);
    free(scorer.losses);
    loaded_model_free(&loaded);
    return ok;
}

static bool run(const TaskJob *job, Json *result, Error *err) {
    Path path = path_of("%s", job->options->data ? job->options->data : "");
    if (!job->options->data && !task_fetched_file("hellaswag", "hellaswag_val.jsonl", &path, err)) return false;
    if (path_is_folder(path.text)) path = path_join(path.text, "hellaswag_val.jsonl");
    ChoiceItems items = {0};
    bool ok = choice_items_load(&items, path.text, job->options->limit, &job->file->vocab, err);
    json_put_text(result, "data", path.text);
    json_put_hex(result, "data_checksum", items.checksum);
    ok = ok && (!job->ranks || score_items(job, &items, result, err));
    choice_items_free(&items);
    return ok;
}

const Task HELLASWAG_TASK = {"hellaswag", "nanogpt", run};
