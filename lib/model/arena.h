/* All device memory is one allocation. The code that divides it runs twice: first against an arena with no memory,
   which only counts, and so gives the plan; then against the real one. */
#pragma once

#include "kernels/ops.h"

typedef enum {
    FOR_WEIGHTS,
    FOR_GRADIENTS,
    FOR_OPTIMIZER,
    FOR_BUFFERS, /* in which ranks gather weights and reduce gradients */
    FOR_ACTIVATIONS,
    FOR_WORKSPACE,
    FOR_SAVING,
    PURPOSE_COUNT
} Purpose;

typedef struct {
    Device *device;
    char *base; /* NULL while counting */
    int64_t used, reserved, by_purpose[PURPOSE_COUNT];
} Arena;

typedef void ArenaLayout(void *context, Arena *arena);

/* Zeroed, aligned memory; NULL while counting. */
void *arena_take(Arena *arena, Purpose purpose, int64_t count, size_t size);

Arena arena_plan(Device *device, ArenaLayout *layout, void *context);

/* Counts memory that its owner takes from the host, if that is where the device's comes from too. */
void arena_count_host(Arena *arena, Purpose purpose, int64_t bytes);

/* Counts some of what was taken for a purpose as FOR_BUFFERS. */
void arena_count_as_buffers(Arena *arena, Purpose purpose, int64_t bytes);

/* The total for all purposes, with what arena_count_host added. */
int64_t arena_bytes(const Arena *arena);

/* "1.5 GiB (weights 474.9 MiB, ...)" */
void arena_describe(const Arena *arena, char *text, size_t size);

/* Refuses a plan that is larger than the device's memory, with the arithmetic. */
bool arena_check_fit(const Arena *arena, Error *err);

/* Reserves the memory of a plan, and runs the layout that made the plan again to hand that memory out. */
bool arena_allocate(Arena *arena, ArenaLayout *layout, void *context, Error *err);
void arena_free(Arena *arena);
