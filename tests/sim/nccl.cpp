/* A stand-in for NCCL, between processes. The id names shared memory that lives as long as the process that made it.
   Every call that may return early does, and an operation whose peer has died never ends. Where the real one would hang
   or give wrong sums, because the ranks differ in order, count, type or root, this one faults. A send ends only once it
   has been received, as a long one does. */
#include "tests/sim/sim.h"

#if __has_include(<nccl.h>)
#include "kernels/cuda/nccl_library.h"

#include <atomic>
#include <cuda_bf16.h>
#include <deque>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>
#include <vector>

namespace {

constexpr int MOST_RANKS = 8;
constexpr size_t CHUNK_BYTES = 1 << 20;
constexpr size_t SLICE_BYTES = CHUNK_BYTES / MOST_RANKS; /* the part of a chunk that is meant for one rank */

enum Kind : int64_t { ALL_REDUCE, BROADCAST, REDUCE_SCATTER, ALL_GATHER };

/* What all ranks must agree on. It has no padding, so that memcmp can compare two. */
struct Call {
    Kind kind;
    int64_t count, type, root, place_in_group;
};

/* Carries the sends of one rank to another, a slice at a time. */
struct Channel {
    std::atomic<bool> is_full;
    size_t message_bytes;
    char slice[SLICE_BYTES];
};

/* What one rank shows the others, in shared memory. */
struct Mailbox {
    std::atomic<int64_t> barriers_reached;
    std::atomic<pid_t> process;
    int device, world_size;
    Call call;
    alignas(double) char chunk[CHUNK_BYTES];
    Channel to[MOST_RANKS];

    bool is_gone() const { return process && kill(process, 0) != 0; }
};

} // namespace

struct ncclComm {
    Mailbox *mailboxes;
    int rank, world_size;
    bool ready, finalised, aborted;
    ncclResult_t error;

    /* Collectives reach their streams only when the caller polls, which is as late as a non-blocking call may be. */
    std::vector<std::pair<cudaStream_t, sim::Work>> unqueued;

    Mailbox &own() const { return mailboxes[rank]; }

    /* Whether every rank has reached this one's latest barrier. */
    bool all_arrived() {
        for (const Mailbox *peer = mailboxes; peer < mailboxes + world_size; peer++) {
            /* This is asked first, since a peer may arrive and then end at any moment. */
            const bool gone = peer->is_gone();
            if (peer->barriers_reached >= own().barriers_reached) continue;
            if (gone) error = ncclRemoteError;
            return false;
        }
        return true;
    }
};

namespace {

int group_depth;
ncclResult_t group_status;
const char *last_error = "";

ncclResult_t misuse(const char *why) {
    last_error = why;
    return ncclInvalidUsage;
}

ncclResult_t misuse_in_group(const char *why) {
    group_status = misuse(why);
    return group_status;
}

/* The sum is rounded to its type after each rank's term, as it is at each hop of a ring. */
template <typename Number, typename Wide = Number>
void sum_chunks(const ncclComm &comm, size_t offset, void *to, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(Number); i++) {
        auto sum = (Number)0.0F;
        for (int rank = 0; rank < comm.world_size; rank++) {
            const Number term = ((const Number *)(comm.mailboxes[rank].chunk + offset))[i];
            sum = (Number)((Wide)sum + (Wide)term);
        }
        static_cast<Number *>(to)[i] = sum;
    }
}

bool check_on_device(const void *memory, size_t bytes) {
    if (sim::is_device(memory, bytes)) return true;
    sim::fault(cudaErrorIllegalAddress, "out of bounds: a collective outside device memory");
    return false;
}

/* A collective on a stream. For each chunk, all ranks send, pass a barrier, receive and pass another. */
struct Progress {
    ncclComm *comm;
    Call call;
    const char *from;
    char *to;
    size_t bytes, done; /* of one shard, if the collective has shards */
    bool has_sent;

    size_t from_bytes() const { return call.kind == REDUCE_SCATTER ? comm->world_size * bytes : bytes; }
    size_t to_bytes() const { return call.kind == ALL_GATHER ? comm->world_size * bytes : bytes; }
    bool overlaps() const { return from < to + to_bytes() && to < from + from_bytes(); }

    /* NCCL allows no other overlap. */
    bool is_in_place() const {
        if (call.kind == REDUCE_SCATTER) return to == from + comm->rank * bytes;
        if (call.kind == ALL_GATHER) return from == to + comm->rank * bytes;
        return from == to;
    }

    /* Goes as far as it can. Returns false if it must wait for another rank. */
    bool operator()() {
        if (comm->aborted) return true;
        if (!check_on_device(from, from_bytes()) || !check_on_device(to, to_bytes())) return true;
        while (done < bytes) {
            if (!comm->all_arrived()) return false;
            if (has_sent && !ranks_agree()) {
                sim::fault(cudaErrorLaunchFailure, "the ranks' collectives differ in order, count, type or root");
                return true;
            }
            const size_t size = std::min(call.kind == REDUCE_SCATTER ? SLICE_BYTES : CHUNK_BYTES, bytes - done);
            if (has_sent) {
                receive(size);
            } else {
                send(size);
            }
            comm->own().barriers_reached++;
        }
        return true;
    }

    bool ranks_agree() const {
        for (int rank = 0; rank < comm->world_size; rank++) {
            if (memcmp(&comm->mailboxes[rank].call, &call, sizeof call) != 0) return false;
        }
        return true;
    }

    void send(size_t size) {
        comm->own().call = call;
        const int shards = call.kind == REDUCE_SCATTER ? comm->world_size : 1;
        for (int shard = 0; shard < shards; shard++)
            memcpy(comm->own().chunk + shard * SLICE_BYTES, from + shard * bytes + done, size);
        has_sent = true;
    }

    void receive(size_t size) {
        if (call.kind == BROADCAST) {
            memcpy(to + done, comm->mailboxes[call.root].chunk, size);
        } else if (call.kind == ALL_GATHER) {
            for (int rank = 0; rank < comm->world_size; rank++)
                memcpy(to + rank * bytes + done, comm->mailboxes[rank].chunk, size);
        } else if (call.kind == REDUCE_SCATTER) {
            sum(comm->rank * SLICE_BYTES, size);
            if (is_in_place()) poison_other_shards(size);
        } else {
            sum(0, size);
        }
        done += size;
        has_sent = false;
    }

    void sum(size_t offset, size_t size) const {
        switch (call.type) {
        case ncclFloat64: return sum_chunks<double>(*comm, offset, to + done, size);
        case ncclFloat32: return sum_chunks<float>(*comm, offset, to + done, size);
        default: return sum_chunks<__nv_bfloat16, float>(*comm, offset, to + done, size);
        }
    }

    /* ops.h leaves them undefined. */
    void poison_other_shards(size_t size) const {
        char *shards = to - comm->rank * bytes;
        for (int rank = 0; rank < comm->world_size; rank++) {
            if (rank != comm->rank) memset(shards + rank * bytes + done, sim::POISON, size);
        }
    }
};

/* A send or a receive. */
struct Transfer {
    char *data;
    size_t bytes, done;
};

/* The sends and receives of one group, which progress together. Those with one peer keep their order. */
struct Transfers {
    ncclComm *comm;
    cudaStream_t stream;
    std::deque<Transfer> sends[MOST_RANKS], receives[MOST_RANKS];

    /* As Progress. */
    bool operator()() {
        if (comm->aborted) return true;
        bool all_ended = true;
        for (int peer = 0; peer < comm->world_size; peer++) {
            const bool gone = comm->mailboxes[peer].is_gone();
            bool moved = true;
            while (moved && !sim::fault_code) {
                moved = send_slice(peer);
                if (receive_slice(peer)) moved = true;
            }
            if (sends[peer].empty() && receives[peer].empty()) continue;
            if (gone) comm->error = ncclRemoteError;
            all_ended = false;
        }
        return all_ended || sim::fault_code;
    }

    /* These two return whether they got any further. */
    bool send_slice(int peer) {
        Channel &channel = comm->own().to[peer];
        if (sends[peer].empty() || channel.is_full) return false;
        Transfer &send = sends[peer].front();
        if (send.done == send.bytes) {
            sends[peer].pop_front();
            return true;
        }
        if (!check_on_device(send.data, send.bytes)) return false;
        const size_t size = std::min(SLICE_BYTES, send.bytes - send.done);
        memcpy(channel.slice, send.data + send.done, size);
        send.done += size;
        channel.message_bytes = send.bytes;
        channel.is_full = true;
        return true;
    }

    bool receive_slice(int peer) {
        Channel &channel = comm->mailboxes[peer].to[comm->rank];
        if (receives[peer].empty() || !channel.is_full) return false;
        Transfer &receive = receives[peer].front();
        if (channel.message_bytes != receive.bytes) {
            sim::fault(cudaErrorLaunchFailure, "a send and its receive differ in size");
            return false;
        }
        if (!check_on_device(receive.data, receive.bytes)) return false;
        const size_t size = std::min(SLICE_BYTES, receive.bytes - receive.done);
        memcpy(receive.data + receive.done, channel.slice, size);
        receive.done += size;
        channel.is_full = false;
        if (receive.done == receive.bytes) receives[peer].pop_front();
        return true;
    }
};

Transfers group_transfers; /* Its communicator is null while the group has none. */

size_t size_of(int64_t type) {
    switch (type) {
    case ncclFloat64: return sizeof(double);
    case ncclFloat32: return sizeof(float);
    case ncclBfloat16: return sizeof(__nv_bfloat16);
    default: return 1;
    }
}

/* In a ring, a rank sends all but its own share of the whole array, and in an all-reduce it does so twice. */
void tally_bytes(const Progress &progress) {
    const int64_t world_size = progress.comm->world_size;
    const auto whole = (int64_t)std::max(progress.from_bytes(), progress.to_bytes());
    const int64_t passes = progress.call.kind == ALL_REDUCE ? 2 : 1;
    sim::tally("bytes in collectives", whole);
    sim::tally("bytes sent", passes * whole * (world_size - 1) / world_size);
}

ncclResult_t start_collective(ncclComm *comm, const void *from, void *to, Call call, cudaStream_t stream) {
    const size_t size = size_of(call.type);
    if (!comm->ready || comm->finalised) return misuse_in_group("the communicator is not ready");
    if (call.root < 0 || call.root >= comm->world_size) return misuse_in_group("there is no such root");
    const bool sums = call.kind != BROADCAST && call.kind != ALL_GATHER;
    if (sums && size == 1) return misuse_in_group("the simulator does not sum that type");
    call.place_in_group = (int64_t)comm->unqueued.size();
    const Progress progress = {
        .comm = comm, .call = call, .from = (const char *)from, .to = (char *)to, .bytes = call.count * size};
    if (progress.overlaps() && !progress.is_in_place())
        return misuse_in_group("the arrays overlap, and are not in place");
    tally_bytes(progress);
    comm->unqueued.emplace_back(stream, progress);
    return group_depth ? ncclSuccess : ncclInProgress;
}

/* `queues` is the group's sends or its receives. Alone, either would block the stream, so the group is required. */
ncclResult_t add_transfer(ncclComm *comm, std::deque<Transfer> *queues, int peer, Transfer transfer,
                          cudaStream_t stream) {
    if (!group_depth) return misuse("a send or receive outside a group");
    if (!comm->ready || comm->finalised) return misuse_in_group("the communicator is not ready");
    if (peer < 0 || peer >= comm->world_size) return misuse_in_group("there is no such peer");
    if (!transfer.bytes) return misuse_in_group("an empty send or receive, on which some versions hang");
    group_transfers.comm = comm;
    group_transfers.stream = stream;
    queues[peer].push_back(transfer);
    return ncclSuccess;
}

void end_transfers() {
    const Transfers transfers = std::exchange(group_transfers, {});
    ncclComm *comm = transfers.comm;
    if (!comm->unqueued.empty()) misuse_in_group("sends and receives in a group with other collectives");
    if (transfers.sends[comm->rank].size() != transfers.receives[comm->rank].size())
        misuse_in_group("a rank's sends to itself do not match its receives");
    if (!group_status) comm->unqueued.emplace_back(transfers.stream, transfers);
}

void finish_rendezvous(ncclComm *comm) {
    comm->ready = true;
    for (const Mailbox *peer = comm->mailboxes; peer < comm->mailboxes + comm->world_size; peer++) {
        if (peer->world_size != comm->world_size) comm->error = misuse("the ranks differ in their world size");
        if (peer != &comm->own() && peer->device == comm->own().device) comm->error = misuse("Duplicate GPU detected");
    }
}

} // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    const int file = memfd_create("simulated NCCL", MFD_CLOEXEC);
    *id = {};
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
    return ftruncate(file, MOST_RANKS * sizeof(Mailbox)) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int world_size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    if (config->blocking != 0) return misuse("the communicator would block");
    if (world_size > MOST_RANKS || rank >= world_size) return misuse("there are too many ranks");
    const int file = open(id.internal, O_RDWR | O_CLOEXEC);
    void *mailboxes = mmap(nullptr, MOST_RANKS * sizeof(Mailbox), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mailboxes == MAP_FAILED) {
        last_error = "the process that made the id is gone";
        return ncclSystemError;
    }
    *made = new ncclComm{.mailboxes = static_cast<Mailbox *>(mailboxes), .rank = rank, .world_size = world_size};
    Mailbox &own = (*made)->own();
    own.device = sim::current_device;
    own.world_size = world_size;
    own.process = getpid();
    own.barriers_reached++;
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    if (!comm->ready && comm->all_arrived()) finish_rendezvous(comm);
    for (auto &[stream, work] : comm->unqueued) sim::defer_until_done(stream, std::move(work));
    comm->unqueued.clear();
    *state = comm->ready ? ncclSuccess : ncclInProgress;
    if (comm->error) *state = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    group_status = ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    group_depth--;
    if (group_transfers.comm) end_transfers();
    sim::tally("groups of collectives");
    return group_status ? group_status : ncclInProgress;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm,
                           cudaStream_t stream) {
    return start_collective(comm, from, to, {.kind = ALL_REDUCE, .count = (int64_t)count, .type = type}, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    const Call call = {.kind = BROADCAST, .count = (int64_t)count, .type = type, .root = root};
    return start_collective(comm, from, to, call, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t comm, cudaStream_t stream) {
    return start_collective(comm, from, to, {.kind = REDUCE_SCATTER, .count = (int64_t)count, .type = type}, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return start_collective(comm, from, to, {.kind = ALL_GATHER, .count = (int64_t)count, .type = type}, stream);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    const Transfer send = {.data = (char *)from, .bytes = count * size_of(type)};
    sim::tally("bytes in collectives", (int64_t)send.bytes);
    if (peer != comm->rank) sim::tally("bytes sent", (int64_t)send.bytes);
    return add_transfer(comm, group_transfers.sends, peer, send, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    const Transfer receive = {.data = (char *)to, .bytes = count * size_of(type)};
    return add_transfer(comm, group_transfers.receives, peer, receive, stream);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    comm->finalised = true;
    return ncclInProgress;
}

/* A communicator is never freed, since a stream may still hold its collectives. */
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (!comm->finalised) return misuse("not finalised");
    sim::tally("communicators destroyed");
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    comm->aborted = true;
    sim::tally("communicators aborted");
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t status) {
    return status == ncclRemoteError ? "remote process exited or there was a network error"
                                     : "refused by the simulator";
}

const char *ncclGetLastError(ncclComm_t) { return last_error; }

} // extern "C"

void *sim::nccl_function(const char *wanted) {
#define X(name)                                                                                                        \
    if (strcmp(wanted, "nccl" #name) == 0) return (void *)nccl##name;
    NCCL_FUNCTIONS(X)
#undef X
    return nullptr;
}

#else

void *sim::nccl_function(const char *) { return nullptr; }

#endif
