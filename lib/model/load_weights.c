/* Setting a model's weights from a TensorSource: a model file, or the rules for initial values. */
#include "model/model.h"

#include "base/arith.h"
#include "base/memory.h"
#include "base/pool.h"
#include "model/rope_table.h"

#include <stdatomic.h>
#include <stdlib.h>

void model_upload_weights(Model *model, void *to, const float *values, int64_t count) {
    Device *device = model->device;
    if (device->dtype_size == sizeof(float)) {
        device->ops->upload(device, to, values, (size_t)count * sizeof(float));
        return;
    }

    /* The device rounds floats to a narrower dtype, a workspace at a time. Whole multiples of the least workspace keep
       every piece aligned. */
    const int64_t piece = (int64_t)(model->workspace_bytes / MIN_WORKSPACE_BYTES * MIN_WORKSPACE_BYTES / sizeof(float));
    for (int64_t done = 0; done < count; done += piece) {
        const int64_t piece_count = min64(piece, count - done);
        device->ops->upload(device, model->workspace, values + done, (size_t)piece_count * sizeof(float));
        device->ops->to_dtype(device, (char *)to + (size_t)done * device->dtype_size, model->workspace, piece_count);
    }
}

/* RoPE's table is no parameter, but it is set along with them. */
bool model_finish_loading(Model *model, Error *err) {
    if (model->config.positions == POSITIONS_ROPE &&
        !rope_table_upload(&model->config, model_positions(model), model->device, model->rope_cos_sin, err))
        return false;
    return model_wait(model, err);
}

bool model_fill(Model *model, TensorSource *source, void *context, Error *err) {
    float *values = memory_new((size_t)model->params.largest, sizeof *values, err);
    if (!values) return false;
    bool ok = true;
    for (int64_t i = 0; ok && i < model->params.count; i++) {
        const Param *param = &model->params.items[i];
        ok = source(context, param, values, err);
        if (ok) model_upload_weights(model, model_weight(model, param), values, param->count);
    }
    free(values);
    return ok && model_finish_loading(model, err);
}

typedef struct {
    Model *model;
    TensorSource *source;
    void *context;
    atomic_bool failed;
} ParallelLoad;

static void load_tensor_in_place(void *context, int64_t index, int thread) {
    ParallelLoad *load = context;
    if (load->failed) return;
    const Param *param = &load->model->params.items[index];
    Error ignored = {0};
    if (!load->source(load->context, param, model_weight(load->model, param), &ignored)) load->failed = true;
}

bool model_load(Model *model, TensorSource *source, void *context, Error *err) {
    /* Threads can write a tensor straight to its place only if the weights are floats in the host's memory. */
    const Device *device = model->device;
    if (device->host_threads == 0 || device->dtype_size != sizeof(float))
        return model_fill(model, source, context, err);

    Pool *pool = pool_new(device->host_threads, err);
    if (!pool) return false;
    ParallelLoad load = {.model = model, .source = source, .context = context};
    pool_run(pool, model->params.count, load_tensor_in_place, &load);
    pool_free(pool);

    /* Start again in order, so that the error names the first bad tensor whatever the threads did. */
    if (load.failed) return model_fill(model, source, context, err);
    return model_finish_loading(model, err);
}
