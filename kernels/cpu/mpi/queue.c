#include "kernels/cpu/mpi/queue.h"

#include "base/memory.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* MPI moves data only while it is polled, but each poll takes the core from a thread that computes. A socket's buffer
   keeps a link of a few gigabits busy for this long. */
enum { PAUSE_NANOSECONDS = 500000, NANOSECONDS_PER_SECOND = 1000000000 };

typedef struct Group {
    struct Group *next;
    int64_t count;
    Collective collectives[];
} Group;

static struct {
    GroupRunner *run;
    pthread_t thread;
    pthread_mutex_t lock;    /* guards all that follows */
    pthread_cond_t wake;     /* for the communication thread */
    pthread_cond_t finished; /* for the caller: the communication thread has finished a group */
    Group *first, *last;     /* those that have not begun */
    Group *running;          /* or NULL */
    bool is_awaited, is_closed, has_failed;
    Error failure;
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER};

/* The lock is held around each of the next three. */
static void note_failure(const Error *err) {
    if (!queue.has_failed) queue.failure = *err;
    queue.has_failed = true;
}

static Group *take_first(void) {
    Group *group = queue.first;
    queue.first = group->next;
    return group;
}

static void run_first(void) {
    Group *group = take_first();
    if (!queue.has_failed) {
        Error err;
        queue.running = group;
        pthread_mutex_unlock(&queue.lock);
        const bool ok = queue.run(group->collectives, group->count, &err);
        pthread_mutex_lock(&queue.lock);
        queue.running = NULL;
        if (!ok) note_failure(&err);
    }
    free(group);
}

static void *communicate(void *unused) {
    pthread_mutex_lock(&queue.lock);
    while (!queue.is_closed) {
        if (queue.first && !queue.is_awaited) {
            run_first();
            pthread_cond_signal(&queue.finished);
        } else {
            pthread_cond_wait(&queue.wake, &queue.lock);
        }
    }
    pthread_mutex_unlock(&queue.lock);
    return NULL;
}

bool queue_open(GroupRunner *run, Error *err) {
    queue.run = run;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&queue.wake, &attributes);
    pthread_condattr_destroy(&attributes);

    /* The thread inherits this mask, so signals go to the threads that expect them. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int status = pthread_create(&queue.thread, NULL, communicate, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status == 0) return true;
    queue.is_closed = true;
    errno = status;
    return fail_system(err, "cannot start a thread for MPI");
}

static bool append(const Collective *collectives, int64_t count, Error *err) {
    const size_t bytes = (size_t)count * sizeof *collectives;
    Group *group = memory_new(1, sizeof *group + bytes, err);
    if (!group) return false;
    group->count = count;
    memcpy(group->collectives, collectives, bytes);
    if (queue.first) {
        queue.last->next = group;
    } else {
        queue.first = group;
    }
    queue.last = group;
    return true;
}

void queue_add(const Collective *collectives, int64_t count) {
    if (count == 0) return;
    Error err;
    pthread_mutex_lock(&queue.lock);
    if (!append(collectives, count, &err)) note_failure(&err);
    pthread_mutex_unlock(&queue.lock);
    pthread_cond_signal(&queue.wake);
}

/* The caller runs whatever has not begun, so a collective that is awaited at once need not pass between threads. */
void queue_await(void) {
    pthread_mutex_lock(&queue.lock);
    queue.is_awaited = true;
    if (queue.running) pthread_cond_signal(&queue.wake);
    while (queue.running) pthread_cond_wait(&queue.finished, &queue.lock);
    while (queue.first) run_first();
    queue.is_awaited = false;
    pthread_mutex_unlock(&queue.lock);
}

bool queue_check(Error *err) {
    pthread_mutex_lock(&queue.lock);
    const bool has_failed = queue.has_failed;
    if (has_failed) *err = queue.failure;
    pthread_mutex_unlock(&queue.lock);
    return !has_failed;
}

static bool fail_as_closed(Error *err) { return fail(err, "this rank has dropped its collectives"); }

static bool lies_in(const void *pointer, const void *memory, size_t bytes) {
    return (uintptr_t)pointer - (uintptr_t)memory < bytes;
}

static bool group_uses(const Group *group, const void *memory, size_t bytes) {
    for (const Collective *op = group->collectives; op < group->collectives + group->count; op++) {
        if (lies_in(op->data, memory, bytes) || lies_in(op->from, memory, bytes)) return true;
    }
    return false;
}

bool queue_uses(const void *memory, size_t bytes) {
    pthread_mutex_lock(&queue.lock);
    bool uses = queue.running && group_uses(queue.running, memory, bytes);
    for (const Group *group = queue.first; group && !uses; group = group->next) uses = group_uses(group, memory, bytes);
    pthread_mutex_unlock(&queue.lock);
    return uses;
}

void queue_close(void) {
    pthread_mutex_lock(&queue.lock);
    const bool was_closed = queue.is_closed;
    queue.is_closed = true;
    Error err;
    fail_as_closed(&err);
    note_failure(&err);
    while (queue.first) free(take_first());
    pthread_mutex_unlock(&queue.lock);
    if (was_closed) return;
    pthread_cond_signal(&queue.wake);
    pthread_join(queue.thread, NULL);
}

static struct timespec end_of_pause(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    time.tv_nsec += PAUSE_NANOSECONDS;
    time.tv_sec += time.tv_nsec / NANOSECONDS_PER_SECOND;
    time.tv_nsec %= NANOSECONDS_PER_SECOND;
    return time;
}

bool queue_pause(Error *err) {
    pthread_mutex_lock(&queue.lock);
    if (!queue.is_awaited && !queue.is_closed) {
        const struct timespec end = end_of_pause();
        pthread_cond_timedwait(&queue.wake, &queue.lock, &end);
    }
    const bool is_closed = queue.is_closed;
    pthread_mutex_unlock(&queue.lock);
    return !is_closed || fail_as_closed(err);
}
