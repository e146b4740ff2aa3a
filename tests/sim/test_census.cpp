/* What one micro-batch of 64 x 1,024 tokens asks of the card. It prints the counts that lmpipe-cuda(7)
   gives, and checks them against arithmetic. */
#include "tests/sim/harness.h"

extern "C" {
#include "base/random.h"
#include "model/model.h"
}

#include <stdio.h>

namespace {

constexpr int64_t ROWS = 64, LENGTH = 1024, TOKENS = ROWS * LENGTH, LAYERS = 12, HEADS = 12, WIDTH = 768, VOCAB = 50257;
constexpr int64_t PADDED_VOCAB = 50304;

/* The bytes of one (tokens, width) activation, and of all the logits. */
constexpr double ACTIVATION = 2.0 * TOKENS * WIDTH, LOGITS = 2.0 * TOKENS * PADDED_VOCAB;

struct Counts {
    int64_t plain_launches, replayed_launches, waits;
};

/* The first micro-batch is launched kernel by kernel, and the second is captured as graphs. Only the first is
   executed, and of each of its kernels only a sample of blocks. */
Counts count_a_micro_batch(const ModelConfig &config) {
    Error err;
    Model *model = model_new(&config, {.role = MODEL_TRAINS, .tokens = TOKENS, .length = LENGTH}, gpu, &err);
    assert_ok(model, err);
    Arena arena = arena_plan(gpu, model_lay_out, model);
    assert_ok(arena_allocate(&arena, model_lay_out, model, &err), err);
    assert_ok(gpu_wait(gpu, &err), err);
    std::vector<int32_t> ids(TOKENS);
    std::vector<float> weights(TOKENS, 1);
    std::vector<float> losses(TOKENS);
    for (int64_t i = 0; i < TOKENS; i++) ids[i] = (int32_t)(random_bits(0, i) % config.vocab);
    const Batch batch = {
        .rows = ROWS, .length = LENGTH, .ids = ids.data(), .targets = ids.data(), .weights = weights.data()};
    const StepDropout no_dropout = {};
    const auto run_micro_batch = [&] {
        const int64_t before = gpu->launches;
        model_prefetch(model, &batch);
        gpu_begin_graph(gpu, 0);
        model_forward_backward(model, &batch, &no_dropout, losses.data());
        gpu_end_graph(gpu);
        return gpu->launches - before;
    };

    const int64_t waited = sim::tallied("waits");
    const int64_t allocated = sim::tallied("allocations");
    sim::census.clear();
    sim::census_cached = {.begin = static_cast<char *>(model->weights), .end = (char *)model->inputs.ids};
    sim::takes_census = true;
    Counts counts = {.plain_launches = run_micro_batch()};
    assert_ok(gpu_wait(gpu, &err), err);
    counts.replayed_launches = run_micro_batch();
    counts.waits = sim::tallied("waits") - waited - 1;
    assert_int_equal(sim::tallied("allocations"), allocated);
    sim::fault(cudaErrorUnknown, "the rest is not worth running");
    sim::takes_census = false;
    arena_free(&arena);
    model_free(model);
    return counts;
}

void assert_bytes(const char *name, double expected) {
    assert_near((double)sim::census[name].bytes / expected, 1, 0.03);
}

ModelConfig gpt2() { return model_config_gpt2(LAYERS, HEADS, WIDTH, LENGTH, VOCAB); }

/* The model of the preset `fast`. */
ModelConfig fast() {
    ModelConfig config = gpt2();
    config.norm = NORM_RMS;
    config.positions = POSITIONS_ROPE;
    config.activation = MLP_RELU_SQUARED;
    config.no_bias = true;
    config.untied_head = true;
    config.qk_norm = true;
    config.embedding_norm = true;
    config.value_residual = true;
    config.embedding_shortcut = true;
    config.soft_cap = 30;
    return config;
}

/* Llama 3.2 1B, with 2 of its 16 layers. */
ModelConfig llama() {
    ModelConfig config = model_config_gpt2(2, 32, 2048, LENGTH, 128256);
    config.kv_heads = 8;
    config.mlp_width = 8192;
    config.norm = NORM_RMS;
    config.positions = POSITIONS_ROPE;
    config.activation = MLP_SWIGLU;
    config.no_bias = true;
    return config;
}

bool is_gemm_or_attention(const std::string &name) {
    return name == "cuBLASLt" || name == "cuDNN" || name == "find_deltas" || name.rfind("flash_", 0) == 0;
}

/* Returns the bytes that are moved outside GEMMs and attention. */
double take_census(const char *model_name, const ModelConfig &config) {
    const Counts counts = count_a_micro_batch(config);
    int64_t calls = 0;
    double bytes = 0;
    double outside = 0;
    for (const auto &[name, traffic] : sim::census) {
        printf("%-24s %5ld %8.2f GB, of which %6.2f are read again\n", name.c_str(), traffic.calls,
               (double)traffic.bytes / 1e9, (double)traffic.repeated_bytes / 1e9);
        calls += traffic.calls;
        bytes += (double)traffic.bytes;
        if (!is_gemm_or_attention(name)) outside += (double)traffic.bytes;
    }
    printf("%s on the %s: %.1f GB, and %.1f outside GEMMs and attention; %ld launches or %ld graphs, %ld waits\n",
           model_name, gpu->description, bytes / 1e9, outside / 1e9, counts.plain_launches, counts.replayed_launches,
           counts.waits);
    assert_int_equal(counts.plain_launches, calls - sim::census["copies"].calls);
    assert_int_equal(counts.replayed_launches, 2); /* The losses' copy cuts the graph in two. */
    assert_int_equal(counts.waits, 0);
    return outside;
}

void gpt2_moves_at_most_38_gb_outside_gemms_and_attention(void **) {
    assert_true(take_census("GPT-2", gpt2()) <= 38e9);
    assert_bytes("cross_entropy", 2 * LOGITS);
    assert_bytes("add_and_norm", (2 + LAYERS * 2 * 4) * ACTIVATION);
    assert_bytes("norm_gradients", 4 * (2 * LAYERS + 1) * ACTIVATION);
    assert_int_equal(sim::census["sum_part"].calls, 0);
}

/* Forward moves q, k, v and out. Backward moves those and their gradients, and writes and reads d_scores. */
[[maybe_unused]] void cudnn_sends_the_scores_through_memory(void **) {
    take_census("GPT-2", gpt2());
    assert_bytes("cuDNN", LAYERS * ((4 + 8) * ACTIVATION + 2 * 2.0 * ROWS * HEADS * LENGTH * LENGTH));
}

/* The floor has each operand read once and each result written once. In activations, a layer's forward and backward
   passes take 8 + 8 for two norms, 1 + 3 for the shortcut, 4 + 6 for q and k, 3 + 4 for v, and 8 + 12 for the MLP's
   activation. The embedding, its norm and its shortcut take 20. */
void fast_is_near_its_floor(void **) {
    const double floor = (57 * LAYERS + 20) * ACTIVATION + 2 * LOGITS;
    assert_near(take_census("fast", fast()) / floor, 1, 0.02);
    assert_int_equal(sim::census["prepare_qkv"].calls + sim::census["prepare_qkv_gradients"].calls, 2 * LAYERS);
}

/* What does not fit in shared memory is read a second time. */
void a_long_row_of_logits_is_held_as_far_as_it_fits(void **) {
    take_census("Llama", llama());
    const double row_bytes = 2.0 * (double)llama().vocab;
    const double shared_bytes = 99 << 10;
    assert_bytes("cross_entropy", TOKENS * (3 * row_bytes - shared_bytes));
    assert_bytes("store_values", 2 * (3 + 5) * 2.0 * TOKENS * (double)llama().mlp_width);
}

/* An operand is read for its maximum, unless a norm has found that, and again to be cast into two halves. */
void fp8_never_stores_the_mlps_operands_in_bf16(void **) {
    ModelConfig config = gpt2();
    config.layers = 2;
    take_census("Two layers of GPT-2", config);
    assert_int_equal(sim::census["store_values"].calls, 0);
    assert_bytes("find_maxima", 2 * ((1 + 4 + 8 + 3) * ACTIVATION + 2 * 2.0 * 12 * WIDTH * WIDTH));
}

void an_h100_has_the_bandwidth_of_its_data_sheet(void **) { assert_near(gpu->peak_bandwidth, 3.35e12, 0.01e12); }

int open_h100_with_cudnn(void **state) { return open_gpu_on("cudnn,memory-kilohertz=2619000", state); }

int open_in_fp8(void **) { return open_gpu_in(PRECISION_FP8); }

} // namespace

int main() {
    const CMUnitTest tests[] = {
        gpu_test(gpt2_moves_at_most_38_gb_outside_gemms_and_attention),
        gpu_test(fast_is_near_its_floor),
        gpu_test(a_long_row_of_logits_is_held_as_far_as_it_fits),
        cmocka_unit_test_setup_teardown(fp8_never_stores_the_mlps_operands_in_bf16, open_in_fp8, close_gpu),
#if __has_include(<cudnn_graph.h>)
        cmocka_unit_test_setup_teardown(cudnn_sends_the_scores_through_memory, open_h100_with_cudnn, close_gpu),
#endif
        cmocka_unit_test_setup_teardown(an_h100_has_the_bandwidth_of_its_data_sheet, open_h100_with_cudnn, close_gpu),
    };
    return cmocka_run_group_tests_name("census", tests, nullptr, nullptr);
}
