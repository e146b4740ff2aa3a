/* When a run should save or pause: signals and the clock. */
#pragma once

#include <stdbool.h>

typedef struct {
    double deadline; /* 0: none */
    double saved_at, longest_step;
} Control;

/* From now on SIGINT and SIGTERM ask for a pause, and SIGUSR1 for a save. Another SIGINT, over a second later, ends the
   process at once. */
Control control_start(double started, double max_time);

/* So that it does not end a run that is still starting. */
void control_catch_save_requests(void);

void control_note_step(Control *control, double seconds);

/* Why the run must pause rather than take another step, or NULL. */
const char *control_pause_reason(const Control *control, double seconds_to_save);

/* Whether SIGUSR1 has come, or another step would leave over `most_seconds` of work unsaved. */
bool control_take_save_request(Control *control, double most_seconds);
