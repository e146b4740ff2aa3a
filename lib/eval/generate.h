/* Continuing prompts, a token at a time, through the model's cache. Several samples share each pass. */
#pragma once

#include "base/lines.h"
#include "ckpt/model_file.h"
#include "eval/sampler.h"

typedef struct {
    const char *stop;        /* ends a sample, and is left out of it; may be NULL */
    int64_t tokens, samples; /* the second for each prompt; 0 only checks the prompts */
    int64_t batch;           /* the most samples under way at once */
    SamplingRules rules;
    int64_t seed;
    bool logprobs;
} GenerateOptions;

typedef struct {
    Span prompt;
    int64_t number;   /* among all samples */
    bool begins;      /* the sink has not seen this one before */
    Span text, fresh; /* the continuation so far, and its end that the sink has not seen; both valid UTF-8 */
    const int32_t *ids;
    const double *logprobs; /* of each id, by the model alone; if they are asked for */
    int64_t count;
    const char *ended_by; /* "length", "stop" or "end_of_text"; NULL while it goes on */
} Sample;

/* Gets the samples in order: each as it grows, and last when it has ended. */
typedef bool SampleSink(void *context, const Sample *sample, Error *err);

/* Prompts are UTF-8, and an empty one starts a new document. A sample's random numbers follow from the seed, its
   prompt's number and its own. When the context is full, the older half of it is forgotten. */
bool generate(ModelFile *file, Device *device, const Span *prompts, int64_t count, const GenerateOptions *options,
              SampleSink *sink, void *context, Error *err);
