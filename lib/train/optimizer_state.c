/* The optimizer's arrays: their memory, loading them at the start, and gathering them for a checkpoint. */
#include "train/optimizer.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "base/memory.h"

#include <stdlib.h>

const char *const OPTIMIZER_STATES[OPTIMIZER_ARRAYS] = {
    [WEIGHTS_ARRAY] = NULL, [FIRST_MOMENT] = "adamw.m", [SECOND_MOMENT] = "adamw.v"};

static bool has_slice(const Optimizer *optimizer, int array, const Slice *slice) {
    const TrainOptions *options = optimizer->options;
    return array != SECOND_MOMENT || !optimizer_uses_muon(options, slice->param) || options->normuon;
}

/* How many of a slice's floats an array that has it holds. A tensor of Muon's is never cut, so it is one slice. */
static int64_t held_count(const Optimizer *optimizer, int array, const Slice *slice) {
    const Param *param = slice->param;
    if (array != SECOND_MOMENT || !optimizer_uses_muon(optimizer->options, param)) return slice->count;
    const ParamParts parts = param_parts(param, &optimizer->zero.model->config);
    int64_t neurons = 0;
    for (int part = 0; part < parts.count; part++) neurons += max64(parts.items[part].rows, param->shape[1]);
    return neurons;
}

/* A slice's floats with the padding after it, which keeps the next one aligned. */
static int64_t padded_count(const Partition *partition, int64_t index) {
    const Slice *slice = &partition->slices[index];
    const bool ends_piece = index + 1 == partition->slice_count || slice[1].piece != slice->piece;
    return (ends_piece ? slice->piece->count : slice[1].piece_offset) - slice->piece_offset;
}

/* Lays each owner's slices end to end, without what Muon does not use. */
static bool plan_second_moment(Optimizer *optimizer, Error *err) {
    const Partition *partition = &optimizer->zero.partition;
    int64_t *owned = memory_new((size_t)optimizer->zero.ranks->world_size, sizeof *owned, err);
    if (!owned) return false;
    for (int64_t i = 0; i < partition->slice_count; i++) {
        const Slice *slice = &partition->slices[i];
        if (!has_slice(optimizer, SECOND_MOMENT, slice)) continue;
        optimizer->second_offsets[i] = owned[slice->piece->owner];
        const int64_t held = held_count(optimizer, SECOND_MOMENT, slice);
        if (held == slice->count || (optimizer->lends_arrays && optimizer->zero.stage == 0)) {
            owned[slice->piece->owner] += padded_count(partition, i);
        } else {
            owned[slice->piece->owner] += round_up(held, DEVICE_ALIGNMENT / sizeof(float));
        }
        optimizer->second_floats = max64(optimizer->second_floats, owned[slice->piece->owner]);
    }
    free(owned);
    return true;
}

bool optimizer_new(Optimizer *optimizer, const TrainOptions *options, Model *model, Ranks *ranks, Error *err) {
    *optimizer = (Optimizer){.options = options, .lends_arrays = model->device->host_threads > 0};
    if (!zero_new(&optimizer->zero, model, ranks, (int)options->zero, err)) return false;
    const size_t pieces = (size_t)optimizer->zero.partition.piece_count;
    const size_t slices = (size_t)optimizer->zero.partition.slice_count;
    optimizer->host_grad_squares = memory_new(pieces, sizeof(double), err);
    optimizer->spans = memory_new(slices, sizeof(AdamSpan), err);
    optimizer->matrices = memory_new(MAX_PARAM_PARTS * slices, sizeof(MuonMatrix), err);
    optimizer->second_offsets = memory_new(slices, sizeof(int64_t), err);
    const bool has_all =
        optimizer->host_grad_squares && optimizer->spans && optimizer->matrices && optimizer->second_offsets;
    return has_all && plan_second_moment(optimizer, err);
}

/* Every rank makes room for the largest share, so that one plan of memory holds for all. */
void optimizer_lay_out(Optimizer *optimizer, Arena *arena) {
    const Partition *partition = &optimizer->zero.partition;
    const bool needs_master_weights = arena->device->dtype_size != sizeof(float);
    for (int array = 0; array < OPTIMIZER_ARRAYS; array++) {
        if (array == WEIGHTS_ARRAY && !needs_master_weights) continue;
        const int64_t floats = array == SECOND_MOMENT ? optimizer->second_floats : partition->most_owned;
        optimizer->arrays[array] = arena_take(arena, FOR_OPTIMIZER, floats, sizeof(float));
    }
    optimizer->grad_squares = arena_take(arena, FOR_OPTIMIZER, partition->piece_count, sizeof(double));
}

void optimizer_free(Optimizer *optimizer) {
    zero_free(&optimizer->zero);
    free(optimizer->host_grad_squares);
    free(optimizer->second_offsets);
    free(optimizer->spans);
    free(optimizer->matrices);
}

/* In fp32 there is no separate array of master weights. */
static bool is_models_own(const Optimizer *optimizer, int array) { return optimizer->arrays[array] == NULL; }

float *optimizer_values(const Optimizer *optimizer, int array, const Slice *slice) {
    if (is_models_own(optimizer, array))
        return (float *)zero_weights(&optimizer->zero, slice->piece) + slice->piece_offset;
    if (array == SECOND_MOMENT)
        return optimizer->arrays[array] + optimizer->second_offsets[slice - optimizer->zero.partition.slices];
    return optimizer->arrays[array] + slice->piece->owned_offset + slice->piece_offset;
}

TensorPart optimizer_part(const Optimizer *optimizer, int array, const Param *param, int rank) {
    const Zero *zero = &optimizer->zero;
    for (int64_t i = 0; i < zero->partition.slice_count; i++) {
        const Slice *slice = &zero->partition.slices[i];
        if (slice->param != param || !has_slice(optimizer, array, slice)) continue;
        if (zero->stage > 0 && slice->piece->owner != rank) continue;
        const bool has_values = rank == zero->ranks->rank && optimizer->grad_squares;
        return (TensorPart){.first = slice->tensor_offset,
                            .count = held_count(optimizer, array, slice),
                            .values = has_values ? optimizer_values(optimizer, array, slice) : NULL};
    }
    return (TensorPart){.count = 0};
}

typedef struct {
    Optimizer *optimizer;
    int array;
    TensorSource *source;
    void *context;
    int64_t next_slice; /* Tensors are asked for in the order of the table, which is that of the slices too. */
    uint64_t checksum;  /* It covers the tensors that were read. */
} Loader;

/* A TensorSource that reads a tensor if this rank needs it, and uploads the slices that the rank owns. */
static bool load_tensor(void *context, const Param *param, float *values, Error *err) {
    Loader *loader = context;
    const Zero *zero = &loader->optimizer->zero;
    const Slice *slices = zero->partition.slices;
    Device *device = zero->model->device;

    bool needed = loader->array == WEIGHTS_ARRAY; /* Every rank's model has all the weights. */
    const int64_t first = loader->next_slice;
    int64_t end = first;
    for (; end < zero->partition.slice_count && slices[end].param == param; end++) {
        if (zero_owns(zero, slices[end].piece)) needed = true;
    }
    loader->next_slice = end;
    if (!needed || !has_slice(loader->optimizer, loader->array, &slices[first])) return true;

    if (!loader->source(loader->context, param, values, err)) return false;
    loader->checksum = checksum(values, (size_t)param->count * sizeof *values, loader->checksum);
    if (is_models_own(loader->optimizer, loader->array)) return true; /* model_fill uploads those. */
    for (int64_t i = first; i < end; i++) {
        if (!zero_owns(zero, slices[i].piece)) continue;
        const int64_t count = held_count(loader->optimizer, loader->array, &slices[i]);
        device->ops->upload(device, optimizer_values(loader->optimizer, loader->array, &slices[i]),
                            values + slices[i].tensor_offset, (size_t)count * sizeof *values);
    }
    return true;
}

static bool load_moment(Loader *loader, Error *err) {
    const ParamTable *params = &loader->optimizer->zero.model->params;
    float *values = memory_new((size_t)params->largest, sizeof *values, err);
    bool ok = values != NULL;
    for (int64_t i = 0; ok && i < params->count; i++) ok = load_tensor(loader, &params->items[i], values, err);
    free(values);
    return ok;
}

bool optimizer_fill(Optimizer *optimizer, int array, TensorSource *source, void *context, Error *err) {
    Ranks *ranks = optimizer->zero.ranks;
    Loader loader = {.optimizer = optimizer, .array = array, .source = source, .context = context};
    if (array != WEIGHTS_ARRAY) return ranks_agree(ranks, load_moment(&loader, err), err);

    const bool loaded = model_fill(optimizer->zero.model, load_tensor, &loader, err);
    if (!ranks_agree(ranks, loaded, err)) return false;
    return ranks_have_same(ranks, loader.checksum, "weights", err);
}

/* Brings a slice to `host` on rank 0. One that another rank owns is broadcast through the ranks' small buffer, so that
   no device needs room for a whole array. */
static void gather_slice(const Optimizer *optimizer, int array, const Slice *slice, float *host) {
    const Zero *zero = &optimizer->zero;
    Ranks *ranks = zero->ranks;
    Device *device = ranks->device;
    const bool rank_0_lacks_it = !is_models_own(optimizer, array) && slice->piece->owner != 0;
    const bool receives = rank_0_lacks_it && !zero_owns(zero, slice->piece);
    const int64_t buffer_floats = RANKS_BUFFER_BYTES / sizeof(float);

    const int64_t count = held_count(optimizer, array, slice);
    for (int64_t done = 0; done < count; done += buffer_floats) {
        void *data = receives ? ranks->buffer : optimizer_values(optimizer, array, slice) + done;
        const int64_t bytes = min64(buffer_floats, count - done) * (int64_t)sizeof(float);
        if (rank_0_lacks_it) {
            const Collective broadcast = {
                .kind = BROADCAST_BYTES, .root = slice->piece->owner, .data = data, .bytes = bytes};
            ranks_start_collectives(ranks, &broadcast, 1);
            device->ops->await_collectives(device);
        }
        if (ranks->rank == 0) device->ops->download(device, host + done, data, (size_t)bytes);
    }
}

bool optimizer_collect(Optimizer *optimizer, int array, float *values, Error *err) {
    const Partition *partition = &optimizer->zero.partition;
    Ranks *ranks = optimizer->zero.ranks;
    for (int64_t i = 0; i < partition->slice_count; i++) {
        if (has_slice(optimizer, array, &partition->slices[i]))
            gather_slice(optimizer, array, &partition->slices[i], values);
        if (ranks->rank == 0) values += partition->slices[i].count;
    }
    return ranks_wait(ranks, err);
}

void optimizer_locate(const Optimizer *optimizer, const float *zeros, const float **tensors) {
    const Partition *partition = &optimizer->zero.partition;
    int64_t count = 0;
    for (int array = 0; array < OPTIMIZER_ARRAYS; array++) {
        for (int64_t i = 0; i < partition->slice_count; i++) {
            const Slice *slice = &partition->slices[i];
            if (slice->tensor_offset != 0) continue;
            tensors[count++] = has_slice(optimizer, array, slice) ? optimizer_values(optimizer, array, slice) : zeros;
        }
    }
}
