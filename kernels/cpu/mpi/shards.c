/* In each round, a rank exchanges one piece of a shard with each peer. Several rounds are in flight, so that the link
   stays busy while one is summed, and while this thread sleeps. */
#include "kernels/cpu/mpi/shards.h"

#include "base/arith.h"
#include "base/dtype.h"
#include "base/memory.h"
#include "kernels/cpu/mpi/requests.h"

#include <stdlib.h>
#include <string.h>

enum { ROUNDS_IN_FLIGHT = 16, MOST_PIECE_BYTES = 256 << 10, SCRATCH_BYTES = 8 << 20, CACHE_LINE = 64 };

/* So many sums stay in the first-level cache while each rank's terms are added. */
enum { SUM_RUN = 2048 };

static struct {
    int rank, size;
    int64_t piece_bytes;
    char *scratch;         /* (ROUNDS_IN_FLIGHT, size, piece_bytes): the peers' terms of this rank's sums */
    MPI_Request *requests; /* (ROUNDS_IN_FLIGHT, size, 2) */
} world;

bool shards_open(const Communicator *comm, Error *err) {
    const int64_t pieces = (int64_t)ROUNDS_IN_FLIGHT * comm->world_size;
    world.rank = comm->rank;
    world.size = comm->world_size;
    world.piece_bytes = min64(MOST_PIECE_BYTES, round_up(ceil_div(SCRATCH_BYTES, pieces), CACHE_LINE));
    world.scratch = memory_new((size_t)pieces, (size_t)world.piece_bytes, err);
    if (!world.scratch) return false;
    world.requests = memory_new(2 * (size_t)pieces, sizeof(MPI_Request), err);
    return world.requests != NULL;
}

void shards_close(void) {
    free(world.scratch);
    free(world.requests);
}

typedef struct {
    char *data;
    int bytes;
} Piece;

static Piece piece_of(const Shards *shards, int owner, int64_t round) {
    const int64_t shard_end = min64(shards->bytes, (owner + 1) * shards->shard_bytes);
    const int64_t begin = min64(shard_end, owner * shards->shard_bytes + round * world.piece_bytes);
    return (Piece){.data = shards->data + begin, .bytes = (int)min64(world.piece_bytes, shard_end - begin)};
}

static char *scratch_of(int peer, int64_t round) {
    return world.scratch + (round % ROUNDS_IN_FLIGHT * world.size + peer) * world.piece_bytes;
}

static MPI_Request *requests_of(int64_t round) { return world.requests + round % ROUNDS_IN_FLIGHT * world.size * 2; }

static void add_terms(float *sums, const void *stored, int64_t count, Dtype dtype) {
    float terms[SUM_RUN];
    memcpy(terms, stored, (size_t)(count * dtype_size(dtype)));
    dtype_widen(dtype, terms, count);
    for (int64_t i = 0; i < count; i++) sums[i] += terms[i];
}

static void sum_round(const Shards *shards, int64_t round) {
    const Piece own = piece_of(shards, world.rank, round);
    const Dtype dtype = shards->is_bf16 ? DTYPE_BF16 : DTYPE_F32;
    const int64_t element_bytes = dtype_size(dtype);
    for (int64_t at = 0; at < own.bytes; at += SUM_RUN * element_bytes) {
        const int64_t count = min64(SUM_RUN, (own.bytes - at) / element_bytes);
        float sums[SUM_RUN] = {0};
        for (int rank = 0; rank < world.size; rank++) {
            const char *terms = rank == world.rank ? own.data : scratch_of(rank, round);
            add_terms(sums, terms + at, count, dtype);
        }
        dtype_narrow(dtype, sums, count);
        memcpy(own.data + at, sums, (size_t)(count * element_bytes));
    }
}

static bool start_receive(Piece piece, int peer, MPI_Request *request, Error *err) {
    *request = MPI_REQUEST_NULL;
    if (piece.bytes == 0) return true;
    return mpi_check(MPI_Irecv(piece.data, piece.bytes, MPI_BYTE, peer, SHARD_TAG, MPI_COMM_WORLD, request), err);
}

static bool start_send(Piece piece, int peer, MPI_Request *request, Error *err) {
    *request = MPI_REQUEST_NULL;
    if (piece.bytes == 0) return true;
    return mpi_check(MPI_Isend(piece.data, piece.bytes, MPI_BYTE, peer, SHARD_TAG, MPI_COMM_WORLD, request), err);
}

/* Each rank begins with its next neighbour, so that they do not all send to the same one at once. */
static bool start_round(const Shards *shards, bool reduces, int64_t round, Error *err) {
    const Piece own = piece_of(shards, world.rank, round);
    MPI_Request *requests = requests_of(round);
    for (int distance = 1; distance < world.size; distance++) {
        const int peer = (world.rank + distance) % world.size;
        const Piece peers = piece_of(shards, peer, round);
        const Piece terms = {.data = scratch_of(peer, round), .bytes = own.bytes};
        if (!start_receive(reduces ? terms : peers, peer, &requests[0], err)) return false;
        if (!start_send(reduces ? peers : own, peer, &requests[1], err)) return false;
        requests += 2;
    }
    return true;
}

static bool run_rounds(const Shards *shards, bool reduces, Error *err) {
    const int64_t rounds = ceil_div(shards->shard_bytes, world.piece_bytes);
    int64_t started = 0;
    for (int64_t round = 0; round < rounds; round++) {
        for (; started < min64(rounds, round + ROUNDS_IN_FLIGHT); started++) {
            if (!start_round(shards, reduces, started, err)) return false;
        }
        if (!requests_wait(requests_of(round), 2 * (int64_t)(world.size - 1), err)) return false;
        if (reduces) sum_round(shards, round);
    }
    return true;
}

bool shards_reduce_scatter(const Shards *shards, Error *err) { return run_rounds(shards, /* reduces */ true, err); }
bool shards_all_gather(const Shards *shards, Error *err) { return run_rounds(shards, /* reduces */ false, err); }
