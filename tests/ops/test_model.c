/* The whole model on the device under test. Each variant of the model is a case. */
#include "base/random.h"
#include "kernels/cpu/cpu.h"
#include "model/device.h"
#include "model/model.h"
#include "tests/ops/driver.h"
#include "tests/ops/harness.h"

static const ModelConfig SMALL = {
    .layers = 2, .heads = 3, .width = 18, .mlp_width = 50, .context = 40, .vocab = 37, .norm_epsilon = 1e-5};

/* Between them, these have both sides of every option in ModelConfig. None runs with --recompute, which
   tests/cli/recipes.bats checks. */
typedef enum { GPT2, LLAMA_LIKE, WITHOUT_BIASES, WITH_SHORTCUTS, QWEN_LIKE, WITH_DOCUMENTS, VARIANTS } Variant;
static const char *const VARIANT_NAMES[VARIANTS] = {[GPT2] = "GPT-2",
                                                    [LLAMA_LIKE] = "like Llama",
                                                    [WITHOUT_BIASES] = "no biases",
                                                    [WITH_SHORTCUTS] = "shortcuts",
                                                    [QWEN_LIKE] = "like Qwen",
                                                    [WITH_DOCUMENTS] = "masked documents"};

static ModelConfig config_of(Variant variant, ModelConfig config) {
    if (variant == LLAMA_LIKE) {
        config.norm = NORM_RMS;
        config.positions = POSITIONS_ROPE;
        config.activation = MLP_SWIGLU;
        config.scale_by_layer = true;
    }
    if (variant == WITHOUT_BIASES) {
        config.activation = MLP_GELU;
        config.no_bias = true;
        config.untied_head = true;
        config.no_projection = true;
        config.backout = true;
        config.value_gate = true;
        config.residual_scale = true;
        config.smear = true;
    }
    if (variant == WITH_SHORTCUTS) {
        config.activation = MLP_RELU_SQUARED;
        config.positions = POSITIONS_ROPE;
        config.soft_cap = 3;
        config.qk_norm = true;
        config.embedding_norm = true;
        config.value_residual = true;
        config.embedding_shortcut = true;
        config.value_gate = true;
        config.residual_scale = true;
        config.smear = true;
        config.backout = true;
    }
    if (variant == QWEN_LIKE) {
        config.norm = NORM_RMS;
        config.positions = POSITIONS_ROPE;
        config.activation = MLP_SWIGLU;
        config.head_size = config.width / config.heads;
        config.heads *= 2;
        config.kv_heads = 2;
        config.qkv_bias = true;
        config.qk_norm_gain = true;
        config.windows = (CountList){.count = 2, .items = {5, 0}};
        config.rope = (RopeConfig){
            .base = 50, .scaling = ROPE_YARN, .factor = 2, .original_context = 20, .attention_factor = 0.7};
    }
    if (variant == WITH_DOCUMENTS) {
        config.head_size = 10;
        config.kv_heads = 1;
        config.qk_norm = true;
        config.value_residual = true;
        config.value_embeddings = true;
        config.windows = (CountList){.count = 1, .items = {9}};
    }
    model_config_simplify(&config);
    return config;
}

static StepDropout dropout_of(Variant variant) {
    if (variant == GPT2) return (StepDropout){0};
    return (StepDropout){.rates = {0.1, 0.2, 0.15, 0.1, 0.2}, .key = 5, .first_row = 3};
}

static bool begin_model_case(const char *what, Variant variant, const ModelConfig *config) {
    return begin_case("%s: %s, %ld layers, %ld heads, width %ld, context %ld, vocabulary %ld", what,
                      VARIANT_NAMES[variant], config->layers, config->heads, config->width, config->context,
                      config->vocab);
}

/* A model with seeded weights, and a seeded batch for it. */
typedef struct {
    Model *model;
    Arena arena;
    Batch batch;
    float *losses;
    float *gradient; /* of the tensor that was fetched last */

    /* set_weights moves this tensor, if it is not NULL, by `nudge` times `direction`. */
    const Param *nudged;
    const float *direction;
    double nudge;
} Subject;

/* Each layer keeps its input's size, so that attention is far from uniform, and no bias is zero. A norm's gain
   is known by the "norm.weight" in its name. */
static bool seeded_weights(void *context, const Param *param, float *values, Error *err) {
    const Subject *subject = context;
    const double mean = strstr(param->name, "norm.weight") ? 1 : 0;
    random_normals((uint64_t)param->offset, 1.1 / sqrt((double)subject->model->config.width), values, param->count);
    for (int64_t i = 0; i < param->count; i++) {
        const double nudge = param == subject->nudged ? subject->nudge * subject->direction[i] : 0;
        values[i] += (float)(mean + nudge);
    }
    return true;
}

static void set_weights(Subject *subject) {
    Error err;
    assert_ok(model_fill(subject->model, seeded_weights, subject, &err), err);
}

/* The batch has `rows` whole rows, and the model is planned for passes of `tokens`. */
static void subject_open(Subject *subject, Device *on, const ModelConfig *config, ModelRole role, int64_t rows,
                         int64_t tokens) {
    Error err;
    const ModelUse use = {
        .role = role, .tokens = tokens, .length = config->context, .cache = config->context, .logit_rows = 1};
    *subject = (Subject){.model = model_new(config, use, on, &err)};
    assert_ok(subject->model, err);
    subject->arena = arena_plan(on, model_lay_out, subject->model);
    assert_ok(arena_allocate(&subject->arena, model_lay_out, subject->model, &err), err);
    set_weights(subject);

    const int64_t count = rows * config->context;
    assert_ok(batch_new(&subject->batch, count, &err), err);
    subject->batch.rows = rows;
    subject->batch.length = config->context;
    for (int64_t i = 0; i < count; i++) {
        subject->batch.ids[i] = (int32_t)(random_bits(1, (uint64_t)i) % (uint64_t)config->vocab);
        subject->batch.targets[i] = (int32_t)(random_bits(1, (uint64_t)i + 1) % (uint64_t)config->vocab);
        subject->batch.weights[i] = (float)((i + 1) % 4) / (float)count;
    }
    subject->losses = test_calloc((size_t)count, sizeof(float));
    subject->gradient = test_calloc((size_t)subject->model->params.largest, sizeof(float));
}

enum { END_OF_TEXT_ID = 7 };

/* Documents of one token come first, and others of several lengths follow. */
static void mask_documents_in(Subject *subject, Variant variant) {
    static const int starts[] = {1, 2, 14, 17, 39};
    if (variant != WITH_DOCUMENTS) return;
    for (int i = 0; i < COUNT_OF(starts); i++) subject->batch.ids[starts[i]] = END_OF_TEXT_ID;
    batch_mask_documents(&subject->batch, END_OF_TEXT_ID);
}

static void subject_close(Subject *subject) {
    arena_free(&subject->arena);
    model_free(subject->model);
    batch_free(&subject->batch);
    test_free(subject->losses);
    test_free(subject->gradient);
}

static void wait_for(const Subject *subject) {
    Error err;
    assert_ok(model_wait(subject->model, &err), err);
}

static void fetch_gradient(const Subject *subject, const Param *param) {
    const Model *model = subject->model;
    const size_t bytes = (size_t)param->count * sizeof(float);
    model->device->ops->download(model->device, subject->gradient, model->gradients + param->offset, bytes);
    wait_for(subject);
}

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static double norm_of(const float *values, int64_t count) { return sqrt(dot(values, values, count)); }

/* Only the training pass has dropout, so a variant without any is scored instead, which tests that pass too. */
static double weighted_loss(Subject *subject, Variant variant) {
    const StepDropout dropout = dropout_of(variant);
    if (variant == GPT2)
        model_score(subject->model, &subject->batch, subject->losses, NULL);
    else
        model_forward_backward(subject->model, &subject->batch, &dropout, subject->losses);
    wait_for(subject);
    return dot(subject->losses, subject->batch.weights, subject->batch.rows * subject->batch.length);
}

/* Compares the loss's central difference along a direction with what subject->gradient predicts. */
static void check_derivative(Subject *subject, Variant variant, const Param *param, const float *direction) {
    const double step = 0.005;
    const double length = norm_of(direction, param->count);
    subject->nudged = param;
    subject->direction = direction;
    subject->nudge = step / length;
    set_weights(subject);
    const double above = weighted_loss(subject, variant);
    subject->nudge = -step / length;
    set_weights(subject);
    const double below = weighted_loss(subject, variant);
    subject->nudged = NULL;

    const double measured = (above - below) / (2 * step);
    const double predicted = dot(direction, subject->gradient, param->count) / length;
    const double allowed = 2e-3 * norm_of(subject->gradient, param->count);
    if (fabs(measured - predicted) < allowed) return;
    driver_report_failure(
        "along a direction in %s, the loss's derivative is %g, but the gradient gives %g; %g is allowed", param->name,
        measured, predicted, allowed);
}

/* Each tensor is moved along its gradient, where the loss is steepest, and along a random direction. */
static void check_finite_differences(Variant variant) {
    const ModelConfig config = config_of(variant, SMALL);
    const StepDropout dropout = dropout_of(variant);
    if (!begin_model_case("finite differences", variant, &config)) return;
    Subject subject;
    subject_open(&subject, device, &config, MODEL_TRAINS, 2, 2 * config.context);
    mask_documents_in(&subject, variant);
    const ParamTable *params = &subject.model->params;
    float *random_direction = test_calloc((size_t)params->largest, sizeof(float));
    for (const Param *param = params->items; param < params->items + params->count; param++) {
        set_weights(&subject);
        device->ops->zero(device, subject.model->gradients, (size_t)params->floats * sizeof(float));
        model_forward_backward(subject.model, &subject.batch, &dropout, subject.losses);
        fetch_gradient(&subject, param);
        random_normals(99, 1, random_direction, param->count);
        check_derivative(&subject, variant, param, subject.gradient);
        check_derivative(&subject, variant, param, random_direction);
    }
    test_free(random_direction);
    subject_close(&subject);
    end_case();
}

static void every_tensors_gradient_passes_finite_differences(void **state) {
    if (device->precision != PRECISION_FP32) skip(); /* So small a step would be lost in rounding. */

    /* Another device may be a slow simulation, so its other variants are only compared with the CPU's gradients. */
    const Variant last = device->uses_host_memory ? VARIANTS - 1 : GPT2;
    for (Variant variant = GPT2; variant <= last; variant++) check_finite_differences(variant);
}

/* Reports a failure, and goes on, unless the norm of the difference is within `tolerance` of that of `expected`. With a
   tolerance of 0, the bits must be equal. The report counts an element as wrong if it has more than its share. */
static void expect_close(const char *name, const float *found, const float *expected, int64_t count, double tolerance) {
    const double size = norm_of(expected, count);
    const double share = tolerance * size / sqrt((double)count);
    double squares = 0;
    double worst_gap = 0;
    int64_t first = -1;
    int64_t worst = 0;
    for (int64_t i = 0; i < count; i++) {
        const double difference = (double)found[i] - expected[i];
        const double gap = isfinite(difference) ? fabs(difference) : INFINITY;
        squares += gap * gap;
        if (first < 0 && gap > share) first = i;
        if (gap > worst_gap) {
            worst = i;
            worst_gap = gap;
        }
    }
    const bool same_bits = memcmp(found, expected, (size_t)count * sizeof *found) == 0;
    const bool passes = tolerance == 0 ? same_bits : sqrt(squares) < tolerance * size;
    if (passes && isfinite(squares)) return;
    if (first < 0) first = worst;
    driver_report_failure("the %ld elements for %s have a relative error of %.3g, where %.3g is allowed\n"
                          "  first:  [%ld] is %.9g, not %.9g\n"
                          "  worst:  [%ld] is %.9g, not %.9g",
                          count, name, sqrt(squares) / size, tolerance, first, found[first], expected[first], worst,
                          found[worst], expected[worst]);
}

static void expect_close_gradients(const Subject *found, const Subject *expected, double tolerance) {
    const ParamTable *params = &found->model->params;
    for (const Param *param = params->items; param < params->items + params->count; param++) {
        fetch_gradient(found, param);
        fetch_gradient(expected, param);
        expect_close(param->name, found->gradient, expected->gradient, param->count, tolerance);
    }
}

static Device *open_portable_cpu(void) {
    Error err;
    CpuInstructionSet sets[CPU_INSTRUCTION_SETS];
    const int count = cpu_instruction_sets(sets);
    Device *cpu = cpu_open_with(&sets[count - 1], &(DeviceRequest){.threads = 1}, &err);
    assert_ok(cpu, err);
    return cpu;
}

/* There are two micro-batches, so that every gradient is added to. */
static void compare_with_the_cpu(Variant variant) {
    static const ModelConfig size = {
        .layers = 2, .heads = 2, .width = 64, .mlp_width = 256, .context = 70, .vocab = 300, .norm_epsilon = 1e-5};
    const ModelConfig config = config_of(variant, size);
    const StepDropout dropout = dropout_of(variant);
    if (!begin_model_case("gradients beside the CPU's", variant, &config)) return;
    Device *cpu = open_portable_cpu();
    Subject found;
    Subject expected;
    subject_open(&found, device, &config, MODEL_TRAINS, 2, 2 * config.context);
    subject_open(&expected, cpu, &config, MODEL_TRAINS, 2, 2 * config.context);
    mask_documents_in(&found, variant);
    mask_documents_in(&expected, variant);
    for (int micro_batch = 0; micro_batch < 2; micro_batch++) {
        model_forward_backward(found.model, &found.batch, &dropout, found.losses);
        model_forward_backward(expected.model, &expected.batch, &dropout, expected.losses);
    }
    expect_close_gradients(&found, &expected, device->precision == PRECISION_FP32 ? 1e-4 : 3 * ROUNDED);
    subject_close(&found);
    subject_close(&expected);
    device_close(cpu);
    end_case();
}

static void every_tensors_gradient_matches_the_portable_cpus(void **state) {
    for (Variant variant = GPT2; variant < VARIANTS; variant++) compare_with_the_cpu(variant);
}

/* A GPU takes no threads. There, this shows that the order in which blocks and warps run changes no bit. */
static void the_thread_count_changes_no_bit(void **state) {
    static const ModelConfig config = {.layers = 1,
                                       .heads = 4,
                                       .width = 100,
                                       .mlp_width = 300,
                                       .context = 101,
                                       .vocab = 9000,
                                       .norm_epsilon = 1e-5,
                                       .kv_heads = 1,
                                       .qk_norm = true,
                                       .qk_norm_gain = true};
    static const int threads[] = {1, 2, 7};
    const StepDropout dropout = {.rates = {0.1, 0.1}};
    const int64_t rows = 4;
    if (!begin_model_case("three runs", GPT2, &config)) return;
    Subject subjects[COUNT_OF(threads)];
    for (int i = 0; i < COUNT_OF(threads); i++) {
        Device *own = open_device_under_test(threads[i]);
        subject_open(&subjects[i], own, &config, MODEL_TRAINS, rows, rows * config.context);
        model_forward_backward(subjects[i].model, &subjects[i].batch, &dropout, subjects[i].losses);
    }
    for (int i = 1; i < COUNT_OF(threads); i++) {
        expect_close_gradients(&subjects[i], &subjects[0], 0);
        expect_close("the losses", subjects[i].losses, subjects[0].losses, rows * config.context, 0);
    }
    for (int i = 0; i < COUNT_OF(threads); i++) {
        Device *own = subjects[i].model->device;
        subject_close(&subjects[i]);
        device_close(own);
    }
    end_case();
}

static double cross_entropy(const float *logits, int64_t vocab, int32_t target) {
    double sum = 0;
    for (int64_t id = 0; id < vocab; id++) sum += expf(logits[id]);
    return log(sum) - logits[target];
}

/* One row goes through the KV cache in pieces, and the last token of each is scored. */
static void check_decoding(Variant variant) {
    enum { LONGEST_PIECE = 19 };
    static const int64_t pieces[] = {1, 1, LONGEST_PIECE, 1, 3, 14, 1};
    const ModelConfig config = config_of(variant, SMALL);
    const double allowed = device->precision == PRECISION_FP32 ? EXACT : 5 * ROUNDED;
    if (!begin_model_case("decoding", variant, &config)) return;
    Subject whole;
    subject_open(&whole, device, &config, MODEL_SCORES, 1, config.context);
    for (int64_t i = 0; i < config.context; i++) whole.batch.weights[i] = 1;
    mask_documents_in(&whole, variant);
    model_score(whole.model, &whole.batch, whole.losses, NULL);
    wait_for(&whole);

    Error err;
    Subject cached;
    DecodeBatch batch;
    subject_open(&cached, device, &config, MODEL_SCORES, 1, LONGEST_PIECE);
    assert_ok(decode_batch_new(&batch, LONGEST_PIECE, &err), err);
    float *logits = test_calloc((size_t)config.vocab, sizeof *logits);
    int64_t past = 0;
    for (int i = 0; i < COUNT_OF(pieces); i++) {
        decode_batch_clear(&batch);
        const CachedPrefix prefix = {.own = {.slot = 0, .count = past}};
        const int64_t first = decode_batch_add(&batch, whole.batch.ids + past, pieces[i], prefix);
        for (int64_t j = 0; whole.batch.masks_documents && j < pieces[i]; j++)
            batch.positions[j] = whole.batch.positions[past + j];
        decode_batch_pick(&batch, first + pieces[i] - 1, 0);
        model_decode(cached.model, &batch);
        model_decode_logits(cached.model, &batch, logits);
        wait_for(&cached);
        past += pieces[i];

        const double found = cross_entropy(logits, config.vocab, whole.batch.targets[past - 1]);
        const double expected = whole.losses[past - 1];
        if (fabs(found - expected) <= allowed) continue;
        driver_report_failure("after a piece of %ld, token %ld has the loss %.9g, not %.9g; %.3g is allowed", pieces[i],
                              past - 1, found, expected, allowed);
    }
    test_free(logits);
    decode_batch_free(&batch);
    subject_close(&whole);
    subject_close(&cached);
    end_case();
}

static void decoding_through_the_cache_gives_the_losses_of_a_whole_pass(void **state) {
    for (Variant variant = GPT2; variant < VARIANTS; variant++) check_decoding(variant);
}

/* Each document is then scored as a row of its own, with nothing masked. */
static void check_documents_alone(Variant variant) {
    const ModelConfig config = config_of(variant, SMALL);
    if (!begin_model_case("documents alone", variant, &config)) return;
    Subject subject;
    subject_open(&subject, device, &config, MODEL_SCORES, 1, config.context);
    Batch *row = &subject.batch;
    for (int64_t i = 0; i < row->length; i++) row->weights[i] = 1;
    mask_documents_in(&subject, WITH_DOCUMENTS);
    model_score(subject.model, row, subject.losses, NULL);
    float *alone = test_calloc((size_t)row->length, sizeof *alone);
    for (int64_t first = 0, end = 1; first < row->length; end++) {
        if (end < row->length && row->ids[end] != END_OF_TEXT_ID) continue;
        const Batch document = {.rows = 1,
                                .length = end - first,
                                .ids = row->ids + first,
                                .targets = row->targets + first,
                                .weights = row->weights + first};
        model_score(subject.model, &document, alone + first, NULL);
        first = end;
    }
    wait_for(&subject);
    expect_close("the losses", subject.losses, alone, row->length, ROUNDED);
    test_free(alone);
    subject_close(&subject);
    end_case();
}

static void a_masked_row_has_the_losses_of_its_documents_taken_alone(void **state) {
    check_documents_alone(GPT2);
    check_documents_alone(QWEN_LIKE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(every_tensors_gradient_matches_the_portable_cpus),
    cmocka_unit_test(the_thread_count_changes_no_bit),
    cmocka_unit_test(decoding_through_the_cache_gives_the_losses_of_a_whole_pass),
    cmocka_unit_test(a_masked_row_has_the_losses_of_its_documents_taken_alone),
    cmocka_unit_test(every_tensors_gradient_passes_finite_differences),
};

const TestList MODEL_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
