/* Replacing the shards in a folder, all or nothing. New files are made in a hidden folder inside it and moved up at
   the end, so a failure leaves the folder as it was. */
#pragma once

#include "base/file.h"

typedef struct {
    Path folder, work; /* `work` is where to write */
    File lock;
    bool made_folder, made_marker;
} Staging;

/* Refuses a folder with finished shards unless `replace`. Close it either way. */
bool staging_open(Staging *staging, const char *folder, bool replace, Error *err);
bool staging_commit(Staging *staging, Error *err);

/* Removes whatever was not committed. */
void staging_close(Staging *staging);
