/* Prefill and decode: the forward pass over a DecodeBatch, whose attention goes through the KV cache.

   The two are one code path. A sequence that brings many tokens is being prefilled, one that brings a single token is
   decoding, and a batch may hold both. Only the tokens that the batch picks go on to the head. */
#include "model/forward.h"

static void upload_batch(Model *model, const DecodeBatch *batch) {
    Device *device = model->device;
    const ModelInputs *inputs = &model->inputs;
    const size_t tokens = (size_t)batch->tokens;
    device->ops->upload(device, inputs->ids, batch->ids, tokens * sizeof *batch->ids);
    device->ops->upload(device, inputs->positions, batch->positions, tokens * sizeof *batch->positions);
    device->ops->upload(device, inputs->slots, batch->slots, tokens * sizeof *batch->slots);
    device->ops->upload(device, inputs->picks, batch->picks, (size_t)batch->pick_count * sizeof *batch->picks);
    device->ops->upload(device, inputs->sequences, batch->sequences,
                        (size_t)batch->sequence_count * sizeof *batch->sequences);
}

/* A sequence's spans end with its new tokens, and the slot before those holds the token that they follow. */
static int32_t id_before(const Model *model, const Sequence *sequence) {
    int32_t skipped = sequence->count;
    for (int span = SEQUENCE_SPANS - 1; span >= 0; span--) {
        const int32_t earlier = sequence->spans[span].count - skipped;
        if (earlier > 0) return model->slot_ids[sequence->spans[span].slot + earlier - 1];
        skipped = 0;
    }
    return 0;
}

/* A sequence may follow tokens that another brings in the same batch, so all ids go to their slots first. */
static void upload_previous_ids(Model *model, const DecodeBatch *batch) {
    for (int64_t i = 0; i < batch->tokens; i++) {
        model->slot_ids[batch->slots[i]] = batch->ids[i];
        if (i > 0) model->previous_ids[i] = batch->ids[i - 1];
    }
    for (int64_t i = 0; i < batch->sequence_count; i++)
        model->previous_ids[batch->sequences[i].first] = id_before(model, &batch->sequences[i]);
    model->device->ops->upload(model->device, model->inputs.previous_ids, model->previous_ids,
                               (size_t)batch->tokens * sizeof *model->previous_ids);
}

/* picked (picks, C) = final_out[picks]. A gather of rows is an embedding look-up with final_out as the table. */
static void gather_picks(const Model *model, int64_t picks) {
    const Embed gather = {.out = model->acts.picked,
                          .ids = model->inputs.picks,
                          .token_table = model->acts.final_out,
                          .rows = 1,
                          .length = picks,
                          .width = model->config.width};
    model->device->ops->embed(model->device, &gather);
}

void model_decode(Model *model, const DecodeBatch *batch) {
    const Pass pass = {.model = model,
                       .mode = PASS_DECODE,
                       .rows = 1,
                       .length = batch->tokens,
                       .has_positions = true,
                       .decode = batch};
    upload_batch(model, batch);
    if (model->config.smear) upload_previous_ids(model, batch);
    forward(&pass);
    gather_picks(model, batch->pick_count);
}

void model_decode_losses(Model *model, const DecodeBatch *batch, float *losses, float *hits) {
    Device *device = model->device;
    const Activations *acts = &model->acts;
    const size_t picks = (size_t)batch->pick_count;
    device->ops->upload(device, model->inputs.targets, batch->targets, picks * sizeof *batch->targets);
    device->ops->upload(device, model->inputs.target_weights, batch->ones, picks * sizeof *batch->ones);
    head_loss(model, (HeadLossArgs){.in = acts->picked, .tokens = batch->pick_count, .hits = acts->hits});
    device->ops->download(device, losses, acts->losses, picks * sizeof *losses);
    device->ops->download(device, hits, acts->hits, picks * sizeof *hits);
}

void model_decode_logits(Model *model, const DecodeBatch *batch, float *logits) {
    Device *device = model->device;
    const size_t count = (size_t)(batch->pick_count * model->config.vocab);
    if (batch->pick_count > 0) head_logits(model, model->acts.picked, batch->pick_count);
    device->ops->download(device, logits, model->acts.logits, count * sizeof *logits);
}

void model_decode_states(Model *model, const DecodeBatch *batch, void *states) {
    Device *device = model->device;
    const size_t count = (size_t)(batch->pick_count * model->config.width);
    device->ops->download(device, states, model->acts.picked, count * device->dtype_size);
}
