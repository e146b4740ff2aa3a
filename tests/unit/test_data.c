#include "base/arith.h"
#include "base/progress.h"
#include "data/dataset_scan.h"
#include "data/holdout.h"
#include "data/order.h"
#include "data/shard_writer.h"
#include "data/shuffle.h"
#include "tests/unit/scratch.h"
#include "text/tokenizer.h"

#include <fcntl.h>
#include <unistd.h>

static void write_stream(const Vocab *vocab, const int32_t *ids, int64_t count) {
    Error err;
    File file;
    assert_ok(file_open(&file, "stream", O_WRONLY | O_CREAT | O_TRUNC, &err), err);
    StreamWriter *writer = stream_writer_open(&file, vocab, 0, &err);
    assert_ok(writer && stream_writer_put(writer, &(Record){ids, count, true, false}, &err) &&
                  stream_writer_finish(writer, &err),
              err);
    stream_writer_close(writer);
    file_close(&file);
}

static bool collect(void *ids, const Record *record, Error *err) {
    return !ids || ids_append(ids, record->ids, record->count, err);
}

static bool read_stream(Ids *ids, Error *err) {
    char name[] = "stream";
    char *paths[] = {name};
    StreamReader *reader = stream_reader_open(paths, 1, err);
    bool ok = reader && stream_reader_drain(reader, collect, ids, err);
    stream_reader_close(reader);
    return ok;
}

static void a_long_document_of_wide_ids_comes_back_whole(void **state) {
    static int32_t ids[100000];
    for (int i = 0; i < COUNT_OF(ids); i++) ids[i] = i;
    write_stream(&(Vocab){.kind = VOCAB_NONE, .size = 100000, .end_of_text = 0, .merges = NULL}, ids, COUNT_OF(ids));
    Error err;
    Ids found = {0};
    assert_ok(read_stream(&found, &err), err);
    assert_int_equal(ids_count(&found), COUNT_OF(ids));
    assert_memory_equal(ids_data(&found), ids, sizeof ids);
    ids_free(&found);
}

static void every_cut_and_every_flipped_bit_of_a_stream_is_refused(void **state) {
    Error err;
    Vocab vocab = vocab_gpt2();
    write_stream(&vocab, (int32_t[]){5, 50000, 7}, 3);
    assert_ok(read_stream(NULL, &err), err);
    Buffer bytes = read_bytes("stream");
    for (size_t size = 1; size < bytes.size; size++) {
        write_bytes("stream", bytes.data, size);
        assert_refused(read_stream(NULL, &err), err, "without its end marker");
    }
    for (size_t bit = 0; bit < 8 * bytes.size; bit++) {
        ((unsigned char *)bytes.data)[bit / 8] ^= (unsigned char)(1 << bit % 8);
        write_bytes("stream", bytes.data, bytes.size);
        assert_refused(read_stream(NULL, &err), err, "stream");
        ((unsigned char *)bytes.data)[bit / 8] ^= (unsigned char)(1 << bit % 8);
    }
    buffer_free(&bytes);
}

static void write_shards(int64_t row_length) {
    Error err;
    File file;
    const Vocab vocab = vocab_gpt2();
    assert_ok(file_open(&file, "stream", O_WRONLY | O_CREAT | O_TRUNC, &err), err);
    StreamWriter *writer = stream_writer_open(&file, &vocab, row_length, &err);
    for (int i = 0; i < 3; i++) {
        const RowKind kind = !row_length ? ROW_DOCUMENT : i % 2 ? ROW_LM : ROW_ICL;
        assert_ok(stream_writer_put(writer, &(Record){(int32_t[]){5, 50000, i}, 3, true, i == 2, kind}, &err), err);
    }
    assert_ok(stream_writer_finish(writer, &err), err);
    StreamReader *reader = stream_reader_open((char *[]){"stream"}, 1, &err);
    ShardWriter *out = shard_writer_open(
        "data", &vocab, row_length,
        &(ShardLayout){.shard_tokens = 100, .holdout = {.fraction = -1, .tokens = -1}, .replace = true}, &err);
    assert_ok(shard_writer_drain(out, reader, SPLIT_TRAIN, &err) && shard_writer_commit(out, &err), err);
    shard_writer_close(out);
    stream_reader_close(reader);
    stream_writer_close(writer);
    file_close(&file);
}

/* 0 if the data is refused. */
static uint64_t verified_digest(void) {
    Error err;
    Dataset data;
    const bool sound = dataset_open(&data, (const char *[]){"data"}, 1, &err) && dataset_verify(&data, &err);
    dataset_close(&data);
    return sound ? data.digest : 0;
}

/* The manifest also has spaces, names and totals for people, which no reader uses. */
static bool flip_each_byte(void *unused, const char *folder, const char *name, Error *err) {
    const Path path = path_join(folder, name);
    const uint64_t harmless = strcmp(name, MANIFEST_NAME) == 0 ? verified_digest() : 0;
    Buffer bytes = read_bytes(path.text);
    File file;
    assert_ok(file_open(&file, path.text, O_WRONLY, err), *err);
    for (size_t at = 0; at < bytes.size; at++) {
        assert_int_equal(pwrite(file.fd, &(char){(char)(bytes.data[at] ^ 1 << at % 8)}, 1, (off_t)at), 1);
        const uint64_t digest = verified_digest();
        if (digest && digest != harmless) stop_test("byte %zu of %s changed unnoticed", at, name);
        assert_int_equal(pwrite(file.fd, bytes.data + at, 1, (off_t)at), 1);
    }
    file_close(&file);
    buffer_free(&bytes);
    return verified_digest();
}

static void a_flipped_bit_in_any_file_of_shards_is_refused(void **state) {
    Error err = {.message = "sound shards are refused"};
    messages_mute(true);
    for (int64_t row_length = 0; row_length <= 4; row_length += 4) {
        write_shards(row_length);
        assert_ok(folder_each("data", flip_each_byte, NULL, &err), err);
    }
}

static void an_id_outside_the_vocabulary_is_refused(void **state) {
    Error err;
    Vocab vocab = vocab_gpt2();
    write_stream(&vocab, (int32_t[]){5, 50257}, 2);
    assert_refused(read_stream(NULL, &err), err, "document 1: id 50257 is outside the vocabulary");
}

/* End-of-text, 0, stands at every multiple of `part`. */
static bool read_documents(const Tokens *tokens, int64_t first, int64_t count, int32_t *ids, Error *err) {
    for (int64_t i = 0; i < count; i++) ids[i] = (first + i) % tokens->part != 0;
    return true;
}

static int64_t held_out(Holdout holdout, int64_t total, int document) {
    Error err;
    int64_t cut;
    assert_ok(holdout_find_cut(holdout, &(Tokens){total, read_documents, NULL, document}, 0, &cut, &err), err);
    return total - cut;
}

static void validation_is_a_hundredth_between_a_floor_and_a_cap(void **state) {
    const Holdout usual = {.fraction = -1, .tokens = -1};
    assert_int_equal(held_out(usual, 1000000, INT32_MAX), 10000);
    assert_int_equal(held_out(usual, 50000, INT32_MAX), 2049);
    assert_int_equal(held_out(usual, 400, INT32_MAX), 100);
    assert_int_equal(held_out(usual, 20000000000, 1000), 100000000);
    assert_int_equal(held_out((Holdout){0, -1}, 400, 7), 0);
    assert_int_equal(held_out((Holdout){-1, 33}, 400, 7), 33);
}

static void the_cut_moves_to_a_nearby_document(void **state) {
    assert_int_equal(held_out((Holdout){-1, -1}, 1000000, 700), 1000000 - 1414 * 700);
}

static Window window_at(const RowOrder *order, int64_t taken, int *source) {
    Error err;
    Row row;
    assert_ok(order_find_row(order, taken / order->rows_per_step, taken % order->rows_per_step, &row, &err), err);
    *source = row.source;
    return row.window;
}

/* Documents of 7,000 tokens, and a last one of 3, across several blocks of the index. */
static void padded_rows_take_each_document_once_and_stay_inside_it(void **state) {
    Error err;
    Documents documents;
    const Tokens tokens = {.count = 7 * 7000 + 3, .read = read_documents, .source = NULL, .part = 7000};
    assert_ok(documents_index(&documents, tokens, 0, &err), err);
    const RowOrder order = {
        .mix = mix_of(tokens), .length = 6990, .rows_per_step = 3, .seed = 1, .shuffle = true, .documents = &documents};
    int visits[8] = {0};
    int offsets = 0;
    for (int i = 0; i < 160; i++) {
        const Window window = window_at(&order, i, &(int){0});
        assert_int_equal(visits[window.first / 7000]++, i / 8);
        assert_int_equal(window.count, window.first < 49000 ? 6990 : 3);
        offsets |= 1 << window.first % 7000;
    }
    assert_int_equal(offsets, 0x7ff);
    documents_free(&documents);
}

/* A row of 17,000 enters three documents of 7,000, and spans a block of the index. The tenth would run past the end. */
static void aligned_rows_start_at_the_first_document_that_the_last_row_did_not_enter(void **state) {
    Error err;
    Documents documents;
    const Tokens tokens = {.count = 9 * 21000 + 16999, .read = read_documents, .source = NULL, .part = 7000};
    assert_ok(documents_index_rows(&documents, tokens, 0, 17000, &err), err);
    const RowOrder order = {
        .mix = mix_of(tokens), .length = 17000, .rows_per_step = 2, .documents = &documents, .fills_rows = true};
    for (int64_t i = 0; i < 20; i++) {
        const Window window = window_at(&order, i, &(int){0});
        assert_int_equal(window.first, i % 9 * 21000);
        assert_int_equal(window.count, 17000);
    }
    documents_free(&documents);
}

static bool find_any_row(const Portion *portion, int64_t row, Window *window, Error *err) {
    *window = (Window){.first = row, .count = 1};
    return true;
}

static void a_sources_place_counts_the_rows_that_it_has_given_of_either_kind(void **state) {
    static const double SHARES[] = {0.07, 0.31, 0.12, 0.15, 0.35};
    const RowOrigin origin = {.step = 4, .count = 2, .sources = {{.taken = 11}, {.taken = 500}}};
    RowOrder order = {.mix = {.count = 5, .row_length = 1}, .origin = &origin, .length = 1, .rows_per_step = 6};
    for (int i = 0; i < 5; i++) {
        order.mix.portions[i] =
            (Portion){.share = SHARES[i], .kind = i < 3 ? ROW_ICL : ROW_LM, .rows = 1000, .find_row = find_any_row};
    }
    int64_t given[5] = {11, 500};
    for (int64_t step = 4; step < 60; step++) {
        for (int i = 0; i < 5; i++) assert_int_equal(order_place_of(&order, i, step).taken, given[i]);
        for (int64_t place = 0; place < 6; place++) {
            int source;
            const Window window = window_at(&order, 6 * step + place, &source);
            assert_int_equal(window.first, given[source]);
            given[source]++;
        }
    }
}

static void each_pass_takes_every_row_once_in_its_own_order(void **state) {
    const RowOrder order = {
        .mix = mix_of((Tokens){.count = 60 * 8 + 5}), .length = 8, .rows_per_step = 7, .seed = 3, .shuffle = true};
    int visits[60] = {0};
    int repeats = 0;
    int64_t firsts[120];
    for (int i = 0; i < 120; i++) {
        firsts[i] = window_at(&order, i, &(int){0}).first;
        assert_int_equal(firsts[i] % 8, 0);
        assert_int_equal(visits[firsts[i] / 8]++, i / 60);
        repeats += i >= 60 && firsts[i] == firsts[i - 60];
    }
    assert_in_range(repeats, 0, 5);
}

static void a_mix_keeps_to_its_shares_and_takes_each_sources_rows_in_turn(void **state) {
    const Tokens plenty = {.count = 1000000};
    const RowOrder order = {.mix = {.portions = {{plenty, 0.6}, {plenty, 0.01}, {plenty, 0.39}}, .count = 3},
                            .length = 4,
                            .rows_per_step = 7};
    int64_t taken[3] = {0};
    for (int i = 0; i < 5000; i++) {
        int source;
        const Window window = window_at(&order, i, &source);
        assert_int_equal(window.first, 4 * taken[source]++);
        for (int s = 0; s < 3; s++) assert_near((double)taken[s], order.mix.portions[s].share * (i + 1), 1);
    }
}

/* Document n is n, n + 1, and so on; every 500th is larger than a small memory, and comes in pieces. */
static Ids shuffled(int64_t memory) {
    Error err;
    const Vocab vocab = vocab_gpt2();
    Shuffler *shuffler = shuffler_new(".", &vocab, 1, memory, &err);
    assert_ok(shuffler, err);
    for (int32_t n = 1; n <= 3000; n++) {
        for (int32_t pieces = n % 500 ? 1 : 200, i = 0; i < pieces; i++) {
            assert_ok(
                shuffler_put(shuffler, &(Record){(int32_t[]){n + i, i < pieces - 1}, 2, i == pieces - 1, false}, &err),
                err);
        }
    }
    Ids ids = {0};
    assert_ok(shuffler_drain(shuffler, collect, &ids, &err), err);
    shuffler_free(shuffler);
    return ids;
}

static void a_shuffle_keeps_documents_whole_and_does_not_depend_on_memory(void **state) {
    Ids roomy = shuffled(1 << 20);
    Ids tight = shuffled(100);
    assert_int_equal(ids_count(&roomy), 2 * (3000 + 6 * 199));
    assert_int_equal(ids_count(&tight), ids_count(&roomy));
    assert_memory_equal(tight.bytes.data, roomy.bytes.data, roomy.bytes.size);
    bool seen[3001] = {0};
    for (const int32_t *at = ids_data(&tight); at < ids_data(&tight) + ids_count(&tight); at += 2) {
        assert_false(seen[at[0]]);
        for (seen[at[0]] = true; at[1]; at += 2) assert_int_equal(at[2], at[0] + 1);
    }
    ids_free(&roomy);
    ids_free(&tight);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_long_document_of_wide_ids_comes_back_whole),
        scratch_test(every_cut_and_every_flipped_bit_of_a_stream_is_refused),
        scratch_test(a_flipped_bit_in_any_file_of_shards_is_refused),
        scratch_test(an_id_outside_the_vocabulary_is_refused),
        cmocka_unit_test(validation_is_a_hundredth_between_a_floor_and_a_cap),
        cmocka_unit_test(the_cut_moves_to_a_nearby_document),
        cmocka_unit_test(padded_rows_take_each_document_once_and_stay_inside_it),
        cmocka_unit_test(aligned_rows_start_at_the_first_document_that_the_last_row_did_not_enter),
        cmocka_unit_test(a_sources_place_counts_the_rows_that_it_has_given_of_either_kind),
        cmocka_unit_test(each_pass_takes_every_row_once_in_its_own_order),
        cmocka_unit_test(a_mix_keeps_to_its_shares_and_takes_each_sources_rows_in_turn),
        scratch_test(a_shuffle_keeps_documents_whole_and_does_not_depend_on_memory),
    };
    return cmocka_run_group_tests_name("data", tests, NULL, NULL);
}
