#include "train/snapshot.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "base/label.h"
#include "base/machine.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_sharded(const Trainer *trainer) { return trainer->optimizer.zero.stage > 0; }

static size_t bytes_of_all_arrays(const Trainer *trainer) {
    return OPTIMIZER_ARRAYS * (size_t)trainer->model->params.parameters * sizeof(float);
}

/* A double holds 48 bits exactly. */
static double host_number(void) {
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    return (double)(checksum(name, strlen(name), 0) >> 16);
}

/* Adds up the `bytes` of the ranks that are on this one's host. */
static bool sum_over_host(Ranks *ranks, int64_t *bytes, Error *err) {
    double *table = memory_new(2 * (size_t)ranks->world_size, sizeof *table, err);
    if (!table) return false;
    double *hosts = table;
    double *sizes = table + ranks->world_size;
    hosts[ranks->rank] = host_number();
    sizes[ranks->rank] = (double)*bytes;
    const bool ok = ranks_all_reduce(ranks, table, 2 * (int64_t)ranks->world_size, err);
    *bytes = 0;
    for (int rank = 0; rank < ranks->world_size; rank++) {
        if (hosts[rank] == hosts[ranks->rank]) *bytes += (int64_t)sizes[rank];
    }
    free(table);
    return ok;
}

/* A copy's pages are first touched by a save, and a process that goes over its cgroup's limit is killed unheard. A
   job's ranks on one host share that limit. All ranks call this, each with the bytes that it will copy. */
static bool check_host_memory(Ranks *ranks, size_t own_bytes, Error *err) {
    int64_t bytes = (int64_t)own_bytes;
    if (!sum_over_host(ranks, &bytes, err)) return false;
    const int64_t allowed = machine_memory("");
    if (bytes <= allowed) return true;
    return fail(err,
                "saving a checkpoint takes %s of the host's memory, but this job may use only %s; under Slurm, ask "
                "for more with --mem",
                label_bytes((double)bytes).text, label_bytes((double)allowed).text);
}

static bool allocate_pages(float **pages, size_t bytes, Error *err) {
    if (bytes == 0 || *pages) return true;
    *pages = pages_new(bytes, err);
    return *pages != NULL;
}

/* Allocates whichever of the two copies has a size and no memory yet. It fails on all ranks or none. */
static bool allocate_copies(Snapshot *snapshot, Error *err) {
    Ranks *ranks = snapshot->trainer->ranks;
    bool ok = check_host_memory(ranks, snapshot->share_bytes + snapshot->whole_bytes, err);
    ok = ok && allocate_pages(&snapshot->share_copy, snapshot->share_bytes, err);
    ok = ok && allocate_pages(&snapshot->whole_copy, snapshot->whole_bytes, err);
    return ranks_agree(ranks, ok, err);
}

bool snapshot_new(Snapshot *snapshot, Trainer *trainer, bool must_gather, Error *err) {
    *snapshot = (Snapshot){.trainer = trainer};
    const int rank = trainer->ranks->rank;
    const bool copies = !trainer_lends_arrays(trainer);
    const bool copies_whole = is_sharded(trainer) ? must_gather : copies;
    if (copies && is_sharded(trainer)) snapshot->share_bytes = trainer_share_bytes(trainer, rank);
    if (copies_whole && rank == 0) snapshot->whole_bytes = bytes_of_all_arrays(trainer);
    if (!allocate_copies(snapshot, err)) return false;

    const ParamTable *params = &trainer->model->params;
    const size_t tensor_count = (size_t)(OPTIMIZER_ARRAYS * params->count);
    snapshot->parts = memory_new(tensor_count, sizeof *snapshot->parts, err);
    snapshot->tensors = memory_new(tensor_count, sizeof *snapshot->tensors, err);
    if (!snapshot->parts || !snapshot->tensors) return false;
    if (copies || is_sharded(trainer) || rank != 0) return true;
    snapshot->zeros = memory_new((size_t)params->largest, sizeof *snapshot->zeros, err);
    return snapshot->zeros != NULL;
}

void snapshot_free(Snapshot *snapshot) {
    free(snapshot->parts);
    free(snapshot->tensors);
    free(snapshot->zeros);
    if (snapshot->share_copy) pages_free(snapshot->share_copy, snapshot->share_bytes);
    if (snapshot->whole_copy) pages_free(snapshot->whole_copy, snapshot->whole_bytes);
}

static TensorPart part_of(const Trainer *trainer, int64_t tensor, int rank) {
    const ParamTable *params = &trainer->model->params;
    const int array = (int)(tensor / params->count);
    return optimizer_part(&trainer->optimizer, array, &params->items[tensor % params->count], rank);
}

bool snapshot_take_share(Snapshot *snapshot, int array_count, Error *err) {
    Trainer *trainer = snapshot->trainer;
    Device *device = trainer->ranks->device;
    const int64_t tensor_count = array_count * trainer->model->params.count;
    for (int64_t i = 0; i < tensor_count; i++) snapshot->parts[i] = part_of(trainer, i, trainer->ranks->rank);
    sem_init(&snapshot->all_read, 0, 0);
    if (trainer_lends_arrays(trainer)) {
        trainer->borrowed = &snapshot->all_read;
        return true;
    }
    float *copy = snapshot->share_copy;
    for (int64_t i = 0; i < tensor_count; i++) {
        TensorPart *part = &snapshot->parts[i];
        if (part->count == 0) continue;
        device->ops->download(device, copy, part->values, (size_t)part->count * sizeof *copy);
        part->values = copy;
        copy += part->count;
    }
    return ranks_wait(trainer->ranks, err);
}

/* Brings a rank's part to its place in `tensor`, on rank 0's host. Another rank's is broadcast through the ranks' small
   buffer, so that no device needs room for it. */
static void gather_part(Ranks *ranks, TensorPart part, int owner, float *tensor) {
    Device *device = ranks->device;
    const int64_t buffer_floats = RANKS_BUFFER_BYTES / sizeof(float);
    if (owner == 0 && ranks->rank != 0) return;
    for (int64_t done = 0; done < part.count; done += buffer_floats) {
        void *data = ranks->rank == owner ? part.values + done : ranks->buffer;
        const int64_t bytes = min64(buffer_floats, part.count - done) * (int64_t)sizeof(float);
        if (owner != 0) {
            const Collective broadcast = {.kind = BROADCAST_BYTES, .root = owner, .data = data, .bytes = bytes};
            ranks_start_collectives(ranks, &broadcast, 1);
            device->ops->await_collectives(device);
        }
        if (ranks->rank == 0) device->ops->download(device, tensor + part.first + done, data, (size_t)bytes);
    }
}

/* The copy starts as zeros, and what no rank keeps stays so. */
static bool copy_whole(Snapshot *snapshot, int64_t tensor_count, Error *err) {
    const Trainer *trainer = snapshot->trainer;
    const ParamTable *params = &trainer->model->params;
    Ranks *ranks = trainer->ranks;
    const int owners = is_sharded(trainer) ? ranks->world_size : 1;
    float *tensor = snapshot->whole_copy;
    for (int64_t i = 0; i < tensor_count; i++) {
        for (int owner = 0; owner < owners; owner++) gather_part(ranks, part_of(trainer, i, owner), owner, tensor);
        snapshot->tensors[i] = tensor;
        if (ranks->rank == 0) tensor += params->items[i % params->count].count;
    }
    return ranks_wait(ranks, err);
}

static void borrow_whole(Snapshot *snapshot, int64_t tensor_count) {
    for (int64_t i = 0; i < tensor_count; i++) {
        const TensorPart part = part_of(snapshot->trainer, i, 0);
        snapshot->tensors[i] = part.count > 0 ? part.values : snapshot->zeros;
    }
    snapshot->trainer->borrowed = &snapshot->all_read;
}

bool snapshot_take_whole(Snapshot *snapshot, int array_count, Error *err) {
    const Trainer *trainer = snapshot->trainer;
    const int rank = trainer->ranks->rank;
    const int64_t tensor_count = array_count * trainer->model->params.count;
    if (rank == 0) sem_init(&snapshot->all_read, 0, 0);
    if (is_sharded(trainer)) {
        if (rank == 0) snapshot->whole_bytes = bytes_of_all_arrays(trainer);
        return allocate_copies(snapshot, err) && copy_whole(snapshot, tensor_count, err);
    }
    if (rank != 0) return true;
    if (!trainer_lends_arrays(trainer)) return copy_whole(snapshot, tensor_count, err);
    borrow_whole(snapshot, tensor_count);
    return true;
}
