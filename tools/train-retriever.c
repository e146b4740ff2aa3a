/* train-retriever: examples labelled by task, to an encoder for pack-icl. It is train with other data and another loss.
 */
#include "base/arith.h"
#include "base/tool.h"
#include "icl/vectors.h"
#include "train/run.h"

typedef struct {
    TrainOptions train;
    TextList examples;
    int64_t queries, hard_negatives;
    double temperature;
} Options;

_Static_assert(offsetof(Options, train) == 0, "rows of TRAIN_OPTIONS must find their fields in Options");

static const Option OWN_OPTIONS[] = {
    OPTION_GROUP("Examples and loss"),
    OPTION(Options, LIST, examples, "examples", "FILE", "records with a task and a text; may be repeated"),
    OPTION(Options, COUNT, queries, "queries", "N", "queries in a step (default: 64)", .min = 1, .max = 65536),
    OPTION(Options, COUNT, hard_negatives, "hard-negatives", "N", "for each query, from other tasks (default: 4)",
           .max = HARD_POOL),
    OPTION(Options, REAL, temperature, "temperature", "X", "divides the dot products (default: 0.1)", .min = 1e-4),
    OPTION(Options, COUNT, train.seq_len, "seq-len", "N", "the most tokens of a text (default: 256, or the context)",
           .min = 1, .max = MAX_CONTEXT),
    OPTION(Options, COUNT, train.init_rules.seed, "seed", "N",
           "for the queries' order and their candidates (default: 0)"),
    OPTION_GROUP("As in train"),
    {0},
};

static const char *const SHARED_OPTIONS[] = {
    "init",      "ckpt",         "steps",     "epochs",       "micro-batch",    "recompute", "optimizer",  "lr",
    "min-lr",    "warmup",       "schedule",  "weight-decay", "clip",           "beta1",     "beta2",      "epsilon",
    "log-every", "ckpt-every",   "ckpt-time", "keep",         "resume-from",    "override",  "stop-after", "max-time",
    "gpus",      "rank-timeout", "alone",     "zero",         "bf16-gradients", "device",    "precision",  "threads",
    "dry-run",   "json",         "quiet"};

static const Option *option_of_train(const char *name) { return option_find(TRAIN_OPTIONS, name, "--", &(Error){0}); }

/* The command line that train is given: what follows from our own options, and those that the two tools share. The
   files of examples stand where the shards would, and so are saved with the run. */
static bool translate(const Options *opt, const Settings *given, int64_t length, Settings *settings, Error *err) {
    const int64_t rows = opt->queries * contrastive_group(&(Contrastive){.hard_negatives = opt->hard_negatives});
    Json *values = json_object_new_object();
    json_put(values, "shards", option_json(option_find(OWN_OPTIONS, "examples", "--", err), opt));
    json_put_int(values, "seq-len", length);
    json_put_int(values, "batch-tokens", rows * length);
    json_put_int(values, "val-every", 0);
    json_put_real(values, "lr", 5e-5);
    for (int i = 0; i < given->count; i++) {
        const Option *shared = option_of_train(given->items[i].option->name);
        if (shared) json_put(values, shared->name, option_json(shared, opt));
    }
    Buffer text = {0};
    const bool ok =
        settings_format(values, &text, err) && settings_from_text(settings, TRAIN_OPTIONS, NULL, text.data, err);
    buffer_free(&text);
    json_free(values);
    return ok;
}

static bool train_on(const Options *opt, TaskExamples *examples, int64_t length, Invocation *call, Error *err) {
    if (examples->count < opt->queries)
        return fail(err, "there are %s, but one step takes %s as queries; use more, or lower --queries",
                    label_counted(examples->count, "example").text, label_count(opt->queries).text);
    const bool needs_hard = opt->hard_negatives && !opt->train.dry_run;
    if (needs_hard && !task_examples_find_hard(examples, (int)opt->train.device.threads, err)) return false;
    Contrastive contrastive = {.examples = examples,
                               .queries = opt->queries,
                               .hard_negatives = opt->hard_negatives,
                               .temperature = opt->temperature};
    Settings settings = {0};
    const bool ok =
        translate(opt, call->given, length, &settings, err) && train(&settings, &contrastive, &call->status, err);
    contrastive_free(&contrastive);
    settings_free(&settings);
    return ok;
}

static bool run(const void *options, Invocation *call, Error *err) {
    const Options *opt = options;
    if (call->count) return fail_usage(err, "unexpected '%s'; each file follows its own --examples", call->words[0]);
    if (!opt->examples.count || !opt->train.init || (!opt->train.ckpt && !opt->train.dry_run))
        return fail_usage(err, "--examples FILE, --init MODEL and --ckpt DIR are all needed");
    ModelFile *model = model_file_open(opt->train.init, err);
    if (!model) return false;
    const int64_t length = opt->train.seq_len ? opt->train.seq_len : min64(MAX_ENCODED_TOKENS, model->config.context);
    TaskExamples examples;
    const bool ok = task_examples_read(&examples, &opt->examples, &model->vocab, length, err) &&
                    train_on(opt, &examples, length, call, err);
    task_examples_free(&examples);
    model_file_close(model);
    return ok;
}

int main(int argc, char **argv) {
    static Option table[sizeof OWN_OPTIONS / sizeof(Option) + sizeof SHARED_OPTIONS / sizeof(char *)];
    memcpy(table, OWN_OPTIONS, sizeof OWN_OPTIONS);
    Option *shared = table + COUNT_OF(OWN_OPTIONS) - 1; /* These go over the row that ends our own. */
    for (int i = 0; i < COUNT_OF(SHARED_OPTIONS); i++) shared[i] = *option_of_train(SHARED_OPTIONS[i]);
    static const Tool tool = {
        .name = "train-retriever",
        .usage = "--examples FILE --init MODEL --ckpt DIR [OPTION...]",
        .summary = "Train a model to give texts of the same task similar vectors, for pack-icl --encoder.",
        .examples = "  train-retriever --examples tasks.jsonl --init gpt2/ --ckpt retriever/\n"
                    "  tokenize corpus | pack-icl --encoder retriever/ | shard -o mixed/\n",
        .see_also = "pack-icl(1), train(1)",
        .options = table,
        .run = run,
    };
    Options options = {.train = TRAIN_DEFAULTS, .queries = 64, .hard_negatives = 4, .temperature = 0.1};
    return tool_main(&tool, &options, argc, argv);
}
