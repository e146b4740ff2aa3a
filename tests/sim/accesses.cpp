/* Every load and store of a kernel comes here. The back end is compiled with -fsanitize=thread,alignment but not linked
   with those sanitizers: the calls that the compiler plants for them are answered below. */
#include "tests/sim/sim.h"

/* The linker's names for the two ends of this program or module, which holds a kernel's constants and arguments. */
extern "C" const char __ehdr_start[], _end[];

namespace sim {
namespace {

constexpr size_t WORD = 4;
constexpr size_t MARGIN = 1 << 20; /* An overrun by less than this is still known to be one of shared memory. */
alignas(1024) char shared[LARGEST_CLUSTER][MOST_SHARED_BYTES + MARGIN];
size_t shared_bytes;

/* The last write and the last read of each word of shared memory, each as an epoch plus a lane. */
constexpr uint64_t SEVERAL_LANES = EPOCH - 1;
struct History {
    uint64_t write, read;
};
History cluster_histories[LARGEST_CLUSTER][MOST_SHARED_BYTES / WORD];

/* These two say whether an earlier touch was another thread's, with no barrier between the two since. Both
   rely on unsigned wrap-around to test a range with one comparison, because every access pays for them. */
bool by_other_warp(uint64_t touch) { return touch - running.block_began < running.warp_began - running.block_began; }
bool by_other_lane(uint64_t touch, uint64_t now) { return (touch ^ now) - 1 < EPOCH - 1; }

void check_shared(size_t offset, size_t bytes, Access access) {
    check_shared_bounds(offset, bytes);
    History *histories = cluster_histories[cluster_rank()];
    const uint64_t now = running.epoch + threadIdx.x % WARP_SIZE;
    for (History *word = histories + offset / WORD; word <= histories + (offset + bytes - 1) / WORD; word++) {
        const auto [write, read] = *word;
        const bool follows_write = by_other_warp(write) || by_other_lane(write, now);
        const bool overtakes_read = access == WRITE && (by_other_warp(read) || by_other_lane(read, now));
        if (follows_write || overtakes_read)
            return fault(cudaErrorLaunchFailure, "race on byte %zu of shared memory", offset);
        if (access == WRITE) {
            word->write = now;
        } else if (!by_other_warp(read)) {
            word->read = by_other_lane(read, now) ? now | SEVERAL_LANES : now;
        }
    }
}

} // namespace

void start_shared_memory(size_t bytes) {
    shared_bytes = bytes;
    for (unsigned rank = 0; rank < cluster_size(); rank++) memset(shared[rank], POISON, bytes);
}

char *shared_memory_of(unsigned rank) { return shared[rank]; }

void check_shared_bounds(size_t offset, size_t bytes) {
    if (offset > shared_bytes || bytes > shared_bytes - offset)
        fault(cudaErrorIllegalAddress, "out of bounds: byte %zu of %zu in shared memory", offset, shared_bytes);
}

bool is_shared(const void *address) { return (uintptr_t)address - (uintptr_t)shared < sizeof shared; }

void check_access(const void *address, size_t bytes, Access access) {
    const char *at = static_cast<const char *>(address);
    if (!running.active || (at >= running.stack_low && at < running.stack_high)) return;
    if (is_shared(at)) return check_shared(at - shared[cluster_rank()], bytes, access);
    if (takes_census && is_device(at, bytes)) census_note(at, bytes, access);
    const bool reads_constant = access == READ && at >= __ehdr_start && at < _end;
    if (reads_constant || is_device(at, bytes)) return;
    fault(cudaErrorIllegalAddress, "out of bounds: a %s of %zu bytes at %p, which is no device memory",
          access == WRITE ? "write" : "read", bytes, address);
}

} // namespace sim

void *shared_memory() { return sim::shared[sim::cluster_rank()]; }

#define ANSWER(name, bytes, access)                                                                                    \
    [[gnu::flatten]] void __tsan_##name(const void *address) { sim::check_access(address, bytes, access); }
#define ANSWER_SIZE(bytes)                                                                                             \
    ANSWER(read##bytes, bytes, sim::READ);                                                                             \
    ANSWER(write##bytes, bytes, sim::WRITE);                                                                           \
    ANSWER(unaligned_read##bytes, bytes, sim::READ);                                                                   \
    ANSWER(unaligned_write##bytes, bytes, sim::WRITE)

extern "C" {
ANSWER_SIZE(1);
ANSWER_SIZE(2);
ANSWER_SIZE(4);
ANSWER_SIZE(8);
ANSWER_SIZE(16);
void __tsan_read_range(const void *address, size_t bytes) { sim::check_access(address, bytes, sim::READ); }
void __tsan_write_range(const void *address, size_t bytes) { sim::check_access(address, bytes, sim::WRITE); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1(void *, void *address) {
    sim::fault(cudaErrorMisalignedAddress, "misaligned access at %p", address);
}
}
