#include "train/options.h"

#include "model/config.h"

#include <string.h>

#define SETTING(...) OPTION(TrainOptions, __VA_ARGS__)
#define DEFINING(...) SETTING(__VA_ARGS__, .flags = OPTION_DEFINES_RUN)
#define PASSING(...) SETTING(__VA_ARGS__, .flags = OPTION_NOT_SAVED)

/* These keep step x tokens inside 64 bits. */
#define MAX_STEPS 2e9
#define MAX_BATCH_TOKENS 1e9

const Option TRAIN_OPTIONS[] = {
    OPTION_GROUP("What to train"),
    SETTING(LIST, shards, "shards", "DIR[:WEIGHT]", "the data; several are joined, or if they have weights, mixed"),
    PASSING(TEXT, ckpt, "ckpt", "DIR", "the run folder; the same command resumes from it"),
    SETTING(TEXT, preset, "preset", "NAME", "tiny, gpt2 or finetune: defaults for all below (chosen to suit the job)"),
    PASSING(LIST, config_files, "config", "FILE", "key = value lines, applied after the preset; may be repeated"),
    DEFINING(TEXT, init, "init", "MODEL", "start from this model's shape and weights"),
    OPTION_GROUP("Model"),
    DEFINING(COUNT, layers, "layers", "N", "transformer blocks", .min = 1, .max = MAX_LAYERS),
    DEFINING(COUNT, heads, "heads", "N", "attention heads; they divide the width", .min = 1, .max = MAX_WIDTH),
    DEFINING(COUNT, width, "width", "N", "size of the residual stream", .min = 1, .max = MAX_WIDTH),
    DEFINING(COUNT, context, "context", "N", "the longest sequence that the model takes", .min = 1, .max = MAX_CONTEXT),
    OPTION_GROUP("Batches"),
    DEFINING(COUNT, schedule.steps, "steps", "N", "length of the run; steps count from 0", .min = 1, .max = MAX_STEPS),
    PASSING(REAL, epochs, "epochs", "X", "the length in passes over the data, in place of --steps", .min = 1e-9,
            .max = 1e6),
    DEFINING(COUNT, batch_tokens, "batch-tokens", "N", "tokens in a step", .min = 1, .max = MAX_BATCH_TOKENS),
    DEFINING(COUNT, seq_len, "seq-len", "N", "tokens in a row (the context)", .min = 1, .max = MAX_CONTEXT),
    SETTING(COUNT, micro_batch, "micro-batch", "N", "rows computed at once; it changes memory and rounding only",
            .min = 1),
    DEFINING(COUNT, seed, "seed", "N", "for the initial weights and the order of rows (0)"),
    DEFINING(FLAG, no_shuffle, "no-shuffle", NULL, "take the rows in the order of the data"),
    OPTION_GROUP("AdamW"),
    DEFINING(REAL, schedule.lr, "lr", "X", "the peak learning rate"),
    DEFINING(REAL, schedule.min_lr, "min-lr", "X", "where the decay ends (the preset's share of --lr)"),
    DEFINING(COUNT, schedule.warmup, "warmup", "N", "steps of linear warm-up"),
    DEFINING(CHOICE, schedule.shape, "schedule", DECAY_CHOICES, "the shape of the decay (cosine)"),
    DEFINING(COUNT, schedule.decay_from, "decay-from", "N", "the step where the decay starts (the end of the warm-up)"),
    DEFINING(REAL, weight_decay, "weight-decay", "X", "on tensors of two or more dimensions"),
    DEFINING(REAL, clip, "clip", "X", "limit on the gradient's norm; 0 is none (1)"),
    DEFINING(REAL, beta1, "beta1", "X", "memory of the first moment (0.9)", .max = 0.999999),
    DEFINING(REAL, beta2, "beta2", "X", "memory of the second moment (0.95)", .max = 0.999999),
    DEFINING(REAL, epsilon, "epsilon", "X", "added to the update's denominator (1e-8)", .min = 1e-30),
    OPTION_GROUP("While it runs"),
    SETTING(COUNT, log_every, "log-every", "N", "steps between log lines; 0 is never"),
    SETTING(COUNT, val_every, "val-every", "N", "steps between validations; 0 is never"),
    SETTING(COUNT, val_tokens, "val-tokens", "N", "the most tokens that a validation scores", .min = 1),
    SETTING(COUNT, ckpt_every, "ckpt-every", "N", "steps between checkpoints; also every 30 minutes and at the end"),
    PASSING(COUNT, stop_after, "stop-after", "N", "save and pause after N more steps, with status 0", .min = 1),
    PASSING(DURATION, max_time, "max-time", "TIME", "save and pause within TIME (90s, 30m, 12h), with status 75",
            .min = 1e-3),
    OPTION_GROUP("General"),
    OPTIONS_DEVICE(TrainOptions),
    PASSING(FLAG, dry_run, "dry-run", NULL, "print the plan and write nothing"),
    PASSING(FLAG, json, "json", NULL, "print the metrics, or the plan of a dry run, as JSON"),
    OPTION_QUIET(TrainOptions),
    {0},
};

const TrainOptions TRAIN_DEFAULTS = {
    .beta1 = 0.9, .beta2 = 0.95, .epsilon = 1e-8, .clip = 1, .schedule.decay_from = -1};

Json *train_options_json(const TrainOptions *options) {
    Json *json = json_object_new_object();
    for (const Option *option = TRAIN_OPTIONS; option->name; option++) {
        if (option->type != OPTION_HEADING && !(option->flags & OPTION_NOT_SAVED))
            json_put(json, option->name, option_json(option, options));
    }
    return json;
}

bool train_options_agree(const TrainOptions *options, const Json *saved, Error *err) {
    Error list = {0};
    for (const Option *option = TRAIN_OPTIONS; option->name; option++) {
        Json *before;
        if (!(option->flags & OPTION_DEFINES_RUN) || !json_object_object_get_ex(saved, option->name, &before)) continue;
        Json *now = option_json(option, options);
        if (strcmp(json_line(before), json_line(now)) != 0) {
            fail_more(&list, "%s--%s was %s and is now %s", *list.message ? ", " : "", option->name,
                      before ? json_line(before) : "unset", now ? json_line(now) : "unset");
        }
        json_free(now);
    }
    return !*list.message || fail(err, "%s", list.message);
}
