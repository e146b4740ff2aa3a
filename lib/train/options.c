#include "train/options.h"

#include "base/arith.h"
#include "dist/zero.h"
#include "model/config.h"

#include <string.h>

/* There are three kinds of option. A SETTING is saved with the run, and may be changed when it resumes. A DEFINING one
   is saved, and may not be changed. An UNSAVED one concerns this invocation, or only stands for others. */
#define SETTING(...) OPTION(TrainOptions, __VA_ARGS__)
#define DEFINING(...) SETTING(__VA_ARGS__, .flags = OPTION_DEFINES_RUN)
#define UNSAVED(...) SETTING(__VA_ARGS__, .flags = OPTION_NOT_SAVED)
#define DROPOUT_RATE(place, name, help) DEFINING(REAL, dropout_rates[place], "dropout-" name, "X", help, .max = 0.99)

const Option TRAIN_OPTIONS[] = {
    OPTION_GROUP("What to train"),
    SETTING(LIST, shards, "shards", "DIR[:WEIGHT]", "the data; several are joined, or mixed if they have weights"),
    UNSAVED(TEXT, ckpt, "ckpt", "DIR", "the run folder; the same command resumes from it"),
    SETTING(TEXT, preset, "preset", "NAME", "a set of defaults; list shows them (default: one that suits the job)"),
    UNSAVED(LIST, config_files, "config", "FILE", "key = value lines, applied after the preset; may be repeated"),
    DEFINING(TEXT, init, "init", "MODEL", "start from this model's shape and weights"),
    DEFINING(COUNT, depth, "depth", "N", "one dial: N layers, and the width, length, batch and rates that suit them",
             .max = MAX_DEPTH),

    OPTION_GROUP("Model"),
    MODEL_OPTIONS(TrainOptions, model.),
    DEFINING(CHOICE, init_rules.scheme, "init-scheme", INIT_CHOICES,
             "the standard deviations of new weights (default: gpt2)"),
    DEFINING(FLAG, init_rules.mlp_by_depth, "init-mlp-by-depth", NULL,
             "divide the MLP's initial down projection by sqrt(layers)"),
    DEFINING(FLAG, init_rules.zero, "init-zero", NULL, "the blocks' output projections and an untied head start at 0"),

    OPTION_GROUP("Dropout"),
    UNSAVED(REAL, dropout, "dropout", "X", "sets the next four rates, as in GPT-2, and clears the fifth", .max = 0.99),
    DROPOUT_RATE(DROP_EMBEDDING, "embedding", "on the embeddings"),
    DROPOUT_RATE(DROP_ATTENTION, "attention", "on attention's probabilities"),
    DROPOUT_RATE(DROP_ATTENTION_OUT, "attention-branch", "on what attention adds to the residual stream"),
    DROPOUT_RATE(DROP_MLP_OUT, "mlp-branch", "on what the MLP adds to the residual stream"),
    DROPOUT_RATE(DROP_ACTIVATION, "activation", "after the MLP's activation"),

    OPTION_GROUP("Batches"),
    DEFINING(COUNT, schedule.steps, "steps", "N", "length of the run; steps count from 0", .min = 1, .max = MAX_STEPS),
    UNSAVED(REAL, epochs, "epochs", "X", "the length in passes over the data, in place of --steps", .min = 1e-9,
            .max = 1e6),
    UNSAVED(COUNT, tokens, "tokens", "N", "the length in tokens, in place of --steps", .min = 1),
    DEFINING(COUNT, batch_tokens, "batch-tokens", "N", "tokens in a step", .min = 1, .max = MAX_BATCH_TOKENS),
    DEFINING(COUNT, seq_len, "seq-len", "N", "tokens in a row (default: the context)", .min = 1, .max = MAX_CONTEXT),
    SETTING(COUNT, micro_batch, "micro-batch", "N", "rows computed at once; it changes memory and rounding only",
            .min = 1),
    SETTING(FLAG, recompute, "recompute", NULL, "activation checkpointing: less memory, the same bits"),
    DEFINING(COUNT, init_rules.seed, "seed", "N",
             "for the initial weights, the order of rows and dropout (default: 0)"),
    DEFINING(FLAG, pad_documents, "pad-documents", NULL, "each row is one document and its end-of-text, then padding"),
    DEFINING(FLAG, align_documents, "align-documents", NULL,
             "each row starts where a document does, and has no padding"),
    DEFINING(FLAG, mask_documents, "mask-documents", NULL, "a token attends only within its own document"),
    DEFINING(FLAG, no_shuffle, "no-shuffle", NULL, "take the rows in the order of the data"),
    DEFINING(REAL, lm_ratio, "lm-ratio", "X",
             "for packed rows: weight of the LM loss against the ICL loss (default: 1)", .max = 1e6),

    OPTION_GROUP("Optimizer"),
    DEFINING(CHOICE, optimizer, "optimizer", "adamw|muon",
             "for the blocks' matrices; the rest always use AdamW (default: adamw)"),
    DEFINING(REAL, schedule.lr, "lr", "X", "the peak learning rate"),
    DEFINING(REAL, lr_scales[GROUP_EMBEDDING], "lr-scale-embedding", "X",
             "a factor on --lr for the embedding tables (default: 1)"),
    DEFINING(REAL, lr_scales[GROUP_HEAD], "lr-scale-head", "X", "a factor on --lr for an untied head (default: 1)"),
    DEFINING(REAL, lr_scales[GROUP_MATRICES], "lr-scale-matrices", "X",
             "a factor on --lr for the blocks' matrices (default: 1)"),
    DEFINING(REAL, schedule.min_lr, "min-lr", "X",
             "the rate that the decay ends at (default: the preset's share of --lr)"),
    DEFINING(COUNT, schedule.warmup, "warmup", "N", "steps of linear warm-up"),
    DEFINING(CHOICE, schedule.shape, "schedule", DECAY_CHOICES, "the shape of the decay (default: cosine)"),
    DEFINING(COUNT, schedule.decay_from, "decay-from", "N",
             "the step where the decay starts (default: the end of the warm-up)"),
    UNSAVED(REAL, decay_last, "decay-last", "X", "decay over this last share of the run, in place of --decay-from",
            .min = 1e-9, .max = 1),
    DEFINING(REAL, weight_decay, "weight-decay", "X", "on tensors of two or more dimensions"),
    DEFINING(CHOICE, weight_decay_shape, "weight-decay-schedule", WEIGHT_DECAY_CHOICES,
             "let it fall to 0 over the run, or follow the rate (default: constant)"),
    DEFINING(FLAG, decay_all, "decay-all", NULL, "decay biases and norms too"),
    DEFINING(FLAG, decay_matrices_only, "decay-matrices-only", NULL, "decay only the blocks' matrices"),
    DEFINING(FLAG, cautious_decay, "cautious-decay", NULL, "decay a weight only where its update shrinks it too"),
    DEFINING(REAL, clip, "clip", "X", "limit on the gradient's norm; 0 is none (default: 1)"),
    DEFINING(REAL, clip_value, "clip-value", "X", "limit on each element of the gradient (default: 0, none)"),
    DEFINING(REAL, beta1, "beta1", "X", "decay rate of AdamW's first moment (default: 0.9)", .max = 0.999999),
    DEFINING(REAL, beta2, "beta2", "X", "decay rate of AdamW's second moment (default: 0.95)", .max = 0.999999),
    DEFINING(REAL, epsilon, "epsilon", "X", "added to AdamW's denominator (default: 1e-8)", .min = 1e-30),
    DEFINING(REAL, momentum, "momentum", "X", "Muon's momentum (default: 0.95)", .max = 0.999999),
    DEFINING(COUNT, momentum_warmup, "momentum-warmup", "N",
             "steps over which it rises from 0.1 below that (default: 0)"),
    DEFINING(FLAG, polar_express, "polar-express", NULL, "Muon uses Polar Express's coefficients, not Newton-Schulz's"),
    DEFINING(FLAG, normuon, "normuon", NULL, "Muon divides each neuron's update by its running root mean square"),
    DEFINING(REAL, normuon_beta, "normuon-beta", "X", "decay rate of that mean (default: 0.9)", .max = 0.999999),

    OPTION_GROUP("Bad steps"),
    SETTING(REAL, loss_spike, "skip-loss-spikes", "X", "skip an update whose loss is over X times the recent mean"),
    SETTING(REAL, norm_spike, "skip-norm-spikes", "X", "the same for the gradient's norm"),
    SETTING(COUNT, max_skips, "max-skips", "N", "stop once N updates in a row are skipped (default: 5)", .min = 1),

    OPTION_GROUP("Watching"),
    SETTING(COUNT, log_every, "log-every", "N", "steps between log lines; 0 is never"),
    SETTING(COUNT, val_every, "val-every", "N", "steps between validations; 0 is never"),
    SETTING(COUNT, val_tokens, "val-tokens", "N", "the most tokens that a validation scores", .min = 1),
    SETTING(LIST, evals, "eval", "TASK[=DATA]", "a task to run, as evaluate names it; may be repeated"),
    SETTING(COUNT, eval_every, "eval-every", "N", "steps between runs of the tasks; 0 is never (default: 1000)"),
    SETTING(COUNT, eval_limit, "eval-limit", "N", "the most items of each task (default: 0, all)"),
    SETTING(COUNT, eval_stride, "eval-stride", "N", "the stride of tasks that score a text (default: 0, their own)"),
    SETTING(LIST, prompts, "prompt", "TEXT", "a text to continue; may be repeated"),
    SETTING(COUNT, sample_every, "sample-every", "N", "steps between samples; 0 is never (default: 1000)"),
    SETTING(COUNT, samples, "samples", "N", "samples for each prompt (default: 1)", .min = 1),
    SETTING(COUNT, sample_tokens, "sample-tokens", "N", "the most tokens in a sample (default: 50)"),
    SETTING(COUNT, sample_top_k, "sample-top-k", "N", "draw from the N likeliest tokens; 0 is all (default: 50)"),
    SETTING(REAL, sample_temperature, "sample-temperature", "X", "the samples' temperature; 0 is greedy (default: 1)"),

    OPTION_GROUP("Checkpoints"),
    SETTING(COUNT, ckpt_every, "ckpt-every", "N", "steps between checkpoints; there is always one at the end"),
    SETTING(DURATION, ckpt_time, "ckpt-time", "TIME", "the longest time between checkpoints (default: 30m)",
            .min = 1e-3),
    SETTING(TEXT, ckpt_at, "ckpt-at", "STEP,...", "also save after these steps"),
    SETTING(TEXT, ckpt_schedule, "ckpt-schedule", "EVERY:UNTIL,...",
            "also save at intervals that change, such as 10:100,50:2000"),
    SETTING(FLAG, ckpt_initial, "ckpt-initial", NULL, "save the weights before step 0 as initial.bin"),
    SETTING(COUNT, keep, "keep", "K", "keep only the newest K and the best (default: 0, all)"),
    SETTING(FLAG, keep_weights, "keep-weights", NULL, "keep the weights of the checkpoints that --keep removes"),

    OPTION_GROUP("Pausing and resuming"),
    UNSAVED(TEXT, resume_from, "resume-from", "STEP|FILE", "go back to this checkpoint; later ones are set aside"),
    UNSAVED(COUNT, skip_data, "skip-data", "N", "with --resume-from: pass over the next N steps' rows",
            .max = MAX_STEPS),
    DEFINING(TEXT, branch_from, "branch-from", "CHECKPOINT",
             "go on from another run's weights, optimizer, options and place in the data"),
    UNSAVED(FLAG, override, "override", NULL, "resume although the data or the options have changed"),
    UNSAVED(COUNT, stop_after, "stop-after", "N", "save and pause after N more steps, with status 0", .min = 1),
    UNSAVED(DURATION, max_time, "max-time", "TIME", "save and pause within TIME (90s, 30m, 12h), with status 75",
            .min = 1e-3),

    OPTION_GROUP("Many GPUs"),
    OPTIONS_RANKS(TrainOptions),
    SETTING(COUNT, zero, "zero", "STAGE", "shard the optimizer (1), gradients (2) and weights (3) (default: 0)",
            .max = LAST_ZERO_STAGE),
    SETTING(FLAG, bf16_gradients, "bf16-gradients", NULL, "round gradients to bf16 for their way between ranks"),

    OPTION_GROUP("General"),
    OPTIONS_DEVICE_WITH(TrainOptions, TRAINING_PRECISION_CHOICES),
    SETTING(FLAG, device.any_order, "no-deterministic", NULL, "on a GPU, allow faster sums that have no fixed order"),
    SETTING(FLAG, tune, "tune", NULL, "time the GPU's GEMM algorithms, and keep the fastest with the run"),
    UNSAVED(FLAG, device.no_graphs, "no-graphs", NULL, "launch each kernel by itself, not in a CUDA graph"),
    UNSAVED(FLAG, profile, "profile", NULL, "time each operation, and print a table at the end"),
    UNSAVED(FLAG, dry_run, "dry-run", NULL, "print the plan and write nothing"),
    UNSAVED(FLAG, json, "json", NULL, "print the metrics, or the plan of a dry run, as JSON"),
    OPTION_QUIET(TrainOptions),
    {0},
};

const TrainOptions TRAIN_DEFAULTS = {
    .model.norm_epsilon = GPT2_NORM_EPSILON,
    .beta1 = 0.9,
    .beta2 = 0.95,
    .epsilon = 1e-8,
    .clip = 1,
    .lr_scales = {[GROUP_VECTORS] = 1, [GROUP_EMBEDDING] = 1, [GROUP_HEAD] = 1, [GROUP_MATRICES] = 1},
    .momentum = 0.95,
    .normuon_beta = 0.9,
    .lm_ratio = 1,
    .schedule.decay_from = DECAY_FROM_UNSET,
    .max_skips = 5,
    .eval_every = 1000,
    .sample_every = 1000,
    .samples = 1,
    .sample_tokens = 50,
    .sample_top_k = 50,
    .sample_temperature = 1,
    .ckpt_time = 30 * 60,
};

Json *train_options_json(const TrainOptions *options) {
    Json *json = json_object_new_object();
    options_put(TRAIN_OPTIONS, options, OPTION_NOT_SAVED, json);
    return json;
}

/* A list such as "--lr was 0.01 and is now 0.5, --seed was 0 and is now 1". */
typedef struct {
    const char *theirs_verb, *ours_verb;
    Error list;
} Differences;

static const char *value_text(Json *value) { return value ? json_line(value) : "unset"; }

static void compare(Differences *found, const Option *option, Json *theirs, const TrainOptions *options) {
    Json *ours = option_json(option, options);
    if (strcmp(value_text(theirs), value_text(ours)) != 0) {
        error_append(&found->list, "%s--%s %s %s and %s %s", *found->list.message ? ", " : "", option->name,
                     found->theirs_verb, value_text(theirs), found->ours_verb, value_text(ours));
    }
    json_free(ours);
}

static bool check_none(const Differences *found, Error *err) {
    if (*found->list.message) return fail(err, "%s", found->list.message);
    return true;
}

/* If the option is newer than the run, the run had its default. */
static void compare_with_saved(Differences *found, const Option *option, const Json *saved,
                               const TrainOptions *options) {
    Json *usual = option_json(option, &TRAIN_DEFAULTS);
    Json *before;
    if (!json_object_object_get_ex(saved, option->name, &before)) before = usual;
    compare(found, option, before, options);
    json_free(usual);
}

bool train_options_agree_in(const TrainOptions *options, const Json *saved, const char *const *names, Error *err) {
    Differences found = {.theirs_verb = "was", .ours_verb = "is now"};
    for (; *names; names++) compare_with_saved(&found, option_find(TRAIN_OPTIONS, *names, "--", err), saved, options);
    return check_none(&found, err);
}

bool train_options_agree(const TrainOptions *options, const Json *saved, int flag, Error *err) {
    Differences found = {.theirs_verb = "was", .ours_verb = "is now"};
    for (const Option *option = TRAIN_OPTIONS; option->name; option++) {
        if (option->flags & flag) compare_with_saved(&found, option, saved, options);
    }
    return check_none(&found, err);
}

/* Paths and devices may differ between machines. The data and the weights are compared by their contents elsewhere. */
static Json *options_for_all_ranks(const TrainOptions *options) {
    static const char *const LOCAL[] = {"shards", "ckpt",    "config", "init", "branch-from",
                                        "device", "threads", "quiet",  "json"};
    Json *json = json_object_new_object();
    options_put(TRAIN_OPTIONS, options, 0, json);
    for (int i = 0; i < COUNT_OF(LOCAL); i++) json_object_object_del(json, LOCAL[i]);
    return json;
}

static bool agree_with_rank_0(const TrainOptions *options, const Json *theirs, Error *err) {
    Differences found = {.theirs_verb = "on rank 0 is", .ours_verb = "here"};
    for (const Option *option = TRAIN_OPTIONS; option->name; option++) {
        Json *value;
        if (json_object_object_get_ex(theirs, option->name, &value)) compare(&found, option, value, options);
    }
    return check_none(&found, err);
}

bool train_options_compare(const TrainOptions *options, Ranks *ranks, Error *err) {
    Json *of_rank_0 = ranks->rank == 0 ? options_for_all_ranks(options) : NULL;
    bool ok = ranks_broadcast_json(ranks, &of_rank_0, err);
    if (ok) ok = ranks_agree(ranks, agree_with_rank_0(options, of_rank_0, err), err);
    json_free(of_rank_0);
    return ok;
}
