/* The files that train keeps in the run folder beside its checkpoints, and the tidying that precedes a run. */
#include "train/run.h"

#include "base/file_identity.h"
#include "base/tool.h"
#include "base/utf8.h"
#include "dist/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define LOG_NAME "train.log"

/* The path to use for a file of the folder, and the one to show. */
static Path held_path(const Run *run, const char *name) { return path_join(held_folder_path(&run->folder).text, name); }
static Path shown_path(const Run *run, const char *name) { return path_join(run->folder.name.text, name); }

static bool remove_leftover(void *unused, const char *folder, const char *name, Error *err) {
    const bool is_partial = fnmatch("step_*.bin.partial", name, 0) == 0 ||
                            fnmatch("weights_*.bin.partial", name, 0) == 0 || strcmp(name, "initial.bin.partial") == 0;
    if (is_partial || fnmatch(WATCHDOG_MARK_PREFIX "*", name, 0) == 0) unlink(path_join(folder, name).text);
    return true;
}

typedef struct {
    int64_t first_step;
    Path to;
} Move;

static bool move_if_later(void *context, const char *folder, const char *name, Error *err) {
    const Move *move = context;
    const char *underscore = strchr(name, '_');
    if (!underscore) return true;
    const int64_t step = strtoll(underscore + 1, NULL, 10);
    const bool is_of_a_step =
        strcmp(name, run_folder_checkpoint("", step).text) == 0 || strcmp(name, run_folder_weights("", step).text) == 0;
    if (!is_of_a_step || step < move->first_step) return true;
    const Path from = path_join(folder, name);
    if (rename(from.text, path_join(move->to.text, name).text) == 0) return true;
    return fail_system(err, "cannot move %s", from.text);
}

static bool copy_metrics(const Run *run, const char *to_folder, Error *err) {
    const Path from = held_path(run, METRICS_NAME);
    if (!path_exists(from.text)) return true;
    Buffer text = {0};
    const bool ok = file_load(from.text, SIZE_MAX, &text, err) &&
                    file_save(path_join(to_folder, METRICS_NAME).text, text.data, text.size, err);
    buffer_free(&text);
    return ok;
}

/* What --resume-from goes back past is kept in a folder of its own, with the metrics as they were. */
static bool set_later_aside(const Run *run, Error *err) {
    Path name;
    int number = 0;
    do {
        name = path_of("abandoned-%d", ++number);
    } while (path_exists(held_path(run, name.text).text));

    const Path folder = held_folder_path(&run->folder);
    Move move = {.first_step = run->first_step, .to = held_path(run, name.text)};
    if (!folder_create(move.to.text, err)) return false;
    if (!copy_metrics(run, move.to.text, err)) return false;
    if (!folder_each(folder.text, move_if_later, &move, err)) return false;
    if (!folder_sync(folder.text, err)) return false;
    warning("what came after step %lld is now in %s", (long long)run->resumed->step, shown_path(run, name.text).text);
    return true;
}

/* It is renamed, so that no save overwrites it. */
static bool set_damaged_aside(const Run *run, int64_t step, Error *err) {
    const Path name = run_folder_checkpoint("", step);
    const Path from = held_path(run, name.text);
    if (rename(from.text, path_of("%s.damaged", from.text).text) != 0)
        return fail_system(err, "cannot rename %s", from.text);
    warning("kept the damaged checkpoint as %s.damaged", shown_path(run, name.text).text);
    return true;
}

/* The checkpoints up to the one that is resumed are this run's. A later one was passed over, so it is damaged. */
static bool sort_checkpoints(Run *run, Error *err) {
    const Path folder = held_folder_path(&run->folder);
    StepList list;
    bool ok = run_folder_list(folder.text, &list, err);
    for (int64_t i = 0; ok && i < list.count; i++) {
        const int64_t step = list.steps[i];
        const Path path = run_folder_checkpoint(folder.text, step);
        if (step < run->first_step || paths_are_same(path.text, run->resumed->path.text)) {
            Error ignored; /* One that cannot be read is never pruned. */
            held_folder_adopt(&run->folder, step, &ignored);
        } else {
            ok = set_damaged_aside(run, step, err);
        }
    }
    free(list.steps);
    return ok;
}

static bool save_config(const Run *run, Error *err) {
    Json *values = train_options_json(&run->options);
    /* In a config file these would count as asked for by name, and be refused. The preset still supplies them. */
    for (int i = 0; i < run->options.evals.count; i++) {
        if (run->task_is_left_out[i]) json_object_object_del(values, "eval");
    }
    if (run->prompts_are_left_out) json_object_object_del(values, "prompt");

    Buffer text = {0};
    bool ok = buffer_printf(
        &text, err, "# Every option of this run, written by train (lmpipe %s). --config reads it.\n", LMPIPE_VERSION);
    ok = ok && settings_format(values, &text, err);
    ok = ok && file_save(held_path(run, CONFIG_NAME).text, text.data, text.size, err);
    buffer_free(&text);
    json_free(values);
    return ok;
}

static bool save_first_batch(Run *run, Error *err) {
    Buffer bytes = {0};
    Buffer text = {0};
    bool ok = run_describe_first_batch(run, &bytes, err);
    ok = ok && buffer_append(&bytes, "\n", 1, err);
    ok = ok && utf8_append_mended(&text, span_in(&bytes), err);
    ok = ok && file_save(held_path(run, "first_batch.txt").text, text.data, text.size, err);
    buffer_free(&bytes);
    buffer_free(&text);
    return ok;
}

/* The log begins with what was said before the folder was open. */
static bool open_log(Run *run, Error *err) {
    const Path path = held_path(run, LOG_NAME);
    FILE *log = fopen(path.text, "ae");
    if (!log) return fail_system(err, "cannot write %s", path.text);
    messages_record(log);
    if (run->log) fclose(run->log);
    run->log = log;

    const time_t now = time(NULL);
    char date[32];
    strftime(date, sizeof date, "%F %T UTC", gmtime(&now));
    fprintf(log, "== %s, lmpipe %s\n%s", date, LMPIPE_VERSION, run->early_log ? run->early_log : "");
    return true;
}

/* A folder that was there at the start has been locked since. One that was not may have been used in the meantime. */
static bool lock_new_folder(Run *run, Error *err) {
    const char *name = run->options.ckpt;
    if (!folder_create(name, err) || !folder_lock(&run->lock, name, err)) return false;
    if (!path_exists(path_join(name, CONFIG_NAME).text)) return true;
    return fail(err, "another run began in %s while this one was starting; choose another --ckpt", name);
}

/* Reserving a checkpoint's bytes for a moment meets a full disk, a quota and a limit on the size of files alike. Any
   other failure means only that the file system cannot reserve space. */
static bool check_room(const Run *run, Error *err) {
    const int64_t bytes = OPTIMIZER_ARRAYS * run->trainer.model->params.parameters * (int64_t)sizeof(float);
    File probe;
    if (!file_open_temporary(&probe, held_folder_path(&run->folder).text, err)) return false;
    const int cause = fallocate(probe.fd, 0, 0, bytes) == 0 ? 0 : errno;
    file_close(&probe);
    if (cause != ENOSPC && cause != EDQUOT && cause != EFBIG) return true;

    errno = cause;
    fail_system(err, "cannot write a checkpoint of %s in %s", label_bytes((double)bytes).text, run->folder.name.text);
    error_append(err, "; make room there, or choose another --ckpt");
    if (run->resumed) error_append(err, ". The last checkpoint, %s, is intact", run->resumed->path.text);
    return false;
}

static bool prepare_files(Run *run, Error *err) {
    const Path folder = held_folder_path(&run->folder);
    const bool goes_back = run->superseded && run->superseded->step >= run->first_step;
    if (!folder_each(folder.text, remove_leftover, NULL, err)) return false;
    if (!check_room(run, err)) return false;
    if (!open_log(run, err)) return false;
    if (goes_back && !set_later_aside(run, err)) return false;
    if (run->resumed && !sort_checkpoints(run, err)) return false;
    if (!save_config(run, err)) return false;
    if (run->leaves_parent && !run_save_parent_metrics(run, folder.text, err)) return false;
    const bool begins = run->first_step == 0 || run->leaves_parent;
    if (begins && !save_first_batch(run, err)) return false;
    const MetricsStart start = {.first_step = begins ? 0 : run->first_step, .watches_again = run->state.unwatched};
    return metrics_open(&run->metrics, folder.text, start, err);
}

bool run_open_folder(Run *run, Error *err) {
    if (run->lock.fd < 0 && !lock_new_folder(run, err)) return false;
    held_folder_start(&run->folder, &run->lock, run->options.ckpt);
    if (!prepare_files(run, err)) return held_folder_reword(&run->folder, err);
    run->metrics.file.name = shown_path(run, METRICS_NAME);
    return true;
}

static void restore_metrics(Run *run) {
    Metrics *metrics = &run->metrics;
    const int fd_before = metrics->file.fd;
    Error ignored;
    if (!metrics_restore(metrics, held_folder_path(&run->folder).text, &ignored)) return;
    metrics->file.name = shown_path(run, metrics->name.text);
    if (metrics->file.fd == fd_before) return;
    metrics_flush(metrics, &ignored);
    if (!run->folder.is_new)
        warning("the metrics file has been removed, moved or replaced; all of this run's are now in %s",
                metrics->file.name.text);
}

/* If one of the small files cannot be put back, it is tried again next time. The next save would meet the same cause,
   and report it. */
bool run_tend_folder(Run *run, Error *err) {
    if (!held_folder_follow(&run->folder, err)) return false;
    Error ignored;
    if (!path_exists(held_path(run, LOG_NAME).text)) open_log(run, &ignored);
    if (!path_exists(held_path(run, CONFIG_NAME).text)) save_config(run, &ignored);
    restore_metrics(run);
    if (ferror(run->log) && !run->log_has_failed) {
        run->log_has_failed = true;
        warning("cannot write %s, so it lacks some lines", shown_path(run, LOG_NAME).text);
    }
    return true;
}
