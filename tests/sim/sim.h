/* The simulator's parts, as they see each other. lmpipe-cuda(7) says what it checks and what it cannot. */
#pragma once

#include "tests/sim/twins.h"

#include <functional>
#include <map>
#include <string>

namespace sim {

constexpr int WARP_SIZE = 32;
constexpr int POISON = 0xff; /* Memory that is filled with this byte reads as NaN in every floating-point dtype. */
constexpr size_t MOST_SHARED_BYTES = 227 << 10; /* Hopper allows a block this much. */
constexpr unsigned LARGEST_CLUSTER = 2;

enum Access { READ, WRITE };

/* settings.cpp */

/* LMPIPE_SIM is a list of NAME=NUMBER with commas between, in which a bare NAME means NAME=1. */
int64_t setting(const char *name, int64_t otherwise = 0);

/* Adds to a count that goes, with each kernel's launches, to the file LMPIPE_SIM_LOG when the process ends. */
void tally(const char *name, int64_t amount = 1);
int64_t tallied(const char *name);

/* fibres.cpp */

/* Runs a launch's blocks, and each block's warps and lanes, in a new random order. */
void run_grid(const Launch &launch);

/* Unless it is 0, a launch runs only this many of its last blocks, so that a test can afford arrays of any size. */
extern unsigned last_blocks_only;

/* The thread that is running. The race check counts time in epochs: an epoch is what one warp does between two
   barriers, of the warp or of the block. */
struct Running {
    bool active;
    unsigned rank;
    uint64_t epoch;
    uint64_t warp_began;  /* this warp's first epoch since the block's last barrier */
    uint64_t block_began; /* any warp's first epoch since then */
    const char *stack_low, *stack_high;
};
extern Running running;
constexpr uint64_t EPOCH = 64; /* Epochs lie this far apart, so that one number can hold an epoch plus a lane. */

/* Waits until every lane of the warp is at this source line. `operation` is then called once, with each lane's
   `operands`. Shuffles, ldmatrix and mma are made of this. */
using WarpOperation = void(void *const operands[WARP_SIZE]);
void run_across_warp(WarpOperation *operation, void *operands, int line);

/* Other warps run until `is_ready` holds. Every lane must be at this source line. */
void wait_until(const std::function<bool()> &is_ready, int line);

/* The running block's place in its cluster, and how many blocks that has. */
inline unsigned cluster_rank() { return running.rank; }
unsigned cluster_size();

/* The first fault is kept, as a GPU's context keeps it, and ends the kernel if one is running. */
void fault(cudaError_t code, const char *format, ...) __attribute__((format(printf, 2, 3)));
extern cudaError_t fault_code;
extern std::string fault_text;

/* device_memory.cpp */

void *allocate(size_t bytes);
bool release(void *memory);
int64_t allocated_bytes();
bool is_device(const void *memory, size_t bytes);
void fill(void *memory, int value, size_t bytes);

/* Device memory is mapped only while the device works, so the host faults if it touches any. */
void expose_device_memory();
void hide_device_memory();

/* accesses.cpp */

void start_shared_memory(size_t bytes);
bool is_shared(const void *address);

/* The shared memory of this block of the cluster, and a check that these bytes from its start are within the launch's.
 */
char *shared_memory_of(unsigned rank);
void check_shared_bounds(size_t offset, size_t bytes);

/* Checks bounds and, in shared memory, races. */
void check_access(const void *address, size_t bytes, Access access);

/* warp_operations.cpp */

void forget_copies();

/* tma.cpp */

void forget_mbarriers();

/* Lands one of the copies that are under way, if there is any. */
bool land_a_tma_copy();
void check_no_tma_copy_is_left();
void *driver_function(const char *name);

/* wgmma.cpp */

void forget_wgmmas();
void check_no_wgmma_is_left();

/* runtime.cpp */

/* Nothing runs until the host waits for that stream, or for one that waits for it. */
cudaError_t defer(cudaStream_t stream, std::function<void()> work);

/* The same for work that waits for another process: it is tried again until it returns true. */
using Work = std::function<bool()>;
cudaError_t defer_until_done(cudaStream_t stream, Work work);
extern int current_device;

/* Events read this clock. Only the settings `fastest` and `tick` move it, so no speed figure comes from here. */
extern double clock_milliseconds;

/* capture.cpp */

/* Whether a stream is part of a capture, and whether an event was last recorded in one. */
bool is_captured(cudaStream_t stream);
bool is_captured(cudaEvent_t event);

/* Each gives an error, and spoils the capture, if that forbids what its caller is about to do. */
cudaError_t forbid_if_captured(cudaStream_t stream);
cudaError_t forbid_if_captured(cudaEvent_t event);
cudaError_t forbid_allocation();
cudaError_t forbid_default_stream();

/* An error of capture does not poison the context as a fault does. As in CUDA, it stays until cudaGetLastError. */
cudaError_t take_last_error();

cudaError_t capture_work(cudaStream_t stream, Work work);
void capture_record(cudaEvent_t event, cudaStream_t stream);
cudaError_t capture_wait(cudaStream_t stream, cudaEvent_t event);

/* census.cpp */

/* While this is set, work is counted by its kernel's or library's name, and its results mean nothing. */
extern bool takes_census;
struct Traffic {
    int64_t calls, bytes;
    int64_t repeated_bytes; /* those of them that a launch had read before */
};

/* Weights and tables, which every token reads and which are small enough to stay in a cache. */
struct AddressRange {
    const char *begin, *end;
};
extern AddressRange census_cached;
extern std::map<std::string, Traffic> census;

struct BlockRange {
    unsigned first, count;
};
BlockRange census_sample(const Launch &launch);
void census_note(const void *address, size_t bytes, Access access);
void census_finish(const Launch &launch);
void census_add(const std::string &name, size_t bytes);

/* nccl.cpp and cudnn_descriptors.cpp. These answer dlsym, with null for a name that is not theirs. */

void *nccl_function(const char *name);
void *cudnn_function(const char *name);

} // namespace sim
