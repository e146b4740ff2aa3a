/* Where the operands of a layer lie on the device. Only layers.c and shortcuts.c include this. */
#pragma once

#include "model/layers.h"

/* These two give NULL for a tensor that the model does not have, which is how an operation is told so. */
static inline const void *weight_of(const Model *model, ParamKind kind, int64_t layer) {
    const Param *param = params_find(&model->params, kind, layer);
    return param ? model_weight(model, param) : NULL;
}

static inline float *gradient_of(const Model *model, ParamKind kind, int64_t layer) {
    const Param *param = params_find(&model->params, kind, layer);
    if (!param) return NULL;
    const BucketPlan *plan = model->use.plan;
    return model->gradients + (plan ? plan->gradient_offsets[param - model->params.items] : param->offset);
}

static inline int64_t tokens_of(const Pass *pass) { return pass->rows * pass->length; }

/* NULL tells an operation that a token's position is its place in its row. */
static inline const int32_t *positions_of(const Pass *pass) {
    return pass->has_positions ? pass->model->inputs.positions : NULL;
}

static inline void *element_at(const Pass *pass, void *buffer, int64_t index) {
    return (char *)buffer + (size_t)index * pass->model->device->dtype_size;
}

typedef struct {
    Heads q, k, v;
} Qkv;

/* Each token of a qkv, or of its gradient, has its q, then its k, then its v. */
static inline Qkv split_qkv(const Pass *pass, void *qkv) {
    const ModelConfig *config = &pass->model->config;
    const int64_t stride = model_qkv_width(config);
    void *k = element_at(pass, qkv, model_q_width(config));
    void *v = element_at(pass, k, model_kv_width(config));
    return (Qkv){
        .q = {.data = qkv, .stride = stride}, .k = {.data = k, .stride = stride}, .v = {.data = v, .stride = stride}};
}
