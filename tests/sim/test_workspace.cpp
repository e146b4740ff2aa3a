/* Each operation with only the workspace that its own file asks for.

   The device gives every operation the largest of those sizes, so in tests/ops one that is too small hides behind
   another. Here the simulator checks each access against the operation's own size. The shapes are large enough to use
   all of it, which the tests confirm. The arrays hold zeros, and only the last block of a launch runs, since that is
   the one that reaches the far end. */
#include "tests/sim/harness.h"

#include <functional>

namespace {

using Operation = std::function<void()>;
using WorkspaceSize = std::function<int64_t(const Extent *)>;

std::vector<void *> arrays;

/* It has room for `count` elements of any dtype. */
template <typename T = float> T *zeros(int64_t count) {
    return static_cast<T *>(arrays.emplace_back(reserve<T>(count)));
}

void open_in(Precision precision) {
    Error err;
    DeviceRequest request = {};
    request.precision = precision;
    request.warn = print_error;
    sim::fault_code = cudaSuccess;
    gpu = gpu_of(lmpipe_device_module.open(&request, &err));
    assert_ok(gpu, err);
    gpu->fast[CUDNN_ATTENTION] = false; /* It is told how much there is, and test_cudnn.cpp checks that. */
}

/* Whether the operation stays within some percentage of its workspace. A fault spoils a device, so this opens one. */
bool fits_in(int percent, Precision precision, const Extent &extent, const WorkspaceSize &size, const Operation &run) {
    open_in(precision);
    assert_true(gpu->ops->workspace_bytes(gpu, &extent) >= (size_t)size(&extent));
    const int64_t bytes = size(&extent) * percent / 100;
    gpu->workspace = bytes ? zeros<char>(bytes) : nullptr;
    sim::last_blocks_only = 1;
    run();
    Error err;
    const bool fits = gpu_wait(gpu, &err);
    gpu->ops->close(gpu);
    for (void *array : arrays) sim::release(array);
    arrays.clear();
    return fits;
}

void expect_exact_fit(Precision precision, const Extent &extent, const WorkspaceSize &size, const Operation &run) {
    if (!fits_in(100, precision, extent, size, run))
        stop_test("the workspace is too small: %s", sim::fault_text.c_str());
    if (fits_in(95, precision, extent, size, run)) stop_test("over a twentieth of the workspace is never used");
}

Extent training_extent(int64_t tokens, int64_t width) {
    Extent extent = {};
    extent.tokens = tokens;
    extent.length = tokens;
    extent.width = width;
    extent.heads = 1;
    extent.kv_heads = 1;
    extent.head_size = width;
    extent.mlp_width = width;
    extent.vocab = 1;
    extent.backward = true;
    return extent;
}

void the_embedding_has_room_to_sort_its_tokens(void **) {
    const Extent extent = training_extent(300, 8);
    expect_exact_fit(PRECISION_BF16, extent, embed_workspace, [&] {
        Embed op = {};
        op.ids = zeros<int32_t>(extent.tokens);
        op.rows = 3;
        op.length = extent.tokens / op.rows;
        op.width = extent.width;
        EmbedGrad grad = {};
        grad.d_token_table = zeros(extent.width);
        grad.d_out = zeros(extent.tokens * extent.width);
        gpu_embed_backward(gpu, &op, &grad);
    });
}

void differentiate_norm(const Extent &extent) {
    Norm op = {};
    op.stats = zeros(2 * extent.tokens);
    op.in = zeros(extent.tokens * extent.width);
    op.weight = zeros(extent.width);
    op.tokens = extent.tokens;
    op.width = extent.width;
    NormGrad grad = {};
    grad.d_residual = zeros(extent.tokens * extent.width);
    grad.d_weight = zeros(extent.width);
    grad.d_bias = zeros(extent.width);
    grad.d_out = op.in;
    op.shortcut = op.in;
    op.shortcut_gain = op.weight;
    grad.d_shortcut = zeros(extent.tokens * extent.width);
    grad.d_shortcut_gain = zeros(extent.width);
    gpu_norm_backward(gpu, &op, &grad);
}

/* The first two widths take the fused kernel, and the last is too wide for it. */
void the_norm_has_room_for_its_partial_sums(void **) {
    for (int64_t width : {24, 1024, 102400}) {
        const Extent extent = training_extent(24576, width);
        expect_exact_fit(PRECISION_BF16, extent, norm_workspace, [&] { differentiate_norm(extent); });
    }
}

void the_fused_qkv_has_room_for_the_partial_sums_of_its_gains(void **) {
    Extent extent = training_extent(65536, 64);
    extent.heads = 4;
    extent.kv_heads = 2;
    extent.head_size = 16;
    expect_exact_fit(PRECISION_BF16, extent, prepare_qkv_workspace, [&] {
        PrepareQkv op = {.rows = 1, .length = extent.tokens, .heads = 4, .kv_heads = 2, .head_size = 16};
        op.first_v = zeros(extent.tokens * 32);
        op.value_gain = zeros(32);
        const PrepareQkvGrad grad = {
            .d_qkv = zeros(extent.tokens * 128), .d_value_gain = zeros(32), .d_first_v = zeros(extent.tokens * 32)};
        gpu_prepare_qkv_backward(gpu, &op, &grad);
    });
}

int64_t linear_bytes(const Extent *extent) { return linear_workspace(gpu, extent); }

void a_down_projection_in_fp8_has_room_for_its_weight_and_its_d_in(void **) {
    Extent extent = training_extent(8192, 32);
    extent.mlp_width = 160;
    expect_exact_fit(PRECISION_FP8, extent, linear_bytes, [&] {
        const auto wide = [&] { return zeros(extent.tokens * extent.mlp_width); };
        const Linear source = {.pre_activation = wide(), .activation = ACTIVATION_GELU};
        const Linear op = {.in = wide(),
                           .weight = wide(),
                           .tokens = extent.tokens,
                           .inputs = extent.mlp_width,
                           .outputs = extent.width,
                           .fp8 = true};
        const LinearGrad grad = {.d_in = wide(), .d_weight = wide(), .d_out = wide(), .source = &source};
        gpu_linear_backward(gpu, &op, &grad);
    });
}

/* The widest layer makes either q, k and v, or the MLP's hidden values. */
void a_linear_layer_has_room_for_the_partial_sums_of_its_bias(void **) {
    for (int64_t mlp_width : {16, 160}) {
        Extent extent = training_extent(8192, 40);
        extent.mlp_width = mlp_width;
        expect_exact_fit(PRECISION_BF16, extent, linear_bytes, [&] {
            gpu->fast[BIAS_GRADIENT_EPILOGUE] = false;
            Linear op = {};
            op.tokens = extent.tokens;
            op.inputs = extent.width;
            op.outputs = max64(3 * extent.width, mlp_width);
            op.in = zeros(op.tokens * op.inputs);
            op.weight = zeros(op.outputs * op.inputs);
            LinearGrad grad = {};
            grad.d_in = zeros(op.tokens * op.inputs);
            grad.d_weight = zeros(op.outputs * op.inputs);
            grad.d_bias = zeros(op.outputs);
            grad.d_out = zeros(op.tokens * op.outputs);
            gpu_linear_backward(gpu, &op, &grad);
        });
    }
}

void run_attention_backward(const Extent &extent) {
    Attention op = {};
    op.out = zeros(extent.tokens * extent.width);
    op.logsumexp = zeros(extent.tokens * extent.heads);
    op.rows = extent.tokens / extent.length;
    op.length = extent.length;
    op.heads = extent.heads;
    op.kv_heads = extent.heads;
    op.head_size = extent.width / extent.heads;
    op.scale = 1;
    op = with_qkv(op, zeros(3 * extent.tokens * extent.width));
    const AttentionGrad grad = gradient_in(op, zeros(3 * extent.tokens * extent.width), op.out);
    gpu_attention_backward(gpu, &op, &grad);
}

void attention_has_room_for_a_delta_for_each_token_and_head(void **) {
    Extent extent = training_extent(48, 160);
    extent.length = 16;
    extent.heads = 5;
    const auto first_half = [](const Extent *planned) { return attention_workspace(planned) / 2; };
    expect_exact_fit(PRECISION_BF16, extent, first_half, [&] { run_attention_backward(extent); });
}

void hoppers_attention_has_room_for_a_logsumexp_beside_each_delta(void **) {
    Extent extent = training_extent(128, 128);
    extent.heads = 2;
    setenv("LMPIPE_SIM", "hopper", /*overwrite=*/1);
    setenv("LMPIPE_CUDA_ON", "hopper", /*overwrite=*/1);
    expect_exact_fit(PRECISION_BF16, extent, attention_workspace, [&] { run_attention_backward(extent); });
    unsetenv("LMPIPE_SIM");
    unsetenv("LMPIPE_CUDA_ON");
}

/* Validation uses the workspace of training, so this scores the tokens both with the gradients and without. */
void score_both_ways(const Extent &extent) {
    const int64_t weights = round_up(extent.vocab, VOCAB_MULTIPLE) * extent.width;
    Head op = {};
    op.in = zeros(extent.tokens * extent.width);
    op.weight = zeros(weights);
    op.tokens = extent.tokens;
    op.width = extent.width;
    op.vocab = extent.vocab;
    HeadLoss loss = {};
    loss.losses = zeros(extent.tokens);
    loss.targets = zeros<int32_t>(extent.tokens);
    loss.weights = zeros(extent.tokens);
    gpu_head_loss(gpu, &op, &loss);
    loss.d_in = zeros(extent.tokens * extent.width);
    loss.d_weight = zeros(weights);
    gpu_head_loss(gpu, &op, &loss);
}

int64_t head_bytes(const Extent *extent) { return head_workspace(gpu, extent); }

void the_head_has_room_for_a_chunk_of_logits(void **) {
    for (int64_t tokens : {70, 9000}) {
        for (int64_t vocab : {300, 50257}) {
            Extent extent = training_extent(tokens, 8);
            extent.vocab = vocab;
            expect_exact_fit(PRECISION_BF16, extent, head_bytes, [&] { score_both_ways(extent); });
        }
    }
}

/* A chunk is halved until it fits, so with many tokens it fills over half of the limit. */
void the_heads_logits_take_at_most_a_gibibyte_whatever_the_vocabulary(void **) {
    constexpr int64_t GIBIBYTE = int64_t{1} << 30;
    for (Precision precision : {PRECISION_FP32, PRECISION_BF16}) {
        open_in(precision);
        for (int64_t vocab : {32768, 50257, 65536, 128256, 262144, 1000000}) {
            Extent extent = training_extent(1 << 20, 8);
            extent.vocab = vocab;
            assert_in_range(head_bytes(&extent), GIBIBYTE / 2 + 1, GIBIBYTE);
            if (vocab % 32768 == 0) assert_int_equal(head_bytes(&extent), GIBIBYTE);
        }
        gpu->ops->close(gpu);
    }
}

void the_gradients_norm_has_room_for_its_partial_sums(void **) {
    constexpr int64_t COUNT = 3000000;
    expect_exact_fit(
        PRECISION_BF16, training_extent(1, 1), [](const Extent *) { return squares_workspace(); },
        [] { gpu_sum_squares(gpu, zeros<double>(1), zeros(COUNT), COUNT); });
}

/* The matrices share their memory, since only the workspace is under test. */
void update_with_muon(int64_t count, int64_t rows, int64_t columns) {
    MuonMatrix matrix = {};
    matrix.weights = zeros(rows * columns);
    matrix.gradients = matrix.weights;
    matrix.momentum = matrix.weights;
    matrix.working = matrix.weights;
    matrix.rows = rows;
    matrix.columns = columns;
    const std::vector<MuonMatrix> matrices(count, matrix);
    Muon op = {};
    op.matrices = matrices.data();
    op.count = count;
    gpu_muon(gpu, &op);
}

/* A batch is limited by the number of matrices, or by its bytes, or is one matrix that passes that limit. */
void muon_has_room_for_a_batch_of_matrices(void **) {
    const struct { int64_t count, width, mlp_width; } cases[] = {{70, 125, 501}, {30, 768, 3072}, {2, 4096, 16384}};
    for (const auto &shape : cases) {
        Extent extent = training_extent(1, shape.width);
        extent.mlp_width = shape.mlp_width;
        extent.muon = true;
        expect_exact_fit(PRECISION_FP32, extent, muon_workspace, [&] {
            update_with_muon(shape.count, shape.width, shape.mlp_width);
            update_with_muon(shape.count, shape.mlp_width, shape.width);
            update_with_muon(shape.count, shape.width, shape.width);
        });
    }
}

void scoring_asks_for_nothing_that_only_training_needs(void **) {
    Extent extent = training_extent(4096, 768);
    extent.backward = false;
    for (auto size :
         {embed_workspace, norm_workspace, linear_bytes, prepare_qkv_workspace, attention_workspace, muon_workspace})
        assert_int_equal(size(&extent), 0);
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test(the_embedding_has_room_to_sort_its_tokens),
        cmocka_unit_test(the_norm_has_room_for_its_partial_sums),
        cmocka_unit_test(a_linear_layer_has_room_for_the_partial_sums_of_its_bias),
        cmocka_unit_test(the_fused_qkv_has_room_for_the_partial_sums_of_its_gains),
        cmocka_unit_test(a_down_projection_in_fp8_has_room_for_its_weight_and_its_d_in),
        cmocka_unit_test(attention_has_room_for_a_delta_for_each_token_and_head),
        cmocka_unit_test(hoppers_attention_has_room_for_a_logsumexp_beside_each_delta),
        cmocka_unit_test(the_head_has_room_for_a_chunk_of_logits),
        cmocka_unit_test(the_heads_logits_take_at_most_a_gibibyte_whatever_the_vocabulary),
        cmocka_unit_test(the_gradients_norm_has_room_for_its_partial_sums),
        cmocka_unit_test(muon_has_room_for_a_batch_of_matrices),
        gpu_test(scoring_asks_for_nothing_that_only_training_needs),
    };
    return cmocka_run_group_tests_name("workspaces", tests, nullptr, nullptr);
}
