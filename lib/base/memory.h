/* Host memory that reports its own failure. */
#pragma once

#include "base/error.h"

#include <stddef.h>

/* `count` zeroed elements, to be released with free(). */
void *memory_new(size_t count, size_t size, Error *err);

/* Zeroed memory on huge pages, where the system gives them. */
void *pages_new(size_t bytes, Error *err);
void pages_free(void *pages, size_t bytes);

/* Bytes that grow. Starts as {0}; once it holds memory, a NUL follows the last byte added by buffer_append. */
typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

/* Makes room for `extra` bytes past `size`, and one more. */
bool buffer_reserve(Buffer *buffer, size_t extra, Error *err);
bool buffer_append(Buffer *buffer, const void *data, size_t size, Error *err);
bool buffer_printf(Buffer *buffer, Error *err, const char *format, ...) PRINTF_LIKE(3);
void buffer_drop_front(Buffer *buffer, size_t size);
void buffer_free(Buffer *buffer);
