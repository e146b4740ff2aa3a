/* What a task gives a model to score: items, each of some rows of ids, of which the last few are scored. */
#pragma once

#include "text/tokenizer.h"

enum { MAX_CHOICES = 16 };

typedef struct {
    int64_t first, count; /* in Items.ids; rows may overlap */
    int64_t scored;       /* how many of the last; fewer than all */
} ItemRow;

typedef struct {
    int64_t count, gold;
    ItemRow rows[MAX_CHOICES];
} Item;

/* Starts as {0}. */
typedef struct {
    Buffer list;
    int64_t count, rows;
    Ids ids;
} Items;

static inline const Item *item_at(const Items *items, int64_t index) { return (const Item *)items->list.data + index; }

bool items_add(Items *items, const Item *item, Error *err);

/* Of the tokens and answers, so the same however the file was saved. */
uint64_t items_checksum(const Items *items);

/* The most ids that a model reads of one row. */
int64_t item_longest(const Item *item);

void items_clear(Items *items);
void items_free(Items *items);
