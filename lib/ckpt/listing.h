/* A run folder's checkpoints, one to a line. */
#pragma once

#include "base/error.h"

/* Reads every checkpoint whole, and prints what ckpt-inspect(1) describes. A damaged one is listed as that. */
bool run_listing_print(const char *folder, bool json, Error *err);
