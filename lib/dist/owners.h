/* Muon needs whole matrices, but ZeRO's shards cut through them. So under ZeRO each matrix of the blocks has an owner,
   which keeps its optimizer state and updates it.

   An update goes in rounds, in each of which every rank has at most one matrix. The ranks send it their slices of that
   matrix's gradient, and get back their slices of the new weights. All of it is 1 / world size of what the
   reduce-scatter and the all-gather move. */
#pragma once

#include "dist/zero.h"

enum { NO_OWNER = -1 };

typedef struct {
    Zero *zero;
    const Param **matrices; /* The largest first, so that those of a round take about as long as each other. */
    int64_t count;
    int *ranks;            /* (parameters) The owner of each tensor, or NO_OWNER. */
    Collective *transfers; /* Those of one round. */

    /* On the device: this rank's matrix of the round. The weights are in the dtype. */
    float *gradients;
    void *weights;
} Owners;

/* Without Muon or at stage 0, no tensor has an owner and there are no rounds. Free it whether or not this succeeds. */
bool owners_new(Owners *owners, Zero *zero, bool muon, Error *err);
void owners_lay_out(Owners *owners, Arena *arena);
void owners_free(Owners *owners);

int owners_rank_of(const Owners *owners, const Param *param);
int64_t owners_rounds(const Owners *owners);

/* Brings the round's gradients to their owners, and returns this rank's matrix or NULL. In fp32 the shards are the
   master weights, so those come along. */
const Param *owners_gather(Owners *owners, int64_t round);

/* Sends the new weights back to the shards. */
void owners_scatter(Owners *owners, int64_t round);

/* The bytes that a rank sends in an update, on average. */
int64_t owners_bytes_sent(const Owners *owners);
