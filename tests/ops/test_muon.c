/* Muon against the reference. */
#include "tests/ops/harness.h"
#include "tests/ops/reference.h"

typedef struct {
    int64_t rows, columns;
    double clip_value;
    bool polar_express, normuon, cautious;
    bool starts_at_zero; /* The gradient and both moments are 0, as they are at first behind a projection of zeros. */
} MuonCase;

/* Each matrix is a third of a tensor, as q, k and v are. */
static void check_muon(MuonCase settings) {
    const int64_t rows = settings.rows;
    const int64_t columns = settings.columns;
    if (!begin_case("muon: %ld x %ld%s%s%s", rows, columns, settings.polar_express ? ", Polar Express" : "",
                    settings.normuon ? ", NorMuon" : "", settings.cautious ? ", cautious" : ""))
        return;
    const int64_t count = rows * columns;
    const int64_t neurons = max64(rows, columns);
    const double size = settings.starts_at_zero ? 0 : 1;
    Array weights = random_floats(3 * count, 0.001);
    Array working = output_tensor(3 * count);
    Array gradients = random_floats(3 * count, size);
    Array momentum = random_floats(3 * count, 0.05 * size);
    Array second_moment = random_floats(3 * neurons, size / (double)neurons);
    for (int64_t i = 0; i < second_moment.count; i++) second_moment.host[i] = fabs(second_moment.host[i]);
    upload(second_moment);
    MuonMatrix matrices[3];
    for (int64_t i = 0; i < 3; i++) {
        matrices[i] = (MuonMatrix){.weights = element_of(weights, i * count),
                                   .gradients = element_of(gradients, i * count),
                                   .momentum = element_of(momentum, i * count),
                                   .working = element_of(working, i * count),
                                   .rows = rows,
                                   .columns = columns,
                                   .second_moment = element_of(second_moment, i * neurons)};
    }
    const Muon op = {.matrices = matrices,
                     .count = 3,
                     .lr = 0.1,
                     .momentum = 0.9,
                     .weight_decay = 2,
                     .gradient_scale = 0.5,
                     .clip_value = settings.clip_value,
                     .polar_express = settings.polar_express,
                     .normuon = settings.normuon,
                     .normuon_beta = 0.75,
                     .cautious = settings.cautious};
    provide_workspace((Extent){.tokens = 1,
                               .length = 1,
                               .width = min64(rows, columns),
                               .heads = 1,
                               .mlp_width = max64(rows, columns),
                               .vocab = 1,
                               .backward = true,
                               .muon = true});
    device->ops->muon(device, &op);
    for (int64_t i = 0; i < gradients.count; i++)
        gradients.host[i] = reference_clamp(gradients.host[i] * op.gradient_scale, op.clip_value);
    const MuonRules rules = {.rows = rows,
                             .columns = columns,
                             .lr = op.lr,
                             .momentum = op.momentum,
                             .weight_decay = op.weight_decay,
                             .normuon_beta = op.normuon_beta,
                             .polar_express = op.polar_express,
                             .normuon = op.normuon,
                             .cautious = op.cautious};
    for (int64_t i = 0; i < 3; i++)
        reference_muon(weights.host + i * count, momentum.host + i * count, second_moment.host + i * neurons,
                       gradients.host + i * count, rules);
    for (int64_t i = 0; i < gradients.count; i++) {
        working.host[i] = weights.host[i];
        gradients.host[i] = 0;
    }
    expect_matches(momentum, EXACT);
    expect_matches(gradients, 0);
    expect_matches(weights, 10 * ROUNDED); /* Each of the five steps may triple an error. */
    expect_matches(working, 10 * ROUNDED);
    expect_matches(second_moment, settings.normuon ? 10 * ROUNDED : 0);
    end_case();
}

static void muon_orthogonalises_wide_tall_and_square_matrices(void **state) {
    check_muon((MuonCase){.rows = 5, .columns = 21});
    check_muon((MuonCase){.rows = 72, .columns = 24, .clip_value = 0.3});
    check_muon((MuonCase){.rows = 32, .columns = 32});
}

static void muon_takes_the_steps_of_polar_express(void **state) {
    check_muon((MuonCase){.rows = 5, .columns = 21, .polar_express = true});
    check_muon((MuonCase){.rows = 72, .columns = 24, .polar_express = true});
}

/* The larger two have more neurons than a GPU has warps, or threads, for them. */
static void muon_normalises_rows_or_the_columns_of_a_wide_matrix(void **state) {
    check_muon((MuonCase){.rows = 5, .columns = 21, .normuon = true});
    check_muon((MuonCase){.rows = 32, .columns = 32, .normuon = true});
    check_muon((MuonCase){.rows = 75, .columns = 37, .normuon = true});
    check_muon((MuonCase){.rows = 2, .columns = 1101, .normuon = true});
}

static void muon_decays_cautiously_unless_the_update_grows_the_weight(void **state) {
    check_muon((MuonCase){.rows = 5, .columns = 21, .cautious = true});
    check_muon((MuonCase){.rows = 72, .columns = 24, .polar_express = true, .normuon = true, .cautious = true});
    check_muon((MuonCase){.rows = 8, .columns = 8, .normuon = true, .cautious = true, .starts_at_zero = true});
}

/* Which threads get a matrix is chance, so running the operation would not show a workspace too small for them all.
   Each needs a second copy of its matrix, the Gram matrix, and that one's square. */
static void cpu_muon_has_room_for_a_matrix_on_each_thread(void **state) {
    if (!device->uses_host_memory) skip(); /* tests/sim/test_workspace.cpp checks the GPU's. */
    const size_t width = 1024;
    const size_t mlp_width = 4096;
    Extent extent = training_extent(1, (int64_t)width, (int64_t)mlp_width);
    extent.muon = true;
    const size_t needed = (size_t)device->host_threads * (width * mlp_width + 2 * width * width) * sizeof(float);
    assert_in_range(device->ops->workspace_bytes(device, &extent), needed, needed + needed / 50);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(muon_orthogonalises_wide_tall_and_square_matrices),
    cmocka_unit_test(muon_takes_the_steps_of_polar_express),
    cmocka_unit_test(muon_normalises_rows_or_the_columns_of_a_wide_matrix),
    cmocka_unit_test(muon_decays_cautiously_unless_the_update_grows_the_weight),
    cmocka_unit_test(cpu_muon_has_room_for_a_matrix_on_each_thread),
};

const TestList MUON_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
