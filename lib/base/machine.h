/* How much of the machine this process may use. `root` is put before /proc and /sys: "" everywhere but in tests. */
#pragma once

#include <stdint.h>

/* The processors in the affinity mask, or fewer if a cgroup's quota (rounded up) allows fewer. */
int machine_processors(const char *root);

/* The same without the affinity mask: what is left if a launcher's binding is lifted. A cgroup's cpuset still holds. */
int machine_unbound_processors(const char *root);

/* Bytes of physical memory, or fewer if a cgroup allows fewer. */
int64_t machine_memory(const char *root);
