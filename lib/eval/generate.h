/* Continuing a prompt, a token at a time, through the model's cache. */
#pragma once

#include "ckpt/model_file.h"
#include "eval/sampler.h"

typedef struct {
    const char *prompt; /* UTF-8; an empty one starts a new document */
    const char *stop;   /* ends a sample, and is left out of it; may be NULL */
    int64_t tokens;
    SamplingRules rules;
    int64_t seed;
} GenerateOptions;

typedef struct Generator Generator;

/* `file`, `device` and `options` must outlive it. */
Generator *generator_new(ModelFile *file, Device *device, const GenerateOptions *options, Error *err);

/* Takes the continuation as it is made, in pieces that are each valid UTF-8. */
typedef bool TextSink(void *context, const char *text, size_t size, Error *err);

typedef struct {
    const int32_t *ids; /* of the continuation; they last until the next sample */
    int64_t count;
    const char *ended_by; /* "length", "stop" or "end_of_text" */
} Sample;

/* Makes sample `index`, which depends on that and the seed alone. When the context is full, the older half of it is
   forgotten. */
bool generator_sample(Generator *generator, int64_t index, TextSink *sink, void *context, Sample *sample, Error *err);
void generator_free(Generator *generator);
