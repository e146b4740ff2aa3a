/* What ckpt-inspect reports about a model. */
#pragma once

#include "ckpt/model_file.h"

/* A new object of the options that shape the model, and if `training`, of those that it was trained with. */
Json *inspect_config(const ModelFile *file, bool training);

/* Reads every weight, and returns the object that ckpt-inspect(1) describes; `tensors` adds their statistics. */
Json *inspect_model(ModelFile *file, bool tensors, Error *err);

/* Prints that object for people. */
void inspect_print(const Json *report);
