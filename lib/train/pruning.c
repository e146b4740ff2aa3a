/* Removing the checkpoints that --keep does not keep. */
#include "train/run.h"

#include "ckpt/run_folder.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* Under --keep-weights, a checkpoint that turns out to be damaged stays as it is. */
static bool prune_one(const Run *run, const char *folder, int64_t step, Error *err) {
    const Path path = run_folder_checkpoint(folder, step);
    if (run->options.keep_weights) {
        ModelFile *file = checkpoint_open(path.text, err);
        const bool copied = file && checkpoint_export(file, run_folder_weights(folder, step).text, DTYPE_F32, err);
        model_file_close(file);
        if (!copied) return err->kind == ERROR_DAMAGE;
    }
    return unlink(path.text) == 0 || errno == ENOENT || fail_system(err, "cannot remove %s", path.text);
}

bool run_prune(const Run *run, int64_t best_step, Error *err) {
    const Path folder = held_folder_path(&run->folder);
    StepList list;
    bool ok = run_folder_list(folder.text, &list, err);
    int64_t own_count = 0;
    for (int64_t i = 0; ok && i < list.count; i++) {
        if (held_folder_owns(&run->folder, list.steps[i])) list.steps[own_count++] = list.steps[i];
    }
    for (int64_t i = 0; ok && i < own_count - run->options.keep; i++) {
        if (list.steps[i] != best_step) ok = prune_one(run, folder.text, list.steps[i], err);
    }
    free(list.steps);
    return ok;
}
