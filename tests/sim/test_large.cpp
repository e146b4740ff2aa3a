/* Our kernels at the far end of arrays of over 2^32 elements. The arrays are sparse, and only a launch's last blocks
   run. Their results must be those of the same call on small arrays, which tests/ops checks. */
#include "kernels/cuda/dtype.cuh"
#include "tests/sim/harness.h"

extern "C" {
#include "base/random.h"
}

namespace {

constexpr int64_t WIDTH = 1024, FAR = (int64_t{1} << 32) / WIDTH + 1024; /* tokens before those that matter */

/* The arrays of one call. Each has `skipped` rows that nobody looks at, then `rows` that are filled or compared. */
struct Trial {
    int64_t skipped, rows;
    std::vector<void *> arrays = {};
    std::vector<std::pair<const char *, int64_t>> results = {};

    int64_t all_rows() const { return skipped + rows; }

    template <typename T> T *array(int64_t count) { return static_cast<T *>(arrays.emplace_back(reserve<T>(count))); }

    template <typename T> T *filled(int64_t first, int64_t count) {
        std::vector<float> floats(count);
        random_normals(arrays.size(), 1, floats.data(), count);
        const std::vector<T> values(floats.begin(), floats.end());
        T *memory = array<T>(first + count);
        gpu_upload(gpu, memory + first, values.data(), count * sizeof(T));
        return memory;
    }

    template <typename T> T *watch(T *memory, int64_t first, int64_t count) {
        results.emplace_back((char *)(memory + first), count * sizeof(T));
        return memory;
    }

    template <typename T = bf16> T *input(int64_t width) { return filled<T>(skipped * width, rows * width); }
    template <typename T = bf16> T *output(int64_t width) {
        return watch(array<T>(all_rows() * width), skipped * width, rows * width);
    }
    template <typename T = bf16> T *updated(int64_t width) {
        return watch(input<T>(width), skipped * width, rows * width);
    }
};

/* Makes the call on small arrays and on huge ones, whose last rows must come out the same. Each launch runs only its
   `last_blocks`, which must cover those rows; 0 runs them all. */
template <typename Call> void compare(int64_t rows, unsigned last_blocks, Call call) {
    std::vector<std::vector<char>> found[2];
    for (bool far : {false, true}) {
        Trial trial = {.skipped = far ? FAR : 0, .rows = rows};
        sim::last_blocks_only = last_blocks;
        gpu->workspace = trial.array<char>(int64_t{1} << 29);
        call(trial);
        for (const auto &[memory, bytes] : trial.results) found[far].push_back(fetch(memory, bytes));
        for (void *memory : trial.arrays) gpu_release(gpu, memory, 0);
    }
    for (size_t i = 0; i < found[0].size(); i++) {
        if (found[0][i] == std::vector<char>(found[0][i].size())) stop_test("result %zu is all zeros", i);
        if (found[0][i] != found[1][i]) stop_test("result %zu differs at the far end", i);
    }
}

void norm_reaches_the_last_tokens(void **) {
    for (bool fused : {false, true}) {
        gpu->fast[FUSED_NORM] = fused;
        compare(8, 1, [](Trial &t) {
            const Norm op = {.out = t.output(WIDTH),
                             .residual = t.output(WIDTH),
                             .stats = t.output<float>(2),
                             .in = t.input(WIDTH),
                             .addend = t.input(WIDTH),
                             .weight = t.filled<bf16>(0, WIDTH),
                             .bias = t.filled<bf16>(0, WIDTH),
                             .tokens = t.all_rows(),
                             .width = WIDTH,
                             .epsilon = 1e-5F};
            const NormGrad grad = {.d_residual = t.updated(WIDTH),
                                   .d_weight = t.array<float>(WIDTH),
                                   .d_bias = t.array<float>(WIDTH),
                                   .d_out = t.input(WIDTH)};
            gpu_norm(gpu, &op);
            gpu_norm_backward(gpu, &op, &grad);
        });
    }
}

void attention_reaches_the_last_row(void **) {
    for (bool flash : {false, true}) {
        gpu->fast[FLASH_ATTENTION] = flash;
        compare(32, 16, [](Trial &t) {
            const Attention op = with_qkv({.out = t.output(WIDTH),
                                           .logsumexp = t.output<float>(16),
                                           .rows = t.all_rows() / 32,
                                           .length = 32,
                                           .heads = 16,
                                           .kv_heads = 16,
                                           .head_size = 64,
                                           .scale = 0.125F},
                                          t.input(3 * WIDTH));
            const AttentionGrad grad = gradient_in(op, t.output(3 * WIDTH), t.input(WIDTH));
            gpu_attention(gpu, &op);
            gpu_attention_backward(gpu, &op, &grad);
        });
    }
}

void bias_and_gelu_reach_the_last_tokens(void **) {
    gpu->fast[EPILOGUES] = false;
    compare(2, 1, [](Trial &t) {
        const Linear op = {.out = t.updated(WIDTH),
                           .pre_activation = t.output(WIDTH),
                           .in = t.input(WIDTH),
                           .weight = t.array<bf16>(WIDTH * WIDTH),
                           .bias = t.filled<bf16>(0, WIDTH),
                           .tokens = t.all_rows(),
                           .inputs = WIDTH,
                           .outputs = WIDTH,
                           .activation = ACTIVATION_GELU_TANH};
        const LinearGrad grad = {.d_in = t.updated(WIDTH),
                                 .d_weight = t.array<float>(WIDTH * WIDTH),
                                 .d_bias = t.array<float>(WIDTH),
                                 .d_out = t.input(WIDTH),
                                 .source = &op};
        gpu_linear(gpu, &op);
        gpu_linear_backward(gpu, &op, &grad);
    });
}

void the_embedding_reaches_the_last_id_and_position(void **) {
    compare(1, 0, [](Trial &t) {
        int32_t *ids = t.array<int32_t>(1);
        int32_t last = (int32_t)t.skipped;
        gpu_upload(gpu, ids, &last, sizeof last);
        const Embed op = {.out = t.watch(t.array<bf16>(WIDTH), 0, WIDTH),
                          .ids = ids,
                          .token_table = t.input(WIDTH),
                          .position_table = t.input(WIDTH),
                          .rows = 1,
                          .length = 1,
                          .width = WIDTH,
                          .positions = ids};
        const Embed unplaced = {.out = op.out,
                                .ids = ids,
                                .token_table = op.token_table,
                                .position_table = nullptr,
                                .rows = 1,
                                .length = 1,
                                .width = WIDTH};
        const EmbedGrad grad = {
            .d_token_table = t.output<float>(WIDTH), .d_position_table = nullptr, .d_out = t.filled<bf16>(0, WIDTH)};
        gpu_embed(gpu, &op);
        gpu_embed_backward(gpu, &unplaced, &grad);
    });
}

void the_embedding_reaches_the_last_tokens(void **) {
    compare(2, 1, [](Trial &t) {
        const Embed op = {.out = t.output(WIDTH),
                          .ids = t.array<int32_t>(t.all_rows()),
                          .token_table = t.filled<bf16>(0, WIDTH),
                          .position_table = t.filled<bf16>(0, 2 * WIDTH),
                          .rows = t.all_rows() / 2,
                          .length = 2,
                          .width = WIDTH};
        gpu_embed(gpu, &op);
    });
}

void pointwise_kernels_reach_the_last_tokens(void **) {
    compare(2, 1, [](Trial &t) {
        const Swiglu op = {.out = t.output(WIDTH), .in = t.input(2 * WIDTH), .tokens = t.all_rows(), .width = WIDTH};
        const SwigluGrad grad = {.d_in = t.output(2 * WIDTH), .d_out = t.input(WIDTH)};
        const Drop drop = {.out = t.output(WIDTH),
                           .in = t.input(WIDTH),
                           .tokens = t.all_rows(),
                           .width = WIDTH,
                           .dropout = {.rate = 0.5F, .key = 1, .first = -t.skipped}};
        const Rope rope = {.x = {.data = t.updated(3 * WIDTH), .stride = 3 * WIDTH},
                           .cos_sin = t.filled<float>(0, 128),
                           .rows = t.all_rows() / 2,
                           .length = 2,
                           .heads = 32,
                           .head_size = 64};
        gpu_swiglu(gpu, &op);
        gpu_swiglu_backward(gpu, &op, &grad);
        gpu_drop(gpu, &drop);
        gpu_rope(gpu, &rope);
    });
}

void the_optimizer_reaches_the_last_parameters(void **) {
    compare(2, 1, [](Trial &t) {
        const AdamSpan span = {.weights = t.updated<float>(WIDTH),
                               .gradients = t.input<float>(WIDTH),
                               .first_moment = t.output<float>(WIDTH),
                               .second_moment = t.output<float>(WIDTH),
                               .working = t.output(WIDTH),
                               .count = t.all_rows() * WIDTH,
                               .weight_decay = 0.1F};
        const AdamW op = {.grad_squares = t.array<double>(1),
                          .spans = &span,
                          .span_count = 1,
                          .update = 1,
                          .lr = 0.1,
                          .beta1 = 0.9,
                          .beta2 = 0.95,
                          .epsilon = 1e-8,
                          .clip = 0};
        gpu_adamw(gpu, &op);
        void *rounded = t.output(WIDTH);
        gpu_to_dtype(gpu, rounded, span.first_moment, span.count);
        const Accumulate sum = {
            .to = t.updated<float>(WIDTH), .from = rounded, .count = span.count, .from_dtype = true};
        gpu_accumulate(gpu, &sum);
    });
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        gpu_test(norm_reaches_the_last_tokens),
        gpu_test(attention_reaches_the_last_row),
        gpu_test(bias_and_gelu_reach_the_last_tokens),
        gpu_test(the_embedding_reaches_the_last_id_and_position),
        gpu_test(the_embedding_reaches_the_last_tokens),
        gpu_test(pointwise_kernels_reach_the_last_tokens),
        gpu_test(the_optimizer_reaches_the_last_parameters),
    };
    return cmocka_run_group_tests_name("64-bit offsets", tests, nullptr, nullptr);
}
