#include "icl/spool.h"

#include <sys/mman.h>

enum { FLUSH_BYTES = 1 << 20 };

static bool flush(Spool *spool, Error *err) {
    return ((spool->file.fd >= 0 || file_open_temporary(&spool->file, folder_for_temporaries(), err)) &&
            file_drain(&spool->file, &spool->unwritten, err)) ||
           fail_more(err, "; TMPDIR names another folder for temporary files");
}

bool spool_append(Spool *spool, const void *data, size_t size, Error *err) {
    spool->size += (int64_t)size;
    return buffer_append(&spool->unwritten, data, size, err) &&
           (spool->unwritten.size < FLUSH_BYTES || flush(spool, err));
}

bool spool_map(Spool *spool, Error *err) {
    if (!spool->size) return true;
    if (!flush(spool, err)) return false;
    buffer_free(&spool->unwritten);
    void *mapped = mmap(NULL, (size_t)spool->size, PROT_READ | PROT_WRITE, MAP_SHARED, spool->file.fd, 0);
    if (mapped == MAP_FAILED) return fail_system(err, "cannot map %s", spool->file.name.text);
    return spool->data = mapped, true;
}

void spool_free(Spool *spool) {
    if (spool->data) munmap(spool->data, (size_t)spool->size);
    file_close(&spool->file);
    buffer_free(&spool->unwritten);
    *spool = SPOOL_EMPTY;
}
