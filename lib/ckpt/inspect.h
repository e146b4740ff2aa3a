/* What ckpt-inspect reports about a model. */
#pragma once

#include "ckpt/model_file.h"

/* Reads every weight, and returns the object that ckpt-inspect(1) describes; `tensors` adds their statistics. */
Json *inspect_model(ModelFile *file, bool tensors, Error *err);

/* Prints that object for people. */
void inspect_print(const Json *report);
