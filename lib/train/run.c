#include "train/run.h"

#include "base/arith.h"
#include "base/progress.h"
#include "ckpt/run_folder.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { GPT2_PRESET_TOKENS = 100000000 };

static bool open_data(Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    if (!options->dry_run && (!options->shards.count || !options->ckpt))
        return fail_usage(err, "both --shards DIR and --ckpt DIR are needed");
    return dataset_open(&run->data, options->shards.items, options->shards.count, err);
}

/* The checkpoint to resume, or else the --init model, or else nothing. */
static bool open_start(Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    if (options->ckpt && path_exists(options->ckpt)) {
        if (!options->dry_run && !folder_lock(&run->lock, options->ckpt, err)) return false;
        if (!run_folder_newest(options->ckpt, &run->resumed, err)) return false;
    }
    if (run->resumed) run->first_step = run->resumed->step + 1;
    if (run->resumed || !options->init) return true;
    run->init = model_file_open(options->init, err);
    return run->init && (!options->shards.count ||
                         model_file_accepts(run->init, dataset_vocab(&run->data), options->shards.items[0], err));
}

static const char *choose_preset(Run *run, DeviceKind device) {
    const char *before = run->resumed ? json_get_text(run->resumed->training, "preset") : NULL;
    if (run->options.preset) return run->preset_reason = "as asked", run->options.preset;
    if (before) return run->preset_reason = "as when the run began", before;
    if (run->options.init) return run->preset_reason = "the default under --init", "finetune";
    if (device == DEVICE_CPU) return run->preset_reason = "the default on a CPU", "tiny";
    bool plenty = dataset_tokens(&run->data, SPLIT_TRAIN) + dataset_tokens(&run->data, SPLIT_VAL) >= GPT2_PRESET_TOKENS;
    run->preset_reason = plenty ? "the default on a GPU with 100M tokens or more" : "the default for under 100M tokens";
    return plenty ? "gpt2" : "tiny";
}

static bool make_plan(Run *run, Error *err) {
    TrainOptions *options = &run->options;
    DeviceKind kind;
    run->device = device_open(&options->device, &kind, err);
    const ModelFile *start = run->resumed ? run->resumed : run->init;
    const Mix mix = dataset_mix(&run->data, SPLIT_TRAIN);
    const Circumstances given = {choose_preset(run, kind), options->init ? &start->config : NULL, mix_tokens(&mix)};
    if (!run->device || !sources_resolve(&run->sources, &given, options, err) || !run_check_folder(run, err))
        return false;

    /* A resumed run keeps its micro-batch, and so its bits, unless that no longer fits. */
    int64_t rows = kind == DEVICE_CUDA ? INT64_MAX : max64(1, run->device->pass_tokens / options->seq_len);
    if (run->resumed) json_get_int(run->resumed->training, "micro-batch", 1, INT64_MAX, &rows);
    ModelConfig config = start ? start->config
                               : model_config_gpt2(options->layers, options->heads, options->width, options->context,
                                                   dataset_vocab(&run->data)->size);
    if (!trainer_plan(&run->trainer, options, &config, &mix, run->device,
                      options->micro_batch ? options->micro_batch : rows, options->micro_batch > 0, err))
        return false;
    options->micro_batch = run->trainer.micro_rows;
    return true;
}

/* A source may be gone through many times, but not twice in one step. */
static bool check_enough_data(const Run *run, Error *err) {
    const RowOrder *order = &run->trainer.order;
    for (int i = 0; i < order->mix.count; i++) {
        const Portion *portion = &order->mix.portions[i];
        const int64_t rows = order_rows_per_pass(order, i),
                      needed = max64(1, llround((double)order->rows_per_step * portion->share));
        if (rows >= needed) continue;
        fail(err, "%s has %s for training, but one step needs %s; use more text", run->options.shards.items[i],
             label_counted(portion->tokens.count, "token").text, label_count(needed * order->length + 1).text);
        if (rows) return fail_more(err, ", or --batch-tokens %lld", (long long)rows * order->length);
        return portion->tokens.count > 1 && fail_more(err, ", or --seq-len and --batch-tokens of at most %lld",
                                                      (long long)portion->tokens.count - 1);
    }
    return true;
}

static bool load_state(Run *run, Error *err) {
    Model *model = run->trainer.model;
    if (run->init) return model_file_load(run->init, NULL, model, model->weights, err);
    if (!run->resumed) return model_initialise(model, (uint64_t)run->options.seed, err);
    for (const NamedArray *array = run->trainer.arrays; array < run->trainer.arrays + TRAINER_ARRAYS; array++) {
        if (!model_file_load(run->resumed, array->state, model, array->values, err)) return false;
    }
    return true;
}

static bool carry_out(Run *run, bool *paused, Error *err) {
    if (run->options.dry_run) { /* a plan is worth seeing even where it cannot run */
        run_show_plan(run);
        if (!check_enough_data(run, err) || !arena_check_fit(&run->trainer.arena, err))
            warning("this run would be refused: %s", err->message);
        return true;
    }
    if (run->first_step >= run->options.schedule.steps)
        return note("the run is already complete: %s", run->resumed->path.text), true;
    if (!check_enough_data(run, err)) return false;
    run_show_plan(run);
    return trainer_allocate(&run->trainer, err) && load_state(run, err) && run_open_folder(run, err) &&
           run_steps(run, paused, err);
}

bool train(const Settings *command_line, bool *paused, Error *err) {
    Run *run = memory_new(1, sizeof *run, err);
    if (!run) return false;
    run->started = clock_seconds();
    run->lock = run->metrics = FILE_CLOSED;
    bool ok = sources_read(&run->sources, command_line, &run->options, err);
    messages_configure("train", run->options.quiet); /* a config file may have asked */
    ok = ok && open_data(run, err) && open_start(run, err) && make_plan(run, err) && carry_out(run, paused, err);

    trainer_free(&run->trainer);
    device_close(run->device);
    model_file_close(run->resumed);
    model_file_close(run->init);
    dataset_close(&run->data);
    sources_free(&run->sources);
    file_close(&run->metrics);
    file_close(&run->lock);
    free(run);
    return ok;
}
