/* Ids as files hold them: 2 or 4 bytes each, at any alignment. */
#pragma once

#include "base/error.h"
#include "text/vocab.h"

void ids_pack(void *to, const int32_t *ids, int64_t count, const Vocab *vocab);

/* Refuses an id outside the vocabulary; the caller adds where it was. */
bool ids_unpack(int32_t *ids, const void *from, int64_t count, const Vocab *vocab, Error *err);
