#include "model/device.h"

#include "base/file.h"
#include "base/progress.h"
#include "kernels/cpu/cpu.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static const DeviceModule *load_module(const char *path, Error *err) {
    /* dlopen would look a bare name up among the system's libraries. */
    void *library = dlopen(strchr(path, '/') ? path : path_join(".", path).text, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        fail(err, "cannot load the CUDA module: %s", dlerror());
        return NULL;
    }
    const DeviceModule *module = dlsym(library, DEVICE_MODULE_SYMBOL);
    if (!module || module->version != DEVICE_MODULE_VERSION) {
        fail(err, "%s is not a module for this version of lmpipe; build both together", path);
        return NULL;
    }
    return module;
}

Device *device_open_module(const char *path, const DeviceRequest *request, Error *err) {
    const DeviceModule *module = load_module(path, err);
    return module ? module->open(request, err) : NULL;
}

static const DeviceModule *load_cuda(Error *err) {
    const char *named = getenv("LMPIPE_CUDA_MODULE");
    if (named && *named) return load_module(named, err);
    Path path = path_beside_program("../lib/lmpipe/cuda.so");
    if (path_exists(path.text)) return load_module(path.text, err);
    fail(err, "this build has no CUDA module");
    return NULL;
}

int device_count_gpus(Error *why) {
    const DeviceModule *module = load_cuda(why);
    return module ? module->count(why) : 0;
}

static DeviceRequest request_of(const DeviceOptions *options) {
    return (DeviceRequest){.threads = (int)options->threads,
                           .precision = options->precision,
                           .warn = warning,
                           .index = options->index,
                           .no_graphs = options->no_graphs,
                           .any_order = options->any_order};
}

Device *device_open_gpu(const DeviceOptions *options, Error *why_not) {
    if (options->kind == DEVICE_CPU) {
        fail(why_not, "--device cpu asks for it");
        return NULL;
    }
    const DeviceRequest request = request_of(options);
    const DeviceModule *module = load_cuda(why_not);
    Device *device = module ? module->open(&request, why_not) : NULL;
    if (device) note("using %s", device->description);
    return device;
}

Device *device_open_cpu(const DeviceOptions *options, const char *reason, Error *err) {
    const DeviceRequest request = request_of(options);
    Device *device = cpu_open(&request, err);
    if (device) {
        note("using the %s: %s", device->description, reason);
    } else {
        fail_more(err, " (the CPU was chosen because %s)", reason);
    }
    return device;
}

Device *device_open(const DeviceOptions *options, DeviceKind *opened, Error *err) {
    Error no_gpu = {0};
    Device *gpu = device_open_gpu(options, &no_gpu);
    if (opened) *opened = gpu ? DEVICE_CUDA : DEVICE_CPU;
    if (gpu) return gpu;
    if (options->kind == DEVICE_CUDA) {
        fail(err, "--device cuda: %s", no_gpu.message);
        return NULL;
    }
    return device_open_cpu(options, no_gpu.message, err);
}

void device_close(Device *device) {
    if (device) device->ops->close(device);
}
