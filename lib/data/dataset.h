/* The data that some names of the form DIR[:WEIGHT] stand for. DIR is a folder of shards, or a folder of such folders.
   Without weights, all are joined into one source. With any, each name is a source of a mix, by default of weight 1. */
#pragma once

#include "data/shards.h"

typedef struct {
    Shards *folders; /* end to end */
    int count;
    double weight;
} DataSource;

typedef struct {
    DataSource sources[MAX_PORTIONS];
    int count;
    uint64_t digest; /* changes with any token, weight or order; for one folder, it is the manifest's */
} Dataset;

/* All must have one tokenizer and one row length. No names give an empty set of GPT-2's. Close it either way. */
bool dataset_open(Dataset *data, const char *const *names, int count, Error *err);

const Vocab *dataset_vocab(const Dataset *data);
int64_t dataset_row_length(const Dataset *data);
int64_t dataset_rows(const Dataset *data, Split split, RowKind kind);
int64_t dataset_tokens(const Dataset *data, Split split);

/* Valid while `data` is. Each kind of packed rows has an equal share, divided among the sources that have it. */
Mix dataset_mix(const Dataset *data, Split split);

void dataset_close(Dataset *data);
