#include "eval/generate.h"

#include "base/arith.h"
#include "base/progress.h"
#include "base/random.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#include <stdlib.h>
#include <string.h>

struct Generator {
    const GenerateOptions *options;
    const Vocab *vocab;
    Tokenizer *tokenizer;
    LoadedModel loaded;
    Ids ids; /* the prompt, then the sample so far */
    int64_t prompt_count;
    float *logits;
    Candidate *candidates;
    Buffer held, mended; /* bytes not yet given out, and scratch for giving them */
};

static bool prepare(Generator *generator, ModelFile *file, Device *device, Error *err) {
    const GenerateOptions *options = generator->options;
    const Span prompt = {options->prompt, strlen(options->prompt)};
    const int64_t context = file->config.context;
    if (utf8_valid_prefix(prompt) != prompt.size)
        return fail_usage(err, "the prompt is not UTF-8; convert it with iconv");
    generator->tokenizer = tokenizer_new(&file->vocab, err);
    if (!generator->tokenizer) return fail_at(err, "%s: ", file->path.text);
    if (!(prompt.size ? tokenizer_encode(generator->tokenizer, prompt, &generator->ids, err)
                      : ids_append(&generator->ids, &file->vocab.end_of_text, 1, err)))
        return false;
    generator->prompt_count = ids_count(&generator->ids);
    if (generator->prompt_count > context) {
        note("the prompt has %s; the model sees the last %s", label_counted(generator->prompt_count, "token").text,
             label_count(context).text);
    }
    int64_t length = min64(context, generator->prompt_count + options->tokens);
    generator->logits = memory_new((size_t)file->config.vocab, sizeof *generator->logits, err);
    generator->candidates = memory_new((size_t)file->config.vocab, sizeof *generator->candidates, err);
    return generator->logits && generator->candidates &&
           loaded_model_new(&generator->loaded, file,
                            (ModelUse){MODEL_DECODES, min64(length, device->pass_tokens), length}, device, err);
}

Generator *generator_new(ModelFile *file, Device *device, const GenerateOptions *options, Error *err) {
    Generator *generator = memory_new(1, sizeof *generator, err);
    if (!generator) return NULL;
    *generator = (Generator){.options = options, .vocab = &file->vocab};
    if (prepare(generator, file, device, err)) return generator;
    generator_free(generator);
    return NULL;
}

static bool give(Generator *generator, size_t size, TextSink *sink, void *context, Error *err) {
    if (!size) return true;
    generator->mended.size = 0;
    bool ok = utf8_append_mended(&generator->mended, (Span){generator->held.data, size}, err) &&
              sink(context, generator->mended.data, generator->mended.size, err);
    buffer_drop_front(&generator->held, size);
    return ok;
}

/* How many held bytes are certain: no part of an unfinished character, or of what may become the stop text. If that is
   all there, it and what follows it are dropped. */
static size_t settled_bytes(Buffer *held, const char *stop, bool *stopped) {
    size_t stop_size = stop ? strlen(stop) : 0, size = 0;
    for (; size < held->size; size++) {
        size_t left = held->size - size;
        if (!stop_size || memcmp(held->data + size, stop, left < stop_size ? left : stop_size) != 0) continue;
        *stopped = left >= stop_size;
        if (*stopped) return held->size = size;
        break;
    }
    return size - utf8_unfinished_suffix((Span){held->data, size});
}

bool generator_sample(Generator *generator, int64_t index, TextSink *sink, void *context, Sample *sample, Error *err) {
    const GenerateOptions *options = generator->options;
    Model *model = generator->loaded.model;
    const int64_t room = model->config.context;
    const uint64_t key = random_bits(random_bits((uint64_t)options->seed, RANDOM_SAMPLING), (uint64_t)index);
    Ids *ids = &generator->ids;
    ids_resize(ids, generator->prompt_count);
    *sample = (Sample){.ended_by = "length"};

    bool stopped = false;
    for (int64_t first = max64(0, ids_count(ids) - room), cached = 0; !stopped && sample->count < options->tokens;
         sample->count++) {
        /* Positions are absolute, so the cache cannot slide: the newer half is read again from position 0. */
        if (ids_count(ids) - first > room) first = ids_count(ids) - ceil_div(room, 2), cached = 0;
        model_decode(model, ids_data(ids) + first + cached, ids_count(ids) - first - cached, cached, generator->logits);
        cached = ids_count(ids) - first;
        if (!model_wait(model, err)) return false;

        /* Only the tokenizer's ids are drawn; a model may have more rows than that. */
        int32_t id = sampler_draw(&options->rules, generator->logits, generator->vocab->size,
                                  random_uniform(key, (uint64_t)sample->count), generator->candidates);
        if (id < 0) return fail(err, "the model's output is not finite; look at its weights with ckpt-inspect");
        if (id == generator->vocab->end_of_text) {
            sample->ended_by = "end_of_text";
            break;
        }
        Span bytes = bpe_bytes(tokenizer_bpe(generator->tokenizer), id);
        if (!ids_append(ids, &id, 1, err) || !buffer_append(&generator->held, bytes.start, bytes.size, err) ||
            !give(generator, settled_bytes(&generator->held, options->stop, &stopped), sink, context, err))
            return false;
    }
    if (stopped) sample->ended_by = "stop";
    sample->ids = ids_data(ids) + generator->prompt_count;
    return give(generator, generator->held.size, sink, context, err);
}

void generator_free(Generator *generator) {
    if (!generator) return;
    loaded_model_free(&generator->loaded);
    tokenizer_free(generator->tokenizer);
    ids_free(&generator->ids);
    buffer_free(&generator->held);
    buffer_free(&generator->mended);
    free(generator->logits);
    free(generator->candidates);
    free(generator);
}
