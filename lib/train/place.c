/* A branch's place in the data. With its parent's data it just takes the next rows. Under a new mix, each source that
   the parent had goes on after the rows that it has given, in the same order, and any other starts at its first. */
#include "train/run.h"

#include "base/memory.h"

#include <stdlib.h>

/* Opens the data that a checkpoint was trained on, by the names that it has for them. */
static bool open_data_of(const ModelFile *file, Dataset *data, Error *err) {
    const Json *list = json_get(file->training, "shards", json_type_array);
    TextList names = {0};
    for (size_t i = 0; list && i < json_object_array_length(list) && i < TEXT_LIST_MAX; i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(list, i));
        if (name) names.items[names.count++] = name;
    }
    if (!dataset_open(data, names.items, names.count, err)) return false;
    return data->digest == file->data_digest || fail(err, "its --shards now hold other data");
}

static RowOrigin origin_in_new_mix(const RowOrder *of_parent, const Mix *mix, int64_t step) {
    RowOrigin origin = {.step = step, .count = mix->count};
    for (int own = 0; own < mix->count; own++) {
        origin.sources[own] = (SourcePlace){.shuffle_key = own};
        for (int theirs = 0; theirs < of_parent->mix.count; theirs++) {
            if (!dataset_portions_are_same(&mix->portions[own], &of_parent->mix.portions[theirs])) continue;
            origin.sources[own] = order_place_of(of_parent, theirs, step);
        }
    }
    return origin;
}

bool run_place_branch(Run *run, const RowOrder *order, Error *err) {
    static const char *const ROW_OPTIONS[] = {"seq-len",         "seed", "no-shuffle", "pad-documents",
                                              "align-documents", NULL};
    const ModelFile *parent = run->resumed;
    const int64_t step = run->first_step + run->state.skipped_data;
    const RowOrigin afresh = {.step = step};
    Error cause;
    if (!train_options_agree_in(&run->options, parent->training, ROW_OPTIONS, &cause)) {
        warning("the branch cannot keep its parent's place in the data, and starts a new pass: %s", cause.message);
        run->state.origin = afresh;
        return true;
    }
    if (parent->data_digest == run->data.digest) return true;

    Dataset *data = memory_new(1, sizeof *data, err);
    if (!data) return false;
    if (open_data_of(parent, data, &cause)) {
        const RowOrder of_parent = {
            .mix = dataset_mix(data, SPLIT_TRAIN), .rows_per_step = order->rows_per_step, .origin = order->origin};
        run->state.origin = origin_in_new_mix(&of_parent, &order->mix, step);
    } else {
        warning("every source starts a new pass, since the parent's data cannot be compared with it: %s",
                cause.message);
        run->state.origin = afresh;
    }
    dataset_close(data);
    free(data);
    return true;
}
