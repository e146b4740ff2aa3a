#include "model/arena.h"

#include "base/arith.h"
#include "base/label.h"

#include <stdio.h>

void *arena_take(Arena *arena, Purpose purpose, int64_t count, size_t size) {
    void *taken = arena->base ? arena->base + arena->used : NULL;
    int64_t bytes = round_up(count * (int64_t)size, DEVICE_ALIGNMENT);
    arena->used += bytes;
    arena->by_purpose[purpose] += bytes;
    return taken;
}

void arena_count_host(Arena *arena, Purpose purpose, int64_t bytes) {
    if (arena->device->uses_host_memory) arena->by_purpose[purpose] += bytes;
}

void arena_count_as_buffers(Arena *arena, Purpose purpose, int64_t bytes) {
    arena->by_purpose[purpose] -= bytes;
    arena->by_purpose[FOR_BUFFERS] += bytes;
}

int64_t arena_bytes(const Arena *arena) {
    int64_t bytes = 0;
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++) bytes += arena->by_purpose[purpose];
    return bytes;
}

Arena arena_plan(Device *device, ArenaLayout *layout, void *context) {
    Arena arena = {.device = device};
    layout(context, &arena);
    return arena;
}

void arena_describe(const Arena *arena, char *text, size_t size) {
    static const char *const names[PURPOSE_COUNT] = {"weights",     "gradients", "optimizer", "buffers",
                                                     "activations", "workspace", "saving"};
    int64_t at = snprintf(text, size, "%s", label_bytes((double)arena_bytes(arena)).text);
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT && at < (int64_t)size; purpose++) {
        if (!arena->by_purpose[purpose]) continue;
        at += snprintf(text + at, size - (size_t)at, "%s%s %s", purpose ? ", " : " (", names[purpose],
                       label_bytes((double)arena->by_purpose[purpose]).text);
    }
    if (at < (int64_t)size) snprintf(text + at, size - (size_t)at, ")");
}

bool arena_check_fit(const Arena *arena, Error *err) {
    char plan[256];
    arena_describe(arena, plan, sizeof plan);
    if (arena_bytes(arena) <= arena->device->memory_bytes) return true;
    return fail(err, "this needs %s, but %s has %s", plan, arena->device->description,
                label_bytes((double)arena->device->memory_bytes).text);
}

bool arena_allocate(Arena *arena, ArenaLayout *layout, void *context, Error *err) {
    Device *device = arena->device;
    if (!arena_check_fit(arena, err)) return false;
    char *base = device->ops->reserve(device, (size_t)arena->used, err);
    if (!base) return false;
    *arena = (Arena){.device = device, .base = base, .reserved = arena->used};
    layout(context, arena);
    return true;
}

void arena_free(Arena *arena) {
    if (arena->base) arena->device->ops->release(arena->device, arena->base, (size_t)arena->reserved);
    arena->base = NULL;
}
