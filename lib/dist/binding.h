/* The processors and GPUs to which a launcher has bound this rank, and what to tell the user if they are too few. */
#pragma once

#include "dist/launcher.h"
#include "model/device.h"

/* How many threads this rank should compute on, where `local_size` ranks share the machine. */
int binding_threads(int local_size);

/* Warns of a binding that slows the job, and names the launcher's option that mends it. `threads` is --threads, or 0.
 */
void binding_warn(const Launch *launch, DeviceKind kind, int64_t threads);
