#include "train/control.h"

#include "base/progress.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static const double SAVE_SECONDS = 30 * 60;

static atomic_int received;
static atomic_long received_ms;

/* Wrappers such as timeout(1) deliver one interruption twice, which must not count as insisting. */
static void on_signal(int number) {
    static const char notice[] = "\ntrain: finishing this step and saving; Ctrl-C again quits without saving\n";
    long now = (long)(clock_seconds() * 1000);
    if (!atomic_exchange(&received, number)) {
        received_ms = now;
        if (number == SIGINT && write(STDERR_FILENO, notice, sizeof notice - 1) < 0) return;
    } else if (number == SIGINT && received_ms && now - received_ms > 1000) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
}

Control control_start(double started, double max_time) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    return (Control){.deadline = max_time ? started + max_time : 0, .saved_at = clock_seconds()};
}

void control_note_step(Control *control, double seconds) {
    control->longest_step = fmax(control->longest_step, seconds);
}

void control_note_save(Control *control, double seconds) {
    control->longest_save = fmax(control->longest_save, seconds);
    control->saved_at = clock_seconds();
}

const char *control_pause_reason(const Control *control) {
    if (received) return received == SIGINT ? "SIGINT" : "SIGTERM";
    /* Until a save has been timed, it is taken to be as long as a step. */
    double needed = control->longest_step + fmax(control->longest_save, control->longest_step);
    return control->deadline && clock_seconds() + needed > control->deadline ? "--max-time" : NULL;
}

bool control_save_due(const Control *control) {
    return clock_seconds() + control->longest_step - control->saved_at > SAVE_SECONDS;
}
