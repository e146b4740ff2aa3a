/* Work that runs on a thread of its own, beside training. It starts as {0}, and must not move while the work runs. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

typedef struct {
    void (*work)(void *context);
    void *context;
    pthread_t thread;
    bool running;
    double seconds; /* How long the work took, once it has ended. */
} Background;

/* If no thread can be had, the work is done before this returns. */
void background_start(Background *background, void (*work)(void *context), void *context);

/* Whatever the work has written may be read once the first has returned true, or the second has returned. */
bool background_has_ended(Background *background);
void background_wait(Background *background);
