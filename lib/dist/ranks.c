/* What ranks tell each other once they have joined. It all goes through the device's collectives. */
#include "dist/ranks.h"

#include "base/arith.h"
#include "base/memory.h"
#include "base/progress.h"
#include "dist/watchdog.h"

#include <stdlib.h>
#include <string.h>

/* A poll makes every rank wait for the slowest, so polls are rare beside forward passes. */
static const double SECONDS_BETWEEN_POLLS = 0.5;

static bool have_joined(const Ranks *ranks) { return ranks->buffer != NULL; }

void ranks_show_life(Ranks *ranks) {
    if (have_joined(ranks)) watchdog_arm();
}

void ranks_start_collectives(Ranks *ranks, const Collective *collectives, int64_t count) {
    ranks_show_life(ranks);
    if (have_joined(ranks)) ranks->device->ops->start_collectives(ranks->device, collectives, count);
}

bool ranks_wait(Ranks *ranks, Error *err) {
    ranks_show_life(ranks);
    const bool ok = ranks->device->ops->wait(ranks->device, err);
    watchdog_disarm();
    return ok;
}

/* Collectives work on device memory, so the host's data passes through the ranks' buffer, a piece at a time. */
static bool run_on_host_data(Ranks *ranks, Collective whole, Error *err) {
    Device *device = ranks->device;
    if (!have_joined(ranks)) return true;
    for (int64_t done = 0; done < whole.bytes; done += RANKS_BUFFER_BYTES) {
        const Collective piece = {.kind = whole.kind,
                                  .root = whole.root,
                                  .data = ranks->buffer,
                                  .bytes = min64(RANKS_BUFFER_BYTES, whole.bytes - done)};
        device->ops->upload(device, piece.data, (char *)whole.data + done, (size_t)piece.bytes);
        ranks_start_collectives(ranks, &piece, 1);
        device->ops->await_collectives(device);
        device->ops->download(device, (char *)whole.data + done, piece.data, (size_t)piece.bytes);
    }
    return ranks_wait(ranks, err);
}

bool ranks_all_reduce(Ranks *ranks, double *values, int64_t count, Error *err) {
    const Collective all_reduce = {
        .kind = ALL_REDUCE_DOUBLES, .data = values, .bytes = count * (int64_t)sizeof *values};
    return run_on_host_data(ranks, all_reduce, err);
}

bool ranks_broadcast(Ranks *ranks, int root, void *data, int64_t bytes, Error *err) {
    const Collective broadcast = {.kind = BROADCAST_BYTES, .root = root, .data = data, .bytes = bytes};
    return run_on_host_data(ranks, broadcast, err);
}

bool ranks_broadcast_json(Ranks *ranks, Json **value, Error *err) {
    const bool sends = ranks->rank == 0;
    int64_t size = sends ? (int64_t)strlen(json_line(*value)) : 0;
    if (!ranks_broadcast(ranks, 0, &size, sizeof size, err)) return false;
    char *text = memory_new((size_t)size + 1, 1, err);
    if (!text) return false;
    if (sends) memcpy(text, json_line(*value), (size_t)size);
    bool ok = ranks_broadcast(ranks, 0, text, size, err);
    if (ok && !sends) {
        *value = json_parse(text, (size_t)size, err);
        ok = *value != NULL;
    }
    free(text);
    return ok;
}

/* Returns each rank's value, to be released with free(). */
static double *all_gather(Ranks *ranks, double own, Error *err) {
    double *values = memory_new((size_t)ranks->world_size, sizeof *values, err);
    if (!values) return NULL;
    values[ranks->rank] = own;
    if (ranks_all_reduce(ranks, values, ranks->world_size, err)) return values;
    free(values);
    return NULL;
}

bool ranks_all_reduce_min(Ranks *ranks, int64_t *value, Error *err) {
    if (!have_joined(ranks)) return true;
    double *values = all_gather(ranks, (double)*value, err);
    if (!values) return false;
    for (int rank = 0; rank < ranks->world_size; rank++) *value = min64(*value, (int64_t)values[rank]);
    free(values);
    return true;
}

bool ranks_agree(Ranks *ranks, bool ok, Error *err) {
    if (!have_joined(ranks) || ranks->failed_together) return ok;
    double *failed = all_gather(ranks, !ok, err);
    if (!failed) return false;
    int first = 0;
    while (first < ranks->world_size && failed[first] == 0) first++;
    free(failed);
    if (first == ranks->world_size) return true;
    ranks->failed_together = ranks_broadcast(ranks, first, err, sizeof *err, err);
    if (first > 0) error_prepend(err, "rank %d: ", first);
    return false;
}

bool ranks_have_same(Ranks *ranks, uint64_t checksum, const char *what, Error *err) {
    uint64_t first = checksum;
    if (!ranks_broadcast(ranks, 0, &first, sizeof first, err)) return false;
    const bool same = first == checksum;
    if (!same) fail(err, "it does not have the same %s as rank 0", what);
    return ranks_agree(ranks, same, err);
}

/* A poll is one all-reduce of these. A rank that has finished its share goes on answering polls until no rank is
   working, so every rank takes part in every poll, whenever the others choose to hold one. */
enum { BETWEEN_PASSES, WANTS_A_PASS, WANTS_TO_STOP, POLL_SIZE };

/* A pass waits for the ranks that are about to want one, or else they would take turns. */
static bool pass_follows(const double *poll) { return poll[WANTS_A_PASS] > 0 && poll[BETWEEN_PASSES] == 0; }

void ranks_announce_forward(Ranks *ranks) {
    while (ranks->join_forward) {
        double poll[POLL_SIZE] = {[WANTS_A_PASS] = 1};
        Error ignored;
        if (!ranks_all_reduce(ranks, poll, POLL_SIZE, &ignored) || pass_follows(poll)) return;
    }
}

static bool is_interrupted(const Ranks *ranks) { return ranks->interrupted && ranks->interrupted(); }

bool ranks_keep_working(Ranks *ranks, Error *err) {
    double poll[POLL_SIZE] = {[BETWEEN_PASSES] = 1, [WANTS_TO_STOP] = is_interrupted(ranks)};
    if (ranks->interrupted && clock_seconds() - ranks->polled_at >= SECONDS_BETWEEN_POLLS) {
        if (!ranks_all_reduce(ranks, poll, POLL_SIZE, err)) return false;
        ranks->polled_at = clock_seconds();
    }
    if (poll[WANTS_TO_STOP] == 0) return true;
    ranks->called_off = true;
    return fail(err, "interrupted");
}

bool ranks_end_work(Ranks *ranks, bool ok, Error *err) {
    const bool called_off = ranks->called_off;
    ranks->called_off = false;
    bool others_work =
        ranks->interrupted || ranks->join_forward; /* Without those hooks there are no polls to answer. */
    while (others_work) {
        double poll[POLL_SIZE] = {[WANTS_TO_STOP] = !ok || is_interrupted(ranks)};
        if (!ranks_all_reduce(ranks, poll, POLL_SIZE, err)) return false;
        if (ranks->join_forward && pass_follows(poll)) ranks->join_forward(ranks->join_context);
        others_work = poll[BETWEEN_PASSES] + poll[WANTS_A_PASS] > 0;
    }
    /* A rank that failed by itself says more than those that it called off, so its error comes first. */
    if (!ranks_agree(ranks, ok || called_off, err)) return false;
    return ranks_agree(ranks, ok, err);
}
