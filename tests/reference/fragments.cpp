/* Prints how many places of the simulator's layouts of fragments and of wgmma's operands agree with CuTe's, and how
 * many there are. */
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
    using Stored = cute::Copy_Traits<cute::SM90_U32x4_STSM_N>;
    static_assert(std::is_same_v<Stored::SrcLayout, Plain::DstLayout> &&
                  std::is_same_v<Stored::DstLayout, Plain::SrcLayout>);

    namespace gmma = cute::SM90::GMMA;
    for (int thread = 0; thread < 128; thread++) {
        for (int value = 0; value < 96; value++) {
            const sim::Place a = sim::mma_a(thread % 32, value), c = sim::wgmma_c(thread % 32, value);
            if (value < 8) compare(thread / 32 * 16 + a.row + 64 * a.column, gmma::ALayout_64x16{}(thread, value));
            compare(thread / 32 * 16 + c.row + 64 * c.column, gmma::CLayout_64x192{}(thread, value));
        }
    }

    /* CuTe makes the descriptor of a tile in its own layout, and the simulator must find each element through that. */
    alignas(1024) static cute::bfloat16_t memory[192 * 64];
    const auto compare_operand = [&](auto major, auto atom) {
        using namespace cute;
        const auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(atom, Shape<_192, _64>{}));
        for (int step = 0; step < 4; step++) {
            const auto operand = local_tile(tile, Shape<_192, _16>{}, make_coord(0, step));
            const uint64_t descriptor = gmma::make_gmma_desc<major.value>(operand);
            const unsigned start = (char *)raw_pointer_cast(operand.data()) - (char *)memory;
            const unsigned leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
            compare(descriptor >> 62, 1);
            for (int n = 0; n < 192; n++) {
                for (int k = 0; k < 16; k++) {
                    const unsigned byte =
                        sim::wgmma_operand_byte(n, k, major.value == gmma::Major::MN, leading, stride);
                    compare(sim::swizzled(start + byte), (char *)&operand(n, k) - (char *)memory);
                }
            }
        }
    };
    compare_operand(cute::C<gmma::Major::K>{}, gmma::Layout_K_SW128_Atom<cute::bfloat16_t>{});
    compare_operand(cute::C<gmma::Major::MN>{}, gmma::Layout_MN_SW128_Atom<cute::bfloat16_t>{});
    printf("%d of %d\n", agreeing, all);
}
