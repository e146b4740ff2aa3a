/* The mean loss of a model on a sequence of tokens. */
#pragma once

#include "base/file.h"
#include "base/progress.h"
#include "dist/ranks.h"
#include "model/model.h"
#include "text/bpe.h"

typedef struct {
    int64_t length; /* of a window; the model must have room for one */
    int64_t stride; /* from one window to the next, at most the length. Each token is scored once */
    int64_t limit;  /* on the targets scored, from the start */
    const Bpe *bpe; /* to count the targets' bytes; may be NULL */
    double lm_ratio;
} LossWindows;

typedef struct {
    int64_t targets;
    double mean, standard_error, accuracy, bytes_per_target; /* end-of-text has no bytes */
    double means[MAX_PORTIONS];                              /* of each source; NaN for one that is left out */
    double kinds[ROW_KINDS];                                 /* the same for each kind of rows */
} LossScore;

/* Each source gets its share of the limit, and of the mean. One of fewer than two tokens is left out; `targets` is 0 if
   all are. Packed rows are their own windows, and each counts toward the limit as a full one. The ranks share the
   windows, and all get the score. `progress` may be NULL. */
bool loss_score(Model *model, Ranks *ranks, const Mix *mix, LossWindows windows, Progress *progress, LossScore *score,
                Error *err);

/* Adds PREFIX_icl and PREFIX_lm, but for one that is NaN, and returns the same for a log. */
Path loss_put_kinds(const double kinds[ROW_KINDS], const char *prefix, Json *object);
