#include "tests/check.h"
#include "train/state.h"

static void the_loss_scale_halves_on_overflow_and_doubles_after_1000_clean_steps(void **unused) {
    RunState state = {0};
    state_fit_precision(&state, PRECISION_FP16);
    assert_near(state.loss_scale, 2048, 0);
    for (int i = 0; i < 999; i++) assert_null(state_judge(&state, &TRAIN_DEFAULTS, 3, 1));
    assert_string_equal(state_judge(&state, &TRAIN_DEFAULTS, 3, INFINITY), "overflow");
    for (int i = 0; i < 999; i++) state_judge(&state, &TRAIN_DEFAULTS, 3, 1);
    assert_near(state.loss_scale, 1024, 0);
    state_judge(&state, &TRAIN_DEFAULTS, 3, 1);
    assert_near(state.loss_scale, 2048, 0);

    for (int i = 0; i < 13; i++) state_judge(&state, &TRAIN_DEFAULTS, 3, NAN);
    assert_int_equal(state.skips_in_row, 2); /* eleven took the scale to 1 */
    assert_int_equal(state.updates, 1999);
}

static void spikes_are_skipped_only_on_request_and_leave_the_mean_alone(void **unused) {
    const TrainOptions wary = {.loss_spike = 1.5, .norm_spike = 4};
    RunState state = {0};
    for (int i = 0; i < 30; i++) assert_null(state_judge(&state, &wary, 2, 1));
    assert_string_equal(state_judge(&state, &wary, 3.1, 1), "loss spike");
    assert_string_equal(state_judge(&state, &wary, 2, 4.1), "gradient spike");
    assert_string_equal(state_judge(&state, &wary, INFINITY, 1), "not finite");
    assert_near(state.usual_loss, 2, 0);
    assert_int_equal(state.skips_in_row, 3);
    assert_null(state_judge(&state, &TRAIN_DEFAULTS, 100, 100));
    assert_int_equal(state.skips_in_row, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_loss_scale_halves_on_overflow_and_doubles_after_1000_clean_steps),
        cmocka_unit_test(spikes_are_skipped_only_on_request_and_leave_the_mean_alone),
    };
    return cmocka_run_group_tests_name("state", tests, NULL, NULL);
}
