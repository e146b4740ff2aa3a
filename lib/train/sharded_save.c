#include "train/sharded_save.h"

#include <stdlib.h>

static Ranks *ranks_of(const ShardedSave *save) { return save->snapshot->trainer->ranks; }
static const ParamTable *params_of(const ShardedSave *save) { return &save->snapshot->trainer->model->params; }
static int64_t tensor_count(const ShardedSave *save) { return save->array_count * params_of(save)->count; }

static int64_t values_in(const ShardedSave *save, int64_t tensor) {
    const ParamTable *params = params_of(save);
    return params->items[tensor % params->count].count;
}

bool sharded_save_new(ShardedSave *save, Snapshot *snapshot, Error *err) {
    *save = (ShardedSave){.snapshot = snapshot};
    save->checksums = memory_new((size_t)(OPTIMIZER_ARRAYS * params_of(save)->count), sizeof *save->checksums, err);
    return save->checksums != NULL;
}

void sharded_save_free(ShardedSave *save) {
    sharded_save_abandon(save);
    free(save->checksums);
}

/* What follows, up to sum_tensors, runs on the thread. */

static bool check_not_abandoned(const ShardedSave *save, Error *err) {
    return !save->abandoned || fail(err, "%s was abandoned", save->draft.address.name.text);
}

static bool write_own_parts(ShardedSave *save, Error *err) {
    int64_t values_before = 0;
    for (int64_t i = 0; i < tensor_count(save); i++) {
        const TensorPart *part = &save->snapshot->parts[i];
        if (!check_not_abandoned(save, err)) return false;
        if (!draft_write(&save->draft, values_before + part->first, part->values, part->count, err)) return false;
        save->word_gap += sum_of_words(part->values, part->count);
        values_before += values_in(save, i);
    }
    return true;
}

static void write_parts(void *context) {
    ShardedSave *save = context;
    const bool written = write_own_parts(save, &save->error);
    sem_post(&save->snapshot->all_read);
    save->ok = written && draft_flush(&save->draft, &save->error);
}

/* The checksums of other ranks' tensors are left as zeros, so that a sum over the ranks gives them all. */
static bool sum_own_tensors(ShardedSave *save, Error *err) {
    const Reader reader = {.rank = ranks_of(save)->rank, .world_size = ranks_of(save)->world_size};
    const int64_t all_values = save->array_count * params_of(save)->parameters;
    int64_t values_before = 0;
    for (int64_t i = 0; i < tensor_count(save); i++) {
        const int64_t count = values_in(save, i);
        const bool is_taken = reader_takes(reader, values_before, count, all_values);
        TensorSums sums = {0};
        if (!check_not_abandoned(save, err)) return false;
        if (is_taken && !draft_read_sums(&save->draft, values_before, count, &sums, err)) return false;
        save->checksums[i] = sums.checksum;
        save->word_gap -= sums.word_sum;
        values_before += count;
    }
    return true;
}

static void sum_tensors(void *context) {
    ShardedSave *save = context;
    save->ok = draft_reopen(&save->draft, &save->error) && sum_own_tensors(save, &save->error);
}

/* One rank's failure becomes the save's on all. It is not the run's, so the ranks carry on. */
static bool agree_on_outcome(ShardedSave *save, Error *err) {
    Ranks *ranks = ranks_of(save);
    save->ok = ranks_agree(ranks, save->ok, &save->error);
    if (!save->ok && !ranks->failed_together) {
        *err = save->error;
        return false;
    }
    ranks->failed_together = false;
    return true;
}

static void become_idle(ShardedSave *save) {
    draft_close(&save->draft);
    save->phase = SHARDS_IDLE;
}

bool sharded_save_start(ShardedSave *save, const DraftAddress *address, int array_count, Error *err) {
    save->array_count = array_count;
    save->word_gap = 0;
    save->seconds = 0;
    save->phase = SHARDS_WRITING;
    save->ok = draft_open(&save->draft, address, &save->error);
    if (!agree_on_outcome(save, err)) return false;
    if (!save->ok) {
        become_idle(save);
        return true;
    }
    if (!snapshot_take_share(save->snapshot, array_count, err)) return false;
    background_start(&save->thread, write_parts, save);
    return true;
}

/* Sums modulo 2^64. An all-reduce adds doubles, which hold the sum of many 32-bit halves exactly. */
static bool sum_over_ranks(Ranks *ranks, uint64_t *values, int64_t count, Error *err) {
    double *halves = memory_new(2 * (size_t)count, sizeof *halves, err);
    if (!halves) return false;
    double *low = halves;
    double *high = halves + count;
    for (int64_t i = 0; i < count; i++) {
        low[i] = (double)(values[i] & UINT32_MAX);
        high[i] = (double)(values[i] >> 32);
    }
    const bool ok = ranks_all_reduce(ranks, halves, 2 * count, err);
    for (int64_t i = 0; ok && i < count; i++) values[i] = ((uint64_t)high[i] << 32) + (uint64_t)low[i];
    free(halves);
    return ok;
}

/* A checksum vouches only for what was read. Where a file system loses or hides a write, that would be zeros. */
static bool collect_sums(ShardedSave *save, Error *err) {
    if (!sum_over_ranks(ranks_of(save), save->checksums, tensor_count(save), err)) return false;
    if (!sum_over_ranks(ranks_of(save), &save->word_gap, 1, err)) return false;
    if (save->word_gap == 0) return true;
    save->has_lost_writes = true;
    save->ok = fail(&save->error,
                    "the ranks did not read back from %s what they wrote to it, so its file system loses or hides "
                    "writes, and from now on rank 0 gathers each checkpoint",
                    save->draft.address.name.text);
    return true;
}

/* The greatest time is found as the least of their negatives. */
static bool add_slowest_time(ShardedSave *save, Error *err) {
    int64_t negated_microseconds = -(int64_t)(save->thread.seconds * 1e6);
    if (!ranks_all_reduce_min(ranks_of(save), &negated_microseconds, err)) return false;
    save->seconds -= (double)negated_microseconds / 1e6;
    return true;
}

/* This rank's thread must have ended. */
static bool end_phase(ShardedSave *save, Error *err) {
    if (!agree_on_outcome(save, err)) return false;
    if (!add_slowest_time(save, err)) return false;
    if (save->ok && save->phase == SHARDS_WRITING) {
        save->phase = SHARDS_SUMMING;
        background_start(&save->thread, sum_tensors, save);
        return true;
    }
    if (save->ok && !collect_sums(save, err)) return false;
    become_idle(save);
    return true;
}

bool sharded_save_poll(ShardedSave *save, Error *err) {
    double still_working = !background_has_ended(&save->thread);
    if (!ranks_all_reduce(ranks_of(save), &still_working, 1, err)) return false;
    return still_working != 0 || end_phase(save, err);
}

/* The watchdog times only a rank's wait for slower ones, and not its own writing. */
bool sharded_save_finish(ShardedSave *save, Error *err) {
    while (save->phase != SHARDS_IDLE) {
        background_wait(&save->thread);
        if (!end_phase(save, err)) return false;
    }
    return true;
}

void sharded_save_abandon(ShardedSave *save) {
    if (save->phase == SHARDS_IDLE) return;
    save->abandoned = true;
    background_wait(&save->thread);
    become_idle(save);
}
