/* Making a model, and planning its memory. */
#include "model/model.h"

#include "base/arith.h"
#include "base/memory.h"

#include <stdlib.h>

static bool make_room_for_smear(Model *model, Error *err) {
    if (!model->config.smear || model->use.cache == 0) return true;
    model->slot_ids = memory_new((size_t)model->use.cache, sizeof *model->slot_ids, err);
    model->previous_ids = memory_new((size_t)model->use.tokens, sizeof *model->previous_ids, err);
    return model->slot_ids && model->previous_ids;
}

Model *model_new(const ModelConfig *config, ModelUse use, Device *device, Error *err) {
    Model *model = memory_new(1, sizeof *model + (size_t)config->layers * sizeof(BlockActivations), err);
    if (!model) return NULL;
    model->config = *config;
    model->use = use;
    model->device = device;
    if (!params_new(&model->params, config, err) || !make_room_for_smear(model, err)) {
        model_free(model);
        return NULL;
    }
    return model;
}

int64_t model_positions(const Model *model) {
    return model->use.role == MODEL_TRAINS ? model->config.context : model->use.length;
}

static void lay_out_weights(Model *model, Arena *arena) {
    const Model *lender = model->use.lender;
    if (lender) {
        model->weights = lender->weights;
        model->rope_cos_sin = lender->rope_cos_sin;
        return;
    }
    const BucketPlan *plan = model->use.plan;
    const int64_t count = plan ? plan->weight_count : model->params.floats;
    model->weights = arena_take(arena, FOR_WEIGHTS, count, model->device->dtype_size);
    const int64_t rope_floats = model_positions(model) * model_head_size(&model->config);
    if (model->config.positions == POSITIONS_ROPE)
        model->rope_cos_sin = arena_take(arena, FOR_WEIGHTS, rope_floats, sizeof(float));
}

static void lay_out_gradients(Model *model, Arena *arena) {
    const BucketPlan *plan = model->use.plan;
    const int64_t count = plan ? plan->gradient_count : model->params.floats;
    model->gradients = arena_take(arena, FOR_GRADIENTS, count, sizeof(float));
}

static void lay_out_workspace(Model *model, Arena *arena) {
    const ModelConfig *config = &model->config;
    const Device *device = model->device;
    const Extent extent = {.tokens = model->use.tokens,
                           .length = model->use.length,
                           .width = config->width,
                           .heads = config->heads,
                           .kv_heads = model_kv_heads(config),
                           .head_size = model_head_size(config),
                           .mlp_width = model_up_width(config),
                           .vocab = config->vocab,
                           .backward = model->use.role == MODEL_TRAINS,
                           .muon = model->use.muon};
    const size_t needed = device->ops->workspace_bytes(device, &extent);
    model->workspace_bytes = (size_t)max64(MIN_WORKSPACE_BYTES, (int64_t)needed);
    model->workspace = arena_take(arena, FOR_WORKSPACE, 1, model->workspace_bytes);
}

void model_lay_out(void *context, Arena *arena) {
    Model *model = context;
    lay_out_weights(model, arena);
    activations_lay_out(model, arena);
    if (model->use.role == MODEL_TRAINS) lay_out_gradients(model, arena);
    lay_out_workspace(model, arena);
}

int64_t model_bytes(const ModelConfig *config, ModelUse use, Device *device) {
    Error ignored = {0};
    Model *model = model_new(config, use, device, &ignored);
    if (!model) return 0;
    const Arena plan = arena_plan(device, model_lay_out, model);
    model_free(model);
    return arena_bytes(&plan);
}

void *model_weight(const Model *model, const Param *param) {
    const BucketPlan *plan = model->use.plan;
    const int64_t offset = plan ? plan->weight_offsets[param - model->params.items] : param->offset;
    return (char *)model->weights + (size_t)offset * model->device->dtype_size;
}

bool model_wait(const Model *model, Error *err) { return model->device->ops->wait(model->device, err); }

void model_free(Model *model) {
    if (!model) return;
    params_free(&model->params);
    free(model->slot_ids);
    free(model->previous_ids);
    free(model);
}
