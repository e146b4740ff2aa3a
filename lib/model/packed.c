#include "model/packed.h"

#include "base/arith.h"
#include "base/memory.h"

#include <stdlib.h>

bool packed_new(Packed *packed, int64_t capacity, Error *err) {
    const size_t count = (size_t)capacity;
    *packed =
        (Packed){capacity, .ids = memory_new(5 * count, sizeof(int32_t), err),
                 .strands = memory_new(count, sizeof(Strand), err), .ones = memory_new(count, sizeof(float), err)};
    if (!packed->ids || !packed->strands || !packed->ones) return false;
    packed->positions = packed->ids + count, packed->slots = packed->ids + 2 * count;
    packed->picks = packed->ids + 3 * count, packed->targets = packed->ids + 4 * count;
    for (size_t i = 0; i < count; i++) packed->ones[i] = 1;
    return true;
}

void packed_clear(Packed *packed) { packed->tokens = packed->strand_count = packed->longest = packed->pick_count = 0; }

int64_t packed_add(Packed *packed, const int32_t *ids, int64_t count, Before before) {
    const int64_t first = packed->tokens;
    if (!count) return first;
    Strand *strand = &packed->strands[packed->strand_count++];
    *strand = (Strand){(int32_t)first, (int32_t)count};
    int64_t position = 0;
    for (int i = 0; i < STRAND_STRETCHES; i++) {
        const Slots slots = i < STRAND_STRETCHES - 1 ? before.shared[i] : before.own;
        strand->stretches[i].slot = (int32_t)slots.slot, strand->stretches[i].count = (int32_t)slots.count;
        position += slots.count;
    }
    strand->stretches[STRAND_STRETCHES - 1].count += strand->count;
    for (int64_t i = 0; i < count; i++) {
        packed->ids[first + i] = ids[i];
        packed->positions[first + i] = (int32_t)(position + i);
        packed->slots[first + i] = (int32_t)(before.own.slot + before.own.count + i);
    }
    packed->tokens += count;
    packed->longest = max64(packed->longest, count);
    return first;
}

void packed_pick(Packed *packed, int64_t token, int32_t target) {
    packed->picks[packed->pick_count] = (int32_t)token;
    packed->targets[packed->pick_count++] = target;
}

void packed_free(Packed *packed) {
    free(packed->ids);
    free(packed->strands);
    free(packed->ones);
}
