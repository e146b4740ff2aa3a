#include "base/machine.h"

#include "base/file.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Reads word `index` of one of a cgroup's files. Absent, "max" and -1 all mean that there is no limit. */
static double control_value(const char *group, const char *name, int index) {
    char words[2][32];
    FILE *file = fopen(path_join(group, name).text, "re");
    if (!file) return INFINITY;
    const int word_count = fscanf(file, "%31s %31s", words[0], words[1]);
    fclose(file);
    if (word_count <= index) return INFINITY;
    const double value = strtod(words[index], NULL);
    return value > 0 ? value : INFINITY;
}

/* Each reads the files of both cgroup versions. fmin ignores the NaN that two absent files give. */
static double processor_limit(const char *group) {
    return fmin(control_value(group, "cpu.max", 0) / control_value(group, "cpu.max", 1),
                control_value(group, "cpu.cfs_quota_us", 0) / control_value(group, "cpu.cfs_period_us", 0));
}

static double memory_limit(const char *group) {
    return fmin(control_value(group, "memory.max", 0), control_value(group, "memory.limit_in_bytes", 0));
}

/* The tightest of `limit` and the limits of this process's groups and their ancestors. */
static double tightest(const char *root, double (*limit_of)(const char *group), double limit) {
    FILE *groups = fopen(path_of("%s/proc/self/cgroup", root).text, "re");
    if (!groups) return limit;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        char *rest = line; /* "0::/PATH" in version 2, "N:CONTROLLERS:/PATH" in version 1 */
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (!rest) continue;
        rest[strcspn(rest, "\n")] = '\0';
        for (char *slash = rest + strlen(rest); slash; slash = strrchr(rest, '/')) {
            *slash = '\0';
            limit = fmin(limit, limit_of(path_of("%s/sys/fs/cgroup/%s%s", root, controllers, rest).text));
        }
    }
    fclose(groups);
    return limit;
}

int machine_processors(const char *root) {
    cpu_set_t allowed;
    const bool has_mask = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    const long count = has_mask ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)fmax(1, ceil(tightest(root, processor_limit, (double)count)));
}

/* The kernel cuts any mask down to the cpuset, so this thread asks for every processor, counts, and goes back. */
int machine_unbound_processors(const char *root) {
    cpu_set_t bound;
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    const bool has_mask = sched_getaffinity(0, sizeof bound, &bound) == 0;
    const bool is_lifted = has_mask && sched_setaffinity(0, sizeof all, &all) == 0;
    const int count = machine_processors(root);
    if (is_lifted) sched_setaffinity(0, sizeof bound, &bound);
    return count;
}

int64_t machine_memory(const char *root) {
    return (int64_t)tightest(root, memory_limit, (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE));
}
