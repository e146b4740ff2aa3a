/* From what the user said to a value for every option. Later wins: the preset, the config files, the command line. */
#pragma once

#include "base/settings.h"
#include "model/config.h"
#include "train/options.h"

typedef struct {
    Settings preset, files[TEXT_LIST_MAX];
    int file_count;
    const Settings *command_line;
} OptionSources;

/* Reads the config files, and gives the options without any preset: enough to find the data, the folder and the device.
   Text in the options points into `sources`, which is to be freed either way. */
bool sources_read(OptionSources *sources, const Settings *command_line, TrainOptions *options, Error *err);

/* Whether a config file or the command line sets an option. */
bool sources_set(const OptionSources *sources, const char *name);

/* What the preset's values are fitted to. */
typedef struct {
    const char *preset;      /* used unless the user names one */
    const ModelConfig *init; /* the shape of the model that the run starts from, or NULL */
    int64_t train_tokens;    /* 0 for a dry run without data */
} Circumstances;

/* Sets every option but micro_batch, and checks them against each other. */
bool sources_resolve(OptionSources *sources, const Circumstances *given, TrainOptions *options, Error *err);
void sources_free(OptionSources *sources);
