/* Choosing and opening a device. */
#pragma once

#include "base/options.h"
#include "kernels/ops.h"

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } DeviceKind;

typedef struct {
    DeviceKind kind;
    Precision precision;
    int64_t threads;
    bool no_graphs, any_order;
    int index; /* which of this machine's GPUs; the rank sets it, not the user */
} DeviceOptions;

/* Rows for the option table of a Struct that has a DeviceOptions named `device`. */
#define OPTIONS_DEVICE(Struct) OPTIONS_DEVICE_WITH(Struct, PRECISION_CHOICES)
#define OPTIONS_DEVICE_WITH(Struct, precisions)                                                                        \
    OPTION(Struct, CHOICE, device.kind, "device", "auto|cpu|cuda",                                                     \
           "where to compute (default: auto, a GPU if one works)", .flags = OPTION_NOT_SAVED),                         \
        OPTION(Struct, CHOICE, device.precision, "precision", precisions,                                              \
               "dtype of activations and GEMMs (default: auto, bf16 on a GPU that has it)"),                           \
        OPTION(Struct, COUNT, device.threads, "threads", "N",                                                          \
               "CPU threads; results do not depend on it (default: all that are allowed)", .min = 1, .max = 4096,      \
               .flags = OPTION_NOT_SAVED)

/* Opens a device, says which and why, and sets `opened`, unless that is NULL. DEVICE_CUDA never falls back. */
Device *device_open(const DeviceOptions *options, DeviceKind *opened, Error *err);

/* The two halves of device_open, for a caller that has work between them. The first opens nothing under DEVICE_CPU, and
   its `why_not` is the second's `reason`. */
Device *device_open_gpu(const DeviceOptions *options, Error *why_not);
Device *device_open_cpu(const DeviceOptions *options, const char *reason, Error *err);

/* The GPUs that could work together; see DeviceModule. A process that has asked cannot give CUDA to a child by fork.
   It opens the first GPU, so one rank of several must not ask: that card may admit only one process. */
int device_count_gpus(Error *why);

/* Opens the back end in a shared object, which then stays loaded. */
Device *device_open_module(const char *path, const DeviceRequest *request, Error *err);
void device_close(Device *device);
