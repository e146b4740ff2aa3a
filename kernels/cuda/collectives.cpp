/* Collectives between ranks, through NCCL, on a stream of their own.

   A collective whose peer has gone never ends. So the communicator does not block, and once there is one the host
   polls, and aborts it on an error or when the other ranks are given up. */
#include "kernels/cuda/graphs.h"
#include "kernels/cuda/nccl_library.h"

#ifdef HAS_NCCL

#include <sched.h>
#include <string.h>
#include <string>

static_assert(sizeof(ncclUniqueId) == COMM_ID_BYTES);

struct Collectives {
    ncclComm_t communicator;
    int rank;
    cudaStream_t stream;
    cudaEvent_t ready; /* The compute stream has made a group's operands. */
    cudaEvent_t done;  /* The last group has ended. */
    bool is_pending;   /* The compute stream has not been told to wait for that. */
    bool (*given_up)(void);
};

namespace {

Nccl nccl;

void abort_comm(Gpu *gpu, const char *cause) {
    Collectives &own = *gpu->collectives;
    gpu_fail(gpu, "a collective", cause);
    if (own.communicator) nccl.CommAbort(own.communicator);
    own.communicator = nullptr;
}

/* Returns whether the communicator is still sound after a call that gave `status`. */
bool check(Gpu *gpu, ncclResult_t status) {
    if (status != ncclSuccess && status != ncclInProgress) {
        const std::string cause = std::string(nccl.GetErrorString(status)) + "; " + nccl.GetLastError(nullptr);
        abort_comm(gpu, cause.c_str());
    } else if (gpu->collectives->given_up()) {
        abort_comm(gpu, "the other ranks did not answer in time");
    }
    return !gpu->failed;
}

ncclResult_t state_of(const Collectives &own) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = nccl.CommGetAsyncError(own.communicator, &state);
    return status == ncclSuccess ? state : status;
}

/* Waits for a call that may have returned before it was done. */
bool complete(Gpu *gpu, ncclResult_t status) {
    while (check(gpu, status) && status == ncclInProgress) {
        status = state_of(*gpu->collectives);
        sched_yield();
    }
    return !gpu->failed;
}

/* NCCL counts elements, of these types. */
struct Elements {
    ncclDataType_t type;
    size_t size;
};

Elements elements_of(CollectiveKind kind) {
    switch (kind) {
    case ALL_REDUCE_DOUBLES: return {.type = ncclFloat64, .size = sizeof(double)};
    case ALL_REDUCE_FLOATS:
    case REDUCE_SCATTER_FLOATS: return {.type = ncclFloat32, .size = sizeof(float)};
    case ALL_REDUCE_BF16:
    case REDUCE_SCATTER_BF16: return {.type = ncclBfloat16, .size = sizeof(uint16_t)};
    default: return {.type = ncclUint8, .size = 1};
    }
}

ncclResult_t queue(const Collectives &own, const Collective &op) {
    if (op.bytes == 0) return ncclSuccess; /* Some versions of NCCL hang on an empty send. */
    const auto [type, size] = elements_of(op.kind);
    const size_t count = op.bytes / size;
    switch (op.kind) {
    case REDUCE_SCATTER_FLOATS:
    case REDUCE_SCATTER_BF16: {
        void *own_shard = static_cast<char *>(op.data) + own.rank * op.bytes;
        return nccl.ReduceScatter(op.data, own_shard, count, type, ncclSum, own.communicator, own.stream);
    }
    case ALL_GATHER_BYTES: return nccl.AllGather(op.from, op.data, count, type, own.communicator, own.stream);
    case BROADCAST_BYTES: return nccl.Broadcast(op.data, op.data, count, type, op.root, own.communicator, own.stream);
    case SEND_BYTES: return nccl.Send(op.data, count, type, op.root, own.communicator, own.stream);
    case RECEIVE_BYTES: return nccl.Recv(op.data, count, type, op.root, own.communicator, own.stream);
    default: break;
    }
    return nccl.AllReduce(op.data, op.data, count, type, ncclSum, own.communicator, own.stream);
}

/* Its priority is the highest, or a long run of kernels would keep the collectives waiting. */
bool open_stream(Gpu *gpu) {
    Collectives &own = *gpu->collectives;
    int least = 0;
    int greatest = 0;
    gpu_check(gpu, cudaDeviceGetStreamPriorityRange(&least, &greatest), "starting");
    gpu_check(gpu, cudaStreamCreateWithPriority(&own.stream, cudaStreamNonBlocking, greatest), "starting");
    for (cudaEvent_t *event : {&own.ready, &own.done})
        gpu_check(gpu, cudaEventCreateWithFlags(event, cudaEventDisableTiming), "starting");
    return !gpu->failed;
}

bool open_communicator(Gpu *gpu, const Communicator *comm) {
    Collectives &own = *gpu->collectives;
    ncclUniqueId id;
    memcpy(&id, comm->id, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (!check(gpu, nccl.CommInitRankConfig(&own.communicator, comm->world_size, id, comm->rank, &config)))
        return false;
    if (!complete(gpu, ncclInProgress)) return false;
    return gpu_measure_memory(gpu); /* NCCL has taken some for its buffers. */
}

} // namespace

bool collectives_load(Error *err) {
    if (nccl.load(dlopen(NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL))) return true;
    return fail(err, "cannot load NCCL (%s); install it, or add the folder that holds %s to LD_LIBRARY_PATH", dlerror(),
                NCCL_LIBRARY);
}

bool gpu_comm_unique_id(Device *, Communicator *comm, Error *err) {
    if (!collectives_load(err)) return false;
    ncclUniqueId id;
    const ncclResult_t status = nccl.GetUniqueId(&id);
    if (status != ncclSuccess)
        return fail(err, "NCCL cannot start: %s; %s", nccl.GetErrorString(status), nccl.GetLastError(nullptr));
    memcpy(comm->id, &id, sizeof id);
    return true;
}

bool gpu_comm_init(Device *device, const Communicator *comm, Error *err) {
    Gpu *gpu = gpu_of(device);
    if (!collectives_load(err)) return false;
    gpu->collectives = std::make_shared<Collectives>();
    gpu->collectives->rank = comm->rank;
    gpu->collectives->given_up = comm->given_up;
    if (open_stream(gpu) && open_communicator(gpu, comm)) return true;
    *err = gpu->failure;
    return false;
}

void gpu_start_collectives(Device *device, const Collective *collectives, int64_t count) {
    Gpu *gpu = gpu_of(device);
    Collectives &own = *gpu->collectives;
    if (count == 0) return;
    graph_break(gpu);
    if (gpu->failed) return;
    if (!gpu_check(gpu, cudaEventRecord(own.ready, gpu->stream), "a collective")) return;
    if (!gpu_check(gpu, cudaStreamWaitEvent(own.stream, own.ready, 0), "a collective")) return;
    if (!check(gpu, nccl.GroupStart())) return;
    for (int64_t i = 0; i < count; i++) queue(own, collectives[i]); /* The group's end returns their first error. */
    if (!complete(gpu, nccl.GroupEnd())) return;
    gpu_check(gpu, cudaEventRecord(own.done, own.stream), "a collective");
    own.is_pending = true;
}

void gpu_await_collectives(Device *device) {
    Gpu *gpu = gpu_of(device);
    Collectives *own = gpu->collectives.get();
    if (!own || !own->is_pending || gpu->failed) return;
    graph_break(gpu);
    own->is_pending = false;
    gpu_check(gpu, cudaStreamWaitEvent(gpu->stream, own->done, 0), "a collective");
}

bool gpu_synchronise(Gpu *gpu) {
    Collectives *own = gpu->collectives.get();
    if (!own) return gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "a kernel or copy");
    if (gpu->failed) {
        abort_comm(gpu, "");
        return false;
    }
    cudaError_t status = cudaStreamQuery(gpu->stream);
    while (status == cudaErrorNotReady && check(gpu, state_of(*own))) {
        sched_yield();
        status = cudaStreamQuery(gpu->stream);
    }
    return gpu_check(gpu, status, "a kernel or copy");
}

void gpu_comm_destroy(Device *device, bool together) {
    Gpu *gpu = gpu_of(device);
    Collectives *own = gpu->collectives.get();
    if (!own) return;
    if (together && !gpu->failed && complete(gpu, nccl.CommFinalize(own->communicator))) {
        nccl.CommDestroy(own->communicator);
    } else if (own->communicator) {
        nccl.CommAbort(own->communicator);
    }
    for (cudaEvent_t event : {own->ready, own->done}) {
        if (event) cudaEventDestroy(event);
    }
    if (own->stream) cudaStreamDestroy(own->stream);
    gpu->collectives.reset();
}

#else

bool collectives_load(Error *err) { return fail(err, "this build has no NCCL; install its headers and build again"); }
bool gpu_comm_unique_id(Device *, Communicator *, Error *err) { return collectives_load(err); }
bool gpu_comm_init(Device *, const Communicator *, Error *err) { return collectives_load(err); }
void gpu_start_collectives(Device *, const Collective *, int64_t) {}
void gpu_await_collectives(Device *) {}
bool gpu_synchronise(Gpu *gpu) { return gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "a kernel or copy"); }
void gpu_comm_destroy(Device *, bool) {}

#endif
