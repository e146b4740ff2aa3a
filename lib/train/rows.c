/* The rows that a run trains and validates on. */
#include "train/run.h"

#include "base/arith.h"

#include <math.h>
#include <string.h>

/* Packed rows are taken as they are, whatever --pad-documents says. */
static bool pads_documents(const Run *run) { return run->options.pad_documents && !run->sources.row_length; }

/* Padded rows start with a document already. */
static bool aligns_documents(const Run *run) {
    return run->options.align_documents && !run->options.pad_documents && !run->sources.row_length;
}

/* Validation takes its conversations in order, so that its rows do not depend on the seed. */
static bool pack_conversations(Run *run, Split split, Mix *mix, Error *err) {
    const PackingRules rules = {.length = run->options.seq_len,
                                .shuffle = split == SPLIT_TRAIN && !run->options.no_shuffle,
                                .seed = (uint64_t)run->options.init_rules.seed};
    return dataset_pack(&run->data, split, rules, run->chats[split], mix, err);
}

/* Up to lmpipe 0.2.0, a padded row stopped short of its end-of-text, and validation did not pad. A run that began so
   goes on so, since it must end with the same bits however often it is paused. */
static bool keeps_old_padding(const Run *run) {
    if (!run->resumed || run->state.rows_end_in_eot) return false;
    return json_object_get_boolean(json_get(run->resumed->training, "pad-documents", json_type_boolean));
}

static bool make_rows_of_documents(Run *run, RowOrder *order, Error *err) {
    Documents *documents = run->documents[SPLIT_TRAIN];
    const int32_t end_of_text = dataset_vocab(&run->data)->end_of_text;
    order->fills_rows = aligns_documents(run);
    const int64_t spacing = order->fills_rows ? order->length : 1;
    for (int i = 0; i < order->mix.count; i++) {
        Portion *portion = &order->mix.portions[i];
        if (portion->chats) continue;
        if (!documents_index_rows(&documents[i], portion->tokens, end_of_text, spacing, err)) return false;
        portion->tokens = documents[i].closed;
    }
    order->documents = documents;
    order->omits_end_of_text = !order->fills_rows && keeps_old_padding(run);
    return true;
}

/* The preset `chat` gives only the largest batch. A small data set needs a smaller one to get enough steps, and so that
   no step takes more rows of a source than it has. */
static void fit_batch_to_conversations(Run *run, RowOrder *order) {
    enum { STEPS_IN_AN_EPOCH = 50 };
    if (strcmp(run->options.preset, CHAT_PRESET) != 0 || sources_set(&run->sources, "batch-tokens")) return;
    if (!mix_has_chats(&order->mix) || sources_follow_parent(&run->sources)) return;
    int64_t chat_rows = 0;
    for (int i = 0; i < order->mix.count; i++) {
        const Portion *portion = &order->mix.portions[i];
        const int64_t rows = order_rows_per_epoch(order, i);
        if (portion->chats) chat_rows += rows;
        order->rows_per_step = (int64_t)fmin((double)order->rows_per_step, (double)rows / portion->share);
    }
    order->rows_per_step = max64(1, min64(order->rows_per_step, ceil_div(chat_rows, STEPS_IN_AN_EPOCH)));
    run->options.batch_tokens = order->rows_per_step * order->length;
}

bool run_make_order(Run *run, RowOrder *order, int64_t *rows, Error *err) {
    const TrainOptions *options = &run->options;
    *order = (RowOrder){.mix = dataset_mix(&run->data, SPLIT_TRAIN),
                        .origin = &run->state.origin,
                        .length = options->seq_len,
                        .rows_per_step = options->batch_tokens / options->seq_len,
                        .seed = (uint64_t)options->init_rules.seed,
                        .shuffle = !options->no_shuffle};
    if (run->contrastive) order->mix = contrastive_mix(run->contrastive, options->seq_len);
    if (!pack_conversations(run, SPLIT_TRAIN, &order->mix, err)) return false;
    const bool needs_documents = pads_documents(run) || aligns_documents(run);
    if (needs_documents && !make_rows_of_documents(run, order, err)) return false;
    fit_batch_to_conversations(run, order);
    run->state.rows_end_in_eot = pads_documents(run) && !order->omits_end_of_text;

    *rows = 0;
    for (int i = 0; i < order->mix.count; i++) {
        if (order_sets_epoch(order, i)) *rows += order_rows_per_epoch(order, i);
    }
    if (run->sources.row_pairs) *rows *= 2; /* An LM row goes with each ICL row. */
    return true;
}

bool run_validation_mix(Run *run, Mix *mix, Error *err) {
    *mix = dataset_mix(&run->data, SPLIT_VAL);
    if (!run->state.rows_end_in_eot && run->sources.conversations.count == 0) return true;
    const int32_t end_of_text = dataset_vocab(&run->data)->end_of_text;
    bool ok = pack_conversations(run, SPLIT_VAL, mix, err);
    if (ok && run->state.rows_end_in_eot)
        ok = documents_as_rows(mix, run->documents[SPLIT_VAL], end_of_text, run->options.seq_len, err);
    return ranks_agree(&run->ranks, ok, err);
}

double run_share_in_aligned_rows(const Run *run, int source) {
    const Documents *documents = &run->documents[SPLIT_TRAIN][source];
    return (double)(documents->count * documents->spacing) / (double)max64(1, documents->tokens.count);
}

void run_warn_of_long_conversations(const Run *run) {
    for (int i = 0; i < run->data.count; i++)
        chat_rows_warn_of_losses(&run->chats[SPLIT_TRAIN][i], run->options.shards.items[i]);
}

/* Says that a source has fewer rows than the `needed` of one step, in the terms that its user thinks in. */
static bool refuse_small_source(const Run *run, int source, int64_t needed, Error *err) {
    const RowOrder *order = &run->trainer.order;
    const Portion *portion = &order->mix.portions[source];
    const int64_t rows = order_rows_per_epoch(order, source);
    if (portion->kind != ROW_DOCUMENT)
        return fail(err, "the data has %s of the kind %s, but one step takes %s; pack more, or lower --batch-tokens",
                    label_counted(rows, "row").text, ROW_KIND_NAMES[portion->kind], label_count(needed).text);

    const char *name = run->options.shards.items[source];
    if (portion->chats && rows == 0)
        return fail(err, "no conversation of %s has an answer that ends within a row of %s; raise --seq-len", name,
                    label_counted(order->length, "token").text);
    if (portion->chats)
        return fail(err, "the conversations of %s fill %s, but one step takes %s; use more, or --batch-tokens %lld",
                    name, label_counted(rows, "row").text, label_count(needed).text, (long long)rows * order->length);
    if (order->fills_rows)
        return fail(
            err,
            "%s gives %s under --align-documents, but one step takes %s; use more documents, or lower --batch-tokens",
            name, label_counted(rows, "row").text, label_count(needed).text);
    if (order->documents)
        return fail(err, "%s has %s, but one step takes %s; use more, or lower --batch-tokens", name,
                    label_counted(rows, "document").text, label_count(needed).text);

    const long long tokens = portion->tokens.count;
    fail(err, "%s has %s for training, but one step needs %s; use more text", name, label_counted(tokens, "token").text,
         label_count(needed * order->length + 1).text);
    if (rows > 0) return fail_more(err, ", or --batch-tokens %lld", (long long)rows * order->length);
    if (tokens > 1) return fail_more(err, ", or --seq-len and --batch-tokens of at most %lld", tokens - 1);
    return false;
}

/* A source may be gone through many times, but not twice in one step. */
bool run_check_enough_data(const Run *run, Error *err) {
    const RowOrder *order = &run->trainer.order;
    for (int i = 0; i < order->mix.count; i++) {
        const int64_t needed = max64(1, llround((double)order->rows_per_step * order->mix.portions[i].share));
        if (order_rows_per_epoch(order, i) < needed) return refuse_small_source(run, i, needed, err);
    }
    return true;
}
