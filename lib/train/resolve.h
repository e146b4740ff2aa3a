/* From what the user said to a value for every option. Later wins: the preset, the config files, the command line. */
#pragma once

#include "base/settings.h"
#include "model/config.h"
#include "train/options.h"
#include "train/presets.h"

typedef struct {
    Settings presets[PRESET_DEPTH], files[TEXT_LIST_MAX];
    int file_count;
    Schedule preset_schedule;
    const Settings *command_line;

    /* What the data asks for, if its rows are packed: their length, and whether they come in pairs of both kinds. */
    int64_t row_length;
    bool row_pairs;
} OptionSources;

/* Reads the config files, and gives the options without any preset: enough to find the data, the folder and the device.
   Text in the options points into `sources`, which is to be freed either way. */
bool sources_read(OptionSources *sources, const Settings *command_line, TrainOptions *options, Error *err);

/* Whether a config file or the command line sets an option. */
bool sources_set(const OptionSources *sources, const char *name);

/* Sets every option but micro_batch and the schedule, and checks them against each other. `preset` is used unless the
   user names one. `init` is the shape of the model that the run starts from, or NULL. */
bool sources_resolve(OptionSources *sources, const char *preset, const ModelConfig *init, TrainOptions *options,
                     Error *err);

/* Then the schedule. `rows` make one pass over the data; 0 in a dry run without any. */
bool sources_fit_schedule(const OptionSources *sources, int64_t rows, TrainOptions *options, Error *err);

void sources_free(OptionSources *sources);
