#include "train/background.h"

#include "base/progress.h"

static void *do_work(void *context) {
    Background *background = context;
    const double started = clock_seconds();
    background->work(background->context);
    background->seconds = clock_seconds() - started;
    return NULL;
}

void background_start(Background *background, void (*work)(void *context), void *context) {
    *background = (Background){.work = work, .context = context};
    background->running = pthread_create(&background->thread, NULL, do_work, background) == 0;
    if (!background->running) do_work(background);
}

bool background_has_ended(Background *background) {
    if (background->running && pthread_tryjoin_np(background->thread, NULL) == 0) background->running = false;
    return !background->running;
}

void background_wait(Background *background) {
    if (background->running) pthread_join(background->thread, NULL);
    background->running = false;
}
