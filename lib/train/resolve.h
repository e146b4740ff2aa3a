/* From what the user said to a value for every option. Later wins: the preset, what a branch
   inherits, the config files, the command line. */
#pragma once

#include "base/settings.h"
#include "data/conversations.h"
#include "model/config.h"
#include "train/options.h"
#include "train/presets.h"

typedef struct {
    Preset preset;
    Settings inherited; /* A branch's options as its parent had them. It is empty for any other run. */
    Settings files[TEXT_LIST_MAX];
    int file_count;
    const Settings *command_line;

    TrainOptions preset_options; /* What the preset and the parent alone give. */
    int64_t asked_micro_batch;   /* The plan may later lower the option itself. */

    int64_t vocab_size; /* That of the data's tokenizer. */

    /* What the data asks for, if its rows are packed: their length, and whether they come in pairs of both kinds. */
    int64_t row_length;
    bool row_pairs;
    ConversationTotals conversations; /* Those for training, but the longest is of either split. */
} OptionSources;

/* Reads the config files, and gives the options without any preset: enough to find the data, the folder and the device.
   Text in the options points into `sources`, which is to be freed either way. */
bool sources_read(OptionSources *sources, const Settings *command_line, TrainOptions *options, Error *err);

/* Puts a checkpoint's `saved` options under the user's, and gives the options again as sources_read does. If the user
   names another preset than the checkpoint's, that takes the place of all but the data. */
bool sources_inherit(OptionSources *sources, const Json *saved, TrainOptions *options, Error *err);

/* Whether a branch has its recipe from its parent. The rules that fit a preset to the run then have nothing to do. */
bool sources_follow_parent(const OptionSources *sources);

/* Whether a config file or the command line sets an option. */
bool sources_set(const OptionSources *sources, const char *name);

/* Sets every option but micro_batch and the schedule, and checks them against each other. `preset` is used unless the
   user names one. `init` is the shape of the model that the run starts from, or NULL. */
bool sources_resolve(OptionSources *sources, const char *preset, const ModelConfig *init, TrainOptions *options,
                     Error *err);

/* Then sets the schedule. `rows` is the number in one epoch, which is 0 in a dry run without data. */
bool sources_fit_schedule(const OptionSources *sources, int64_t rows, TrainOptions *options, Error *err);

/* The value that each option would have in this run if the user had left just that one to the preset. */
TrainOptions sources_unasked(const OptionSources *sources, const TrainOptions *options);

void sources_free(OptionSources *sources);
