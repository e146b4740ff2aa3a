/* How much an instance helps a language model: the mean, over all but each paragraph's first token, of the loss with
   the paragraph alone less the loss in the instance. */
#pragma once

#include "eval/scorer.h"
#include "icl/instance.h"

typedef struct {
    const InstanceRules *rules;
    Scorer scorer;
    float *alone; /* each paragraph's summed loss, computed when it is first needed; 0 before */
    Items items;
    Ids wanted; /* the paragraphs, or instances, that the items stand for */
    Instance *instances;
} Filter;

/* Free it either way. */
bool filter_new(Filter *filter, ModelFile *file, Device *device, const InstanceRules *rules, Error *err);

/* Sets the score of each instance that has shots. */
bool filter_score(Filter *filter, Instance *instances, int64_t count, Error *err);
void filter_free(Filter *filter);
