/* How two models differ. */
#pragma once

#include "ckpt/model_file.h"

/* Returns the object that ckpt-inspect(1) describes. */
Json *diff_models(ModelFile *first, ModelFile *second, Error *err);

/* Prints that object for people. */
void diff_print(const Json *report);
