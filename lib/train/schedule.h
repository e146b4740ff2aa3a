/* The learning rate. It holds at `lr` until the step `decay_from`, and then decays to `min_lr`.
   During the first `warmup` steps it is also multiplied by a factor that rises linearly to 1. */
#pragma once

#include <stdint.h>

typedef enum { DECAY_COSINE, DECAY_LINEAR, DECAY_SQRT, DECAY_CONSTANT } DecayShape;
#define DECAY_CHOICES "cosine|linear|sqrt|constant"

/* `decay_from` has this value only until the options are resolved. */
enum { DECAY_FROM_UNSET = -1 };

typedef struct {
    int64_t steps, warmup, decay_from;
    double lr, min_lr;
    DecayShape shape;
} Schedule;

double schedule_lr(const Schedule *schedule, int64_t step);

/* The weight decay may fall too: along a cosine that spans the run, or in proportion to the learning rate. */
typedef enum { WEIGHT_DECAY_CONSTANT, WEIGHT_DECAY_COSINE, WEIGHT_DECAY_WITH_LR } WeightDecayShape;
#define WEIGHT_DECAY_CHOICES "constant|cosine|lr"

/* The factor on the weight decay, which is at most 1. */
double schedule_weight_decay_factor(const Schedule *schedule, WeightDecayShape shape, int64_t step);
