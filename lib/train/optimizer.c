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
    if (param_is_block_matrix(param)) return GROUP_MATRICES;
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

static float *own_values(const Optimizer *optimizer, int array, const Param *param) {
    return optimizer_part(optimizer, array, param, optimizer->zero.ranks->rank).values;
}

void optimizer_queue_grad_squares(Optimizer *optimizer) {
    const Zero *zero = &optimizer->zero;
    Device *device = zero->model->device;
    int64_t count = 0;
    if (zero->stage > 0) {
        for (int64_t bucket = EMBEDDING_BUCKET; bucket <= zero->partition.layers; bucket++) {
            device->ops->sum_squares(device, &optimizer->grad_squares[count], zero_gradient_shard(zero, bucket),
                                     partition_shard_count(&zero->partition, bucket));
            count++;
        }
    } else if (zero->ranks->rank == 0) {
        /* After an all-reduce every rank has the whole gradient, and it must be counted only once. */
        device->ops->sum_squares(device, optimizer->grad_squares, zero->model->gradients, zero->plan.gradient_count);
        count = 1;
    }
    device->ops->download(device, optimizer->host_grad_squares, optimizer->grad_squares,
                          (size_t)count * sizeof(double));
}

double optimizer_own_grad_squares(const Optimizer *optimizer) {
    double sum = 0;
    for (int64_t i = 0; i < partition_buckets(&optimizer->zero.partition); i++) sum += optimizer->host_grad_squares[i];
    return sum;
}

/* Lists this rank's slices of every AdamW group whose rate has this scale, and returns how many there are. */
static int64_t list_adamw_spans(Optimizer *optimizer, double lr_scale, int64_t step) {
    const TrainOptions *options = optimizer->options;
    const Zero *zero = &optimizer->zero;
    int64_t count = 0;
    for (int64_t i = 0; i < zero->model->params.count; i++) {
        const Param *param = &zero->model->params.items[i];
        const ParamGroup group = group_of(param);
        const Slice slice = zero_slice(zero, param, zero->ranks->rank);
        if (slice.count == 0 || uses_muon(options, group) || options->lr_scales[group] != lr_scale) continue;
        optimizer->spans[count++] = (AdamSpan){
            .weights = own_values(optimizer, WEIGHTS_ARRAY, param),
            .gradients = zero_gradients(zero, param),
            .first_moment = own_values(optimizer, FIRST_MOMENT, param),
            .second_moment = own_values(optimizer, SECOND_MOMENT, param),
            .working = zero_weights(zero, param),
            .count = slice.count,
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

/* A whole tensor of Muon's, on this rank's device. */
typedef struct {
    const Param *param;
    float *gradients;
    void *working; /* The weights in the compute dtype. In fp32 they are the master weights too. */
} MuonTensor;

/* Lists a tensor's matrices, and returns how many there are. Muon treats Q, K and V as three matrices, and the halves
   of SwiGLU's up projection as two. */
static int64_t list_muon_matrices(const Optimizer *optimizer, MuonTensor tensor, MuonMatrix *matrices) {
    const Model *model = optimizer->zero.model;
    const size_t dtype_size = model->device->dtype_size;
    const ParamParts parts = param_parts(tensor.param, &model->config);
    const int64_t columns = tensor.param->shape[1];
    float *weights = dtype_size == sizeof(float) ? tensor.working : own_values(optimizer, WEIGHTS_ARRAY, tensor.param);
    float *second_moment = own_values(optimizer, SECOND_MOMENT, tensor.param);
    for (int part = 0; part < parts.count; part++) {
        const int64_t first = parts.items[part].first_row * columns;
        matrices[part] = (MuonMatrix){
            .weights = weights + first,
            .gradients = tensor.gradients + first,
            .momentum = own_values(optimizer, FIRST_MOMENT, tensor.param) + first,
            .working = (char *)tensor.working + (size_t)first * dtype_size,
            .rows = parts.items[part].rows,
            .columns = columns,
            .second_moment = second_moment,
        };
        if (second_moment) second_moment += max64(parts.items[part].rows, columns);
    }
    return parts.count;
}

/* At stage 0 every tensor is whole where it lies, so one call takes them all. */
static void run_muon_in_place(Optimizer *optimizer, Muon muon) {
    const Zero *zero = &optimizer->zero;
    Device *device = zero->model->device;
    for (int64_t i = 0; i < zero->model->params.count; i++) {
        const Param *param = &zero->model->params.items[i];
        if (!param_is_block_matrix(param)) continue;
        const MuonTensor tensor = {
            .param = param, .gradients = zero_gradients(zero, param), .working = zero_weights(zero, param)};
        muon.count += list_muon_matrices(optimizer, tensor, optimizer->matrices + muon.count);
    }
    device->ops->muon(device, &muon);
}

static void run_muon_on_owners(Optimizer *optimizer, Muon muon) {
    Owners *owners = &optimizer->owners;
    Device *device = optimizer->zero.model->device;
    for (int64_t round = 0; round < owners_rounds(owners); round++) {
        const Param *own_matrix = owners_gather(owners, round);
        if (own_matrix) {
            const MuonTensor tensor = {.param = own_matrix, .gradients = owners->gradients, .working = owners->weights};
            muon.count = list_muon_matrices(optimizer, tensor, optimizer->matrices);
            device->ops->muon(device, &muon);
        }
        owners_scatter(owners, round);
    }
}

static double muon_momentum(const TrainOptions *options, int64_t step) {
    if (step >= options->momentum_warmup) return options->momentum;
    const double warmup_left = 1 - (double)step / (double)options->momentum_warmup;
    return fmax(0, options->momentum - MOMENTUM_RISE * warmup_left);
}

static void step_muon(Optimizer *optimizer, const Update *update) {
    const TrainOptions *options = optimizer->options;
    const double unscale = 1 / fmax(1, update->loss_scale);
    const double grad_norm = sqrt(update->grad_squares) * unscale;
    const double clip_factor = options->clip > 0 ? fmin(1, options->clip / (grad_norm + 1e-6)) : 1;
    const Muon muon = {
        .matrices = optimizer->matrices,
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
    if (optimizer->zero.stage == 0) {
        run_muon_in_place(optimizer, muon);
    } else {
        run_muon_on_owners(optimizer, muon);
    }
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

    if (optimizer->zero.stage == 0) return;
    zero_clear_gradients(&optimizer->zero); /* The update has cleared only those that it read. */
    zero_note_new_weights(&optimizer->zero);
}
