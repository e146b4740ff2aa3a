/* Where a run starts: at its newest checkpoint, at an earlier one, at its parent's, at the --init model, or from
 * nothing. */
#include "train/run.h"

#include "ckpt/run_folder.h"
#include "train/branch.h"

#include <stdlib.h>
#include <string.h>

static bool read_state(Run *run, Error *err) {
    const ModelFile *file = run->resumed;
    if (!file->state)
        return fail(err, "%s holds only weights, so no run resumes from it; --init starts a new one there",
                    file->path.text);
    if (!state_from_json(&run->state, file->state, err)) return fail_at(err, "%s: ", file->path.text);
    return true;
}

static bool is_number(const char *text) { return *text && text[strspn(text, "0123456789")] == '\0'; }

static Path resume_from_path(const TrainOptions *options) {
    if (!options->ckpt || !is_number(options->resume_from)) return path_of("%s", options->resume_from);
    return run_folder_checkpoint(options->ckpt, strtoll(options->resume_from, NULL, 10));
}

static bool stay(const Run *run) {
    note("this run has already gone back to %s, so it resumes where it now is", run->options.resume_from);
    return true;
}

/* Carries out --resume-from, unless the run's state shows that this has been done. */
static bool go_back(Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    const int64_t words = branch_of_words(options, run->sources.command_line);
    const Path path = resume_from_path(options);
    uint64_t meaning;
    const bool has_meaning = branch_of_meaning(options, run->sources.command_line, path.text, &meaning, err);
    if (run->state.branch == words) {
        if (has_meaning) run->state.branch_digest = meaning; /* A run from lmpipe 0.2.0 has none yet. */
        return stay(run);
    }
    if (!has_meaning) return false;
    if (run->state.branch_digest == meaning) return stay(run);

    run->superseded = run->resumed;
    run->resumed = verifier_open(run_verifier(run), path.text, err);
    if (!run->resumed) return false;
    if (!read_state(run, err)) return false;
    run->state.branch = words;
    run->state.branch_digest = meaning;
    run->state.skipped_data += options->skip_data;
    run->state.skips_in_row = 0;
    return true;
}

/* Rank 0 sets run->resumed and run->state, if there is a checkpoint to go on from. */
static bool find_checkpoint(Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    if (options->skip_data && !options->resume_from) return fail_usage(err, "--skip-data goes with --resume-from");
    if (options->ckpt && path_exists(options->ckpt)) {
        if (!options->dry_run && !folder_lock(&run->lock, options->ckpt, err)) return false;
        if (!run_folder_newest_by(options->ckpt, run_verifier(run), &run->resumed, err)) return false;
        if (run->resumed && !read_state(run, err)) return false;
    }
    if (options->branch_from && !run->resumed) return run_open_parent(run, err);
    if (!options->resume_from) return true;
    return go_back(run, err);
}

/* Only rank 0 writes checkpoints' headers, so only it needs the digest. A dry run is spared reading the weights. */
static bool open_init(Run *run, Error *err) {
    const TrainOptions *options = &run->options;
    run->init = model_file_open(options->init, err);
    if (!run->init) return false;
    const TextList *shards = &options->shards;
    if (shards->count && !model_file_accepts(run->init, dataset_vocab(&run->data), shards->items[0], err)) return false;
    if (run->ranks.rank != 0 || options->dry_run) return true;
    return model_file_digest(run->init, &run->state.init_digest, err);
}

/* Afterwards every rank has the same checkpoint open as run->resumed, or none has any. */
static bool find_together(Run *run, Error *err) {
    Ranks *ranks = &run->ranks;
    if (ranks->rank != 0) return run_help_verifying(run, err) && ranks_agree(ranks, true, err);
    const bool found = find_checkpoint(run, err);
    return run_end_verifying(run, err) && ranks_agree(ranks, found, err);
}

bool run_find_start(Run *run, Error *err) {
    Ranks *ranks = &run->ranks;
    if (!find_together(run, err)) return false;
    if (!ranks_broadcast(ranks, 0, &run->state, sizeof run->state, err)) return false;
    if (!ranks_broadcast(ranks, 0, &run->leaves_parent, sizeof run->leaves_parent, err)) return false;
    if (run->resumed) run->first_step = run->resumed->step + 1;
    const bool starts_from_model = !run->resumed && run->options.init;
    return ranks_agree(ranks, !starts_from_model || open_init(run, err), err);
}
