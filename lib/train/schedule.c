#include "train/schedule.h"

#include <math.h>

/* The share of lr - min_lr that is left, as `progress` goes from 0 to 1. */
static double decay_factor(DecayShape shape, double progress) {
    switch (shape) {
    case DECAY_COSINE: return (1 + cos(M_PI * progress)) / 2;
    case DECAY_LINEAR: return 1 - progress;
    case DECAY_SQRT: return sqrt(1 - progress);
    default: return 1;
    }
}

double schedule_lr(const Schedule *schedule, int64_t step) {
    const int64_t from = schedule->decay_from;
    const double progress = step <= from ? 0 : (double)(step - from) / (double)(schedule->steps - from);
    const double decayed =
        schedule->min_lr + (schedule->lr - schedule->min_lr) * decay_factor(schedule->shape, progress);
    const double warmup_factor = step < schedule->warmup ? (double)(step + 1) / (double)schedule->warmup : 1;
    return warmup_factor * decayed;
}

double schedule_weight_decay_factor(const Schedule *schedule, WeightDecayShape shape, int64_t step) {
    if (shape == WEIGHT_DECAY_COSINE) return decay_factor(DECAY_COSINE, (double)step / (double)schedule->steps);
    if (shape == WEIGHT_DECAY_WITH_LR && schedule->lr > 0) return schedule_lr(schedule, step) / schedule->lr;
    return 1;
}
