#include "base/arith.h"
#include "base/random.h"
#include "dist/partition.h"
#include "tests/check.h"

/* The ranks' slices of a tensor follow each other, and each is where the tensor's place in its bucket puts it. */
static void check_tensor(const Partition *partition, const Param *param) {
    const int64_t shard = partition_shard_count(partition, partition_bucket_of(partition, param));
    int64_t covered = 0;
    for (int rank = 0; rank < partition->world_size; rank++) {
        const Slice slice = partition_slice(partition, param, rank);
        if (slice.count == 0) continue;
        assert_int_equal(slice.tensor_offset, covered);
        assert_int_equal(rank * shard + slice.shard_offset, partition_offset_in_bucket(partition, param) + covered);
        assert_true(slice.shard_offset + slice.count <= shard);
        assert_int_equal(slice.shard_offset % 128, 0);
        assert_int_equal(slice.tensor_offset % 128, 0);
        covered += slice.count;
    }
    assert_int_equal(covered, param->count);
}

/* Returns a rank's shards together, as a multiple of an exactly even share. */
static double check_partition(const ModelConfig *config, int ranks) {
    Error err;
    ParamTable params;
    assert_ok(params_new(&params, config, &err), err);
    const Partition partition = partition_of(&params, config->layers, ranks);
    int64_t bucket = EMBEDDING_BUCKET;
    int64_t filled = 0;
    for (const Param *param = params.items; param < params.items + params.count; param++) {
        if (param->kind == ATTENTION_NORM_WEIGHT || param->kind == FINAL_NORM_WEIGHT) {
            bucket++;
            filled = 0;
        }
        assert_int_equal(partition_bucket_of(&partition, param), bucket);
        assert_true(partition_offset_in_bucket(&partition, param) >= filled);
        filled = partition_offset_in_bucket(&partition, param) + param->count;
        check_tensor(&partition, param);
    }
    int64_t own = 0;
    for (; bucket >= EMBEDDING_BUCKET; bucket--) own += partition_shard_count(&partition, bucket);
    const double even_share = (double)params.parameters / ranks;
    params_free(&params);
    return (double)own / even_share;
}

static void every_value_lies_in_one_shard_and_slices_are_aligned(void **state) {
    for (uint64_t seed = 0; seed < 300; seed++) {
#define DRAW(index, limit) ((int64_t)(random_bits(seed, index) % (limit)))
        ModelConfig config =
            model_config_gpt2(1 + DRAW(0, 5), 2, 4 + 4 * DRAW(1, 30), 1 + DRAW(2, 90), 1 + DRAW(3, 900));
        config.no_bias = DRAW(4, 2);
        config.untied_head = DRAW(5, 2);
        config.no_projection = DRAW(6, 2);
        config.norm = (NormKind)DRAW(7, 2);
        config.positions = (PositionKind)DRAW(8, 2);
        assert_true(check_partition(&config, 1 + (int)DRAW(9, 40)) >= 1);
    }
}

static void padding_adds_little_to_the_shares_of_real_models(void **state) {
    const ModelConfig small = model_config_gpt2(12, 12, 768, 1024, 50257);
    const ModelConfig xl = model_config_gpt2(48, 25, 1600, 1024, 50257);
    assert_true(check_partition(&small, 8) <= 1.001);
    assert_true(check_partition(&xl, 8) <= 1.001);
    assert_true(check_partition(&xl, 64) <= 1.001);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_value_lies_in_one_shard_and_slices_are_aligned),
                                       cmocka_unit_test(padding_adds_little_to_the_shares_of_real_models)};
    return cmocka_run_group_tests_name("partition", tests, NULL, NULL);
}
