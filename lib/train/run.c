/* Starting up: from the command line to the first step. Read it from `train`, at the bottom, upwards. */
#include "train/run.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "base/tool.h"
#include "train/control.h"
#include "train/depth.h"
#include "train/fit.h"
#include "train/no_effect.h"
#include "train/save_schedule.h"

#include <stdlib.h>
#include <string.h>

enum { GPT2_PRESET_TOKENS = 100000000 };

typedef struct {
    const char *name, *reason;
} PresetChoice;

static PresetChoice choose_preset(const Run *run) {
    const char *before = run->resumed ? json_get_text(run->resumed->training, "preset") : NULL;
    const int64_t tokens = dataset_tokens(&run->data, SPLIT_TRAIN) + dataset_tokens(&run->data, SPLIT_VAL);
    if (run->leaves_parent && sources_follow_parent(&run->sources))
        return (PresetChoice){.name = run->options.preset, .reason = "with the parent's options"};
    if (run->options.preset && sources_set(&run->sources, "preset"))
        return (PresetChoice){.name = run->options.preset, .reason = "as asked"};
    if (before) return (PresetChoice){.name = before, .reason = "as when the run began"};
    if (run->options.depth) return (PresetChoice){.name = DEPTH_PRESET, .reason = "the default under --depth"};
    if (run->options.init && run->sources.conversations.count > 0)
        return (PresetChoice){.name = CHAT_PRESET, .reason = "the default under --init for conversations"};
    if (run->options.init) return (PresetChoice){.name = "finetune", .reason = "the default under --init"};
    if (run->ranks.kind == DEVICE_CPU) return (PresetChoice){.name = "tiny", .reason = "the default on a CPU"};
    if (tokens < GPT2_PRESET_TOKENS)
        return (PresetChoice){.name = "tiny", .reason = "the default for under 100M tokens"};
    return (PresetChoice){.name = "gpt2", .reason = "the default on a GPU with 100M tokens or more"};
}

/* The rows of a micro-batch, before they are shrunk to fit. A resumed run keeps its own, and so its bits. */
static int64_t wanted_micro_batch(const Run *run) {
    if (run->options.micro_batch) return run->options.micro_batch;
    int64_t rows = INT64_MAX;
    if (run->ranks.kind == DEVICE_CPU) rows = max64(1, run->ranks.device->pass_tokens / run->options.seq_len);
    if (run->resumed) json_get_int(run->resumed->training, "micro-batch", 1, INT64_MAX, &rows);
    return rows;
}

/* Gives every option its value, and plans the rows and the memory. Each rank does so by itself. */
static bool make_plan(Run *run, Error *err) {
    TrainOptions *options = &run->options;
    const ModelFile *start = run->resumed ? run->resumed : run->init;
    const PresetChoice preset = choose_preset(run);
    run->preset_reason = preset.reason;
    const bool takes_shape = options->init && !sources_follow_parent(&run->sources);
    if (!sources_resolve(&run->sources, preset.name, takes_shape ? &start->config : NULL, options, err)) return false;
    /* A run that lmpipe 0.2.0 began has its epsilon from its --init model, and not among its options. */
    if (run->resumed && !sources_set(&run->sources, "norm-epsilon"))
        options->model.norm_epsilon = run->resumed->config.norm_epsilon;
    if (!save_schedule_check(options, err)) return false;

    RowOrder order;
    int64_t epoch_rows;
    if (!run_make_order(run, &order, &epoch_rows, err)) return false;
    if (!sources_fit_schedule(&run->sources, epoch_rows, options, err)) return false;
    if (run->ranks.rank == 0 && run->leaves_parent && !run_check_parent(run, err)) return false;
    if (run->leaves_parent && !run_fit_branch_schedule(run, err)) return false;
    if (run->ranks.rank == 0 && !run_check_folder(run, err)) return false;
    if (run->ranks.rank == 0 && run->leaves_parent && !run_place_branch(run, &order, err)) return false;

    const Vocab *vocab = dataset_vocab(&run->data);
    options->model.vocab = start ? start->config.vocab : vocab->size;
    const bool micro_batch_is_fixed = options->micro_batch > 0;
    if (!trainer_plan(&run->trainer, options, &order, &run->ranks, wanted_micro_batch(run), micro_batch_is_fixed, err))
        return false;
    run->trainer.end_of_text = vocab->end_of_text;
    run->trainer.contrastive = run->contrastive;
    options->micro_batch = run->trainer.micro_rows;
    if (start && (vocab->kind == VOCAB_NONE || vocab_same_tokenizer(vocab, &start->vocab)))
        run->generation = start->generation;
    run->vocab = *vocab;
    if (start && !vocab->chat_template && vocab_same_tokenizer(vocab, &start->vocab)) {
        run->vocab.chat_template = start->vocab.chat_template;
        run->vocab.end_of_turn = start->vocab.end_of_turn;
    }
    return true;
}

/* Ranks that differed in any of these would train on without complaint, and get it wrong. */
static bool plan_together(Run *run, Error *err) {
    Ranks *ranks = &run->ranks;
    if (!ranks_have_same(ranks, run->data.digest, "data", err)) return false;
    /* All plan for the device with the least memory, and so come to the same micro-batch. */
    if (!ranks_all_reduce_min(ranks, &ranks->device->memory_bytes, err)) return false;
    if (!run_find_start(run, err)) return false;
    if (!ranks_agree(ranks, make_plan(run, err), err)) return false;
    if (!ranks_broadcast(ranks, 0, &run->state.origin, sizeof run->state.origin, err)) return false;
    if (!train_options_compare(&run->options, ranks, err)) return false;
    const uint64_t build =
        checksum(LMPIPE_VERSION, sizeof LMPIPE_VERSION, ranks->device->fp8 ? PRECISION_FP8 : ranks->device->precision);
    return ranks_have_same(ranks, build, "precision and version of lmpipe", err);
}

/* The tokenizer turns ids back into text, for first_batch.txt and for bits per byte. */
static bool load_tokenizer(Run *run, Error *err) {
    const Vocab *vocab = dataset_vocab(&run->data);
    if (vocab->kind == VOCAB_NONE) return true;
    run->bpe = bpe_new(vocab, err);
    return run->bpe != NULL;
}

/* A plan is worth seeing even where it cannot run, so a dry run only warns. */
static void do_dry_run(Run *run) {
    run_show_plan(run);
    Error refusal;
    bool ok = run_check_enough_data(run, &refusal);
    ok = ok && trainer_check_fit(&run->trainer, &refusal);
    ok = ok && run_check_monitors(run, &refusal);
    if (!ok) warning("this run would be refused: %s", refusal.message);
}

/* Everything that can refuse the run comes before the folder is written to. */
static bool get_ready(Run *run, Error *err) {
    Ranks *ranks = &run->ranks;
    if (!ranks_agree(ranks, run_check_enough_data(run, err), err)) return false;
    if (!run_check_monitors(run, err)) return false;
    run_show_plan(run);

    if (!ranks_agree(ranks, trainer_check_fit(&run->trainer, err), err)) return false;
    if (!ranks_agree(ranks, trainer_allocate(&run->trainer, err), err)) return false;
    if (run->contrastive && !contrastive_allocate(run->contrastive, &run->trainer, err)) return false;
    if (!load_tokenizer(run, err)) return false;
    if (!run_load_state(run, err)) return false;
    const char *earlier_tuning = run->resumed ? state_tuning(run->resumed->state) : NULL;
    if (!trainer_tune(&run->trainer, earlier_tuning, run->first_step, err)) return false;

    const bool folder_is_open = ranks->rank != 0 || run_open_folder(run, err);
    return ranks_agree(ranks, folder_is_open, err);
}

static bool work_as_ranks(Run *run, int *status, Error *err) {
    const TrainOptions *options = &run->options;
    const RankRequest request = {.options = &options->ranks,
                                 .device = &options->device,
                                 .folder = options->ckpt,
                                 .only_plans = options->dry_run};
    if (!ranks_start(&run->ranks, &request, err)) return false;
    if (!run->ranks.device) { /* Other processes have done the work. */
        *status = run->ranks.status;
        return true;
    }
    settings_warn_of_repeats(run->sources.command_line);

    if (!plan_together(run, err)) return false;
    run_warn_of_no_effect(run);
    run_warn_of_long_conversations(run);
    if (options->dry_run) {
        do_dry_run(run);
        return true;
    }
    if (run->first_step >= options->schedule.steps && !run->state.unwatched) {
        note("the run is already complete: %s", run->resumed->path.text);
        return true;
    }
    return get_ready(run, err) && run_steps(run, status, err);
}

static bool open_data(Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    if (run->contrastive) {
        run->data.vocab = run->contrastive->examples->texts.vocab;
        run->data.digest = contrastive_digest(run->contrastive);
        return true;
    }
    if (!options->dry_run && (!options->shards.count || !options->ckpt))
        return fail_usage(err, "both --shards DIR and --ckpt DIR are needed");
    if (!dataset_open(&run->data, options->shards.items, options->shards.count, err)) {
        if (!options->branch_from || sources_set(&run->sources, "shards")) return false;
        return fail_more(err, "; that is the parent's data, so give --shards if it is elsewhere");
    }
    const Mix mix = dataset_mix(&run->data, SPLIT_TRAIN);
    run->sources.vocab_size = dataset_vocab(&run->data)->size;
    run->sources.row_length = mix.row_length;
    run->sources.row_pairs = mix_has_both(&mix);
    run->sources.conversations = dataset_conversations(&run->data, SPLIT_TRAIN);
    ConversationTotals *totals = &run->sources.conversations;
    totals->longest = max64(totals->longest, dataset_conversations(&run->data, SPLIT_VAL).longest);
    return true;
}

static bool start_and_train(Run *run, const Settings *command_line, int *status, Error *err) {
    if (!sources_read(&run->sources, command_line, &run->options, err)) return false;
    messages_set_quiet(run->options.quiet); /* A config file may have asked for that. */
    if (run->options.preset && strcmp(run->options.preset, "list") == 0) {
        warn_of_options_beside_list(command_line);
        presets_print();
        return true;
    }
    if (!run_inherit_options(run, err)) {
        settings_warn_of_repeats(command_line); /* A second --branch-from may be the cause. */
        return false;
    }
    if (!open_data(run, err)) return false;
    const bool ok = work_as_ranks(run, status, err);
    return ranks_leave(&run->ranks, ok, err);
}

static void run_free(Run *run) {
    messages_record(NULL);
    if (run->log) fclose(run->log);
    free(run->early_log);
    for (Split split = 0; split < SPLIT_COUNT; split++) {
        for (int i = 0; i < MAX_PORTIONS; i++) {
            documents_free(&run->documents[split][i]);
            chat_rows_free(&run->chats[split][i]);
        }
    }
    bpe_free(run->bpe);
    trainer_free(&run->trainer);
    ranks_finish(&run->ranks);
    model_file_close(run->superseded);
    model_file_close(run->resumed);
    model_file_close(run->init);
    dataset_close(&run->data);
    sources_free(&run->sources);
    metrics_close(&run->metrics);
    held_folder_free(&run->folder);
    file_close(&run->lock);
    free(run);
}

bool train(const Settings *command_line, Contrastive *contrastive, int *status, Error *err) {
    control_prepare();
    Run *run = memory_new(1, sizeof *run, err);
    if (!run) return false;
    run->started = clock_seconds();
    run->contrastive = contrastive;
    run->lock = FILE_CLOSED;
    run->folder.lock = FILE_CLOSED;
    run->metrics.file = FILE_CLOSED;
    run->log = open_memstream(&run->early_log, &run->early_size);
    messages_record(run->log);

    const bool ok = start_and_train(run, command_line, status, err);
    if (!ok) log_only("%s", err->message);
    run_free(run);
    return ok;
}
