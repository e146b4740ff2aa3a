/* The data that some names of the form DIR[:WEIGHT] stand for. DIR is a folder of shards, or a folder of such folders.
   Without weights, all are joined into one source. With any, each name is a source of a mix, by default of weight 1. */
#pragma once

#include "data/chat_rows.h"
#include "data/shards.h"

typedef struct {
    Shards *folders; /* Their tokens are read end to end. */
    int count;
    double weight;
} DataSource;

typedef struct {
    DataSource sources[MAX_PORTIONS];
    int count;
    uint64_t digest;    /* It changes with any token, weight or order. For one folder it is the manifest's. */
    const Vocab *vocab; /* A caller that has its data in memory sets only this and the digest. */
} Dataset;

/* All folders must have one tokenizer and one row length, and those of conversations one template. A source
   has either conversations or documents. With no names the data is empty, and its tokenizer is
   GPT-2's. Close it whether or not this succeeds. */
bool dataset_open(Dataset *data, const char *const *names, int count, Error *err);

/* It has a chat template if any source has conversations. */
const Vocab *dataset_vocab(const Dataset *data);
int64_t dataset_row_length(const Dataset *data);
int64_t dataset_rows(const Dataset *data, Split split, RowKind kind);
int64_t dataset_tokens(const Dataset *data, Split split);

/* The result is valid while `data` is open.
   Each kind of packed rows has an equal share, divided among the sources that have it. */
Mix dataset_mix(const Dataset *data, Split split);

/* Whether two portions, which dataset_mix has given for any two data sets, are rows of one kind from the same tokens.
 */
bool dataset_portions_are_same(const Portion *first, const Portion *second);

bool dataset_source_has_conversations(const DataSource *source);

/* Sums over all the sources of conversations. */
ConversationTotals dataset_conversations(const Dataset *data, Split split);

/* Packs the conversations of a mix that dataset_mix has given, and makes those its portions' rows. `rows` has an
   element for each source. Those that are still zeroed are packed now, and the rest used again. */
bool dataset_pack(const Dataset *data, Split split, PackingRules rules, ChatRows *rows, Mix *mix, Error *err);

void dataset_close(Dataset *data);
