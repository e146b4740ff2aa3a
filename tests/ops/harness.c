#include "tests/ops/harness.h"

#include "base/random.h"

#include <stdio.h>

enum { GUARD = 4096, POISON = 0xff, MAX_ARRAYS = 64 };

static struct Allocation {
    char *base;
    size_t bytes;
    double *host;
} allocations[MAX_ARRAYS];
static int allocation_count;
static uint64_t next_key;
static char case_name[256];

static void *host_memory(size_t bytes) {
    void *memory = calloc(1, bytes + 1);
    if (!memory) stop_test("out of memory");
    return memory;
}

static void fetch(void *host, const void *from, size_t bytes) {
    Error err;
    device->ops->download(device, host, from, bytes);
    assert_ok(device->ops->wait(device, &err), err);
}

static Array poisoned(size_t bytes, int64_t host_count) {
    Error err;
    assert_true(allocation_count < MAX_ARRAYS);
    size_t total = GUARD + bytes + GUARD;
    char *base = device->ops->reserve(device, total, &err), *poison = host_memory(total);
    device->ops->upload(device, base, memset(poison, POISON, total), total);
    free(poison);
    Array array = {base + GUARD, host_memory((size_t)host_count * sizeof(double)), host_count};
    allocations[allocation_count++] = (struct Allocation){base, bytes, array.host};
    return array;
}

Array output_array(int64_t count) { return poisoned((size_t)count * sizeof(float), count); }

void upload(Array array) {
    float *values = host_memory((size_t)array.count * sizeof *values);
    for (int64_t i = 0; i < array.count; i++) array.host[i] = values[i] = (float)array.host[i];
    device->ops->upload(device, array.on_device, values, (size_t)array.count * sizeof *values);
    free(values);
}

Array random_array(int64_t count, double size) {
    Array array = output_array(count);
    uint64_t key = next_key++;
    for (int64_t i = 0; i < count; i++) array.host[i] = size * (4 * random_uniform(key, (uint64_t)i) - 2);
    upload(array);
    return array;
}

const int32_t *random_ids(int32_t *ids, int64_t count, int64_t limit) {
    uint64_t key = next_key++;
    for (int64_t i = 0; i < count; i++) ids[i] = (int32_t)(random_bits(key, (uint64_t)i) % (uint64_t)limit);
    ids[0] = (int32_t)limit - 1;
    ids[count / 2] = count > 1 ? 0 : ids[0];
    Array array = poisoned((size_t)count * sizeof *ids, 0);
    device->ops->upload(device, array.on_device, ids, (size_t)count * sizeof *ids);
    return array.on_device;
}

void provide_workspace(Extent extent) {
    device->workspace = poisoned(device->ops->workspace_bytes(device, &extent), 0).on_device;
}

void assert_matches_named(Array array, double tolerance, const char *name) {
    float *found = host_memory((size_t)array.count * sizeof *found);
    fetch(found, array.on_device, (size_t)array.count * sizeof *found);
    double largest = 0.1; /* an array that is all zeros in theory may hold rounding errors */
    for (int64_t i = 0; i < array.count; i++) largest = fmax(largest, fabs(array.host[i]));
    for (int64_t i = 0; i < array.count; i++) {
        if (fabs(found[i] - array.host[i]) <= tolerance * largest) continue;
        stop_test("%s: %s[%lld] is %.9g, not %.9g", case_name, name, (long long)i, found[i], array.host[i]);
    }
    free(found);
}

void describe_case(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(case_name, sizeof case_name, format, args);
    va_end(args);
}

void end_case(void) {
    bool intact = true;
    for (const struct Allocation *a = allocations; a < allocations + allocation_count; a++) {
        unsigned char guards[2 * GUARD];
        fetch(guards, a->base, GUARD);
        fetch(guards + GUARD, a->base + GUARD + a->bytes, GUARD);
        for (size_t i = 0; i < sizeof guards; i++) intact = intact && guards[i] == POISON;
        device->ops->release(device, a->base, GUARD + a->bytes + GUARD);
        free(a->host);
    }
    allocation_count = 0;
    if (!intact) stop_test("%s: something wrote outside its array", case_name);
}
