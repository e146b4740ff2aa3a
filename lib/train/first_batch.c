/* The rows of the first step as text, for first_batch.txt. */
#include "train/run.h"

#include "data/print.h"

static bool append_token(const Run *run, int32_t id, Buffer *text, Error *err) {
    if (!run->bpe) return buffer_printf(text, err, "%d ", id);
    const Span bytes = bpe_bytes(run->bpe, id);
    return buffer_append(text, bytes.start, bytes.size, err);
}

/* Each conversation is its first input, and then its targets. */
static bool append_conversations(const Run *run, const Batch *batch, int64_t inputs, Buffer *text, Error *err) {
    bool ok = true;
    for (int64_t i = 0; ok && i < inputs; i++) {
        const bool begins = batch->positions[i] == 0;
        const bool is_learnt = batch->weights[i] > 0;
        const bool ends = i + 1 == inputs || batch->positions[i + 1] == 0;
        if (begins)
            ok = buffer_printf(text, err, "\n--- conversation\n") && append_token(run, batch->ids[i], text, err);
        if (ok && is_learnt && (begins || batch->weights[i - 1] == 0)) ok = buffer_printf(text, err, LEARNT_START);
        ok = ok && append_token(run, batch->targets[i], text, err);
        if (ok && is_learnt && (ends || batch->weights[i + 1] == 0)) ok = buffer_printf(text, err, LEARNT_END);
    }
    return ok;
}

static bool append_chat_row(const Run *run, int64_t index, const Portion *portion, Buffer *text, Error *err) {
    const Window window = run->trainer.rows[index].window;
    Batch batch;
    bool ok = batch_new(&batch, run->options.seq_len, err);
    batch.length = run->options.seq_len;
    ok = ok && batch_fill_from(&batch, 0, portion, window, 1, err);
    ok = ok &&
         buffer_printf(text, err, "%s=== row %lld: %s to learn, of %s", index ? "\n" : "", (long long)index,
                       label_counted(window.count - window.unscored, "target").text, label_count(window.count).text);
    ok = ok && append_conversations(run, &batch, window.count, text, err);
    batch_free(&batch);
    return ok;
}

static bool append_row(const Run *run, int64_t index, int32_t *ids, Buffer *text, Error *err) {
    const Row *row = &run->trainer.rows[index];
    const Portion *portion = &run->trainer.order.mix.portions[row->source];
    if (portion->chats) return append_chat_row(run, index, portion, text, err);
    const Tokens *tokens = &portion->tokens;
    if (!tokens->read(tokens, row->window.first, row->window.count + 1, ids, err)) return false;
    bool ok = buffer_printf(text, err, "%s=== row %lld: %s from token %s\n", index ? "\n" : "", (long long)index,
                            label_counted(row->window.count, "target").text, label_count(row->window.first).text);
    for (int64_t i = 0; ok && i <= row->window.count; i++) ok = append_token(run, ids[i], text, err);
    return ok;
}

bool run_describe_first_batch(Run *run, Buffer *text, Error *err) {
    if (run->contrastive) return contrastive_describe(run->contrastive, &run->trainer, 0, text, err);
    bool ok = trainer_find_rows(&run->trainer, run->first_step, err);
    for (int64_t i = 0; ok && i < run->trainer.order.rows_per_step; i++)
        ok = append_row(run, i, run->trainer.batch.ids, text, err);
    return ok;
}
