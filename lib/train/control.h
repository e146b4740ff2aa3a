/* When a run should save or pause: signals and the clock. */
#pragma once

#include <stdbool.h>

typedef struct {
    double deadline; /* 0: none */
    double saved_at, longest_step, longest_save;
} Control;

/* From now on SIGINT and SIGTERM ask for a pause. Another SIGINT, over a second later, ends the process at once. */
Control control_start(double started, double max_time);

void control_note_step(Control *control, double seconds);
void control_note_save(Control *control, double seconds);

/* Why the run must pause rather than take another step, or NULL. */
const char *control_pause_reason(const Control *control);

/* Whether another step would leave over 30 minutes of work unsaved. */
bool control_save_due(const Control *control);
