#include "eval/loss.h"

#include "base/arith.h"
#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

/* Window 0 scores all its targets, and each later one those that the one before did not reach. */
static Window window_at(int64_t index, int64_t targets, int64_t length, int64_t stride) {
    return (Window){.first = index * stride,
                    .count = min64(length, targets - index * stride),
                    .unscored = index ? length - stride : 0};
}

static bool score_tokens(Model *model, Ranks *ranks, const Tokens *tokens, LossWindows windows, Progress *progress,
                         LossScore *score, Error *err) {
    const int64_t targets = min64(tokens->count - 1, windows.limit), length = min64(windows.length, targets);
    const Share own = ranks_share_of(ranks, 1 + ceil_div(targets - length, windows.stride));
    Batch batch;
    float *losses = memory_new(2 * (size_t)model->use.tokens, sizeof *losses, err),
          *hits = losses ? losses + model->use.tokens : NULL;
    bool ok = batch_new(&batch, model->use.tokens, err) && losses;
    batch.length = length;
    enum { SCORED, LOSS, SQUARES, RIGHT, BYTES, SUMS };
    double sums[SUMS] = {0};
    for (int64_t next = own.first; ok && next < own.end;) {
        for (batch.rows = 0; ok && batch.rows < model->use.tokens / length && next < own.end; next++)
            ok = batch_fill_row(&batch, batch.rows++, tokens, window_at(next, targets, length, windows.stride), 1, err);
        if (ok) model_score(model, &batch, losses, hits);
        ok = ok && model_wait(model, err);
        for (int64_t i = 0; ok && i < batch.rows * length; i++) {
            sums[SCORED] += batch.weights[i], sums[LOSS] += losses[i], sums[SQUARES] += (double)losses[i] * losses[i],
                sums[RIGHT] += hits[i];
            if (windows.bpe && batch.weights[i] != 0)
                sums[BYTES] += (double)bpe_text_size(windows.bpe, batch.targets[i]);
        }
        if (progress)
            progress_update(progress, (double)(next - own.first) / (double)(own.end - own.first), "loss %.4f",
                            sums[LOSS] / sums[SCORED]);
    }
    ok = ok && ranks_sum(ranks, sums, SUMS, err);
    const double mean = sums[LOSS] / sums[SCORED], variance = fmax(0, sums[SQUARES] / sums[SCORED] - mean * mean);
    *score = (LossScore){
        (int64_t)sums[SCORED],      mean, sqrt(variance / (double)max64(1, targets - 1)), sums[RIGHT] / sums[SCORED],
        sums[BYTES] / sums[SCORED], {0}};
    batch_free(&batch);
    free(losses);
    return ok;
}

bool loss_score(Model *model, Ranks *ranks, const Mix *mix, LossWindows windows, Progress *progress, LossScore *score,
                Error *err) {
    double scored = 0;
    for (int i = 0; i < mix->count; i++) scored += mix->portions[i].tokens.count < 2 ? 0 : mix->portions[i].share;
    *score = (LossScore){0};
    for (int i = 0; i < mix->count; i++) {
        const Tokens *tokens = &mix->portions[i].tokens;
        score->means[i] = NAN;
        if (tokens->count < 2) continue;
        const double share = mix->portions[i].share / scored, limit = round((double)windows.limit * share);
        LossScore own;
        if (!score_tokens(model, ranks, tokens,
                          (LossWindows){windows.length, windows.stride,
                                        (int64_t)fmax(1, fmin(limit, (double)tokens->count)), windows.bpe},
                          progress, &own, err))
            return false;
        score->targets += own.targets;
        score->mean += share * (score->means[i] = own.mean);
        score->accuracy += share * own.accuracy;
        score->bytes_per_target += share * own.bytes_per_target;
        score->standard_error = hypot(score->standard_error, share * own.standard_error);
    }
    return true;
}
