/* A stand-in for the CUDA runtime. It refuses the default stream and copies through pageable memory, which a real one
   would take at the price of making the host wait. */
#include "tests/sim/sim.h"

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <stdio.h>
#include <unistd.h>

struct CUstream_st {
    std::deque<sim::Work> queue;
    int64_t done = 0;
    bool is_high_priority = false;

    int64_t queued() const { return done + (int64_t)queue.size(); }

    /* Runs work until `count` pieces are done. Returns false if it has to wait for another process first. */
    bool run_until(int64_t count) {
        while (done < count) {
            const sim::Work &work = queue.front();
            if (!sim::fault_code && !work()) return false;
            queue.pop_front();
            done++;
        }
        return true;
    }
};

struct CUevent_st {
    cudaStream_t stream;
    int64_t position; /* The event has happened once its stream has done this many pieces of work. */
    std::shared_ptr<double> milliseconds;
};

namespace {

std::set<cudaStream_t> streams;
std::map<const char *, size_t, std::greater<>> pinned; /* each block's start and size, the highest first */
std::map<const void *, size_t> shared_allowances;      /* the shared memory that each kernel has asked for */

int capability() { return (int)sim::setting("capability", 90); }

/* Unless a test asks for Hopper, this is what the smallest card with bf16 allows a block. */
size_t most_shared_bytes() { return sim::setting("hopper") ? sim::MOST_SHARED_BYTES : 99 << 10; }
int64_t total_memory() { return sim::setting("megabytes", 1 << 20) << 20; }

bool is_pinned(const void *memory, size_t bytes) {
    const char *at = static_cast<const char *>(memory);
    const auto block = pinned.lower_bound(at);
    return block != pinned.end() && at + bytes <= block->first + block->second;
}

/* With the setting eager-collectives, a stream of high priority runs as early as it can, rather than as late.
   Returns whether `stream` has finished its work. */
bool advance(cudaStream_t stream) {
    bool finished = true;
    sim::expose_device_memory();
    for (cudaStream_t other : streams) {
        if (other->is_high_priority && sim::setting("eager-collectives")) finished &= other->run_until(other->queued());
    }
    finished = finished && stream->run_until(stream->queued());
    sim::hide_device_memory();
    if (!finished) usleep(100);
    return finished;
}

cudaError_t finish(cudaStream_t stream) {
    while (!advance(stream)) {
    }
    return sim::fault_code;
}

cudaError_t refuse(cudaError_t code, const char *why) {
    sim::fault(code, "%s", why);
    return code;
}

} // namespace

int sim::current_device;
double sim::clock_milliseconds;

cudaError_t sim::defer(cudaStream_t stream, std::function<void()> work) {
    return defer_until_done(stream, [work = std::move(work)] {
        work();
        return true;
    });
}

cudaError_t sim::defer_until_done(cudaStream_t stream, Work work) {
    if (const cudaError_t refusal = stream ? cudaSuccess : forbid_default_stream()) return refusal;
    if (!streams.count(stream))
        return refuse(cudaErrorInvalidResourceHandle, "work on the default stream, or on one that is gone");
    if (is_captured(stream)) return capture_work(stream, std::move(work));
    stream->queue.push_back(std::move(work));
    return fault_code;
}

cudaError_t sim::enqueue(const Launch &launch, cudaStream_t stream) {
    if (!launch.blocks || launch.blocks > INT32_MAX || !launch.threads || launch.threads > 1024 ||
        launch.threads % WARP_SIZE) {
        return refuse(cudaErrorInvalidConfiguration,
                      "launch limit: a grid has 1 to 2^31 - 1 blocks, of 1 to 32 whole warps");
    }
    if (launch.cluster > LARGEST_CLUSTER || launch.blocks % launch.cluster || launch.cluster * launch.threads > 1024)
        return refuse(cudaErrorInvalidClusterSize, "launch limit: a grid has whole clusters, of 1,024 threads at most");
    if (launch.shared_bytes > max(size_t{48} << 10, shared_allowances[launch.function])) {
        return refuse(cudaErrorInvalidValue, "launch limit: over 48 KB of shared memory must be asked for");
    }
    defer(stream, [launch] { run_grid(launch); });
    return cudaGetLastError();
}

extern "C" {

cudaError_t cudaDriverGetVersion(int *version) {
    *version = (int)sim::setting("driver", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (sim::setting("driver", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
    *count = (int)sim::setting("devices", 1);
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int index) {
    if (index >= sim::setting("devices", 1)) return cudaErrorInvalidDevice;
    sim::current_device = index;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int) {
    *card = {};
    snprintf(card->name, sizeof card->name, "simulated GPU");
    card->major = capability() / 10;
    card->minor = capability() % 10;
    card->multiProcessorCount = (int)sim::setting("multiprocessors", 132);
    card->sharedMemPerBlockOptin = most_shared_bytes();
    return cudaSuccess;
}

/* The clocks are 0 unless a test sets them, so that there is no peak and no MFU is shown. */
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    switch (attribute) {
    case cudaDevAttrClockRate: *value = (int)sim::setting("kilohertz"); break;
    case cudaDevAttrMemoryClockRate: *value = (int)sim::setting("memory-kilohertz"); break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = 5120; break;
    default: return cudaErrorNotSupported;
    }
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *code, const void *) {
    *code = {};
    code->ptxVersion = (int)sim::setting("built-for", capability());
    return code->ptxVersion > capability() ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
    if ((size_t)value > most_shared_bytes())
        return refuse(cudaErrorInvalidValue, "launch limit: more shared memory than the card has");
    shared_allowances[function] = value;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() { return sim::fault_code ? sim::fault_code : sim::take_last_error(); }
const char *cudaGetErrorString(cudaError_t code) {
    if (code == sim::fault_code) return sim::fault_text.c_str();
    return code == cudaErrorMemoryAllocation ? "out of memory" : "refused by the simulator";
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = total_memory();
    *free = *total - sim::allocated_bytes();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    if (const cudaError_t refusal = sim::forbid_allocation()) return refusal;
    sim::tally("allocations");
    *memory = sim::allocated_bytes() + (int64_t)bytes <= total_memory() ? sim::allocate(bytes) : nullptr;
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

/* The real one does not promise to wait, so this one never does: work that is still queued on this memory faults. */
cudaError_t cudaFree(void *memory) {
    if (const cudaError_t refusal = sim::forbid_allocation()) return refusal;
    return sim::release(memory) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    if (const cudaError_t refusal = sim::forbid_allocation()) return refusal;
    sim::tally("allocations");
    *memory = malloc(bytes);
    pinned[static_cast<char *>(*memory)] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    if (const cudaError_t refusal = sim::forbid_allocation()) return refusal;
    if (!pinned.erase(static_cast<char *>(memory))) return cudaErrorInvalidValue;
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return sim::defer(stream, [=] {
        const bool can_read = kind == cudaMemcpyHostToDevice ? is_pinned(from, bytes) : sim::is_device(from, bytes);
        const bool can_write = kind == cudaMemcpyDeviceToHost ? is_pinned(to, bytes) : sim::is_device(to, bytes);
        if (!can_read || !can_write)
            return sim::fault(cudaErrorInvalidValue, "out of bounds: a copy outside device and pinned memory");
        memcpy(to, from, bytes);
        sim::census_add("copies", bytes);
    });
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    return sim::defer(stream, [=] {
        sim::census_add("memset", bytes);
        if (!sim::is_device(memory, bytes))
            return sim::fault(cudaErrorInvalidValue, "out of bounds: a memset outside device memory");
        sim::fill(memory, value, bytes);
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new CUstream_st;
    streams.insert(*stream);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    cudaStreamCreateWithFlags(stream, flags);
    (*stream)->is_high_priority = priority < 0;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    if (const cudaError_t refusal = sim::forbid_if_captured(stream)) return refusal;
    return advance(stream) ? sim::fault_code : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (const cudaError_t refusal = sim::forbid_if_captured(stream)) return refusal;
    sim::tally("waits");
    return finish(stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    finish(stream);
    streams.erase(stream);
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (sim::is_captured(stream) || sim::is_captured(event)) return sim::capture_wait(stream, event);
    return sim::defer_until_done(stream, [recorded = *event] {
        return !streams.count(recorded.stream) || recorded.stream->run_until(recorded.position);
    });
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new CUevent_st{};
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    sim::capture_record(event, stream);
    if (sim::is_captured(stream)) {
        *event = {};
        return cudaSuccess;
    }
    *event = {.stream = stream, .position = stream->queued() + 1, .milliseconds = std::make_shared<double>()};
    return sim::defer(stream, [time = event->milliseconds] {
        sim::clock_milliseconds += (double)sim::setting("tick");
        *time = sim::clock_milliseconds;
    });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    for (cudaEvent_t event : {start, end}) {
        if (const cudaError_t refusal = sim::forbid_if_captured(event)) return refusal;
        if (!event->stream) return cudaErrorInvalidResourceHandle;
        if (event->stream->done < event->position) return cudaErrorNotReady;
    }
    *milliseconds = (float)(*end->milliseconds - *start->milliseconds);
    return cudaSuccess;
}

} // extern "C"
