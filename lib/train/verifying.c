/* Verifying a checkpoint on all ranks at once, each an even share of its tensors. Rank 0 decides which checkpoints to
   try, and the others do as it asks until it has finished. */
#include "train/run.h"

/* An empty path says that there are no more. */
typedef struct {
    Path path;
    uint64_t identity;
} Request;

/* A checkpoint that fails need not end the run, so the ranks carry on. `in_touch` says whether they still can. */
static bool agree_and_carry_on(Ranks *ranks, bool ok, bool *in_touch, Error *err) {
    const bool all_ok = ranks_agree(ranks, ok, err);
    *in_touch = all_ok || ranks->failed_together;
    ranks->failed_together = false;
    return all_ok;
}

/* `file` is NULL on a rank that could not open it, and `err` says why. */
static bool verify_together(Ranks *ranks, ModelFile *file, bool *in_touch, Error *err) {
    const Reader reader = {.rank = ranks->rank, .world_size = ranks->world_size};
    if (!agree_and_carry_on(ranks, file != NULL, in_touch, err)) return false;
    return agree_and_carry_on(ranks, checkpoint_verify_share(file, reader, err), in_touch, err);
}

/* A dry run plans for ranks that it does not start. */
static bool verify_as_rank_0(void *context, ModelFile *file, Error *err) {
    Run *run = context;
    if (run->options.dry_run) return checkpoint_verify(file, err);
    Request request = {.path = file->path, .identity = checkpoint_identity(file)};
    if (!ranks_broadcast(&run->ranks, 0, &request, sizeof request, err)) return false;
    bool in_touch;
    return verify_together(&run->ranks, file, &in_touch, err);
}

Verifier run_verifier(Run *run) { return (Verifier){.verify = verify_as_rank_0, .context = run}; }

bool run_end_verifying(Run *run, Error *err) {
    Request none = {.path = {.text = ""}};
    return ranks_broadcast(&run->ranks, 0, &none, sizeof none, err);
}

/* Rank 0 has found the header sound. So whatever is wrong here is not damage, for which it would be set aside. */
static ModelFile *open_requested(const Request *request, Error *err) {
    ModelFile *file = checkpoint_open(request->path.text, err);
    if (file && checkpoint_identity(file) == request->identity) return file;
    if (file) fail(err, "its %s is not the one that rank 0 has", request->path.text);
    model_file_close(file);
    err->kind = ERROR_FAILURE;
    error_append(err, "; every rank must see the run folder");
    return NULL;
}

bool run_help_verifying(Run *run, Error *err) {
    while (true) {
        Request request = {0};
        if (!ranks_broadcast(&run->ranks, 0, &request, sizeof request, err)) return false;
        if (!*request.path.text) return true;
        model_file_close(run->resumed);
        run->resumed = open_requested(&request, err);
        bool in_touch;
        if (verify_together(&run->ranks, run->resumed, &in_touch, err)) continue;
        if (!in_touch) return false;
        model_file_close(run->resumed);
        run->resumed = NULL;
    }
}
