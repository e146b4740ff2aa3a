/* The learning rate: one formula for warm-up, a stable stretch and decay. */
#pragma once

#include <stdint.h>

typedef enum { DECAY_COSINE, DECAY_LINEAR, DECAY_SQRT, DECAY_CONSTANT } DecayShape;
#define DECAY_CHOICES "cosine|linear|sqrt|constant"

typedef struct {
    int64_t steps, warmup, decay_from;
    double lr, min_lr;
    DecayShape shape;
} Schedule;

double schedule_lr(const Schedule *schedule, int64_t step);
