/* Whether a folder's run is the one that the options describe. Data and models are compared by their contents, so they
   may be moved or spelled in another way. */
#include "train/run.h"

#include "base/file_identity.h"
#include "ckpt/inspect.h"
#include "ckpt/run_folder.h"

#include <string.h>
#include <sys/stat.h>

/* Gives 0 for a model that cannot be read. That need not be an error, since a resumed run has no use for it. */
static uint64_t digest_of_model(const char *path) {
    Error ignored;
    uint64_t digest = 0;
    ModelFile *file = model_file_open(path, &ignored);
    if (!file || !model_file_digest(file, &digest, &ignored)) digest = 0;
    model_file_close(file);
    return digest;
}

/* Without "./" at the start and slashes at the end. */
static Path plain_name(const char *path) {
    while (strncmp(path, "./", 2) == 0) path += 1 + strspn(path + 1, "/");
    size_t size = strlen(path);
    while (size > 1 && path[size - 1] == '/') size--;
    return path_of("%.*s", (int)size, path);
}

/* A model, as far as it is known. */
typedef struct {
    const char *name; /* It is NULL if there is no --init. */
    uint64_t digest;  /* It is 0 if the model cannot be read, or if a run did not record it. */
} InitModel;

/* The name still counts, because the model that a run began with may since have been removed, or trained further. */
static bool is_same_init(InitModel then, InitModel now) {
    if (!then.name || !now.name) return false;
    if (then.digest && then.digest == now.digest) return true;
    if (strcmp(plain_name(then.name).text, plain_name(now.name).text) == 0) return true;
    if (paths_are_same(then.name, now.name)) return true;
    return !then.digest && now.digest && digest_of_model(then.name) == now.digest;
}

/* Fails, listing the differences, unless the options that define the run agree with the `saved` ones. */
static bool check_options(const Run *run, const Json *saved, InitModel then, InitModel now, Error *err) {
    TrainOptions options = run->options;
    if (is_same_init(then, now)) options.init = then.name;
    if (train_options_agree(&options, saved, OPTION_DEFINES_RUN, err)) return true;
    if (then.name && now.name && options.init != then.name)
        return fail_more(err, " (%s %s)", now.name,
                         now.digest ? "is not known to hold the same weights" : "cannot be read as a model");
    return false;
}

/* Not even --override allows another shape or tokenizer. */
static bool check_same_model(const Run *run, const ModelFile *saved, Error *err) {
    const TextList *shards = &run->options.shards;
    Json *options = inspect_config(&saved->config, saved->training);
    bool ok = train_options_agree(&run->options, options, OPTION_SHAPES_MODEL, err);
    json_free(options);
    if (ok && shards->count) ok = model_file_accepts(saved, dataset_vocab(&run->data), shards->items[0], err);
    if (ok) return true;
    fail_at(err, "%s is of another model: ", saved->path.text);
    if (run->leaves_parent) return fail_more(err, ". A branch keeps its parent's model");
    return fail_more(err, ". Use its own options, or choose another --ckpt");
}

static InitModel init_of(const ModelFile *checkpoint) {
    RunState state = {0};
    Error ignored; /* The state has been read once before. */
    state_from_json(&state, checkpoint->state, &ignored);
    return (InitModel){.name = json_get_text(checkpoint->training, "init"), .digest = state.init_digest};
}

static bool check_same_run(const Run *run, const ModelFile *saved, InitModel init, Error *err) {
    const bool has_data = run->options.shards.count > 0; /* A dry run may have none. */
    if (run->contrastive && saved->data_digest != run->data.digest)
        return fail(err, "it was trained with other --examples, --queries, --hard-negatives or --temperature");
    if (has_data && saved->data_digest != run->data.digest)
        return fail(err, "it was trained on other data than --shards now gives");
    Json *options = inspect_config(&saved->config, saved->training);
    const bool same = check_options(run, options, init_of(saved), init, err);
    json_free(options);
    return same;
}

static bool check_checkpoint(const Run *run, const ModelFile *saved, InitModel init, Error *err) {
    if (!check_same_model(run, saved, err)) return false;
    if (check_same_run(run, saved, init, err)) return true;
    if (run->options.override) {
        warning("going on from %s although %s", saved->path.text, err->message);
        return true;
    }
    fail_at(err, "%s is of a different run: ", saved->path.text);
    return fail_more(
        err,
        ". Resume it with its own data and options (see %s), pass --override to change them, or choose another --ckpt",
        CONFIG_NAME);
}

bool run_check_parent(Run *run, Error *err) {
    static const char *const FIXED[] = {"depth", "optimizer", "batch-tokens", NULL};
    const ModelFile *parent = run->resumed;
    if (!check_same_model(run, parent, err)) return false;
    if (!train_options_agree_in(&run->options, parent->training, FIXED, err)) {
        fail_at(err, "a branch cannot go on from %s: ", parent->path.text);
        return fail_more(err, ". --init starts a new run from its weights");
    }
    if (!sources_set(&run->sources, "init")) return true;
    const InitModel given = {.name = run->options.init, .digest = digest_of_model(run->options.init)};
    if (is_same_init(init_of(parent), given)) return true;
    return fail_usage(err, "--init and --branch-from each give the weights; give one");
}

/* Not even --override gives a run another parent. The run keeps the name by which it first knew its own. */
static bool check_same_parent(Run *run, Error *err) {
    const Parent *parent = &run->state.parent;
    const char *path = run->resumed->path.text;
    const InitModel then = {.name = json_get_text(run->resumed->training, "branch-from"),
                            .digest = parent->weights_digest};
    InitModel now = {.name = run->options.branch_from};
    run->options.branch_from = then.name;
    if (!now.name) return true;
    if (!then.name) return fail(err, "%s is of a run that is no branch; choose another --ckpt", path);

    /* A folder's newest checkpoint changes as that run goes on. */
    const bool is_same_folder = path_is_folder(now.name) && is_same_init(then, now);
    if (is_same_folder) return true;
    now.digest = digest_of_model(now.name);
    if (!is_same_init(then, now))
        return fail(err,
                    "%s is of a branch from %s, and %s is not known to hold the same weights; choose another --ckpt",
                    path, parent->path.text, now.name);
    if (now.digest && now.digest != then.digest)
        warning("--branch-from %s now holds other weights than this branch began with. The run keeps its own; to "
                "branch from the new ones, choose another --ckpt",
                now.name);
    return true;
}

static bool check_resumed(Run *run, Error *err) {
    if (!check_same_parent(run, err)) return false;
    const InitModel then = init_of(run->resumed);
    InitModel now = {.name = run->options.init};
    if (now.name) now.digest = digest_of_model(now.name);
    if (!check_checkpoint(run, run->resumed, now, err)) return false;
    const ModelFile *newest = run->superseded;
    if (newest && newest->step != run->resumed->step && !check_checkpoint(run, newest, now, err)) return false;

    if (!is_same_init(then, now)) {
        run->state.init_digest = now.digest; /* Under --override the run now goes by this one, as by its name. */
    } else if (then.digest && now.digest && then.digest != now.digest) {
        warning("--init %s now holds other weights than this run began with. The run keeps its own; to start from the "
                "new ones, choose another --ckpt",
                now.name);
    }
    return true;
}

static bool check_saved_config(const Run *run, Error *err) {
    const Path path = path_join(run->options.ckpt, CONFIG_NAME);
    Settings settings = {0};
    TrainOptions before = TRAIN_DEFAULTS;
    before.model.norm_epsilon = run->options.model.norm_epsilon; /* lmpipe 0.2.0 did not write it. */
    bool ok = settings_from_file(&settings, TRAIN_OPTIONS, path.text, err) && settings_apply(&settings, &before, err);
    if (ok && !run->options.override) {
        const InitModel then = {.name = before.init};
        const InitModel now = {.name = run->options.init, .digest = run->state.init_digest};
        model_config_simplify(&before.model);
        Json *saved = train_options_json(&before);
        ok = check_options(run, saved, then, now, err);
        json_free(saved);
    }
    settings_free(&settings);
    return ok;
}

/* A run that died before its first checkpoint starts again, but only as itself. */
static bool check_unsaved(const Run *run, Error *err) {
    const char *folder = run->options.ckpt;
    struct stat metrics;
    if (stat(path_join(folder, METRICS_NAME).text, &metrics) != 0 || metrics.st_size == 0) return true;
    if (check_saved_config(run, err)) {
        warning("%s has metrics but no checkpoint, so the run starts again from step %lld", folder,
                (long long)run->first_step);
        return true;
    }
    err->kind = ERROR_FAILURE;
    fail_at(err, "%s holds the metrics of a different run: ", folder);
    return fail_more(err, ". Remove it, or choose another --ckpt");
}

bool run_check_folder(Run *run, Error *err) {
    if (run->resumed && !run->leaves_parent) return check_resumed(run, err);
    if (!run->options.ckpt) return true;
    return check_unsaved(run, err);
}
