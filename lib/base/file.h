/* Files whose errors name them, and files that appear whole or not at all. */
#pragma once

#include "base/memory.h"

#include <dirent.h>
#include <limits.h>
#include <stdint.h>

/* A path by value. It has room for more than the kernel accepts, so one that was cut to fit is refused rather than
   mistaken for another. */
typedef struct {
    char text[PATH_MAX + 8];
} Path;

Path path_of(const char *format, ...) PRINTF_LIKE(1);
Path path_join(const char *folder, const char *name);

/* Resolves `relative` from the folder of the running program. */
Path path_beside_program(const char *relative);

/* Quotes text as one word of a command that may be pasted into a shell. */
Path path_for_shell(const char *text);

/* The path of a script of pipelines/ in this build or installation, quoted for a shell. */
Path path_of_script(const char *name);

bool path_exists(const char *path);
bool path_is_folder(const char *path);

/* Whether an input, where "-" is standard input, can be read only once. */
bool path_is_pipe(const char *path);

typedef struct {
    int fd; /* -1 when closed */
    Path name;
} File;

#define FILE_CLOSED ((File){.fd = -1})

/* `flags` as for open(2); new files follow the umask. A failed open leaves the File closed. */
bool file_open(File *file, const char *path, int flags, Error *err);

/* Fails with the cause in errno, and says so if the path is a dangling link or a download that has not ended. */
bool fail_to_open(const char *path, Error *err);

/* Opens a user's input, where "-" is standard input. */
bool file_open_input(File *file, const char *path, Error *err);
File file_standard_output(void);

/* Gives TMPDIR, or /tmp if that is not set. */
const char *folder_for_temporaries(void);

/* A new file in `folder` that has no name, and so goes when it is closed or the process dies. */
bool file_open_temporary(File *file, const char *folder, Error *err);

/* Gives what has arrived, once something has. Returns the bytes read, 0 at the end, or -1. */
int64_t file_read_some(File *file, void *data, size_t size, Error *err);

/* Fills `data`, unless the input ends first. Returns the bytes read, or -1. */
int64_t file_read(File *file, void *data, size_t size, Error *err);

/* Reads exactly `size` bytes; a file that is too short is ERROR_DAMAGE. Threads may do so at once. */
bool file_read_at(File *file, void *data, size_t size, int64_t offset, Error *err);
bool file_write(File *file, const void *data, size_t size, Error *err);
bool file_write_at(File *file, const void *data, size_t size, int64_t offset, Error *err);

/* Writes a buffer's bytes, and empties it. */
bool file_drain(File *file, Buffer *unwritten, Error *err);

bool file_seek(File *file, int64_t offset, Error *err);
bool file_truncate(File *file, int64_t size, Error *err);
bool file_sync(File *file, Error *err);
int64_t file_size(File *file, Error *err); /* -1 on failure */
void file_close(File *file);

/* Appends a whole file to `out`, NUL-terminated. One longer than `limit` bytes is refused. */
bool file_load(const char *path, size_t limit, Buffer *out, Error *err);

/* Written as PATH.partial, then synced and renamed. After begin succeeds, call atomic_file_end exactly once: with
   `ok` it publishes the file, and otherwise removes it and returns false, leaving `err` as it is. */
typedef struct {
    File file;
    Path partial;
} AtomicFile;

bool atomic_file_begin(AtomicFile *atomic, const char *path, Error *err);
bool atomic_file_end(AtomicFile *atomic, bool ok, Error *err);
bool file_save(const char *path, const void *data, size_t size, Error *err);

/* Creates a folder and its parents as needed. */
bool folder_create(const char *path, Error *err);
bool folder_sync(const char *path, Error *err);

/* Holds the folder for this process until `lock` is closed or the process dies. */
bool folder_lock(File *lock, const char *path, Error *err);

/* Calls `visit` with each name but "." and "..", in no set order, until it fails. */
typedef bool FolderVisit(void *context, const char *folder, const char *name, Error *err);
bool folder_each(const char *path, FolderVisit *visit, void *context, Error *err);

/* A folder's names, but for those that start with a dot, in an order that no locale changes: 2 comes before 10. */
typedef struct {
    struct dirent **entries;
    int count;
} Listing;

/* Free the listing whether or not this succeeds. */
bool folder_list(Listing *listing, const char *path, Error *err);
void listing_free(Listing *listing);
