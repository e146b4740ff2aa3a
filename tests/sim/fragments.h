/* Which element of a matrix each lane holds, as the PTX manual defines it. `value` counts a lane's elements through its
   registers. make check-reference compares these with CuTe's tables. */
#pragma once

namespace sim {

struct Place {
    int row, column;
};

/* mma.m16n8k16: c (m x n) += a (m x k) b (k x n) */
constexpr Place mma_a(int lane, int value) {
    return {lane / 4 + (value & 2) * 4, lane % 4 * 2 + (value & 1) + (value & 4) * 2};
}
constexpr Place mma_b(int lane, int value) { return {lane % 4 * 2 + (value & 1) + (value & 2) * 4, lane / 4}; }
constexpr Place mma_c(int lane, int value) { return {lane / 4 + (value & 2) * 4, lane % 4 * 2 + (value & 1)}; }

/* ldmatrix.x4: the row is the lane that gave its address. */
constexpr Place ldmatrix_source(int lane, int value, bool transposed) {
    const int group = lane / 4;
    const int pair = lane % 4 * 2 + (value & 1);
    return {value / 2 * 8 + (transposed ? pair : group), transposed ? group : pair};
}

/* wgmma.m64nNk16: a warp's 16 rows of c are N / 8 of mma's, side by side. Its a is laid out as mma's. */
constexpr Place wgmma_c(int lane, int value) {
    return {mma_c(lane, value).row, mma_c(lane, value).column + value / 4 * 8};
}

/* Where the 128-byte swizzle puts a byte of shared memory. */
constexpr unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

/* The byte of wgmma's operand in shared memory, from the descriptor's start and before the swizzle. `row` is along m or
   n, and the two offsets are the descriptor's. */
constexpr unsigned wgmma_operand_byte(unsigned row, unsigned k, bool n_major, unsigned leading, unsigned stride) {
    if (n_major) return row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128;
    return row / 8 * stride + row % 8 * 128 + k * 2;
}

} // namespace sim
