/* The plan that train opens with. */
#include "train/run.h"

#include "base/arith.h"
#include "base/progress.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

static PRINTF_LIKE(3) void show(const Run *run, const char *title, const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (run->options.dry_run) {
        printf("%-9s %s\n", title, text);
    } else {
        log_line("%-9s %s", title, text);
    }
}

/* The epochs of one source in this many steps. */
static double passes(const Run *run, int source, int64_t steps) {
    const RowOrder *order = &run->trainer.order;
    return order_rows_expected(order, source, steps) / (double)order_rows_per_epoch(order, source);
}

double run_passes(const Run *run, int64_t steps) {
    double most = NAN;
    for (int source = 0; source < run->trainer.order.mix.count; source++) {
        if (order_sets_epoch(&run->trainer.order, source)) most = fmax(most, passes(run, source, steps));
    }
    return most;
}

static int64_t bytes_sent(const Run *run) {
    const Optimizer *optimizer = &run->trainer.optimizer;
    return zero_bytes_sent(&optimizer->zero, trainer_micro_batches(&run->trainer)) +
           owners_bytes_sent(&optimizer->owners);
}

static double share_filled(int64_t inputs, int64_t rows, int64_t length) {
    return (double)inputs / (double)max64(1, rows * length);
}

/* How the conversations of all sources have been packed. */
static Json *packing_json(const Run *run) {
    ChatRows all = {0};
    for (const ChatRows *rows = run->chats[SPLIT_TRAIN]; rows < run->chats[SPLIT_TRAIN] + run->data.count; rows++) {
        all.count += rows->count;
        all.kept += rows->kept;
        all.cut += rows->cut;
        all.dropped += rows->dropped;
        all.inputs += rows->inputs;
        all.learnt += rows->learnt;
    }
    Json *json = json_object_new_object();
    json_put_int(json, "rows", all.count);
    json_put_int(json, "kept", all.kept);
    json_put_int(json, "cut", all.cut);
    json_put_int(json, "dropped", all.dropped);
    json_put_real(json, "full", share_filled(all.inputs, all.count, run->options.seq_len));
    json_put_int(json, "learnt_tokens", all.learnt);
    return json;
}

static void print_json(const Run *run) {
    const TrainOptions *options = &run->options;
    Json *json = json_object_new_object();
    json_put_text(json, "preset", options->preset);
    json_put_text(json, "device", run->ranks.device->description);
    json_put_int(json, "parameters", run->trainer.model->params.parameters);
    json_put_int(json, "steps", options->schedule.steps);
    json_put_int(json, "first_step", run->first_step);
    json_put_int(json, "batch_tokens", options->batch_tokens);
    json_put_int(json, "memory_bytes", arena_bytes(&run->trainer.arena));
    json_put_int(json, "ranks", run->ranks.world_size);
    json_put_int(json, "bytes_sent", bytes_sent(run));
    json_put_real(json, "passes", run_passes(run, options->schedule.steps));
    if (run->sources.conversations.count > 0) json_put(json, "conversations", packing_json(run));
    json_put(json, "config", train_options_json(options));
    json_print(json);
}

static void show_model(const Run *run) {
    const ModelConfig *config = &run->options.model;
    Path head_size = {.text = ""};
    Path kv_heads = {.text = ""};
    if (config->head_size) head_size = path_of(" of %lld", (long long)config->head_size);
    if (config->kv_heads) kv_heads = path_of(" on %s", label_counted(config->kv_heads, "KV head").text);
    show(run, "model", "%s: %s, %s%s%s, width %lld, context %lld",
         label_counted(run->trainer.model->params.parameters, "parameter").text,
         label_counted(config->layers, "layer").text, label_counted(config->heads, "head").text, head_size.text,
         kv_heads.text, (long long)config->width, (long long)config->context);
}

static void show_memory_and_ranks(const Run *run) {
    const int world_size = run->ranks.world_size;
    char memory[256];
    arena_describe(&run->trainer.arena, memory, sizeof memory);
    show(run, "memory", "%s%s", memory, world_size > 1 ? " on each rank" : "");
    if (world_size == 1) return;
    const bool some_are_idle = run->trainer.order.rows_per_step < world_size;
    show(run, "ranks", "%d at ZeRO stage %lld; each sends %s a step%s", world_size, (long long)run->options.zero,
         label_bytes((double)bytes_sent(run)).text,
         some_are_idle ? "; some have no rows, so raise --batch-tokens" : "");
}

static void show_schedule(const Run *run) {
    const TrainOptions *options = &run->options;
    const Schedule *schedule = &options->schedule;
    show(run, "steps", "%s of %s: %s of %lld, %lld at a time", label_count(schedule->steps).text,
         label_counted(options->batch_tokens, "token").text,
         label_counted(run->trainer.order.rows_per_step, "row").text, (long long)options->seq_len,
         (long long)run->trainer.micro_rows);
    const double final_lr = schedule->shape == DECAY_CONSTANT ? schedule->lr : schedule->min_lr;
    show(run, "lr", "%g after %s, then %s to %g", schedule->lr, label_counted(schedule->warmup, "step").text,
         choice_word(DECAY_CHOICES, (int)schedule->shape).text, final_lr);
}

/* The other lines of the plan have the rest of what --depth chose. */
static void show_depth(const Run *run) {
    const TrainOptions *options = &run->options;
    const double lr = options->schedule.lr;
    const double head_scale = options->lr_scales[options->model.untied_head ? GROUP_HEAD : GROUP_EMBEDDING];
    show(run, "depth", "%lld: %s; rates %g for embeddings, %g for the head, %g for matrices; weight decay %g",
         (long long)options->depth, label_counted(options->schedule.steps * options->batch_tokens, "token").text,
         lr * options->lr_scales[GROUP_EMBEDDING], lr * head_scale, lr * options->lr_scales[GROUP_MATRICES],
         options->weight_decay);
}

static void show_packed_source(const Run *run, int source) {
    const Mix *mix = &run->trainer.order.mix;
    const Portion *portion = &mix->portions[source];
    show(run, "data", "%.3g%% from %s of the kind %s, whose loss has weight %.3g; %.3g passes over them",
         100 * portion->share, label_counted(portion->rows, "packed row").text, ROW_KIND_NAMES[portion->kind],
         mix_weight(mix, portion->kind, run->options.lm_ratio), passes(run, source, run->options.schedule.steps));
}

static void show_source(const Run *run, int source) {
    const TrainOptions *options = &run->options;
    const RowOrder *order = &run->trainer.order;
    const Portion *portion = &order->mix.portions[source];
    const int folder_count = run->data.sources[source].count;
    Path share = {.text = ""};
    Path folders = {.text = ""};
    Label size = label_counted(portion->tokens.count, "training token");
    if (order->mix.count > 1) share = path_of("%.3g%% from %s: ", 100 * portion->share, options->shards.items[source]);
    if (folder_count > 1) folders = path_of(" in %d folders", folder_count);
    if (order->documents)
        size = label_counted(order->documents[source].count, order->fills_rows ? "aligned row" : "padded document");
    if (portion->chats) size = label_counted(portion->chats->kept, "conversation");
    show(run, "data", "%s%s%s; %.3g passes over them, %s", share.text, size.text, folders.text,
         passes(run, source, options->schedule.steps), options->no_shuffle ? "in order" : "shuffled");
    const ChatRows *chats = portion->chats;
    if (!chats && order->fills_rows)
        show(run, "aligning", "the rows hold %.1f%% of the tokens; the rest are the ends of documents that did not fit",
             100 * run_share_in_aligned_rows(run, source));
    if (!chats) return;
    show(run, "packing", "%s, %.1f%% full, with %s to learn; the template is %s",
         label_counted(chats->count, "row").text, 100 * share_filled(chats->inputs, chats->count, chats->length),
         label_counted(chats->learnt, "token").text, chat_template_label(&run->vocab).text);
}

static void show_validation(const Run *run) {
    const TrainOptions *options = &run->options;
    const Mix *mix = &run->trainer.order.mix;
    const int64_t held_out = dataset_tokens(&run->data, SPLIT_VAL);
    if (!options->val_every) {
        show(run, "validate", "never: --val-every is 0");
    } else if (held_out < 2) {
        show(run, "validate", "never: the data has no validation split");
    } else {
        const bool may_be_fewer = mix->count > 1 || mix->row_length || run->state.rows_end_in_eot || mix_has_chats(mix);
        const int64_t targets = run->state.rows_end_in_eot ? held_out : held_out - 1;
        show(run, "validate", "on %s%s, every %s", may_be_fewer ? "at most " : "",
             label_counted(min64(targets, options->val_tokens), "token").text,
             label_counted(options->val_every, "step").text);
    }
}

static void show_examples(const Run *run) {
    const Contrastive *contrastive = run->contrastive;
    show(run, "data", "%s of %s; %.3g passes over them", label_counted(contrastive->examples->count, "example").text,
         label_counted(contrastive->examples->task_count, "task").text, passes(run, 0, run->options.schedule.steps));
    show(run, "loss", "--queries %lld, --hard-negatives %lld, --temperature %g", (long long)contrastive->queries,
         (long long)contrastive->hard_negatives, contrastive->temperature);
}

static void show_data(const Run *run) {
    const RowOrder *order = &run->trainer.order;
    if (run->contrastive) {
        show_examples(run);
        return;
    }
    for (int source = 0; source < order->mix.count; source++) {
        if (order->mix.row_length) {
            show_packed_source(run, source);
        } else {
            show_source(run, source);
        }
    }
    if (order->omits_end_of_text)
        show(run, "padding", "as when the run began: end-of-text is no target, and validation is not padded");
    show_validation(run);
}

static void show_start(const Run *run) {
    if (run->state.skipped_data)
        show(run, "skip", "the rows of %s", label_counted(run->state.skipped_data, "step").text);
    if (run->init) show(run, "start", "from the weights of %s", run->init->path.text);
    if (run->resumed)
        show(run, "start", "%s at step %lld from %s", run->leaves_parent ? "branching" : "resuming",
             (long long)run->first_step, run->resumed->path.text);
}

void run_show_plan(const Run *run) {
    const TrainOptions *options = &run->options;
    if (options->dry_run && options->json) {
        print_json(run);
        return;
    }
    show(run, "preset", "%s, %s", options->preset, run->preset_reason);
    show_model(run);
    show_memory_and_ranks(run);
    show_schedule(run);
    if (options->depth) show_depth(run);
    if (options->shards.count) show_data(run);
    show_start(run);
}
