/* When a run should save or pause: signals and the clock. */
#pragma once

#include "dist/ranks.h"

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

typedef struct {
    const char *pause; /* why the run must pause rather than take another step, or NULL */
    bool save;         /* SIGUSR1 has come, or another step would leave too much work unsaved */
} Decision;

/* What any rank wants, all do. */
bool control_decide(const Control *control, Ranks *ranks, double seconds_to_save, double most_unsaved,
                    Decision *decision, Error *err);
