/* The files in a tar or zip archive, in their stored order. */
#pragma once

#include "base/source.h"

typedef struct Members Members;

enum { ARCHIVE_MAGIC_BYTES = 512 };
bool is_archive(Span start);

/* `source` stays the caller's, and must outlive them. */
Members *members_open(Source *source, Error *err);

/* Sets `member` to the next regular file, or to NULL after the last. Close it before the next call. `name` is its name
   in the archive, and lasts as long. */
bool members_next(Members *members, Source **member, const char **name, Error *err);

void members_close(Members *members);
