/* Drawing one id from logits. */
#pragma once

#include <stdint.h>

/* Applied in this order. */
typedef struct {
    double temperature; /* 0 takes the most likely id */
    int64_t top_k;      /* keep this many ids; 0 keeps all */
    double top_p;       /* keep the fewest ids that hold this share of what top_k left */
} SamplingRules;

typedef struct {
    float weight;
    int32_t id;
} Candidate;

/* `uniform` is in [0, 1), and `scratch` has room for `count`. Returns -1 if a logit is not finite. */
int32_t sampler_draw(const SamplingRules *rules, const float *logits, int32_t count, double uniform,
                     Candidate *scratch);
