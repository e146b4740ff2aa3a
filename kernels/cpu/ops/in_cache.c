#define TALL_TILES /* attention's operands are 32 wide */
#include "kernels/cpu/ops/gemm.h"

#ifndef BF16
#include "kernels/cpu/ops/tiles.h"

void gemm_in_cache(Product p) { tiles(&p, TILE_ROWS * p.a.row_stride, TILE_COLUMNS, (Prefetcher){0}); }
#endif
