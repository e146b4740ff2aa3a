/* A checkpoint that several processes write, each its own values, on a file system that they share.

   One process creates the draft, a temporary file of the full size. All open it, write their values and flush them.
   Once all have, any may read a tensor back for its checksum. The first process then publishes the file with those.
   Values that nobody writes are zeros. They are F32, and are numbered through all the tensors of all the arrays. */
#pragma once

#include "ckpt/checkpoint.h"

/* What the creator sends to the others. */
typedef struct {
    Path folder;     /* It is absolute. */
    Path temporary;  /* The file's name in that folder. */
    Path name;       /* What messages call the checkpoint. */
    FileStamp stamp; /* It tells the file from one that another host's own disk has at that path. */
    int64_t data_start;
} DraftAddress;

/* The checkpoint's values are not looked at. After this succeeds, end `atomic` with draft_publish, or with
   atomic_file_end to remove it. */
bool draft_create(AtomicFile *atomic, const Checkpoint *checkpoint, const char *path, DraftAddress *address,
                  Error *err);
bool draft_publish(AtomicFile *atomic, const Checkpoint *checkpoint, const uint64_t *checksums, Error *err);

typedef struct {
    DraftAddress address;
    File folder; /* It is held, so that the draft is found again if the folder moves. */
    File file;
} Draft;

/* No process may write until all have opened it. Call draft_close whether or not this succeeds. */
bool draft_open(Draft *draft, const DraftAddress *address, Error *err);
void draft_close(Draft *draft);

/* Writes the values from number `first` on. Those that are not finite are refused. */
bool draft_write(Draft *draft, int64_t first, const float *values, int64_t count, Error *err);

/* Syncs and closes the file, and opens it again for reading. NFS shows one host what another has written only if the
   writer closed the file before the reader opened it. */
bool draft_flush(Draft *draft, Error *err);
bool draft_reopen(Draft *draft, Error *err);
bool draft_read_sums(Draft *draft, int64_t first, int64_t count, TensorSums *sums, Error *err);
