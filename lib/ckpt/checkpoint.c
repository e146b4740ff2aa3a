#include "ckpt/checkpoint.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "ckpt/generation.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A file is written with the lowest version that can hold it. */
enum { FIRST_VERSION = 1, BF16_VERSION = 2, NEWEST_VERSION = 2 };

/* Every header opens with this text. The 16 digits that follow it are the checksum of the rest of the header. */
#define OPENING "{\"__metadata__\":{\"header_checksum\":\""
enum { HEX_DIGITS = 16, CHECKSUM_AT = sizeof OPENING - 1, CHECKED_FROM = CHECKSUM_AT + HEX_DIGITS };

static Label header_checksum(const Buffer *header) {
    return label_hex(checksum(header->data + CHECKED_FROM, header->size - CHECKED_FROM, 0));
}

static uint64_t tensor_checksum(const Param *param, const float *values) {
    return checksum(values, (size_t)param->count * sizeof *values, 0);
}

static Path stored_name(const char *array, const Param *param) {
    return array ? path_of("%s.%s", array, param->name) : path_of("%s", param->name);
}

/* Writing. Tensors are numbered through all the arrays: first the weights', then those of each moment. */

static int64_t tensor_count(const Checkpoint *checkpoint) {
    return checkpoint->array_count * checkpoint->params->count;
}

static const Param *param_of(const Checkpoint *checkpoint, int64_t tensor) {
    return &checkpoint->params->items[tensor % checkpoint->params->count];
}

/* `values_before` counts the values of all earlier tensors. */
static const float *values_of(const Checkpoint *checkpoint, int64_t tensor, int64_t values_before) {
    return checkpoint->tensors ? checkpoint->tensors[tensor] : checkpoint->values + values_before;
}

/* Adds every tensor's entry to the header, and returns a new object of their checksums, which `sums` lists. */
static Json *describe_tensors(const Checkpoint *checkpoint, const uint64_t *sums, Json *header) {
    Json *checksums = json_object_new_object();
    int64_t offset = 0;
    for (int64_t i = 0; i < tensor_count(checkpoint); i++) {
        const Param *param = param_of(checkpoint, i);
        const Path name = stored_name(checkpoint->arrays[i / checkpoint->params->count], param);
        safetensors_describe(header, name.text, checkpoint->dtype, param->rank, param->shape, &offset);
        json_put_hex(checksums, name.text, sums[i]);
    }
    return checksums;
}

/* Safetensors allows only strings in its metadata, so any other value is JSON inside a string. Releases `value`. */
static void put_nested(Json *metadata, const char *key, Json *value) {
    json_put_text(metadata, key, json_line(value));
    json_free(value);
}

static bool make_header(const Checkpoint *checkpoint, const uint64_t *sums, Buffer *text, Error *err) {
    Json *header = json_object_new_object();
    Json *metadata = json_object_new_object();
    json_put(header, "__metadata__", metadata);
    Json *checksums = describe_tensors(checkpoint, sums, header);
    Json *model = json_object_new_object();
    model_config_put(checkpoint->config, model);
    Json *training = checkpoint->training ? json_object_get(checkpoint->training) : json_object_new_object();
    const int version = checkpoint->dtype == DTYPE_BF16 ? BF16_VERSION : FIRST_VERSION;

    json_put_hex(metadata, "header_checksum", 0); /* its digits are filled in below */
    put_nested(metadata, "lmpipe_checkpoint", json_object_new_int(version));
    put_nested(metadata, "step", json_object_new_int64(checkpoint->step));
    put_nested(metadata, "model", model);
    put_nested(metadata, "training", training);
    if (checkpoint->state) put_nested(metadata, "state", json_object_get(checkpoint->state));
    put_nested(metadata, "tokenizer", vocab_to_json(checkpoint->vocab));
    if (checkpoint->generation) put_nested(metadata, "generation", json_object_get(checkpoint->generation));
    json_put_hex(metadata, "data_digest", checkpoint->data_digest);
    put_nested(metadata, "checksums", checksums);

    const bool ok = safetensors_format(header, text, err);
    if (ok) memcpy(text->data + CHECKSUM_AT, header_checksum(text).text, HEX_DIGITS);
    json_free(header);
    return ok;
}

bool checkpoint_write_header(const Checkpoint *checkpoint, const uint64_t *sums, File *file, Error *err) {
    Buffer header = {0};
    const bool ok = make_header(checkpoint, sums, &header, err) && safetensors_write_header(file, &header, err);
    buffer_free(&header);
    return ok;
}

bool checkpoint_check_finite(const float *values, int64_t count, const File *file, Error *err) {
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return fail(err, "the run diverged: %s would hold values that are not finite", file->name.text);
    }
    return true;
}

/* Tensors that lie end to end in memory go out in one write. */
static bool write_tensors(const Checkpoint *checkpoint, File *file, Error *err) {
    int64_t next = 0;
    int64_t written = 0;
    while (next < tensor_count(checkpoint)) {
        const float *start = values_of(checkpoint, next, written);
        int64_t count = 0;
        while (next < tensor_count(checkpoint) && values_of(checkpoint, next, written + count) == start + count) {
            count += param_of(checkpoint, next)->count;
            next++;
        }
        if (!checkpoint_check_finite(start, count, file, err)) return false;
        if (!dtype_write(file, checkpoint->dtype, start, count, err)) return false;
        written += count;
    }
    return true;
}

static bool write_checkpoint(const Checkpoint *checkpoint, File *file, Error *err) {
    uint64_t *sums = memory_new((size_t)tensor_count(checkpoint), sizeof *sums, err);
    if (!sums) return false;
    int64_t values_before = 0;
    for (int64_t i = 0; i < tensor_count(checkpoint); i++) {
        sums[i] = tensor_checksum(param_of(checkpoint, i), values_of(checkpoint, i, values_before));
        values_before += param_of(checkpoint, i)->count;
    }
    const bool ok = checkpoint_write_header(checkpoint, sums, file, err) && write_tensors(checkpoint, file, err);
    free(sums);
    return ok;
}

bool checkpoint_save(const Checkpoint *checkpoint, const char *path, Error *err) {
    AtomicFile atomic;
    const bool begun = atomic_file_begin(&atomic, path, err);
    const bool written = begun && write_checkpoint(checkpoint, &atomic.file, err);
    if (checkpoint->all_read) sem_post(checkpoint->all_read);
    if (!begun) return false;
    return atomic_file_end(&atomic, written, err);
}

/* Only one tensor is in memory at a time. So the header is written with zeros for the checksums, and again once they
   are known. They always have 16 digits, so its length stays. */
static bool copy_weights(ModelFile *from, const Checkpoint *checkpoint, File *to, Error *err) {
    const ParamTable *params = checkpoint->params;
    uint64_t *sums = memory_new((size_t)params->count, sizeof *sums, err);
    float *values = memory_new((size_t)params->largest, sizeof *values, err);
    bool ok = sums && values && checkpoint_write_header(checkpoint, sums, to, err);
    for (int64_t i = 0; ok && i < params->count; i++) {
        const Param *param = &params->items[i];
        ok = model_file_read_for_export(from, param, checkpoint->dtype, values, err);
        ok = ok && dtype_write(to, checkpoint->dtype, values, param->count, err);
        sums[i] = tensor_checksum(param, values);
    }
    ok = ok && file_seek(to, 0, err) && checkpoint_write_header(checkpoint, sums, to, err);
    free(values);
    free(sums);
    return ok;
}

bool checkpoint_export(ModelFile *file, const char *path, Dtype dtype, Error *err) {
    static const char *const WEIGHTS_ALONE[] = {NULL};
    const Checkpoint checkpoint = {.config = &file->config,
                                   .params = &file->params,
                                   .vocab = &file->vocab,
                                   .generation = file->generation,
                                   .step = file->step,
                                   .training = file->training,
                                   .data_digest = file->data_digest,
                                   .arrays = WEIGHTS_ALONE,
                                   .array_count = 1,
                                   .dtype = dtype};
    AtomicFile atomic;
    if (!atomic_file_begin(&atomic, path, err)) return false;
    return atomic_file_end(&atomic, copy_weights(file, &checkpoint, &atomic.file, err), err);
}

/* Reading. */

static bool find_tensor(const ModelFile *file, const char *name, const Param *param, StoredTensor *tensor, Error *err) {
    return safetensors_find(&file->tensors, name, param->rank, param->shape, tensor, err);
}

static bool check_checksum(const ModelFile *file, const char *name, uint64_t found, Error *err) {
    uint64_t expected;
    if (json_get_hex(file->checksums, name, &expected) && found == expected) return true;
    return fail_damage(err, "%s is damaged: %s fails its checksum", file->path.text, name);
}

static bool check_unchanged(const ModelFile *file, Error *err) {
    return file_check_unchanged(&file->tensors.file, &file->tensors.stamp, err);
}

/* A file that has been overwritten since it was opened is not damaged, so that error takes the place of `err`. */
static bool fail_to_read(const ModelFile *file, Error *err) {
    check_unchanged(file, err);
    return false;
}

static bool read_tensor(ModelFile *file, const char *array, const Param *param, float *values, Error *err) {
    const Path name = stored_name(array, param);
    StoredTensor tensor;
    if (!find_tensor(file, name.text, param, &tensor, err)) return fail_to_read(file, err);
    if (!safetensors_read(&file->tensors, &tensor, values, err)) return fail_to_read(file, err);
    if (!check_checksum(file, name.text, tensor_checksum(param, values), err)) return fail_to_read(file, err);
    return true;
}

bool checkpoint_read_part(ModelFile *file, const char *array, const Param *param, int64_t first, int64_t count,
                          float *values, Error *err) {
    StoredTensor part;
    if (!find_tensor(file, stored_name(array, param).text, param, &part, err)) return false;
    part.start += first * dtype_size(part.dtype);
    part.count = count;
    if (!safetensors_read(&file->tensors, &part, values, err)) return fail_to_read(file, err);
    return check_unchanged(file, err);
}

uint64_t checkpoint_identity(const ModelFile *file) {
    return checksum(file->tensors.text.data, file->tensors.text.size, 0);
}

/* Returns the ARRAY of a name that is stored as ARRAY.NAME, or "" for one of the weights. */
static Path array_in(const char *stored, const Param *param) {
    const int64_t length = (int64_t)strlen(stored) - (int64_t)strlen(param->name) - 1;
    return path_of("%.*s", (int)max64(0, length), stored);
}

static bool verify_tensor(ModelFile *file, const char *name, const StoredTensor *tensor, Error *err) {
    TensorSums sums;
    if (!tensor_sums_read(&file->tensors.file, tensor, &sums, err)) return fail_to_read(file, err);
    if (!check_checksum(file, name, sums.checksum, err)) return fail_to_read(file, err);
    return true;
}

/* Checks that the tensors that have checksums are all there, and fill the file. If `reader` is not NULL, those that it
   takes are also read and checked. */
static bool check_tensors(ModelFile *file, const Reader *reader, Error *err) {
    int64_t seen = 0;
    int64_t offset = 0;
    json_object_iter entry;
    json_object_object_foreachC(file->checksums, entry) {
        const Param *param = &file->params.items[seen % file->params.count];
        const Path prefix = array_in(entry.key, param);
        const Path name = stored_name(*prefix.text ? prefix.text : NULL, param);
        StoredTensor tensor;
        if (!find_tensor(file, name.text, param, &tensor, err)) return false;
        const int64_t bytes = param->count * dtype_size(tensor.dtype);
        const bool is_taken = reader && reader_takes(*reader, offset, bytes, file->tensors.data_size);
        if (is_taken && !verify_tensor(file, name.text, &tensor, err)) return false;
        offset += bytes;
        seen++;
    }
    if (seen < file->params.count || offset != file->tensors.data_size)
        return fail_damage(err, "%s is damaged: its size is not that of its tensors", file->path.text);
    return true;
}

bool checkpoint_verify_share(ModelFile *file, Reader reader, Error *err) { return check_tensors(file, &reader, err); }

bool checkpoint_verify(ModelFile *file, Error *err) {
    return checkpoint_verify_share(file, (Reader){.rank = 0, .world_size = 1}, err);
}

static Json *get_nested(const Json *metadata, const char *key, Error *err) {
    const char *text = json_get_text(metadata, key);
    Json *value = text ? json_parse(text, strlen(text), err) : NULL;
    if (!value) fail(err, "its metadata has no valid %s", key);
    return value;
}

static bool read_model_config(ModelFile *file, const Json *metadata, Error *err) {
    Json *model = get_nested(metadata, "model", err);
    const bool ok = model && model_config_get(&file->config, model, err);
    json_free(model);
    return ok;
}

static bool read_tokenizer(ModelFile *file, const Json *metadata, Error *err) {
    Json *tokenizer = get_nested(metadata, "tokenizer", err);
    const bool ok = tokenizer && vocab_from_json(&file->vocab, tokenizer, err);
    json_free(tokenizer);
    return ok;
}

/* A run's state tells today's padded rows from those of lmpipe 0.2.0. Weights alone have only the option to go by. */
static bool has_padded_documents(const ModelFile *file) {
    if (file->state) return json_object_get_boolean(json_get(file->state, "rows_end_in_eot", json_type_boolean));
    return json_object_get_boolean(json_get(file->training, "pad-documents", json_type_boolean));
}

static bool read_metadata(ModelFile *file, const Json *metadata, Error *err) {
    const char *version = json_get_text(metadata, "lmpipe_checkpoint");
    if (!version || strtol(version, NULL, 10) > NEWEST_VERSION)
        return fail(err, "a newer lmpipe wrote it; upgrade to read it");

    file->state = get_nested(metadata, "state", err); /* weights alone have none */
    file->training = get_nested(metadata, "training", err);
    file->checksums = get_nested(metadata, "checksums", err);
    if (!file->training || !file->checksums) return false;
    file->padded_documents = has_padded_documents(file);
    file->masks_documents = json_object_get_boolean(json_get(file->training, "mask-documents", json_type_boolean));
    if (!read_model_config(file, metadata, err)) return false;
    if (!read_tokenizer(file, metadata, err)) return false;
    file->generation = get_nested(metadata, "generation", err); /* a model from scratch has none */
    if (!generation_check(file, err)) return false;

    const char *step = json_get_text(metadata, "step");
    file->step = step ? strtoll(step, NULL, 10) : INT64_MIN;
    const bool step_is_valid = file->step >= -1 && file->step < INT64_MAX;
    const bool has_digest = json_get_hex(metadata, "data_digest", &file->data_digest);
    if (!step_is_valid || !has_digest || file->vocab.size > file->config.vocab)
        return fail(err, "its step, tokenizer or data_digest is not valid");
    return true;
}

static bool read_header(ModelFile *file, Error *err) {
    const char *path = file->path.text;
    if (!safetensors_open(&file->tensors, path, err)) return false;
    const Buffer *text = &file->tensors.text;
    const Json *metadata = json_get(file->tensors.header, "__metadata__", json_type_object);
    const bool has_opening = text->size > CHECKED_FROM && memcmp(text->data, OPENING, CHECKSUM_AT) == 0;
    if (!has_opening && !json_get_text(metadata, "lmpipe_checkpoint"))
        return fail_damage(err, "%s is a safetensors file, but not a checkpoint that train wrote, or a damaged one",
                           path);
    if (!has_opening || memcmp(text->data + CHECKSUM_AT, header_checksum(text).text, HEX_DIGITS) != 0)
        return fail_damage(err, "%s is damaged: its header fails its checksum", path);

    if (!read_metadata(file, metadata, err)) return fail_at(err, "%s: ", path);
    if (!params_new(&file->params, &file->config, err)) return false;
    return check_tensors(file, NULL, err);
}

ModelFile *checkpoint_open(const char *path, Error *err) {
    if (path_is_pipe(path)) {
        fail(err, "%s is a pipe or a device, but a model is read out of order; save it to a file first",
             strcmp(path, "-") == 0 ? "standard input" : path);
        return NULL;
    }
    ModelFile *file = model_file_new(path, "checkpoint", read_tensor, err);
    if (file && read_header(file, err)) return file;
    model_file_close(file);
    return NULL;
}
