#include "base/file.h"

#include "base/failed_download.h"
#include "base/label.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

Path path_of(const char *format, ...) {
    Path path;
    va_list args;
    va_start(args, format);
    vsnprintf(path.text, sizeof path.text, format, args);
    va_end(args);
    return path;
}

Path path_join(const char *folder, const char *name) {
    const bool needs_slash = *folder && !text_ends_with(folder, "/");
    return path_of("%s%s%s", folder, needs_slash ? "/" : "", name);
}

Path path_beside_program(const char *relative) {
    Path program = {.text = {0}};
    Path resolved;
    if (readlink("/proc/self/exe", program.text, PATH_MAX) < 0) return path_of("%s", relative);
    Path path = path_join(dirname(program.text), relative);
    return realpath(path.text, resolved.text) ? resolved : path;
}

Path path_for_shell(const char *text) {
    static const char PLAIN[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-";
    if (*text && !text[strspn(text, PLAIN)]) return path_of("%s", text);
    Path word = {.text = "'"};
    for (const char *at = text; *at; at++) {
        if (*at == '\'') {
            word = path_of("%s'\\''", word.text);
        } else {
            word = path_of("%s%c", word.text, *at);
        }
    }
    return path_of("%s'", word.text);
}

Path path_of_script(const char *name) {
    return path_for_shell(path_beside_program(path_join("../share/lmpipe/pipelines", name).text).text);
}

bool path_exists(const char *path) { return access(path, F_OK) == 0; }

bool path_is_pipe(const char *path) {
    if (strcmp(path, "-") == 0) return true;
    struct stat status;
    return stat(path, &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode);
}

bool path_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool fail_to_open(const char *path, Error *err) {
    const int cause = errno;
    fail_system(err, "cannot open %s", path);
    const char *kind = cause == ENOENT ? unfinished_download_kind(path) : NULL;
    if (kind) fail_more(err, ". It is %s", kind);
    errno = cause;
    return false;
}

bool file_open(File *file, const char *path, int flags, Error *err) {
    file->name = path_of("%s", path);
    file->fd = open(path, flags | O_CLOEXEC, 0666);
    if (file->fd >= 0) return true;
    if (flags & O_CREAT) return fail_system(err, "cannot create %s", path);
    return fail_to_open(path, err);
}

bool file_open_input(File *file, const char *path, Error *err) {
    if (strcmp(path, "-") != 0) return file_open(file, path, O_RDONLY, err);
    *file = (File){.fd = STDIN_FILENO, .name = {.text = "standard input"}};
    return true;
}

const char *folder_for_temporaries(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

bool file_open_temporary(File *file, const char *folder, Error *err) {
    Path path = path_join(folder, "lmpipe.XXXXXX");
    *file = (File){.fd = mkostemp(path.text, O_CLOEXEC), .name = path_of("a temporary file in %s", folder)};
    if (file->fd < 0 || unlink(path.text) != 0) return fail_system(err, "cannot create %s", file->name.text);
    return true;
}

File file_standard_output(void) { return (File){.fd = STDOUT_FILENO, .name = {.text = "standard output"}}; }

int64_t file_read_some(File *file, void *data, size_t size, Error *err) {
    const ssize_t got = TEMP_FAILURE_RETRY(read(file->fd, data, size));
    if (got < 0) fail_system(err, "cannot read %s", file->name.text);
    return got;
}

int64_t file_read(File *file, void *data, size_t size, Error *err) {
    int64_t done = 0;
    while ((size_t)done < size) {
        const int64_t got = file_read_some(file, (char *)data + done, size - (size_t)done, err);
        if (got < 0) return -1;
        if (got == 0) break;
        done += got;
    }
    return done;
}

bool file_read_at(File *file, void *data, size_t size, int64_t offset, Error *err) {
    for (size_t done = 0; done < size;) {
        const ssize_t got = TEMP_FAILURE_RETRY(pread(file->fd, (char *)data + done, size - done, offset + (off_t)done));
        if (got < 0) return fail_system(err, "cannot read %s", file->name.text);
        if (!got)
            return fail_damage(err, "%s is cut short: it ends before byte %s", file->name.text,
                               label_count(offset + (int64_t)size).text);
        done += (size_t)got;
    }
    return true;
}

bool file_write(File *file, const void *data, size_t size, Error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t put = write(file->fd, (const char *)data + done, size - done);
        if (put > 0) done += (size_t)put;
        if (put < 0 && errno != EINTR) return fail_system(err, "cannot write %s", file->name.text);
    }
    return true;
}

bool file_write_at(File *file, const void *data, size_t size, int64_t offset, Error *err) {
    for (size_t done = 0; done < size;) {
        const ssize_t put = pwrite(file->fd, (const char *)data + done, size - done, offset + (off_t)done);
        if (put > 0) done += (size_t)put;
        if (put < 0 && errno != EINTR) return fail_system(err, "cannot write %s", file->name.text);
    }
    return true;
}

bool file_drain(File *file, Buffer *unwritten, Error *err) {
    const size_t size = unwritten->size;
    unwritten->size = 0;
    return file_write(file, unwritten->data, size, err);
}

bool file_seek(File *file, int64_t offset, Error *err) {
    if (lseek(file->fd, offset, SEEK_SET) < 0) return fail_system(err, "cannot seek in %s", file->name.text);
    return true;
}

bool file_truncate(File *file, int64_t size, Error *err) {
    if (ftruncate(file->fd, size) != 0) return fail_system(err, "cannot shorten %s", file->name.text);
    return true;
}

bool file_sync(File *file, Error *err) {
    /* EINVAL means that the file system cannot sync this kind of file, as some network ones cannot sync a folder. */
    if (fsync(file->fd) != 0 && errno != EINVAL) return fail_system(err, "cannot write %s", file->name.text);
    return true;
}

int64_t file_size(File *file, Error *err) {
    struct stat status;
    if (fstat(file->fd, &status) == 0) return status.st_size;
    fail_system(err, "cannot read %s", file->name.text);
    return -1;
}

void file_close(File *file) {
    if (file->fd > STDERR_FILENO) close(file->fd);
    file->fd = -1;
}

static bool append_rest(File *file, size_t limit, Buffer *out, Error *err) {
    enum { READ_BYTES = 1 << 16 };
    const size_t start = out->size;
    for (;;) {
        if (!buffer_reserve(out, READ_BYTES, err)) return false;
        const int64_t got = file_read(file, out->data + out->size, READ_BYTES, err);
        if (got < 0) return false;
        out->size += (size_t)got;
        out->data[out->size] = '\0';
        if (out->size - start > limit)
            return fail(err, "%s is over %s, the limit for this kind of file", file->name.text,
                        label_bytes((double)limit).text);
        if (got < READ_BYTES) return true;
    }
}

bool file_load(const char *path, size_t limit, Buffer *out, Error *err) {
    File file;
    const bool ok = file_open_input(&file, path, err) && append_rest(&file, limit, out, err);
    file_close(&file);
    return ok;
}

bool atomic_file_begin(AtomicFile *atomic, const char *path, Error *err) {
    atomic->partial = path_of("%s.partial", path);
    if (!file_open(&atomic->file, atomic->partial.text, O_WRONLY | O_CREAT | O_TRUNC, err)) return false;
    atomic->file.name = path_of("%s", path);
    return true;
}

bool atomic_file_end(AtomicFile *atomic, bool ok, Error *err) {
    Path path = atomic->file.name;
    ok = ok && file_sync(&atomic->file, err);
    file_close(&atomic->file);
    if (ok && rename(atomic->partial.text, path.text) != 0) ok = fail_system(err, "cannot create %s", path.text);
    if (!ok) {
        unlink(atomic->partial.text);
        return false;
    }
    return folder_sync(dirname(path.text), err);
}

bool file_save(const char *path, const void *data, size_t size, Error *err) {
    AtomicFile atomic;
    if (!atomic_file_begin(&atomic, path, err)) return false;
    const bool written = file_write(&atomic.file, data, size, err);
    return atomic_file_end(&atomic, written, err);
}

bool folder_create(const char *path, Error *err) {
    Path partial = path_of("%s", path);
    for (char *slash = strchr(partial.text, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(partial.text, 0777); /* The last mkdir reports whatever goes wrong here. */
        *slash = '/';
    }
    if (mkdir(path, 0777) == 0) return true;
    fail_system(err, "cannot create the folder %s", path);
    return path_is_folder(path); /* This is asked last, since another process may be making it too. */
}

bool folder_sync(const char *path, Error *err) {
    File folder;
    bool ok = file_open(&folder, path, O_RDONLY | O_DIRECTORY, err) && file_sync(&folder, err);
    file_close(&folder);
    return ok;
}

bool folder_lock(File *lock, const char *path, Error *err) {
    if (!file_open(lock, path, O_RDONLY | O_DIRECTORY, err)) return false;
    /* Any other errno means a file system without locks, which is no reason to refuse the work. */
    if (flock(lock->fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    file_close(lock);
    return fail(err, "another process is writing to %s; wait for it, or choose another folder", path);
}

bool folder_each(const char *path, FolderVisit *visit, void *context, Error *err) {
    DIR *folder = opendir(path);
    if (!folder) return fail_system(err, "cannot open the folder %s", path);
    bool ok = true;
    while (ok) {
        const struct dirent *entry = readdir(folder);
        if (!entry) break;
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            ok = visit(context, path, entry->d_name, err);
    }
    closedir(folder);
    return ok;
}

static int is_shown(const struct dirent *entry) { return entry->d_name[0] != '.'; }

bool folder_list(Listing *listing, const char *path, Error *err) {
    listing->count = scandir(path, &listing->entries, is_shown, versionsort);
    if (listing->count >= 0) return true;
    *listing = (Listing){0};
    return fail_system(err, "cannot open the folder %s", path);
}

void listing_free(Listing *listing) {
    for (int i = 0; i < listing->count; i++) free(listing->entries[i]);
    free(listing->entries);
    *listing = (Listing){0};
}
