#include "model/costs.h"

#include "base/arith.h"

/* A float that is added to is both read and written. */
static const double ACCUMULATED_BYTES = 2 * sizeof(float);

static double bytes_of(const Device *device, int64_t elements) { return (double)elements * (double)device->dtype_size; }

Cost cost_of_sweep(const Device *device, int arrays, int64_t elements) {
    return (Cost){.bytes = arrays * bytes_of(device, elements)};
}

/* Each token has a row of the token table, and each position one of the position table. */
static int64_t table_elements(const Embed *op) {
    return (op->rows * op->length + (op->position_table ? op->length : 0)) * op->width;
}

Cost cost_of_embed(const Device *device, const Embed *op) {
    return (Cost){.bytes = bytes_of(device, op->rows * op->length * op->width + table_elements(op))};
}

Cost cost_of_embed_backward(const Device *device, const Embed *op) {
    const double d_out = bytes_of(device, op->rows * op->length * op->width);
    return (Cost){.bytes = d_out + (double)table_elements(op) * ACCUMULATED_BYTES};
}

static double gemm_flops(int64_t m, int64_t n, int64_t k) { return 2 * (double)m * (double)n * (double)k; }

Cost cost_of_linear(const Device *device, const Linear *op) {
    const int64_t weight = op->outputs * op->inputs;
    const int64_t in = op->tokens * op->inputs;
    const int64_t out = op->tokens * op->outputs;
    const int64_t pre_activation = op->pre_activation ? out : 0;
    return (Cost){.flops = gemm_flops(op->tokens, op->outputs, op->inputs),
                  .bytes = bytes_of(device, weight + in + out + pre_activation)};
}

Cost cost_of_linear_backward(const Device *device, const Linear *op, const LinearGrad *grad) {
    const int64_t weight = op->outputs * op->inputs;
    const int64_t in = op->tokens * op->inputs;
    const int64_t d_in = in;
    const int64_t d_out = op->tokens * op->outputs;
    const int64_t pre_activation = grad->source ? in : 0;
    return (Cost){.flops = 2 * gemm_flops(op->tokens, op->outputs, op->inputs),
                  .bytes = bytes_of(device, weight + in + d_in + d_out + pre_activation) +
                           (double)weight * ACCUMULATED_BYTES};
}

/* Of one GEMM between queries and keys. The host does not know what masks of documents leave out. */
static double attention_flops(const Attention *op) {
    return 2 * (double)(op->rows * op->heads * op->head_size) * (double)attention_pairs(op);
}

/* Of q, k, v and out together. */
static double attention_bytes(const Device *device, const Attention *op) {
    return bytes_of(device, op->rows * op->length * 2 * (op->heads + op->kv_heads) * op->head_size);
}

Cost cost_of_attention(const Device *device, const Attention *op) {
    return (Cost){.flops = 2 * attention_flops(op), .bytes = attention_bytes(device, op)};
}

/* It has four GEMMs of its own, and makes the scores again. Each of the four arrays has a gradient. */
Cost cost_of_attention_backward(const Device *device, const Attention *op) {
    return (Cost){.flops = 5 * attention_flops(op), .bytes = 2 * attention_bytes(device, op)};
}

/* The logits count for no bytes, since they need never be whole. */
Cost cost_of_head_loss(const Device *device, const Head *op, const HeadLoss *loss) {
    const int64_t weight = op->vocab * op->width;
    const int64_t in = op->tokens * op->width;
    Cost cost = {.flops = gemm_flops(op->tokens, op->vocab, op->width), .bytes = bytes_of(device, weight + in)};
    if (loss->d_in) {
        cost.flops *= 3;
        cost.bytes += (double)weight * ACCUMULATED_BYTES + bytes_of(device, in);
    }
    return cost;
}

/* In fp32 the working weights are the master weights, and so cost nothing more. */
static double working_bytes(const Device *device, const void *working, const float *weights, int64_t count) {
    return working == weights ? 0 : bytes_of(device, count);
}

/* It updates the weights, the gradients and two moments. */
Cost cost_of_adamw(const Device *device, const AdamW *op) {
    Cost cost = {0};
    for (const AdamSpan *span = op->spans; span < op->spans + op->span_count; span++)
        cost.bytes += 4 * (double)span->count * ACCUMULATED_BYTES +
                      working_bytes(device, span->working, span->weights, span->count);
    return cost;
}

/* It updates the weights, the gradients and the momentum. A Newton-Schulz step makes A = X X^T, A^2, and the new X. */
Cost cost_of_muon(const Device *device, const Muon *op) {
    Cost cost = {0};
    for (const MuonMatrix *matrix = op->matrices; matrix < op->matrices + op->count; matrix++) {
        const int64_t count = matrix->rows * matrix->columns;
        const int64_t shorter = min64(matrix->rows, matrix->columns);
        const int64_t longer = max64(matrix->rows, matrix->columns);
        cost.flops += MUON_STEPS * (2 * gemm_flops(shorter, shorter, longer) + gemm_flops(shorter, shorter, shorter));
        cost.bytes +=
            3 * (double)count * ACCUMULATED_BYTES + working_bytes(device, matrix->working, matrix->weights, count);
        if (op->normuon) cost.bytes += (double)longer * ACCUMULATED_BYTES;
    }
    return cost;
}

/* The pairs of a query and a key in one head, over all of a batch's rows. */
static int64_t pairs_in_batch(const Batch *batch, int64_t window) {
    if (!batch->masks_documents)
        return batch->rows * attention_pairs(&(Attention){.length = batch->length, .window = window});
    const int64_t most_keys = window > 0 ? window : batch->length;
    int64_t pairs = 0;
    for (int64_t i = 0; i < batch->rows * batch->length; i++) pairs += min64(batch->positions[i] + 1, most_keys);
    return pairs;
}

/* A token's pair with itself counts for half, so that plain causal attention has the usual 6 x width x length. */
double model_training_flops(const Model *model, const Batch *batch) {
    const ModelConfig *config = &model->config;
    const double tokens = (double)(batch->rows * batch->length);
    const int64_t period = max64(1, config->windows.count);
    double pairs = 0;
    for (int64_t layer = 0; layer < period; layer++) {
        const int64_t layers_like_it = ceil_div(config->layers - layer, period);
        pairs += (double)layers_like_it * ((double)pairs_in_batch(batch, model_window(config, layer)) - tokens / 2);
    }
    /* The value embeddings are only looked up, and may outnumber all the other parameters. */
    const Param *value_table = params_find(&model->params, VALUE_TABLE, NO_LAYER);
    const int64_t parameters = model->params.parameters - (value_table ? value_table->count : 0);
    return 6 * tokens * (double)parameters + 12 * (double)model_q_width(config) * pairs;
}
