/* Hopper's mbarriers, and the copies of its TMA that they count. A copy's target is poison from its start until it
   lands, which is as late as it can. */
#include "tests/sim/fragments.h"
#include "tests/sim/sim.h"

#include <list>
#include <vector>

namespace sim {
namespace {

constexpr int ELEMENT_BYTES = 2, ROW_BYTES = 128;

struct Phases {
    int arrivals, arrivals_left;
    int64_t bytes_left; /* A multicast may land before its bytes are announced. */
    unsigned ended;

    void settle() {
        if (arrivals_left > 0 || bytes_left != 0) return;
        arrivals_left = arrivals;
        ended++;
    }
};

std::map<const char *, Phases> mbarriers;

/* The mbarrier with the same place in that block. */
Phases &phases_of(const Mbarrier &barrier, unsigned rank = cluster_rank()) {
    if (rank >= cluster_size()) fault(cudaErrorIllegalAddress, "out of bounds: the cluster has no block %u", rank);
    const auto found = mbarriers.find(shared_memory_of(rank) + shared_address(&barrier));
    if (found == mbarriers.end()) fault(cudaErrorLaunchFailure, "race: an mbarrier is used before it is initialised");
    return found->second;
}

void arrive(Phases &phases, int bytes) {
    if (phases.arrivals_left == 0) fault(cudaErrorLaunchFailure, "race: too many arrivals in an mbarrier's phase");
    phases.bytes_left += bytes;
    phases.arrivals_left--;
    phases.settle();
}

struct TensorMap {
    const char *data;
    int64_t rows, columns, stride_bytes;
    int box_rows;
};

struct Copy {
    char *to;
    std::vector<char> bytes;
    Phases *counted_at;
};
std::list<Copy> copies;

void start_copy(void *to, std::vector<char> bytes, const Mbarrier &barrier, unsigned rank) {
    Phases &phases = phases_of(barrier, rank);
    check_shared_bounds(shared_address(to), bytes.size());
    char *target = shared_memory_of(rank) + shared_address(to);
    memset(target, POISON, bytes.size());
    copies.push_back({.to = target, .bytes = std::move(bytes), .counted_at = &phases});
}

void read_device(char *to, const char *from, size_t bytes) {
    if (!is_device(from, bytes)) fault(cudaErrorIllegalAddress, "out of bounds: TMA reads %p", from);
    if (takes_census) census_note(from, bytes, READ);
    memcpy(to, from, bytes);
}

/* The box as it is to lie at `to`. */
std::vector<char> read_box(const void *to, const CUtensorMap &encoded, int first_row, int first_column) {
    constexpr int PIECE = 16;
    TensorMap map;
    memcpy(&map, &encoded, sizeof map);
    if (shared_address(to) % 1024) fault(cudaErrorMisalignedAddress, "misaligned box at %p", to);
    std::vector<char> box((size_t)map.box_rows * ROW_BYTES);
    for (unsigned at = 0; at < box.size(); at += PIECE) {
        const int64_t row = (int64_t)first_row + at / ROW_BYTES;
        const int64_t column = first_column + at % ROW_BYTES / ELEMENT_BYTES;
        if (row >= map.rows || column >= map.columns) continue;
        const int64_t bytes = min<int64_t>(PIECE, (map.columns - column) * ELEMENT_BYTES);
        read_device(&box[swizzled(at)], map.data + row * map.stride_bytes + column * ELEMENT_BYTES, bytes);
    }
    return box;
}

/* It takes only the one kind of map that the back end makes, under the rules that cuda.h gives. */
CUresult encode_tiled(CUtensorMap *encoded, CUtensorMapDataType type, cuuint32_t rank, void *data,
                      const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                      const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                      CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
    if (type != CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || rank != 2 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
        swizzle != CU_TENSOR_MAP_SWIZZLE_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ||
        box[0] * ELEMENT_BYTES != ROW_BYTES || steps[0] != 1 || steps[1] != 1) {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    const bool is_aligned = (uintptr_t)encoded % 64 == 0 && (uintptr_t)data % 16 == 0 && strides[0] % 16 == 0;
    const bool has_sizes = sizes[0] > 0 && sizes[1] > 0 && strides[0] >= sizes[0] * ELEMENT_BYTES;
    if (!is_aligned || !has_sizes || box[1] == 0 || box[1] > 256) return CUDA_ERROR_INVALID_VALUE;
    const TensorMap map = {.data = static_cast<char *>(data),
                           .rows = (int64_t)sizes[1],
                           .columns = (int64_t)sizes[0],
                           .stride_bytes = (int64_t)strides[0],
                           .box_rows = (int)box[1]};
    memcpy(encoded, &map, sizeof map);
    return CUDA_SUCCESS;
}

} // namespace

void forget_mbarriers() {
    copies.clear();
    mbarriers.clear();
}

bool land_a_tma_copy() {
    if (copies.empty()) return false;
    const Copy &copy = copies.front();
    memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
    copy.counted_at->bytes_left -= (int64_t)copy.bytes.size();
    copy.counted_at->settle();
    copies.pop_front();
    return true;
}

void check_no_tma_copy_is_left() {
    for (const auto &[address, phases] : mbarriers) {
        if (phases.bytes_left != 0)
            fault(cudaErrorLaunchFailure, "a block ended while TMA's bytes were unaccounted for");
    }
}

void *driver_function(const char *name) {
    return strcmp(name, "cuTensorMapEncodeTiled") == 0 ? (void *)encode_tiled : nullptr;
}

} // namespace sim

void mbarrier_init(Mbarrier &barrier, int arrivals) {
    sim::check_shared_bounds(shared_address(&barrier), sizeof barrier);
    sim::mbarriers[reinterpret_cast<char *>(&barrier)] = {.arrivals = arrivals, .arrivals_left = arrivals};
}

void mbarrier_arrive(Mbarrier &barrier) { sim::arrive(sim::phases_of(barrier), 0); }
void mbarrier_arrive_in(Mbarrier &barrier, int block) { sim::arrive(sim::phases_of(barrier, block), 0); }
void mbarrier_arrive_expecting(Mbarrier &barrier, int bytes) { sim::arrive(sim::phases_of(barrier), bytes); }

void mbarrier_wait(Mbarrier &barrier, int parity, int line) {
    const sim::Phases &phases = sim::phases_of(barrier);
    sim::wait_until([&phases, parity] { return (int)(phases.ended % 2) != parity; }, line);
}

void tma_load(void *to, const CUtensorMap &map, int row, int column, Mbarrier &barrier) {
    sim::start_copy(to, sim::read_box(to, map, row, column), barrier, sim::cluster_rank());
}

void tma_multicast(void *to, const CUtensorMap &map, int row, int column, Mbarrier &barrier) {
    const std::vector<char> box = sim::read_box(to, map, row, column);
    for (const unsigned rank : {0, 1}) sim::start_copy(to, box, barrier, rank);
}

void tma_load_bytes(void *to, const void *from, int bytes, Mbarrier &barrier) {
    if (((uintptr_t)to | (uintptr_t)from | bytes) % 16)
        sim::fault(cudaErrorMisalignedAddress, "misaligned copy from %p", from);
    std::vector<char> read(bytes);
    sim::read_device(read.data(), static_cast<const char *>(from), bytes);
    sim::start_copy(to, std::move(read), barrier, sim::cluster_rank());
}
