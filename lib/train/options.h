/* Everything that train can be told, by a preset, a config file or the command line. */
#pragma once

#include "dist/ranks.h"
#include "model/model.h"
#include "train/schedule.h"

/* These keep step x tokens inside 64 bits. */
#define MAX_STEPS 2e9
#define MAX_BATCH_TOKENS 1e9

enum { MAX_DEPTH = 256 };

typedef enum { OPTIMIZER_ADAMW, OPTIMIZER_MUON } OptimizerKind;

/* The optimizer's parameter groups; optimizer.c has their table. */
typedef enum { GROUP_VECTORS, GROUP_EMBEDDING, GROUP_HEAD, GROUP_MATRICES, GROUP_COUNT } ParamGroup;

/* TRAIN_OPTIONS says what each field means. */
typedef struct {
    TextList shards, config_files;
    const char *ckpt, *preset, *init, *branch_from;

    int64_t depth;
    ModelConfig model; /* Its vocabulary is no option: that comes with the data. */
    InitRules init_rules;
    double dropout, dropout_rates[DROP_PLACES];

    Schedule schedule;
    double epochs, lm_ratio;
    int64_t tokens, batch_tokens, seq_len, micro_batch;
    bool no_shuffle, pad_documents, align_documents, mask_documents, recompute;

    double beta1, beta2, epsilon, weight_decay, clip, clip_value, loss_spike, norm_spike;
    OptimizerKind optimizer;
    WeightDecayShape weight_decay_shape;
    bool decay_all, decay_matrices_only, cautious_decay, polar_express, normuon;
    double lr_scales[GROUP_COUNT], momentum, normuon_beta, decay_last;
    int64_t momentum_warmup;
    int64_t max_skips;

    int64_t log_every, val_every, val_tokens, eval_every, eval_limit, eval_stride;
    int64_t sample_every, samples, sample_tokens, sample_top_k;
    double sample_temperature;
    TextList evals, prompts;

    int64_t ckpt_every, keep;
    const char *ckpt_at, *ckpt_schedule;
    double ckpt_time;
    bool ckpt_initial, keep_weights;

    const char *resume_from;
    int64_t skip_data, stop_after;
    double max_time;
    bool override;

    DeviceOptions device;
    RankOptions ranks;
    int64_t zero;
    bool bf16_gradients;
    bool tune, profile, dry_run, json, quiet;
} TrainOptions;

extern const Option TRAIN_OPTIONS[];

/* The values that hold where even the preset is silent. Any other is 0. */
extern const TrainOptions TRAIN_DEFAULTS;

/* The options that are saved with a run, by name. */
Json *train_options_json(const TrainOptions *options);

/* Fails, listing the differences, unless the options that have `flag` agree with those that were saved. */
bool train_options_agree(const TrainOptions *options, const Json *saved, int flag, Error *err);

/* The same for the options in `names`, which ends with NULL. */
bool train_options_agree_in(const TrainOptions *options, const Json *saved, const char *const *names, Error *err);

/* Fails on every rank unless they have the same options, apart from those that concern one machine. */
bool train_options_compare(const TrainOptions *options, Ranks *ranks, Error *err);
