/* The one checksum of every format: XXH3, 64 bits. A seed chains sums, or ties a sum to its place in a file. */
#pragma once

#include <stdint.h>
#include <xxhash.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the formats are read and written as they lie in memory");

static inline uint64_t checksum(const void *data, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(data, size, seed);
}
