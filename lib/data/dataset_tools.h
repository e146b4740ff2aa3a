/* What shard does with data that exists: --info, --verify and --cat. */
#pragma once

#include "data/dataset.h"

/* Prints what shard(1) describes. */
void dataset_describe(const Dataset *data, bool as_json);

/* Reads every token of both splits. */
bool dataset_verify(const Dataset *data, Error *err);

/* Writes the training split as a token stream. Each end-of-text starts a document, and so does each folder. */
bool dataset_cat(const Dataset *data, File *out, Error *err);
