#include "base/random.h"

#include <math.h>

/* The output function of SplitMix64. */
static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

uint64_t random_bits(uint64_t key, uint64_t index) {
    return scramble(scramble(key) + (index + 1) * 0x9e3779b97f4a7c15);
}

double random_uniform(uint64_t key, uint64_t index) { return (double)(random_bits(key, index) >> 11) * 0x1p-53; }

void random_normals_between(uint64_t key, double deviation, float *out, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += 2) { /* Box-Muller: two values from each draw */
        uint64_t bits = random_bits(key, (uint64_t)i);
        float radius = (float)deviation * sqrtf(-2 * logf((float)((bits >> 32) + 1) * 0x1p-32F));
        float angle = (float)(uint32_t)bits * (float)(2 * M_PI * 0x1p-32);
        out[i] = radius * cosf(angle);
        if (i + 1 < end) out[i + 1] = radius * sinf(angle);
    }
}

void random_normals(uint64_t key, double deviation, float *out, int64_t count) {
    random_normals_between(key, deviation, out, 0, count);
}

/* A Feistel network permutes the next power of four; walking its cycle until it is back in range permutes `count`. */
int64_t random_permute(uint64_t key, int64_t index, int64_t count) {
    enum { ROUNDS = 8 };
    int half = 2;
    while ((uint64_t)(count - 1) >> half >> half) half++;
    uint64_t mask = ((uint64_t)1 << half) - 1;
    uint64_t x = (uint64_t)index;
    do {
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t left = x >> half;
            uint64_t right = x & mask;
            x = right << half | ((left ^ random_bits(key, right * ROUNDS + round)) & mask);
        }
    } while (x >= (uint64_t)count);
    return (int64_t)x;
}
