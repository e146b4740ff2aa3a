/* Filling in the trainer's weights and optimizer state: from a checkpoint, from the --init model, or from nothing. */
#include "train/run.h"

/* The context of the three RangeSources below. */
typedef struct {
    const Run *run;
    int array;
    uint64_t checksum; /* Of what must be the same on every rank. */
} Loading;

static void add_to_checksum(Loading *loading, const Param *param, const float *values) {
    loading->checksum = weights_digest_add(loading->checksum, param, values);
}

/* Under ZeRO each value is made by one rank, so the ranks cannot differ in it. */
static bool initial_values(void *context, const Param *param, TensorRange range, float *values, Error *err) {
    Loading *loading = context;
    const Run *run = loading->run;
    param_initial_values(param, &run->options.model, &run->options.init_rules, range, values);
    if (run->trainer.optimizer.zero.stage == 0) add_to_checksum(loading, param, values);
    return true;
}

/* Each rank reads every tensor, since nothing else would show that the same path is another model on another host. */
static bool init_model_values(void *context, const Param *param, TensorRange range, float *values, Error *err) {
    Loading *loading = context;
    if (!model_file_weights(loading->run->init, param, values, err)) return false;
    add_to_checksum(loading, param, values);
    return true;
}

static bool stored_values(void *context, const Param *param, TensorRange range, float *values, Error *err) {
    const Loading *loading = context;
    ModelFile *file = loading->run->resumed;
    const char *array = OPTIMIZER_STATES[loading->array];
    if (range.count == 0) return true;
    if (range.count == param->count) return file->read(file, array, param, values, err);
    return checkpoint_read_part(file, array, param, range.first, range.count, values + range.first, err);
}

bool run_load_state(Run *run, Error *err) {
    Optimizer *optimizer = &run->trainer.optimizer;
    Loading loading = {.run = run};
    run->trainer.state = run->state;
    state_fit_precision(&run->trainer.state, run->ranks.device->precision);

    if (run->resumed) {
        loading.checksum = checkpoint_identity(run->resumed);
        for (loading.array = 0; loading.array < OPTIMIZER_ARRAYS; loading.array++) {
            if (!optimizer_fill(optimizer, loading.array, stored_values, &loading, err)) return false;
        }
    } else {
        RangeSource *source = run->init ? init_model_values : initial_values;
        if (!optimizer_fill(optimizer, WEIGHTS_ARRAY, source, &loading, err)) return false;
    }
    return ranks_have_same(&run->ranks, loading.checksum, "weights", err);
}
