/* A folder for one test's files. */
#pragma once

#include "base/file.h"
#include "tests/check.h"

/* A test that runs inside a new, empty folder, which is removed afterwards. */
#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_enter, scratch_leave)
int scratch_enter(void **state);
int scratch_leave(void **state);

/* Creates the file's folders too. */
void write_text(const char *path, const char *text);
void write_bytes(const char *path, const void *data, size_t size);
Buffer read_bytes(const char *path);
