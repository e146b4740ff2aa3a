#include "kernels/cpu/mpi/collectives.h"

#include "base/arith.h"
#include "base/memory.h"
#include "kernels/cpu/mpi/requests.h"
#include "kernels/cpu/mpi/shards.h"

#include <stdlib.h>
#include <string.h>

/* MPI's own collectives take temporary memory as large as their data, so they get it in pieces. A send takes none, and
   is cut only because MPI counts in an int. */
enum { PIECE_BYTES = 1 << 20, MESSAGE_BYTES = 1 << 30 };

static Communicator world;

bool collectives_open(const Communicator *comm, Error *err) {
    world = *comm;
    return shards_open(comm, err);
}

void collectives_close(void) { shards_close(); }

static int start_piece(const Collective *op, void *data, int bytes, MPI_Request *request) {
    if (op->kind == BROADCAST_BYTES) return MPI_Ibcast(data, bytes, MPI_BYTE, op->root, MPI_COMM_WORLD, request);
    const int count = bytes / (int)sizeof(double);
    return MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, request);
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that requests_wait waits
/* Broadcasts and sums of doubles are mostly short, which suits MPI's trees. */
static bool run_mpis_own(const Collective *op, Error *err) {
    for (int64_t done = 0; done < op->bytes; done += PIECE_BYTES) {
        const int bytes = (int)min64(PIECE_BYTES, op->bytes - done);
        MPI_Request request;
        if (!mpi_check(start_piece(op, (char *)op->data + done, bytes, &request), err)) return false;
        if (!requests_wait(&request, 1, err)) return false;
    }
    return true;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

static bool all_reduce(const Collective *op, Error *err) {
    const Shards shards = {.data = op->data,
                           .bytes = op->bytes,
                           .shard_bytes = round_up(ceil_div(op->bytes, world.world_size), sizeof(float)),
                           .is_bf16 = op->kind == ALL_REDUCE_BF16};
    return shards_reduce_scatter(&shards, err) && shards_all_gather(&shards, err);
}

static Shards even_shards(const Collective *op) {
    return (Shards){.data = op->data,
                    .bytes = world.world_size * op->bytes,
                    .shard_bytes = op->bytes,
                    .is_bf16 = op->kind == REDUCE_SCATTER_BF16};
}

static bool reduce_scatter(const Collective *op, Error *err) {
    const Shards shards = even_shards(op);
    return shards_reduce_scatter(&shards, err);
}

static bool all_gather(const Collective *op, Error *err) {
    const Shards shards = even_shards(op);
    char *own = shards.data + world.rank * op->bytes;
    if (op->from != own) memcpy(own, op->from, (size_t)op->bytes);
    return shards_all_gather(&shards, err);
}

static bool run_collective(const Collective *op, Error *err) {
    switch (op->kind) {
    case ALL_REDUCE_FLOATS:
    case ALL_REDUCE_BF16: return all_reduce(op, err);
    case REDUCE_SCATTER_FLOATS:
    case REDUCE_SCATTER_BF16: return reduce_scatter(op, err);
    case ALL_GATHER_BYTES: return all_gather(op, err);
    default: return run_mpis_own(op, err);
    }
}

static int start_message(const Collective *op, int64_t message, MPI_Request *request) {
    char *data = (char *)op->data + message * MESSAGE_BYTES;
    const int bytes = (int)min64(MESSAGE_BYTES, op->bytes - message * MESSAGE_BYTES);
    if (op->kind == SEND_BYTES)
        return MPI_Isend(data, bytes, MPI_BYTE, op->root, POINT_TO_POINT_TAG, MPI_COMM_WORLD, request);
    return MPI_Irecv(data, bytes, MPI_BYTE, op->root, POINT_TO_POINT_TAG, MPI_COMM_WORLD, request);
}

static int64_t messages_of(const Collective *op) { return ceil_div(op->bytes, MESSAGE_BYTES); }

static bool start_messages(const Collective *ops, int64_t count, MPI_Request *requests, Error *err) {
    for (const Collective *op = ops; op < ops + count; op++) {
        for (int64_t message = 0; message < messages_of(op); message++) {
            if (!mpi_check(start_message(op, message, &requests[message]), err)) return false;
        }
        requests += messages_of(op);
    }
    return true;
}

/* All are started before any is waited for, so their order cannot deadlock. */
static bool send_and_receive(const Collective *ops, int64_t count, Error *err) {
    int64_t messages = 0;
    for (int64_t i = 0; i < count; i++) messages += messages_of(&ops[i]);
    if (messages == 0) return true;
    MPI_Request *requests = memory_new((size_t)messages, sizeof(MPI_Request), err);
    if (!requests) return false;
    const bool ok = start_messages(ops, count, requests, err) && requests_wait(requests, messages, err);
    free(requests);
    return ok;
}

bool collectives_run(const Collective *collectives, int64_t count, Error *err) {
    const bool point_to_point = is_point_to_point(collectives[0].kind);
    for (int64_t i = 1; i < count; i++) {
        if (is_point_to_point(collectives[i].kind) != point_to_point)
            return fail(err, "sends and receives were started together with other collectives");
    }
    if (point_to_point) return send_and_receive(collectives, count, err);
    for (int64_t i = 0; i < count; i++) {
        if (!run_collective(&collectives[i], err)) return false;
    }
    return true;
}
