/* metrics.jsonl has one object on each line, in the order of the steps. lmpipe-metrics(5) has the keys. */
#pragma once

#include "ckpt/run_folder.h"

typedef struct {
    File file;
    Label name;       /* Within the folder. It is METRICS_NAME unless another file has taken that. */
    Buffer unwritten; /* Lines that the disk has refused so far. */
} Metrics;

/* Where a run takes up its metrics again. Later lines, which a crash left beyond the checkpoint, are dropped. */
typedef struct {
    int64_t first_step;
    bool watches_again; /* The validation, tasks and samples of the step before will be redone, so theirs go too. */
} MetricsStart;

/* Close it either way. */
bool metrics_open(Metrics *metrics, const char *folder, MetricsStart start, Error *err);
void metrics_close(Metrics *metrics);

/* Appends to `text` the lines of another run's file that precede the start. A file that is not there has none. */
bool metrics_load_before(const char *path, MetricsStart start, Buffer *text, Error *err);

/* A new object that holds `step`. */
Json *metrics_line(int64_t step);

/* The file only ever gains whole lines. Those that cannot be written are kept, and go out with the next that can. */
bool metrics_append(Metrics *metrics, Json *line, Error *err);
bool metrics_flush(Metrics *metrics, Error *err);

/* If the file is no longer in `folder`, this starts another there, and the next flush writes all the lines so far to
   it. A file that has taken its name is left alone, and the new one is metrics-N.jsonl. */
bool metrics_restore(Metrics *metrics, const char *folder, Error *err);
