#include "train/fit.h"

#include "base/arith.h"
#include "base/label.h"

enum { MOST_RANKS_TRIED = 1024 };

/* Another way to run the same training. */
typedef struct {
    int world_size, stage;
    bool recompute;
} Setup;

/* Plans the setup with the smallest micro-batch that the trainer has come to. */
static bool fits(const Trainer *trainer, Setup setup) {
    TrainOptions options = *trainer->options;
    options.zero = setup.stage;
    options.recompute = setup.recompute;
    Ranks ranks = {.world_size = setup.world_size, .device = trainer->ranks->device};
    Trainer other;
    Error ignored;
    const bool is_planned =
        trainer_plan(&other, &options, &trainer->order, &ranks, trainer->micro_rows, true, &ignored);
    const bool has_room = is_planned && arena_check_fit(&other.arena, &ignored);
    trainer_free(&other);
    return has_room;
}

/* Sets the least stage at which the setup fits, if there is one. A later stage has more buffers, so for a model of few
   layers it may take more memory. */
static bool find_stage(const Trainer *trainer, Setup *setup) {
    for (setup->stage = 0; setup->stage <= LAST_ZERO_STAGE; setup->stage++) {
        if (fits(trainer, *setup)) return true;
    }
    return false;
}

/* Doubles the ranks until it fits, and then bisects. */
static bool find_ranks_and_stage(const Trainer *trainer, Setup *setup) {
    int too_few = trainer->ranks->world_size - 1;
    setup->world_size = trainer->ranks->world_size;
    while (!find_stage(trainer, setup)) {
        if (setup->world_size >= MOST_RANKS_TRIED) return false;
        too_few = setup->world_size;
        setup->world_size = (int)min64(2 * (int64_t)too_few, MOST_RANKS_TRIED);
    }
    while (setup->world_size - too_few > 1) {
        Setup middle = {.world_size = (too_few + setup->world_size) / 2, .recompute = setup->recompute};
        if (find_stage(trainer, &middle)) {
            *setup = middle;
        } else {
            too_few = middle.world_size;
        }
    }
    return true;
}

static Path describe(const Trainer *trainer, Setup setup) {
    const char *device = trainer->ranks->kind == DEVICE_CPU ? "such rank" : "GPU";
    const bool adds_recompute = setup.recompute && !trainer->options->recompute;
    const Label devices = label_counted(setup.world_size, device);
    if (setup.world_size == 1) return path_of("with --recompute");
    return path_of("on %s with --zero %d%s", devices.text, setup.stage, adds_recompute ? " --recompute" : "");
}

bool trainer_check_fit(const Trainer *trainer, Error *err) {
    if (arena_check_fit(&trainer->arena, err)) return true;
    Setup as_given = {.recompute = trainer->options->recompute};
    Setup recomputing = {.recompute = true};
    const bool fits_as_given = find_ranks_and_stage(trainer, &as_given);
    bool recompute_helps = !as_given.recompute && find_ranks_and_stage(trainer, &recomputing);
    if (fits_as_given && recomputing.world_size >= as_given.world_size) recompute_helps = false;

    fail_more(err, "; lower --micro-batch or --seq-len, pass --recompute, or train a smaller model. ");
    if (!fits_as_given && !recompute_helps)
        return fail_more(err, "It would not fit on %d ranks either", MOST_RANKS_TRIED);
    fail_more(err, "It would fit %s", describe(trainer, fits_as_given ? as_given : recomputing).text);
    if (fits_as_given && recompute_helps) fail_more(err, ", or %s", describe(trainer, recomputing).text);
    return false;
}
