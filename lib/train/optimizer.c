/* The update. Each parameter is in one of four groups, which are PyTorch's param_groups:

       group        tensors                     optimizer       learning rate             weight decay
       vectors      biases, gains and gates     AdamW           lr                        only under --decay-all
       embedding    the embedding tables        AdamW           lr * --lr-scale-embedding yes (1)
       head         an untied output layer      AdamW           lr * --lr-scale-head      yes (1)
       matrices     the blocks' linear layers   AdamW or Muon   lr * --lr-scale-matrices  yes

   (1) but not under --decay-matrices-only */
#include "train/optimizer.h"

#include "base/arith.h"

#include <math.h>

/* Under --momentum-warmup, Muon's momentum starts this far below its final value. */
#define MOMENTUM_RISE 0.1

static ParamGroup group_of(const Param *param) {
    if (param->rank < 2) return GROUP_VECTORS;
    if (param->layer != NO_LAYER) return GROUP_MATRICES;
    if (param->kind == HEAD_WEIGHT) return GROUP_HEAD;
    return GROUP_EMBEDDING;
}

static bool uses_muon(const TrainOptions *options, ParamGroup group) {
    return group == GROUP_MATRICES && options->optimizer == OPTIMIZER_MUON;
}

bool optimizer_uses_muon(const TrainOptions *options, const Param *param) {
    return uses_muon(options, group_of(param));
}

static double weight_decay_of(const TrainOptions *options, ParamGroup group, int64_t step) {
    if (group == GROUP_VECTORS && !options->decay_all) return 0;
    if (group != GROUP_MATRICES && options->decay_matrices_only) return 0;
    return options->weight_decay * schedule_weight_decay_factor(&options->schedule, options->weight_decay_shape, step);
}

static float *gradients_of(const Optimizer *optimizer, const Slice *slice) {
    return zero_gradients(&optimizer->zero, slice->piece) + slice->piece_offset;
}

/* The model's own copy of a slice's weights, in the compute dtype, from its value `first` on. */
static void *model_weights_of(const Optimizer *optimizer, const Slice *slice, int64_t first) {
    const Zero *zero = &optimizer->zero;
    const size_t skipped_bytes = (size_t)(slice->piece_offset + first) * zero->model->device->dtype_size;
    return (char *)zero_weights(zero, slice->piece) + skipped_bytes;
}

void optimizer_queue_grad_squares(Optimizer *optimizer) {
    const Zero *zero = &optimizer->zero;
    Device *device = zero->model->device;
    int64_t count = 0;
    if (zero->stage > 0) {
        for (int64_t i = 0; i < zero->partition.piece_count; i++) {
            const Piece *piece = &zero->partition.pieces[i];
            if (!zero_owns(zero, piece)) continue;
            device->ops->sum_squares(device, &optimizer->grad_squares[count], zero_gradients(zero, piece),
                                     piece->count);
            count++;
        }
    } else if (zero->ranks->rank == 0) {
        /* After an all-reduce every rank has the whole gradient, and it must be counted only once. */
        device->ops->sum_squares(device, optimizer->grad_squares, zero->model->gradients, zero->plan.floats);
        count = 1;
    }
    device->ops->download(device, optimizer->host_grad_squares, optimizer->grad_squares,
                          (size_t)count * sizeof(double));
}

double optimizer_own_grad_squares(const Optimizer *optimizer) {
    double sum = 0;
    for (int64_t i = 0; i < optimizer->zero.partition.piece_count; i++) sum += optimizer->host_grad_squares[i];
    return sum;
}

/* Lists this rank's slices of every AdamW group whose rate has this scale, and returns how many there are. */
static int64_t list_adamw_spans(Optimizer *optimizer, double lr_scale, int64_t step) {
    const TrainOptions *options = optimizer->options;
    const Zero *zero = &optimizer->zero;
    int64_t count = 0;
    for (int64_t i = 0; i < zero->partition.slice_count; i++) {
        const Slice *slice = &zero->partition.slices[i];
        const ParamGroup group = group_of(slice->param);
        if (!zero_owns(zero, slice->piece) || uses_muon(options, group) || options->lr_scales[group] != lr_scale)
            continue;
        optimizer->spans[count++] = (AdamSpan){
            .weights = optimizer_values(optimizer, WEIGHTS_ARRAY, slice),
            .gradients = gradients_of(optimizer, slice),
            .first_moment = optimizer_values(optimizer, FIRST_MOMENT, slice),
            .second_moment = optimizer_values(optimizer, SECOND_MOMENT, slice),
            .working = model_weights_of(optimizer, slice, 0),
            .count = slice->count,
            .weight_decay = (float)weight_decay_of(options, group, step),
        };
    }
    return count;
}

static void step_adamw(Optimizer *optimizer, const Update *update, double lr_scale) {
    const TrainOptions *options = optimizer->options;
    Device *device = optimizer->zero.model->device;
    const AdamW adamw = {
        .grad_squares = optimizer->grad_squares,
        .spans = optimizer->spans,
        .span_count = list_adamw_spans(optimizer, lr_scale, update->step),
        .update = update->number,
        .lr = update->lr * lr_scale,
        .beta1 = options->beta1,
        .beta2 = options->beta2,
        .epsilon = options->epsilon,
        .clip = options->clip,
        .clip_value = options->clip_value,
        .loss_scale = update->loss_scale,
        .cautious = options->cautious_decay,
    };
    device->ops->adamw(device, &adamw);
}

/* Lists this rank's matrices, and returns how many there are. A block's tensor is never cut, so it is one slice. Muon
   treats Q, K and V as three matrices, and the halves of SwiGLU's up projection as two. */
static int64_t list_muon_matrices(Optimizer *optimizer) {
    const Zero *zero = &optimizer->zero;
    int64_t count = 0;
    for (int64_t i = 0; i < zero->partition.slice_count; i++) {
        const Slice *slice = &zero->partition.slices[i];
        const Param *param = slice->param;
        if (!zero_owns(zero, slice->piece) || group_of(param) != GROUP_MATRICES) continue;
        const ParamParts parts = param_parts(param, &zero->model->config);
        const int64_t columns = param->shape[1];
        float *second_moment = optimizer->options->normuon ? optimizer_values(optimizer, SECOND_MOMENT, slice) : NULL;
        for (int part = 0; part < parts.count; part++) {
            const int64_t first = parts.items[part].first_row * columns;
            optimizer->matrices[count++] = (MuonMatrix){
                .weights = optimizer_values(optimizer, WEIGHTS_ARRAY, slice) + first,
                .gradients = gradients_of(optimizer, slice) + first,
                .momentum = optimizer_values(optimizer, FIRST_MOMENT, slice) + first,
                .working = model_weights_of(optimizer, slice, first),
                .rows = parts.items[part].rows,
                .columns = columns,
                .second_moment = second_moment,
            };
            if (second_moment) second_moment += max64(parts.items[part].rows, columns);
        }
    }
    return count;
}

static double muon_momentum(const TrainOptions *options, int64_t step) {
    if (step >= options->momentum_warmup) return options->momentum;
    const double warmup_left = 1 - (double)step / (double)options->momentum_warmup;
    return fmax(0, options->momentum - MOMENTUM_RISE * warmup_left);
}

static void step_muon(Optimizer *optimizer, const Update *update) {
    const TrainOptions *options = optimizer->options;
    Device *device = optimizer->zero.model->device;
    const double unscale = 1 / fmax(1, update->loss_scale);
    const double grad_norm = sqrt(update->grad_squares) * unscale;
    const double clip_factor = options->clip > 0 ? fmin(1, options->clip / (grad_norm + 1e-6)) : 1;
    const Muon muon = {
        .matrices = optimizer->matrices,
        .count = list_muon_matrices(optimizer),
        .lr = update->lr * options->lr_scales[GROUP_MATRICES],
        .momentum = muon_momentum(options, update->step),
        .weight_decay = weight_decay_of(options, GROUP_MATRICES, update->step),
        .gradient_scale = unscale * clip_factor,
        .clip_value = options->clip_value,
        .polar_express = options->polar_express,
        .normuon = options->normuon,
        .normuon_beta = options->normuon_beta,
        .cautious = options->cautious_decay,
    };
    device->ops->muon(device, &muon);
}

/* AdamW's groups of one rate share a launch, which is made for the first of them. */
static bool is_first_of_its_rate(const TrainOptions *options, ParamGroup group) {
    for (ParamGroup earlier = 0; earlier < group; earlier++) {
        if (!uses_muon(options, earlier) && options->lr_scales[earlier] == options->lr_scales[group]) return false;
    }
    return true;
}

void optimizer_step(Optimizer *optimizer, const Update *update) {
    const TrainOptions *options = optimizer->options;
    Device *device = optimizer->zero.model->device;
    device->ops->upload(device, optimizer->grad_squares, &update->grad_squares, sizeof update->grad_squares);

    device->ops->begin_graph(device, UPDATE_GRAPH);
    if (uses_muon(options, GROUP_MATRICES)) step_muon(optimizer, update);
    for (ParamGroup group = 0; group < GROUP_COUNT; group++) {
        if (!uses_muon(options, group) && is_first_of_its_rate(options, group))
            step_adamw(optimizer, update, options->lr_scales[group]);
    }
    device->ops->end_graph(device);

    zero_all_gather_weights(&optimizer->zero);
}
