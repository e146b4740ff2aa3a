/* Which rank owns which parameters. A block's matrix goes to one rank whole, with the vectors beside it. The tables
   outside the blocks are cut up to level the shares. */
#pragma once

#include "model/params.h"

/* A stretch of the flat arrays, inside one bucket. */
typedef struct {
    int64_t offset, count, bucket;
    int owner;
    int64_t at; /* where it lies among its owner's pieces, the blocks' first */
} Piece;

/* What one tensor has in one piece. */
typedef struct {
    const Param *param;
    const Piece *piece;
    int64_t first, count; /* within the tensor */
    int64_t within;       /* where it starts in the piece */
} Part;

typedef struct {
    Piece *pieces; /* both in the order of the flat arrays */
    Part *parts;
    int64_t piece_count, part_count;
    int64_t share, block_share; /* the most floats that any rank owns: in all, and in the blocks */
} Partition;

/* Free it either way. */
bool partition_new(Partition *partition, const ParamTable *params, int64_t layers, int ranks, Error *err);
void partition_free(Partition *partition);
