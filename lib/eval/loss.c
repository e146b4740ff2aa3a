#include "eval/loss.h"

#include "base/arith.h"
#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

static bool score_tokens(Model *model, const Tokens *tokens, LossWindows windows, Progress *progress, LossScore *score,
                         Error *err) {
    const int64_t targets = min64(tokens->count - 1, windows.limit), length = min64(windows.length, targets);
    Batch batch;
    float *losses = memory_new(2 * (size_t)model->use.tokens, sizeof *losses, err),
          *hits = losses ? losses + model->use.tokens : NULL;
    bool ok = batch_new(&batch, model->use.tokens, err) && losses;
    batch.length = length;
    double sum = 0, squares = 0, right = 0, bytes = 0;
    for (int64_t first = 0, scored = 0; ok && scored < targets;) {
        for (batch.rows = 0; ok && batch.rows < model->use.tokens / length && scored < targets;
             first += windows.stride) {
            Window window = {.first = first, .count = min64(length, targets - first), .unscored = scored - first};
            ok = batch_fill_row(&batch, batch.rows++, tokens, window, 1, err);
            scored = first + window.count;
        }
        if (ok) model_score(model, &batch, losses, hits);
        ok = ok && model_wait(model, err);
        for (int64_t i = 0; ok && i < batch.rows * length; i++) {
            sum += losses[i], squares += (double)losses[i] * losses[i], right += hits[i];
            if (windows.bpe && batch.weights[i] != 0) bytes += (double)bpe_text_size(windows.bpe, batch.targets[i]);
        }
        if (progress) progress_update(progress, (double)scored / (double)targets, "loss %.4f", sum / (double)scored);
    }
    double mean = sum / (double)targets, variance = fmax(0, squares / (double)targets - mean * mean);
    *score = (LossScore){
        targets, mean, sqrt(variance / (double)max64(1, targets - 1)), right / (double)targets, bytes / (double)targets,
        {0}};
    batch_free(&batch);
    free(losses);
    return ok;
}

bool loss_score(Model *model, const Mix *mix, LossWindows windows, Progress *progress, LossScore *score, Error *err) {
    double scored = 0;
    for (int i = 0; i < mix->count; i++) scored += mix->portions[i].tokens.count < 2 ? 0 : mix->portions[i].share;
    *score = (LossScore){0};
    for (int i = 0; i < mix->count; i++) {
        const Tokens *tokens = &mix->portions[i].tokens;
        score->means[i] = NAN;
        if (tokens->count < 2) continue;
        const double share = mix->portions[i].share / scored, limit = round((double)windows.limit * share);
        LossScore own;
        if (!score_tokens(model, tokens,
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
