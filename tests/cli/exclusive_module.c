/* The module that WRAPPED_MODULE names, with its cards in exclusive-process mode: each admits one process at a time.
   A card is a locked file in the working directory. */
#include "base/file.h"
#include "kernels/ops.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>

/* The card stays taken until the process ends. Returns NULL if it is busy. */
static const DeviceModule *take_card(int index, Error *err) {
    File card;
    if (!file_open(&card, path_of("card-%d", index).text, O_WRONLY | O_CREAT, err)) return NULL;
    if (flock(card.fd, LOCK_EX | LOCK_NB) != 0) {
        fail(err, "card %d is busy", index);
        return NULL;
    }
    void *library = dlopen(getenv("WRAPPED_MODULE"), RTLD_NOW | RTLD_LOCAL);
    if (library) return dlsym(library, DEVICE_MODULE_SYMBOL);
    fail(err, "%s", dlerror());
    return NULL;
}

static Device *open_exclusive(const DeviceRequest *request, Error *err) {
    const DeviceModule *wrapped = take_card(request->index, err);
    return wrapped ? wrapped->open(request, err) : NULL;
}

/* The CUDA module opens the first card in order to count. */
static int count_exclusive(Error *why) {
    const DeviceModule *wrapped = take_card(0, why);
    return wrapped ? wrapped->count(why) : 0;
}

const DeviceModule lmpipe_device_module = {
    .version = DEVICE_MODULE_VERSION, .open = open_exclusive, .count = count_exclusive};
