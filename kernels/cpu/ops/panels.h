/* Copying a product's operands into the order in which its tiles read them, as words. */
#pragma once

#include "kernels/cpu/ops/gemm.h"

#define pack_across PER_ISA(pack_across)
#define pack_transposing PER_ISA(pack_transposing)
#define rows_as_words PER_ISA(rows_as_words)

/* Cuts depth x columns reals by rows into panels of `width` columns, each dense, one after the other. The width is
   TILE_COLUMNS or TILE_ROWS. */
void pack_across(float *to, int width, Matrix from, int64_t depth, int64_t columns);

/* The same at TILE_COLUMNS, from the transpose. `spare` holds TILE_COLUMNS rows of words. */
void pack_transposing(float *to, Matrix from, int64_t depth, int64_t columns, float *spare);

/* Reals by rows: themselves if they are floats, and otherwise a copy in `spare`. */
Matrix rows_as_words(Matrix from, int64_t rows, int64_t depth, float *spare);
