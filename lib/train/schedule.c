#include "train/schedule.h"

#include <math.h>

double schedule_lr(const Schedule *schedule, int64_t step) {
    const int64_t from = schedule->decay_from;
    const double x = step <= from ? 0 : (double)(step - from) / (double)(schedule->steps - from);
    const double shapes[] = {(1 + cos(M_PI * x)) / 2, 1 - x, sqrt(1 - x), 1};
    const double warm = step < schedule->warmup ? (double)(step + 1) / (double)schedule->warmup : 1;
    return warm * (schedule->min_lr + (schedule->lr - schedule->min_lr) * shapes[schedule->shape]);
}
