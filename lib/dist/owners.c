#include "dist/owners.h"

#include "base/arith.h"
#include "base/memory.h"

#include <stdlib.h>

/* In a round a rank may send to every rank and receive from every rank, both gradients and weights. */
enum { MOST_TRANSFERS_WITH_A_RANK = 4 };

static int world_size_of(const Owners *owners) { return owners->zero->ranks->world_size; }
static size_t dtype_size_of(const Owners *owners) { return owners->zero->model->device->dtype_size; }
static bool gathers_weights(const Owners *owners) { return dtype_size_of(owners) == sizeof(float); }

static int largest_first(const void *left, const void *right) {
    const Param *a = *(const Param *const *)left;
    const Param *b = *(const Param *const *)right;
    if (a->count != b->count) return a->count > b->count ? -1 : 1;
    return a->offset < b->offset ? -1 : 1;
}

/* Every other round is dealt from the last rank to the first, which evens out the ranks' shares. */
static void deal_matrices(Owners *owners) {
    const Param *first = owners->zero->model->params.items;
    const int world_size = world_size_of(owners);
    qsort((void *)owners->matrices, (size_t)owners->count, sizeof(Param *), largest_first);
    for (int64_t i = 0; i < owners->count; i++) {
        const int place = (int)(i % world_size);
        const bool is_reversed = i / world_size % 2 == 1;
        owners->ranks[owners->matrices[i] - first] = is_reversed ? world_size - 1 - place : place;
    }
}

bool owners_new(Owners *owners, Zero *zero, bool muon, Error *err) {
    const ParamTable *params = &zero->model->params;
    const size_t most_transfers = MOST_TRANSFERS_WITH_A_RANK * (size_t)zero->ranks->world_size;
    *owners = (Owners){.zero = zero,
                       .matrices = memory_new((size_t)params->count, sizeof(Param *), err),
                       .ranks = memory_new((size_t)params->count, sizeof(int), err),
                       .transfers = memory_new(most_transfers, sizeof(Collective), err)};
    if (!owners->matrices || !owners->ranks || !owners->transfers) return false;
    for (int64_t i = 0; i < params->count; i++) {
        owners->ranks[i] = NO_OWNER;
        if (muon && zero->stage > 0 && param_is_block_matrix(&params->items[i]))
            owners->matrices[owners->count++] = &params->items[i];
    }
    deal_matrices(owners);
    return true;
}

void owners_lay_out(Owners *owners, Arena *arena) {
    if (owners->count == 0) return;
    const int64_t largest = owners->matrices[0]->count;
    owners->gradients = arena_take(arena, FOR_BUFFERS, largest, sizeof(float));
    owners->weights = arena_take(arena, FOR_BUFFERS, largest, dtype_size_of(owners));
}

void owners_free(Owners *owners) {
    free((void *)owners->matrices);
    free(owners->ranks);
    free(owners->transfers);
}

int owners_rank_of(const Owners *owners, const Param *param) {
    return owners->ranks[param - owners->zero->model->params.items];
}

int64_t owners_rounds(const Owners *owners) { return ceil_div(owners->count, world_size_of(owners)); }

typedef enum { TO_OWNER, TO_SHARDS } Direction;

/* The gradients or the weights of one matrix. */
typedef struct {
    const Param *matrix;
    void *own_slice; /* In this rank's shard. */
    char *whole;     /* Where its owner has it. */
    size_t value_size;
} Operand;

/* Lists this rank's transfers of an operand, and returns how many there are. An owner sends its own slice to itself. */
static int64_t list_transfers(const Owners *owners, Operand operand, Direction direction, Collective *transfers) {
    const Zero *zero = owners->zero;
    const int owner = owners_rank_of(owners, operand.matrix);
    const int64_t own_count = zero_slice(zero, operand.matrix, zero->ranks->rank).count;
    int64_t count = 0;
    if (own_count > 0)
        transfers[count++] = (Collective){.kind = direction == TO_OWNER ? SEND_BYTES : RECEIVE_BYTES,
                                          .root = owner,
                                          .data = operand.own_slice,
                                          .bytes = own_count * (int64_t)operand.value_size};
    if (owner != zero->ranks->rank) return count;

    for (int rank = 0; rank < world_size_of(owners); rank++) {
        const Slice slice = zero_slice(zero, operand.matrix, rank);
        if (slice.count == 0) continue;
        transfers[count++] = (Collective){.kind = direction == TO_OWNER ? RECEIVE_BYTES : SEND_BYTES,
                                          .root = rank,
                                          .data = operand.whole + (size_t)slice.tensor_offset * operand.value_size,
                                          .bytes = slice.count * (int64_t)operand.value_size};
    }
    return count;
}

/* Runs a round's transfers in one direction, and returns this rank's matrix of that round or NULL. */
static const Param *transfer(Owners *owners, int64_t round, Direction direction) {
    const Zero *zero = owners->zero;
    const int64_t first = round * world_size_of(owners);
    const int64_t end = min64(owners->count, first + world_size_of(owners));
    const Param *own_matrix = NULL;
    int64_t count = 0;
    for (int64_t i = first; i < end; i++) {
        const Param *matrix = owners->matrices[i];
        const Operand gradients = {.matrix = matrix,
                                   .own_slice = zero_gradients(zero, matrix),
                                   .whole = (char *)owners->gradients,
                                   .value_size = sizeof(float)};
        const Operand weights = {.matrix = matrix,
                                 .own_slice = zero_weights(zero, matrix),
                                 .whole = owners->weights,
                                 .value_size = dtype_size_of(owners)};
        if (direction == TO_OWNER) count += list_transfers(owners, gradients, direction, owners->transfers + count);
        if (direction == TO_SHARDS || gathers_weights(owners))
            count += list_transfers(owners, weights, direction, owners->transfers + count);
        if (owners_rank_of(owners, matrix) == zero->ranks->rank) own_matrix = matrix;
    }
    Device *device = zero->model->device;
    ranks_start_collectives(zero->ranks, owners->transfers, count);
    device->ops->await_collectives(device);
    return own_matrix;
}

const Param *owners_gather(Owners *owners, int64_t round) { return transfer(owners, round, TO_OWNER); }
void owners_scatter(Owners *owners, int64_t round) { transfer(owners, round, TO_SHARDS); }

int64_t owners_bytes_sent(const Owners *owners) {
    const size_t weight_trips = gathers_weights(owners) ? 2 : 1;
    const int64_t bytes_for_a_value = (int64_t)(sizeof(float) + weight_trips * dtype_size_of(owners));
    int64_t bytes = 0;
    for (int64_t i = 0; i < owners->count; i++) {
        const Param *matrix = owners->matrices[i];
        const Slice at_home = zero_slice(owners->zero, matrix, owners_rank_of(owners, matrix));
        bytes += (matrix->count - at_home.count) * bytes_for_a_value;
    }
    return bytes / world_size_of(owners);
}
