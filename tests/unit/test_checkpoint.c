#include "base/random.h"
#include "ckpt/checkpoint.h"
#include "ckpt/draft.h"
#include "tests/unit/scratch.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void save_checkpoint(void) {
    Error err;
    ParamTable params;
    const ModelConfig config = model_config_gpt2(1, 1, 2, 3, 5);
    float values[100];
    random_normals(0, 1, values, 100);
    assert_ok(params_new(&params, &config, &err), err);
    Checkpoint checkpoint = {.config = &config,
                             .params = &params,
                             .vocab = &(Vocab){.kind = VOCAB_NONE, .size = 5, .end_of_text = 4, .merges = NULL},
                             .step = 7,
                             .training = json_object_new_object(),
                             .state = NULL,
                             .data_digest = 0,
                             .arrays = (const char *[]){NULL},
                             .array_count = 1,
                             .values = values};
    assert_ok(checkpoint_save(&checkpoint, "step_7.bin", &err), err);
    values[9] = NAN;
    assert_refused(checkpoint_save(&checkpoint, "step_7.bin", &err), err, "not finite");
    json_free(checkpoint.training);
    params_free(&params);
}

/* Only damage lets a run fall back on an older checkpoint, so the kind matters. */
static bool is_damaged(const Buffer *bytes, size_t size) {
    Error err;
    write_bytes("step_7.bin", bytes->data, size);
    ModelFile *file = checkpoint_open("step_7.bin", &err);
    bool sound = file && checkpoint_verify(file, &err);
    model_file_close(file);
    if (!sound && err.kind != ERROR_DAMAGE) stop_test("not called damage: %s", err.message);
    return !sound;
}

static void a_change_to_any_byte_or_to_the_length_is_damage(void **state) {
    save_checkpoint();
    Buffer bytes = read_bytes("step_7.bin");
    assert_false(is_damaged(&bytes, bytes.size));
    assert_true(is_damaged(&bytes, bytes.size + 1));
    for (size_t at = 0; at < bytes.size; at++) {
        assert_true(is_damaged(&bytes, at));
        ((unsigned char *)bytes.data)[at] ^= (unsigned char)(1 << at % 8);
        if (!is_damaged(&bytes, bytes.size)) stop_test("byte %zu changed unnoticed", at);
        ((unsigned char *)bytes.data)[at] ^= (unsigned char)(1 << at % 8);
    }
    buffer_free(&bytes);
}

/* The token table comes first, and is larger than the buffer that tensors are streamed through. */
enum { LARGE_VOCAB = 40000, LARGE_WIDTH = 8 };

typedef struct {
    ModelConfig config;
    ParamTable params;
    Vocab vocab;
    float *values;
    Checkpoint checkpoint;
} LargeModel;

static void save_large_model(LargeModel *model, Dtype dtype) {
    static const char *const WEIGHTS_ALONE[] = {NULL};
    Error err;
    model->config = model_config_gpt2(2, 1, LARGE_WIDTH, 4, LARGE_VOCAB);
    model->vocab = (Vocab){.kind = VOCAB_NONE, .size = LARGE_VOCAB, .end_of_text = 0};
    assert_ok(params_new(&model->params, &model->config, &err), err);
    model->values = memory_new((size_t)model->params.parameters, sizeof(float), &err);
    random_normals(0, 1, model->values, model->params.parameters);
    dtype_round(dtype, model->values, model->params.parameters);
    model->checkpoint = (Checkpoint){.config = &model->config,
                                     .params = &model->params,
                                     .vocab = &model->vocab,
                                     .arrays = WEIGHTS_ALONE,
                                     .array_count = 1,
                                     .values = model->values,
                                     .dtype = dtype};
    assert_ok(checkpoint_save(&model->checkpoint, "whole.bin", &err), err);
}

static void large_model_free(LargeModel *model) {
    params_free(&model->params);
    free(model->values);
}

static ModelFile *open_checkpoint(const char *path) {
    Error err;
    ModelFile *file = checkpoint_open(path, &err);
    assert_ok(file != NULL, err);
    return file;
}

static void check_part_is_read(Dtype dtype) {
    enum { FIRST = 1001, COUNT = 7 };
    Error err;
    LargeModel model;
    save_large_model(&model, dtype);
    ModelFile *file = open_checkpoint("whole.bin");
    const Param *table = &file->params.items[0];
    float part[COUNT];
    assert_ok(checkpoint_verify(file, &err), err);
    assert_ok(checkpoint_read_part(file, NULL, table, FIRST, COUNT, part, &err), err);
    assert_memory_equal(part, model.values + FIRST, sizeof part);

    assert_int_equal(truncate("whole.bin", file->tensors.stamp.size - 1), 0);
    assert_refused(checkpoint_read_part(file, NULL, table, FIRST, COUNT, part, &err), err, "changed while");
    model_file_close(file);
    large_model_free(&model);
}

static void part_of_a_tensor_is_read_unless_the_file_has_changed(void **state) {
    check_part_is_read(DTYPE_F32);
    check_part_is_read(DTYPE_BF16);
}

static int readers_that_find_damage(const char *path, int world_size) {
    Error err;
    ModelFile *file = open_checkpoint(path);
    int count = 0;
    for (int rank = 0; rank < world_size; rank++)
        count += !checkpoint_verify_share(file, (Reader){.rank = rank, .world_size = world_size}, &err);
    model_file_close(file);
    return count;
}

static void each_tensor_is_verified_by_exactly_one_reader(void **state) {
    save_checkpoint();
    ModelFile *file = open_checkpoint("step_7.bin");
    Buffer bytes = read_bytes("step_7.bin");
    for (size_t at = (size_t)file->tensors.data_start; at < bytes.size; at += sizeof(float)) {
        bytes.data[at] ^= 1;
        write_bytes("damaged.bin", bytes.data, bytes.size);
        bytes.data[at] ^= 1;
        for (int world_size = 1; world_size < 100; world_size *= 3)
            assert_int_equal(readers_that_find_damage("damaged.bin", world_size), 1);
    }
    buffer_free(&bytes);
    model_file_close(file);
}

static void write_part(Draft *draft, const LargeModel *model, int64_t first, int64_t end) {
    Error err;
    assert_ok(draft_write(draft, first, model->values + first, end - first, &err), err);
    assert_ok(draft_flush(draft, &err), err);
}

static void publish(AtomicFile *atomic, Draft *draft, const LargeModel *model) {
    Error err;
    uint64_t *checksums = memory_new((size_t)model->params.count, sizeof *checksums, &err);
    assert_ok(draft_reopen(draft, &err), err);
    int64_t first = 0;
    for (int64_t i = 0; i < model->params.count; i++) {
        TensorSums sums;
        assert_ok(draft_read_sums(draft, first, model->params.items[i].count, &sums, &err), err);
        checksums[i] = sums.checksum;
        first += model->params.items[i].count;
    }
    assert_ok(draft_publish(atomic, &model->checkpoint, checksums, &err), err);
    free(checksums);
}

static void a_draft_that_is_written_in_parts_has_the_bytes_of_a_checkpoint_that_is_written_whole(void **state) {
    enum { CUT = 12345 };
    Error err;
    LargeModel model;
    save_large_model(&model, DTYPE_F32);
    AtomicFile atomic;
    DraftAddress address;
    Draft drafts[2];
    assert_ok(draft_create(&atomic, &model.checkpoint, "parts.bin", &address, &err), err);
    for (int i = 0; i < 2; i++) assert_ok(draft_open(&drafts[i], &address, &err), err);
    assert_refused(draft_write(&drafts[0], 0, (const float[]){1, INFINITY}, 2, &err), err, "not finite");
    write_part(&drafts[1], &model, CUT, model.params.parameters);
    write_part(&drafts[0], &model, 0, CUT);
    assert_false(path_exists("parts.bin"));
    publish(&atomic, &drafts[0], &model);
    for (int i = 0; i < 2; i++) draft_close(&drafts[i]);

    Buffer whole = read_bytes("whole.bin");
    Buffer parts = read_bytes("parts.bin");
    assert_int_equal(parts.size, whole.size);
    assert_true(memcmp(parts.data, whole.data, whole.size) == 0);
    buffer_free(&whole);
    buffer_free(&parts);
    large_model_free(&model);
}

static void an_older_file_at_the_path_of_a_draft_is_not_taken_for_it(void **state) {
    Error err;
    LargeModel model;
    save_large_model(&model, DTYPE_F32);
    AtomicFile atomic;
    DraftAddress address;
    Draft draft;
    assert_ok(draft_create(&atomic, &model.checkpoint, "parts.bin", &address, &err), err);
    assert_int_equal(rename("whole.bin", "parts.bin.partial"), 0);
    const struct timespec long_ago[2] = {{.tv_sec = 1}, {.tv_sec = 1}};
    assert_int_equal(utimensat(AT_FDCWD, "parts.bin.partial", long_ago, 0), 0);
    assert_refused(draft_open(&draft, &address, &err), err, "another file");
    draft_close(&draft);
    file_close(&atomic.file);
    large_model_free(&model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_change_to_any_byte_or_to_the_length_is_damage),
        scratch_test(part_of_a_tensor_is_read_unless_the_file_has_changed),
        scratch_test(each_tensor_is_verified_by_exactly_one_reader),
        scratch_test(a_draft_that_is_written_in_parts_has_the_bytes_of_a_checkpoint_that_is_written_whole),
        scratch_test(an_older_file_at_the_path_of_a_draft_is_not_taken_for_it),
    };
    return cmocka_run_group_tests_name("checkpoint", tests, NULL, NULL);
}
