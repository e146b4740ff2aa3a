/* The optimizer's arrays: which values each rank keeps, their memory, and loading them at the start. */
#include "train/optimizer.h"

#include "base/arith.h"
#include "base/memory.h"

#include <stdlib.h>

const char *const OPTIMIZER_STATES[OPTIMIZER_ARRAYS] = {
    [WEIGHTS_ARRAY] = NULL, [FIRST_MOMENT] = "adamw.m", [SECOND_MOMENT] = "adamw.v"};

/* In fp32 there is no separate array of master weights. */
static bool is_models_own(const Optimizer *optimizer, int array) {
    return array == WEIGHTS_ARRAY && optimizer->zero.model->device->dtype_size == sizeof(float);
}

static int64_t normuon_neurons(const Optimizer *optimizer, const Param *param) {
    const ParamParts parts = param_parts(param, &optimizer->zero.model->config);
    int64_t neurons = 0;
    for (int part = 0; part < parts.count; part++) neurons += max64(parts.items[part].rows, param->shape[1]);
    return neurons;
}

/* A TensorPart without its address. */
static TensorPart kept_range(const Optimizer *optimizer, int array, const Param *param, int rank) {
    if (!optimizer_uses_muon(optimizer->options, param) || is_models_own(optimizer, array)) {
        const Slice slice = zero_slice(&optimizer->zero, param, rank);
        return (TensorPart){.first = slice.tensor_offset, .count = slice.count};
    }
    const int owner = owners_rank_of(&optimizer->owners, param);
    if (owner != NO_OWNER && owner != rank) return (TensorPart){.count = 0};
    if (array != SECOND_MOMENT) return (TensorPart){.count = param->count};
    return (TensorPart){.count = optimizer->options->normuon ? normuon_neurons(optimizer, param) : 0};
}

TensorPart optimizer_part(const Optimizer *optimizer, int array, const Param *param, int rank) {
    const Zero *zero = &optimizer->zero;
    const bool is_laid_out = optimizer->grad_squares != NULL;
    TensorPart part = kept_range(optimizer, array, param, rank);
    if (rank != zero->ranks->rank || part.count == 0 || !is_laid_out) return part;
    if (is_models_own(optimizer, array)) {
        part.values = zero_weights(zero, param);
    } else {
        part.values = optimizer->arrays[array] + optimizer->offsets[array][param - zero->model->params.items];
    }
    return part;
}

/* The floats that a rank sets aside for its part of a tensor. The padding keeps the next part aligned. */
static int64_t room_for(const Optimizer *optimizer, int array, const Param *param, int rank) {
    int64_t count = kept_range(optimizer, array, param, rank).count;
    if (count > 0 && optimizer->lends_arrays && optimizer->zero.stage == 0) count = param->count;
    return round_up(count, DEVICE_ALIGNMENT / sizeof(float));
}

/* Lays this rank's parts end to end. Every rank makes room for the largest share, so that one plan holds for all. */
static bool plan_array(Optimizer *optimizer, int array, Error *err) {
    const Ranks *ranks = optimizer->zero.ranks;
    const ParamTable *params = &optimizer->zero.model->params;
    optimizer->offsets[array] = memory_new((size_t)params->count, sizeof(int64_t), err);
    if (!optimizer->offsets[array]) return false;
    for (int rank = 0; rank < ranks->world_size; rank++) {
        int64_t floats = 0;
        for (int64_t i = 0; i < params->count; i++) {
            if (rank == ranks->rank) optimizer->offsets[array][i] = floats;
            floats += room_for(optimizer, array, &params->items[i], rank);
        }
        optimizer->floats[array] = max64(optimizer->floats[array], floats);
    }
    return true;
}

bool optimizer_new(Optimizer *optimizer, const TrainOptions *options, Model *model, Ranks *ranks, Error *err) {
    const ZeroOptions sharding = {.stage = (int)options->zero, .bf16_gradients = options->bf16_gradients};
    *optimizer = (Optimizer){.options = options, .lends_arrays = model->device->host_threads > 0};
    if (!zero_new(&optimizer->zero, model, ranks, sharding, err)) return false;
    if (!owners_new(&optimizer->owners, &optimizer->zero, options->optimizer == OPTIMIZER_MUON, err)) return false;
    for (int array = 0; array < OPTIMIZER_ARRAYS; array++) {
        if (!plan_array(optimizer, array, err)) return false;
    }
    const size_t tensors = (size_t)model->params.count;
    optimizer->host_grad_squares =
        memory_new((size_t)partition_buckets(&optimizer->zero.partition), sizeof(double), err);
    optimizer->spans = memory_new(tensors, sizeof(AdamSpan), err);
    optimizer->matrices = memory_new(MAX_PARAM_PARTS * tensors, sizeof(MuonMatrix), err);
    return optimizer->host_grad_squares && optimizer->spans && optimizer->matrices;
}

void optimizer_lay_out(Optimizer *optimizer, Arena *arena) {
    zero_lay_out(&optimizer->zero, arena);
    owners_lay_out(&optimizer->owners, arena);
    for (int array = 0; array < OPTIMIZER_ARRAYS; array++) {
        if (is_models_own(optimizer, array)) continue;
        optimizer->arrays[array] = arena_take(arena, FOR_OPTIMIZER, optimizer->floats[array], sizeof(float));
    }
    optimizer->grad_squares =
        arena_take(arena, FOR_OPTIMIZER, partition_buckets(&optimizer->zero.partition), sizeof(double));
}

void optimizer_free(Optimizer *optimizer) {
    zero_free(&optimizer->zero);
    owners_free(&optimizer->owners);
    for (int array = 0; array < OPTIMIZER_ARRAYS; array++) free(optimizer->offsets[array]);
    free(optimizer->host_grad_squares);
    free(optimizer->spans);
    free(optimizer->matrices);
}

typedef struct {
    Optimizer *optimizer;
    int array;
    RangeSource *source;
    void *context;
    float *values; /* Room for the largest tensor. */
} Loader;

/* A rank may need a matrix's weights for its shard though another rank owns it. An owner's part covers its slice. */
static bool load_tensor(const Loader *loader, const Param *param, Error *err) {
    const Zero *zero = &loader->optimizer->zero;
    Device *device = zero->model->device;
    const TensorPart part = optimizer_part(loader->optimizer, loader->array, param, zero->ranks->rank);
    const Slice slice = loader->array == WEIGHTS_ARRAY ? zero_slice(zero, param, zero->ranks->rank) : (Slice){0};
    TensorRange needed = {.first = part.first, .count = part.count};
    if (part.count == 0) needed = (TensorRange){.first = slice.tensor_offset, .count = slice.count};

    if (!loader->source(loader->context, param, needed, loader->values, err)) return false;
    if (part.count > 0 && !is_models_own(loader->optimizer, loader->array))
        device->ops->upload(device, part.values, loader->values + part.first, (size_t)part.count * sizeof(float));
    if (slice.count > 0)
        model_upload_weights(zero->model, zero_weights(zero, param), loader->values + slice.tensor_offset, slice.count);
    return true;
}

bool optimizer_fill(Optimizer *optimizer, int array, RangeSource *source, void *context, Error *err) {
    Model *model = optimizer->zero.model;
    const Loader loader = {.optimizer = optimizer,
                           .array = array,
                           .source = source,
                           .context = context,
                           .values = memory_new((size_t)model->params.largest, sizeof(float), err)};
    bool ok = loader.values != NULL;
    for (int64_t i = 0; ok && i < model->params.count; i++) ok = load_tensor(&loader, &model->params.items[i], err);
    free(loader.values);
    if (ok && array == WEIGHTS_ARRAY) ok = model_finish_loading(model, err);
    return ranks_agree(optimizer->zero.ranks, ok, err);
}
