#include "train/no_effect.h"

#include "base/arith.h"
#include "base/lines.h"
#include "ckpt/run_folder.h"
#include "train/save_schedule.h"

#include <string.h>

#define SAMPLING_OPTIONS "samples sample-tokens sample-top-k sample-temperature"
#define WEIGHT_DECAY_OPTIONS "weight-decay-schedule decay-all decay-matrices-only cautious-decay"
#define ROPE_BLEND_OPTIONS "rope-original-context rope-beta-slow rope-beta-fast rope-attention-factor"

/* One source of options, and the run that it has been applied to. */
typedef struct {
    const Run *run;
    const TrainOptions *options;
    const Settings *source; /* Everything that the source says. */
    const Settings *asked;  /* The part of that which may be warned of. */
} Check;

/* An option must be named by only one group of rules below, or it could be warned of twice. */
#define WARN(check, rules) settings_warn_of_no_effect((check)->asked, rules, COUNT_OF(rules))

static bool uses_seed(const TrainOptions *options) {
    for (DropPlace place = 0; place < DROP_PLACES; place++) {
        if (options->dropout_rates[place] != 0) return true;
    }
    const bool samples = options->prompts.count && options->sample_every;
    return !options->init || !options->no_shuffle || samples;
}

static void check_model(const Check *check) {
    const TrainOptions *options = check->options;
    const NoEffect rules[] = {
        {.options = "init-scheme init-mlp-by-depth init-zero",
         .when = options->init != NULL,
         .reason = "with --init, which gives the weights"},
        {.options = "init-scheme init-mlp-by-depth init-zero",
         .when = options->branch_from != NULL,
         .reason = "with --branch-from, which gives the weights"},
        {.options = "init-mlp-by-depth", .when = options->init_rules.zero, .reason = "with --init-zero"},
        {.options = "init-mlp-by-depth scale-by-layer", .when = options->model.layers == 1, .reason = "with one layer"},
        {.options = "seed", .when = !uses_seed(options), .reason = "with --init and --no-shuffle, and no dropout"},
    };
    WARN(check, rules);
}

static void check_attention(const Check *check) {
    const ModelConfig *model = &check->options->model;
    const RopeScaling scaling = model->rope.scaling;
    const NoEffect rules[] = {
        {.options = "rope-base rope-scaling rope-factor " ROPE_BLEND_OPTIONS,
         .when = model->positions != POSITIONS_ROPE,
         .reason = "without --positions rope"},
        {.options = "rope-factor " ROPE_BLEND_OPTIONS,
         .when = scaling == ROPE_UNSCALED,
         .reason = "without --rope-scaling"},
        {.options = ROPE_BLEND_OPTIONS, .when = scaling == ROPE_LINEAR, .reason = "with --rope-scaling linear"},
        {.options = "rope-attention-factor", .when = scaling == ROPE_LLAMA3, .reason = "with --rope-scaling llama3"},
        {.options = "rope-attention-factor",
         .when = model->qk_norm && !model->qk_norm_gain,
         .reason = "with --qk-norm, which undoes it"},
        {.options = "window",
         .when = model->windows.count > 0 && model_shortest_reach(model) == model->context,
         .reason = "when no window is shorter than the context"},
    };
    WARN(check, rules);
}

/* A dry run may have no data, and then nothing can be said of it. */
static void check_batches(const Check *check) {
    const Run *run = check->run;
    const bool has_data = check->options->shards.count > 0;
    const Mix validation = dataset_mix(&run->data, SPLIT_VAL);
    const bool has_both_kinds = run->sources.row_pairs || mix_has_both(&validation);
    const int64_t own_rows = ceil_div(run->trainer.order.rows_per_step, run->ranks.world_size);
    const Path beyond_step = path_of("beyond the %s that a rank has in a step", label_counted(own_rows, "row").text);
    bool has_only_chats = has_data;
    for (int i = 0; i < run->data.count; i++) {
        if (!dataset_source_has_conversations(&run->data.sources[i])) has_only_chats = false;
    }
    const NoEffect rules[] = {
        {.options = "pad-documents align-documents", .when = run->sources.row_length > 0, .reason = "on packed rows"},
        {.options = "pad-documents align-documents mask-documents",
         .when = has_only_chats,
         .reason = "on conversations, which are always packed and masked"},
        {.options = "align-documents mask-documents",
         .when = check->options->pad_documents && run->sources.row_length == 0,
         .reason = "with --pad-documents, whose rows are one document each"},
        {.options = "lm-ratio",
         .when = has_data && !has_both_kinds,
         .reason = "unless the data has both kinds of packed rows, ICL and LM"},
        {.options = "micro-batch", .when = run->sources.asked_micro_batch > own_rows, .reason = beyond_step.text},
    };
    WARN(check, rules);
}

static void check_optimizer(const Check *check) {
    const TrainOptions *options = check->options;
    const Schedule *schedule = &options->schedule;
    const bool is_constant = schedule->shape == DECAY_CONSTANT;
    const bool has_both_starts = settings_has(check->source, "decay-from") && settings_has(check->source, "decay-last");
    const NoEffect rules[] = {
        {.options = "lr-scale-embedding lr-scale-head lr-scale-matrices min-lr warmup schedule decay-from decay-last "
                    "weight-decay " WEIGHT_DECAY_OPTIONS,
         .when = schedule->lr == 0,
         .reason = "with --lr 0"},
        {.options = "min-lr decay-from decay-last", .when = is_constant, .reason = "with --schedule constant"},
        {.options = "decay-last", .when = has_both_starts, .reason = "beside --decay-from"},
        {.options = "min-lr schedule",
         .when = !is_constant && schedule->decay_from >= schedule->steps - 1,
         .reason = "when the run ends before the decay starts"},
        {.options = "schedule decay-from decay-last",
         .when = !is_constant && schedule->min_lr == schedule->lr,
         .reason = "when --min-lr equals --lr"},
        {.options = "lr-scale-head", .when = !options->model.untied_head, .reason = "without --untied-head"},
        {.options = WEIGHT_DECAY_OPTIONS, .when = options->weight_decay == 0, .reason = "when --weight-decay is 0"},
        {.options = "weight-decay-schedule",
         .when = options->weight_decay_shape == WEIGHT_DECAY_WITH_LR && is_constant && schedule->warmup <= 1,
         .reason = "when the rate that it follows is constant"},
        {.options = "momentum momentum-warmup polar-express normuon normuon-beta",
         .when = options->optimizer != OPTIMIZER_MUON,
         .reason = "without --optimizer muon"},
        {.options = "normuon-beta", .when = !options->normuon, .reason = "without --normuon"},
        {.options = "skip-loss-spikes skip-norm-spikes",
         .when = schedule->steps <= SETTLING_STEPS,
         .reason = "in a run that is too short to know its usual values"},
    };
    WARN(check, rules);
}

/* An interval of 0 asks for nothing to happen, and always gets that. */
static void check_watching(const Check *check) {
    const TrainOptions *options = check->options;
    const bool lacks_split = options->shards.count && dataset_tokens(&check->run->data, SPLIT_VAL) < 2;
    const bool lacks_tasks = options->evals.count == 0;
    const bool lacks_prompts = options->prompts.count == 0;
    const NoEffect rules[] = {
        {.options = "val-tokens", .when = options->val_every == 0, .reason = "with --val-every 0"},
        {.options = "val-every val-tokens",
         .when = options->val_every && lacks_split,
         .reason = "on data without a validation split"},

        {.options = "eval eval-limit eval-stride", .when = options->eval_every == 0, .reason = "with --eval-every 0"},
        {.options = "eval-every eval-limit eval-stride",
         .when = options->eval_every && lacks_tasks,
         .reason = "without --eval"},
        {.options = "eval-stride",
         .when = options->eval_stride && !run_tasks_use_stride(check->run),
         .reason = "unless a task scores a text in windows, as loss and wikitext do"},
        {.options = "eval-stride",
         .when = options->eval_stride > options->model.context,
         .reason = "beyond the model's context"},

        {.options = "prompt " SAMPLING_OPTIONS, .when = options->sample_every == 0, .reason = "with --sample-every 0"},
        {.options = "sample-every " SAMPLING_OPTIONS,
         .when = options->sample_every && lacks_prompts,
         .reason = "without --prompt"},
        {.options = "sample-top-k", .when = options->sample_temperature == 0, .reason = "with --sample-temperature 0"},
        {.options = "sample-temperature",
         .when = options->sample_temperature != 0 && options->sample_top_k == 1,
         .reason = "with --sample-top-k 1"},
    };
    WARN(check, rules);
}

static bool resumes_without_initial(const Run *run) {
    if (!run->resumed) return false;
    if (run->options.branch_from) return true;
    return !json_object_get_boolean(json_get(run->resumed->training, "ckpt-initial", json_type_boolean));
}

static bool is_new_run(const Run *run) {
    const char *folder = run->options.ckpt;
    const bool has_checkpoint = run->resumed && !run->leaves_parent;
    return !has_checkpoint && !(folder && path_exists(path_join(folder, METRICS_NAME).text));
}

static void check_checkpoints(const Check *check) {
    const TrainOptions *options = check->options;
    const int64_t last_step = options->schedule.steps - 1;
    const Path past_end = path_of("past the last step, %lld", (long long)last_step);
    const NoEffect rules[] = {
        {.options = "ckpt-at", .when = save_schedule_last_listed(options) > last_step, .reason = past_end.text},
        {.options = "ckpt-initial", .when = resumes_without_initial(check->run), .reason = "once a run has begun"},
        {.options = "keep-weights", .when = options->keep == 0, .reason = "without --keep"},
        {.options = "override", .when = is_new_run(check->run), .reason = "on a new run"},
    };
    WARN(check, rules);
}

static bool has_launcher(void) {
    Launch launch;
    Error ignored; /* The environment of a launcher is what --alone is for, even if it makes no sense. */
    return !launch_detect(&launch, &ignored) || launch.kind != LAUNCHED_ALONE;
}

static void check_machine(const Check *check) {
    const Ranks *ranks = &check->run->ranks;
    const bool is_single = ranks->world_size == 1;
    const NoEffect rules[] = {
        {.options = "stop-after max-time rank-timeout no-graphs profile",
         .when = check->options->dry_run,
         .reason = "in a dry run"},
        {.options = "zero", .when = is_single && check->options->zero > 0, .reason = "with one rank"},
        {.options = "bf16-gradients", .when = is_single && check->options->bf16_gradients, .reason = "with one rank"},
        {.options = "rank-timeout", .when = is_single, .reason = "with one rank"},
        {.options = "alone", .when = !has_launcher(), .reason = "without mpirun, srun or torchrun"},
        {.options = "gpus", .when = is_single && ranks->kind == DEVICE_CPU, .reason = "on the CPU"},
        {.options = "tune no-graphs no-deterministic", .when = ranks->kind == DEVICE_CPU, .reason = "on the CPU"},
        {.options = "no-deterministic",
         .when = !text_ends_with(ranks->device->description, "with cuDNN"),
         .reason = "without cuDNN"},
        {.options = "no-deterministic",
         .when = check->options->mask_documents || check->run->sources.conversations.count > 0 ||
                 check->options->dropout_rates[DROP_ATTENTION] > 0,
         .reason = "with masked documents or dropout in attention, which cuDNN is not given"},
        {.options = "threads", .when = ranks->kind == DEVICE_CUDA, .reason = "on a GPU"},
    };
    WARN(check, rules);
}

static void check_all(const Run *run, const Settings *source, const Settings *asked) {
    const Check check = {.run = run, .options = &run->options, .source = source, .asked = asked};
    check_model(&check);
    check_attention(&check);
    check_batches(&check);
    check_optimizer(&check);
    check_watching(&check);
    check_checkpoints(&check);
    check_machine(&check);
}

/* Whether a later line, a later file or the command line sets the same option. */
static bool is_overridden(const OptionSources *sources, int file, int index) {
    const Settings *own = &sources->files[file];
    const Option *option = own->items[index].option;
    for (int later = index + 1; later < own->count; later++) {
        if (own->items[later].option == option) return true;
    }
    for (int later = file + 1; later < sources->file_count; later++) {
        if (settings_has(&sources->files[later], option->name)) return true;
    }
    return settings_has(sources->command_line, option->name);
}

/* A run folder's resolved.conf lists every option, whether it acts or not. So a line of a file is warned of only if it
   makes a difference to its option's value. */
static void check_file(const Run *run, int file) {
    const Settings *source = &run->sources.files[file];
    const TrainOptions unasked = sources_unasked(&run->sources, &run->options);
    settings_warn_of_repeats(source);
    for (int i = 0; i < source->count; i++) {
        Setting *line = &source->items[i];
        if (is_overridden(&run->sources, file, i) || option_is_same(line->option, &run->options, &unasked)) continue;
        check_all(run, source, &(Settings){.source = source->source, .items = line, .count = 1});
    }
}

void run_warn_of_no_effect(const Run *run) {
    for (int file = 0; file < run->sources.file_count; file++) check_file(run, file);
    check_all(run, run->sources.command_line, run->sources.command_line);
    if (run->data.count == 1 && run->data.sources[0].weight != 1)
        warning("the weight in --shards %s has no effect without a second source", run->options.shards.items[0]);
}

void warn_of_options_beside_list(const Settings *command_line) {
    settings_warn_of_repeats(command_line);
    for (const Option *option = TRAIN_OPTIONS; option->name; option++) {
        const NoEffect rule = {
            .options = option->name, .when = strcmp(option->name, "preset") != 0, .reason = "with --preset list"};
        settings_warn_of_no_effect(command_line, &rule, 1);
    }
}
