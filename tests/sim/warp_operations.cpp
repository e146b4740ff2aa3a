/* The instructions in which a warp's lanes work together: shuffles, ldmatrix, stmatrix and mma. Also cp.async. */
#include "tests/sim/fragments.h"
#include "tests/sim/sim.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector>

namespace sim {
namespace {

struct Shuffle {
    int step;
    uint64_t given, taken;
};

void shuffle(void *const lanes[WARP_SIZE]) {
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        Shuffle *own = static_cast<Shuffle *>(lanes[lane]);
        own->taken = static_cast<Shuffle *>(lanes[(lane ^ own->step) % WARP_SIZE])->given;
    }
}

struct MatrixMove {
    uint16_t row[8], held[8];
};

template <bool TRANSPOSED> void ldmatrix(void *const lanes[WARP_SIZE]) {
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        for (int value = 0; value < 8; value++) {
            const Place from = ldmatrix_source(lane, value, TRANSPOSED);
            static_cast<MatrixMove *>(lanes[lane])->held[value] =
                static_cast<MatrixMove *>(lanes[from.row])->row[from.column];
        }
    }
}

void stmatrix(void *const lanes[WARP_SIZE]) {
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        for (int value = 0; value < 8; value++) {
            const Place to = ldmatrix_source(lane, value, /*transposed=*/false);
            static_cast<MatrixMove *>(lanes[to.row])->row[to.column] =
                static_cast<MatrixMove *>(lanes[lane])->held[value];
        }
    }
}

template <typename T> struct Fragments {
    T a[8], b[4];
    float *c;
};

template <typename T> void mma(void *const lanes[WARP_SIZE]) {
    float a[16][16];
    float b[16][8];
    float c[16][8] = {};
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        const auto &own = *static_cast<Fragments<T> *>(lanes[lane]);
        for (int i = 0; i < 8; i++) a[mma_a(lane, i).row][mma_a(lane, i).column] = own.a[i];
        for (int i = 0; i < 4; i++) b[mma_b(lane, i).row][mma_b(lane, i).column] = own.b[i];
    }
    for (int m = 0; m < 16; m++) {
        for (int k = 0; k < 16; k++) {
            for (int n = 0; n < 8; n++) c[m][n] += a[m][k] * b[k][n];
        }
    }
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        for (int i = 0; i < 4; i++)
            static_cast<Fragments<T> *>(lanes[lane])->c[i] += c[mma_c(lane, i).row][mma_c(lane, i).column];
    }
}

struct Copy {
    void *to;
    const void *from; /* null for zeros */
    int bytes;
};
std::vector<std::vector<Copy>> copies; /* Each thread's cp.asyncs wait here until it waits for them. */

void check_shared_piece(const void *address, int bytes, Access access) {
    if (!is_shared(address)) fault(cudaErrorIllegalAddress, "out of bounds: %p is not in shared memory", address);
    if ((uintptr_t)address % bytes) fault(cudaErrorMisalignedAddress, "misaligned access at %p", address);
    check_access(address, bytes, access);
}

} // namespace

uint64_t shuffle_xor(uint64_t bits, unsigned mask, int step, int line) {
    if (mask != UINT32_MAX) fault(cudaErrorNotSupported, "the simulator shuffles whole warps only");
    Shuffle own = {.step = step, .given = bits};
    run_across_warp(shuffle, &own, line);
    return own.taken;
}

void load_matrices(uint32_t (&to)[4], const void *row, bool transposed) {
    MatrixMove own;
    check_shared_piece(row, sizeof own.row, READ);
    memcpy(own.row, row, sizeof own.row);
    run_across_warp(transposed ? ldmatrix<true> : ldmatrix<false>, &own, __LINE__);
    memcpy(to, own.held, sizeof to);
}

void forget_copies() {
    copies.clear();
    copies.resize(blockDim.x);
}

/* The destination is poison from now until the wait. */
void copy_async(void *to, const void *from, int bytes, bool wanted) {
    check_shared_piece(to, bytes, WRITE);
    if (!is_device(from, bytes)) fault(cudaErrorIllegalAddress, "out of bounds: cp.async from %p", from);
    if ((uintptr_t)from % bytes) fault(cudaErrorMisalignedAddress, "misaligned access at %p", from);
    if (takes_census && wanted) census_note(from, bytes, READ);
    memset(to, POISON, bytes);
    copies[threadIdx.x].push_back({.to = to, .from = wanted ? from : nullptr, .bytes = bytes});
}

} // namespace sim

void store_matrices(void *row, const uint32_t (&from)[4]) {
    sim::MatrixMove own;
    memcpy(own.held, from, sizeof from);
    sim::run_across_warp(sim::stmatrix, &own, __LINE__);
    sim::check_shared_piece(row, sizeof own.row, sim::WRITE);
    memcpy(row, own.row, sizeof own.row);
}

void wait_for_copies() {
    for (const sim::Copy &copy : sim::copies[threadIdx.x]) {
        sim::check_access(copy.to, copy.bytes, sim::WRITE);
        if (copy.from) {
            memcpy(copy.to, copy.from, copy.bytes);
        } else {
            memset(copy.to, 0, copy.bytes);
        }
    }
    sim::copies[threadIdx.x].clear();
}

template <typename T> static void multiply_add_as(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    sim::Fragments<T> own;
    memcpy((void *)own.a, a, sizeof own.a);
    memcpy((void *)own.b, b, sizeof own.b);
    own.c = c;
    sim::run_across_warp(sim::mma<T>, &own, __LINE__);
}

void sim::multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bf16) {
    if (bf16) {
        multiply_add_as<__nv_bfloat16>(c, a, {b0, b1});
    } else {
        multiply_add_as<__half>(c, a, {b0, b1});
    }
}
