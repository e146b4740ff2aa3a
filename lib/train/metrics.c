#include "train/metrics.h"

#include "base/file_identity.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

/* A line that is not train's, such as a user's note, has no step and stays. */
static bool is_past_start(Span text, MetricsStart start) {
    Error ignored;
    Json *line = json_parse(text.start, text.size, &ignored);
    int64_t step;
    bool past = json_get_int(line, "step", start.first_step - 1, INT64_MAX, &step);
    if (past && step < start.first_step) {
        const bool is_training_line = json_object_object_get_ex(line, "loss", NULL);
        past = start.watches_again && !is_training_line;
    }
    json_free(line);
    return past;
}

/* Counts the bytes of the whole lines that precede the start. */
static bool measure_kept(const char *path, MetricsStart start, int64_t *kept, Error *err) {
    FILE *file = fopen(path, "re");
    if (!file) return fail_system(err, "cannot open %s", path);
    char *text = NULL;
    size_t capacity = 0;
    *kept = 0;
    while (true) {
        const ssize_t size = getline(&text, &capacity, file);
        if (size <= 0 || text[size - 1] != '\n') break;
        if (is_past_start((Span){.start = text, .size = (size_t)size}, start)) break;
        *kept += size;
    }
    const bool ok = !ferror(file) || fail_system(err, "cannot read %s", path);
    free(text);
    fclose(file);
    return ok;
}

bool metrics_load_before(const char *path, MetricsStart start, Buffer *text, Error *err) {
    if (!path_exists(path) || path_is_pipe(path)) return true;
    int64_t kept;
    if (!measure_kept(path, start, &kept, err)) return false;
    if (kept == 0) return true;
    File file;
    bool ok = file_open(&file, path, O_RDONLY, err) && buffer_reserve(text, (size_t)kept, err);
    ok = ok && file_read_at(&file, text->data + text->size, (size_t)kept, 0, err);
    if (ok) text->size += (size_t)kept;
    file_close(&file);
    return ok;
}

bool metrics_open(Metrics *metrics, const char *folder, MetricsStart start, Error *err) {
    *metrics = (Metrics){.file = FILE_CLOSED, .name = {.text = METRICS_NAME}};
    const Path path = path_join(folder, METRICS_NAME);
    if (path_is_pipe(path.text))
        return fail(err, "%s is a pipe or a device; remove it, and use --json to send the metrics on", path.text);
    if (!file_open(&metrics->file, path.text, O_RDWR | O_CREAT | O_APPEND, err)) return false;
    int64_t kept;
    if (!measure_kept(path.text, start, &kept, err)) return false;
    return file_truncate(&metrics->file, kept, err);
}

void metrics_close(Metrics *metrics) {
    file_close(&metrics->file);
    buffer_free(&metrics->unwritten);
}

Json *metrics_line(int64_t step) {
    Json *line = json_object_new_object();
    json_put_int(line, "step", step);
    return line;
}

bool metrics_flush(Metrics *metrics, Error *err) {
    if (metrics->unwritten.size == 0) return true;
    const int64_t size_before = file_size(&metrics->file, err);
    if (size_before < 0) return false;
    if (file_write(&metrics->file, metrics->unwritten.data, metrics->unwritten.size, err)) {
        metrics->unwritten.size = 0;
        return true;
    }
    Error ignored;
    file_truncate(&metrics->file, size_before, &ignored);
    return false;
}

bool metrics_append(Metrics *metrics, Json *line, Error *err) {
    return buffer_printf(&metrics->unwritten, err, "%s\n", json_line(line)) && metrics_flush(metrics, err);
}

/* A removed file can still be read through its descriptor, unless it was on a network's disk. Then its lines are lost,
   which is no reason to lose the later ones too. */
static void take_back_written_lines(Metrics *metrics) {
    Error ignored;
    Buffer all = {0};
    const int64_t size = file_size(&metrics->file, &ignored);
    bool ok = size > 0 && buffer_reserve(&all, (size_t)size, &ignored);
    ok = ok && file_read_at(&metrics->file, all.data, (size_t)size, 0, &ignored);
    all.size = ok ? (size_t)size : 0;
    if (ok && metrics->unwritten.size)
        ok = buffer_append(&all, metrics->unwritten.data, metrics->unwritten.size, &ignored);
    if (ok) {
        buffer_free(&metrics->unwritten);
        metrics->unwritten = all;
    } else {
        buffer_free(&all);
    }
}

bool metrics_restore(Metrics *metrics, const char *folder, Error *err) {
    if (file_is_at(&metrics->file, path_join(folder, metrics->name.text).text)) return true;
    Label name = {.text = METRICS_NAME};
    for (int number = 1; path_exists(path_join(folder, name.text).text); number++)
        snprintf(name.text, sizeof name.text, "metrics-%d.jsonl", number);
    File file;
    if (!file_open(&file, path_join(folder, name.text).text, O_RDWR | O_CREAT | O_EXCL | O_APPEND, err)) return false;
    take_back_written_lines(metrics);
    file_close(&metrics->file);
    metrics->file = file;
    metrics->name = name;
    return true;
}
