/* Files compiled into the tools by embed.sh, so that none has to be found at run time. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name; /* without folder or extension; NULL ends a table */
    const char *text; /* NUL-terminated */
    size_t size;
} EmbeddedFile;
