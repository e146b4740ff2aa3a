/* Shuffling more documents than memory holds, with only sequential reads and writes.

   Each document gets a random key from the seed and its number, and they leave in the order of their keys. So the order
   does not depend on `memory`. */
#pragma once

#include "data/stream.h"

typedef struct Shuffler Shuffler;

/* The documents wait in nameless files in `folder`. About `memory` bytes of them are held at once, and as much again
   for their index if they are short. `folder` and `vocab` must outlive it. */
Shuffler *shuffler_new(const char *folder, const Vocab *vocab, uint64_t seed, int64_t memory, Error *err);
bool shuffler_put(Shuffler *shuffler, const Record *record, Error *err);

/* Hands on all that was put. Once only. */
bool shuffler_drain(Shuffler *shuffler, RecordSink *sink, void *context, Error *err);

void shuffler_free(Shuffler *shuffler);
