/* metrics.jsonl: one object per line, in the order of the steps. lmpipe-metrics(5) has the keys. */
#pragma once

#include "ckpt/run_folder.h"

/* Opens it for appending. Lines from `first_step` on, which a crash left beyond the checkpoint, are dropped. */
bool metrics_open(File *file, const char *folder, int64_t first_step, Error *err);

/* A new object that holds `step`. */
Json *metrics_line(int64_t step);

/* Appends the line, prints it too if `echo`, and releases it. */
bool metrics_write(File *file, Json *line, bool echo, Error *err);
