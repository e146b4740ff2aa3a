/* --depth: nanochat's rules for the width, length, batch and rates that suit a number of layers. They scale from the
   preset's own size, and leave alone whatever the user has set. train(1) has them as a table. */
#pragma once

#include "train/resolve.h"

/* It has nanochat's reference size: 12 layers of width 768, and batches of 2^19 tokens. */
#define DEPTH_PRESET "fast"

/* Sets the layers, the width and the heads. */
bool depth_set_shape(const OptionSources *sources, TrainOptions *options, Error *err);

/* Sets the length, the batch, the rates and the decays, once the shape and the rows' length are complete. */
bool depth_set_training(const OptionSources *sources, TrainOptions *options, Error *err);
