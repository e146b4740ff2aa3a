/* Everything that train can be told, by a preset, a config file or the command line. */
#pragma once

#include "model/device.h"
#include "train/schedule.h"

typedef struct {
    TextList shards, config_files;
    const char *ckpt, *preset, *init;
    int64_t layers, heads, width, context, seq_len;
    Schedule schedule;
    double epochs;
    int64_t batch_tokens, micro_batch, seed;
    double beta1, beta2, epsilon, weight_decay, clip;
    bool no_shuffle;
    int64_t ckpt_every, log_every, val_every, val_tokens, stop_after;
    double max_time;
    DeviceOptions device;
    bool dry_run, json, quiet;
} TrainOptions;

extern const Option TRAIN_OPTIONS[];

/* What holds where even the preset is silent. */
extern const TrainOptions TRAIN_DEFAULTS;

/* The options that are saved with a run, by name. */
Json *train_options_json(const TrainOptions *options);

/* Fails, listing the differences, unless the options that define a run agree with those that were saved. */
bool train_options_agree(const TrainOptions *options, const Json *saved, Error *err);
