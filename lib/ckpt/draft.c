#include "ckpt/draft.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NANOSECONDS_A_SECOND = 1000000000 };

/* Checksums always have 16 digits, so a header with zeros for them has the length of the final one. */
static bool lay_out(File *file, const Checkpoint *checkpoint, DraftAddress *address, Error *err) {
    uint64_t *zeros = memory_new((size_t)(checkpoint->array_count * checkpoint->params->count), sizeof *zeros, err);
    const bool has_header = zeros && checkpoint_write_header(checkpoint, zeros, file, err);
    free(zeros);
    if (!has_header) return false;
    address->data_start = file_size(file, err);
    if (address->data_start < 0) return false;

    const int64_t data_bytes = checkpoint->array_count * checkpoint->params->parameters * (int64_t)sizeof(float);
    if (ftruncate(file->fd, address->data_start + data_bytes) != 0)
        return fail_system(err, "cannot write %s", file->name.text);
    return file_stamp(file, &address->stamp, err);
}

static bool locate(const AtomicFile *atomic, DraftAddress *address, Error *err) {
    if (!realpath(atomic->partial.text, address->folder.text))
        return fail_system(err, "cannot create %s", atomic->file.name.text);
    char *slash = strrchr(address->folder.text, '/');
    address->temporary = path_of("%s", slash + 1);
    slash[1] = '\0';
    return true;
}

bool draft_create(AtomicFile *atomic, const Checkpoint *checkpoint, const char *path, DraftAddress *address,
                  Error *err) {
    *address = (DraftAddress){.name = path_of("%s", path)};
    if (!atomic_file_begin(atomic, path, err)) return false;
    if (lay_out(&atomic->file, checkpoint, address, err) && locate(atomic, address, err)) return true;
    const bool publish = false;
    return atomic_file_end(atomic, publish, err);
}

bool draft_publish(AtomicFile *atomic, const Checkpoint *checkpoint, const uint64_t *checksums, Error *err) {
    File *file = &atomic->file;
    const bool written = file_seek(file, 0, err) && checkpoint_write_header(checkpoint, checksums, file, err);
    return atomic_file_end(atomic, written, err);
}

static bool open_file(Draft *draft, int flags, Error *err) {
    draft->file.fd = openat(draft->folder.fd, draft->address.temporary.text, flags | O_CLOEXEC);
    if (draft->file.fd >= 0) return true;
    return fail_system(err, "cannot open %s.partial", draft->address.name.text);
}

/* Some file systems give other hosts only whole seconds. */
static bool is_same_stamp(FileStamp first, FileStamp second) {
    if (first.size != second.size) return false;
    return first.modified_ns / NANOSECONDS_A_SECOND == second.modified_ns / NANOSECONDS_A_SECOND;
}

bool draft_open(Draft *draft, const DraftAddress *address, Error *err) {
    *draft = (Draft){.address = *address, .file = {.fd = -1, .name = address->name}};
    if (!file_open(&draft->folder, address->folder.text, O_PATH | O_DIRECTORY, err)) return false;
    if (!open_file(draft, O_WRONLY, err)) return false;
    FileStamp stamp;
    if (!file_stamp(&draft->file, &stamp, err)) return false;
    if (is_same_stamp(stamp, address->stamp)) return true;
    return fail(err, "%s.partial is another file on this host", address->name.text);
}

void draft_close(Draft *draft) {
    file_close(&draft->file);
    file_close(&draft->folder);
}

static int64_t offset_of(const Draft *draft, int64_t value) {
    return draft->address.data_start + value * (int64_t)sizeof(float);
}

bool draft_write(Draft *draft, int64_t first, const float *values, int64_t count, Error *err) {
    if (!checkpoint_check_finite(values, count, &draft->file, err)) return false;
    return file_write_at(&draft->file, values, (size_t)count * sizeof *values, offset_of(draft, first), err);
}

bool draft_flush(Draft *draft, Error *err) {
    const bool synced = file_sync(&draft->file, err);
    file_close(&draft->file);
    return synced;
}

bool draft_reopen(Draft *draft, Error *err) { return open_file(draft, O_RDONLY, err); }

bool draft_read_sums(Draft *draft, int64_t first, int64_t count, TensorSums *sums, Error *err) {
    const StoredTensor tensor = {.dtype = DTYPE_F32, .start = offset_of(draft, first), .count = count};
    return tensor_sums_read(&draft->file, &tensor, sums, err);
}
