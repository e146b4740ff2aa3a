/* Prints how many places of the simulator's fragment layouts agree with CuTe's, and how many there are. */
#include "tests/sim/fragments.h"

#include <cute/tensor.hpp>

#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>
#include <stdio.h>

int main() {
    using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    using Plain = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
    using Transposed = cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>;
    using Half = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
    static_assert(std::is_same_v<Half::ALayout, Mma::ALayout> && std::is_same_v<Half::BLayout, Mma::BLayout> &&
                  std::is_same_v<Half::CLayout, Mma::CLayout>);
    int agreeing = 0, all = 0;
    const auto compare = [&](int ours, int theirs) { agreeing += ours == theirs, all++; };

    /* CuTe numbers A and C down their columns, B as (n, k) likewise, and a copy's bits through the lanes' rows. */
    for (int lane = 0; lane < 32; lane++) {
        for (int value = 0; value < 8; value++) {
            const sim::Place a = sim::mma_a(lane, value), b = sim::mma_b(lane, value), c = sim::mma_c(lane, value);
            const sim::Place plain = sim::ldmatrix_source(lane, value, false),
                             turned = sim::ldmatrix_source(lane, value, true);
            compare(a.row + 16 * a.column, Mma::ALayout{}(lane, value));
            if (value < 4) compare(b.column + 8 * b.row, Mma::BLayout{}(lane, value));
            if (value < 4) compare(c.row + 16 * c.column, Mma::CLayout{}(lane, value));
            compare(Plain::SrcLayout{}(plain.row, 16 * plain.column), Plain::DstLayout{}(lane, 16 * value));
            compare(Transposed::SrcLayout{}(turned.row, 16 * turned.column), Transposed::DstLayout{}(lane, 16 * value));
        }
    }
    printf("%d of %d\n", agreeing, all);
}
