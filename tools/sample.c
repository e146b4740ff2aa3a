/* sample: continue a prompt. */
#include "base/tool.h"
#include "eval/generate.h"
#include "model/device.h"

#include <stdio.h>

typedef struct {
    GenerateOptions generate;
    int64_t samples;
    DeviceOptions device;
    bool json, quiet;
} Options;

static const Option OPTIONS[] = {
    OPTION_GROUP("Options"),
    OPTION(Options, TEXT, generate.prompt, "prompt", "TEXT", "the text to continue (none: a new document)"),
    OPTION(Options, COUNT, generate.tokens, "tokens", "N", "the most tokens to add (100)"),
    OPTION(Options, COUNT, samples, "samples", "N", "how many continuations (1)", .min = 1),
    OPTION(Options, REAL, generate.rules.temperature, "temperature", "X", "higher is more varied; 0 is greedy (0.8)"),
    OPTION(Options, COUNT, generate.rules.top_k, "top-k", "N", "draw from the N likeliest tokens; 0 is all (0)"),
    OPTION(Options, REAL, generate.rules.top_p, "top-p", "X", "draw from the likeliest that hold this share (1)",
           .max = 1),
    OPTION(Options, TEXT, generate.stop, "stop", "TEXT", "end a sample just before TEXT"),
    OPTION(Options, COUNT, generate.seed, "seed", "N", "the same seed gives the same samples (0)"),
    OPTIONS_DEVICE(Options),
    OPTION(Options, FLAG, json, "json", NULL, "print an object for each sample"),
    OPTION_QUIET(Options),
    {0},
};

static bool print_now(void *unused, const char *text, size_t size, Error *err) {
    return (fwrite(text, 1, size, stdout) == size && fflush(stdout) == 0) ||
           fail_system(err, "cannot write standard output");
}

static bool keep(void *buffer, const char *text, size_t size, Error *err) {
    return buffer_append(buffer, text, size, err);
}

static bool print_text(const Options *opt, Generator *generator, int64_t index, Error *err) {
    Sample sample;
    printf("%s%s", index ? "---\n" : "", opt->generate.prompt);
    return generator_sample(generator, index, print_now, NULL, &sample, err) && print_now(NULL, "\n", 1, err);
}

static bool print_json(const Options *opt, Generator *generator, int64_t index, Error *err) {
    Buffer text = {0};
    Sample sample;
    bool ok = buffer_append(&text, "", 0, err) && generator_sample(generator, index, keep, &text, &sample, err);
    if (ok) {
        Json *json = json_object_new_object(), *ids = json_object_new_array();
        for (int64_t i = 0; i < sample.count; i++) json_object_array_add(ids, json_object_new_int(sample.ids[i]));
        json_put_text(json, "prompt", opt->generate.prompt);
        json_put(json, "text", json_object_new_string_len(text.data, (int)text.size));
        json_put(json, "ids", ids);
        json_put_text(json, "ended_by", sample.ended_by);
        json_print(json);
    }
    buffer_free(&text);
    return ok;
}

static bool run(const void *options, Invocation *call, Error *err) {
    const Options *opt = options;
    if (call->count != 1) return fail_usage(err, "name one MODEL, and put the prompt in quotes after --prompt");
    ModelFile *file = model_file_open(call->words[0], err);
    Device *device = file ? device_open(&opt->device, NULL, err) : NULL;
    Generator *generator = device ? generator_new(file, device, &opt->generate, err) : NULL;
    bool ok = generator != NULL;
    for (int64_t i = 0; ok && i < opt->samples; i++) ok = (opt->json ? print_json : print_text)(opt, generator, i, err);
    generator_free(generator);
    device_close(device);
    model_file_close(file);
    return ok;
}

int main(int argc, char **argv) {
    static const Tool tool = {
        .name = "sample",
        .usage = "[OPTION...] MODEL",
        .summary = "Print a prompt and a model's continuation of it.",
        .examples = "  sample --prompt \"Once upon a time\" out/\n"
                    "  sample --samples 3 --top-k 50 --seed 7 out/step_999.bin\n",
        .see_also = "train(1), evaluate(1)",
        .options = OPTIONS,
        .run = run,
    };
    Options options = {.generate = {.prompt = "", .tokens = 100, .rules = {.temperature = 0.8, .top_p = 1}},
                       .samples = 1};
    return tool_main(&tool, &options, argc, argv);
}
