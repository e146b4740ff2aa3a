#include "ckpt/run_folder.h"

#include "base/progress.h"
#include "ckpt/checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

Path run_folder_checkpoint(const char *folder, int64_t step) {
    return path_join(folder, path_of("step_%lld.bin", (long long)step).text);
}

Path run_folder_weights(const char *folder, int64_t step) {
    return path_join(folder, path_of("weights_%lld.bin", (long long)step).text);
}

/* Only a name that train would write counts, so step_07.bin and step_7.bin.partial do not. */
static bool collect_step(void *steps, const char *folder, const char *name, Error *err) {
    static const char PREFIX[] = "step_";
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0) return true;
    const int64_t step = strtoll(name + strlen(PREFIX), NULL, 10);
    if (step < 0 || strcmp(name, run_folder_checkpoint("", step).text) != 0) return true;
    return buffer_append(steps, &step, sizeof step, err);
}

static int compare_steps(const void *first, const void *second) {
    const int64_t a = *(const int64_t *)first;
    const int64_t b = *(const int64_t *)second;
    return (a > b) - (a < b);
}

bool run_folder_list(const char *folder, StepList *list, Error *err) {
    Buffer steps = {0};
    bool ok = folder_each(folder, collect_step, &steps, err);
    /* While a large folder is being read, a name that is added and one that is removed may both be missed. */
    if (ok && !steps.size) ok = folder_each(folder, collect_step, &steps, err);
    *list = (StepList){.steps = (int64_t *)steps.data, .count = (int64_t)(steps.size / sizeof *list->steps)};
    if (list->count) qsort(list->steps, (size_t)list->count, sizeof *list->steps, compare_steps);
    return ok;
}

static bool verify_alone(void *unused, ModelFile *file, Error *err) { return checkpoint_verify(file, err); }

static const Verifier ALONE = {.verify = verify_alone};

ModelFile *verifier_open(Verifier verifier, const char *path, Error *err) {
    ModelFile *file = checkpoint_open(path, err);
    if (file && verifier.verify(verifier.context, file, err)) return file;
    model_file_close(file);
    return NULL;
}

typedef enum { CHECKPOINT_SOUND, CHECKPOINT_UNSOUND, CHECKPOINT_PRUNED } Finding;

static Finding check(const char *folder, int64_t step, Verifier verifier, CheckedCheckpoint *checkpoint) {
    *checkpoint = (CheckedCheckpoint){.step = step, .path = run_folder_checkpoint(folder, step)};
    const char *path = checkpoint->path.text;
    struct stat status;
    if (stat(path, &status) == 0) checkpoint->bytes = status.st_size;
    checkpoint->file = verifier_open(verifier, path, &checkpoint->problem);
    if (checkpoint->file) return CHECKPOINT_SOUND;

    /* This asks about the name itself, because a link to nothing has not been pruned. It asks after any failure,
       because on NFS even an open file fails once another host has removed it. */
    const bool is_gone = lstat(path, &status) != 0 && errno == ENOENT;
    return is_gone ? CHECKPOINT_PRUNED : CHECKPOINT_UNSOUND;
}

/* Checks the listed checkpoints from the newest back, for as long as they are damaged. */
static Finding pass_over_damage(const char *folder, const StepList *list, Verifier verifier,
                                CheckedCheckpoint *checkpoint) {
    for (int64_t i = list->count - 1; i > 0; i--) {
        const Finding finding = check(folder, list->steps[i], verifier, checkpoint);
        if (finding != CHECKPOINT_UNSOUND || checkpoint->problem.kind != ERROR_DAMAGE) return finding;
        warning("%s; trying the checkpoint before it", checkpoint->problem.message);
    }
    return check(folder, list->steps[0], verifier, checkpoint);
}

typedef enum { STOP_AT_DAMAGE, PASS_OVER_DAMAGE } OnDamage;

/* Lists the folder and checks its newest checkpoint, again and again until that has not been pruned in between.
   The caller frees the list either way. If the list is empty, nothing was checked. */
static bool check_newest(const char *folder, OnDamage on_damage, Verifier verifier, StepList *list,
                         CheckedCheckpoint *newest, Error *err) {
    newest->file = NULL;
    while (true) {
        if (!run_folder_list(folder, list, err)) return false;
        if (!list->count) return true;
        const Finding finding = on_damage == PASS_OVER_DAMAGE
                                    ? pass_over_damage(folder, list, verifier, newest)
                                    : check(folder, list->steps[list->count - 1], verifier, newest);
        if (finding != CHECKPOINT_PRUNED) return true;
        free(list->steps);
    }
}

bool run_folder_newest(const char *folder, ModelFile **newest, Error *err) {
    return run_folder_newest_by(folder, ALONE, newest, err);
}

bool run_folder_newest_by(const char *folder, Verifier verifier, ModelFile **newest, Error *err) {
    StepList list;
    CheckedCheckpoint checkpoint;
    const bool listed = check_newest(folder, PASS_OVER_DAMAGE, verifier, &list, &checkpoint, err);
    free(list.steps);
    *newest = checkpoint.file;
    if (!listed) return false;
    if (checkpoint.file || !list.count) return true;

    *err = checkpoint.problem;
    if (err->kind == ERROR_DAMAGE) fail_more(err, "; the folder has no sound checkpoint");
    return false;
}

/* The newest is read first, though it is visited last. Otherwise a fast run could prune every checkpoint before its
   turn. */
bool run_folder_check_each(const char *folder, CheckpointVisit *visit, void *context, Error *err) {
    StepList list;
    CheckedCheckpoint newest;
    bool ok = check_newest(folder, STOP_AT_DAMAGE, ALONE, &list, &newest, err);
    for (int64_t i = 0; ok && i < list.count - 1; i++) {
        CheckedCheckpoint older;
        if (check(folder, list.steps[i], ALONE, &older) == CHECKPOINT_PRUNED) {
            note("%s has just been removed, so it is left out", older.path.text);
            continue;
        }
        ok = visit(context, &older, err);
        model_file_close(older.file);
    }
    if (ok && list.count) ok = visit(context, &newest, err);
    model_file_close(newest.file);
    free(list.steps);
    return ok;
}

static bool keep_if_sound(void *context, CheckedCheckpoint *checkpoint, Error *err) {
    ModelFile **kept = context;
    model_file_close(*kept);
    *kept = checkpoint->file;
    checkpoint->file = NULL;
    if (!*kept) *err = checkpoint->problem;
    return *kept != NULL;
}

bool run_folder_verify(const char *folder, ModelFile **newest, Error *err) {
    *newest = NULL;
    return run_folder_check_each(folder, keep_if_sound, newest, err);
}
