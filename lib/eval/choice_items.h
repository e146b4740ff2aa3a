/* Multiple-choice items, read from JSON Lines and tokenized as nanoGPT does: the context, then " " + each ending. */
#pragma once

#include "text/tokenizer.h"

enum { MAX_CHOICES = 16 };

typedef struct {
    int64_t first, count; /* the context and one ending, in ChoiceItems.ids */
    int64_t ending;       /* how many of those are the ending's */
} ChoiceRow;

typedef struct {
    int64_t count, gold;
    ChoiceRow rows[MAX_CHOICES];
} ChoiceItem;

typedef struct {
    Buffer items;
    int64_t count;
    Ids ids;
    uint64_t checksum; /* of the items' tokens and answers, so the same however the file was saved */
} ChoiceItems;

static inline const ChoiceItem *choice_item(const ChoiceItems *items, int64_t index) {
    return (const ChoiceItem *)items->items.data + index;
}

/* Reads the first `limit` items (0: all), with the keys ctx, endings and label, or query, choices and gold. Any fault
   is an error with its line. `items` starts as {0}, and is to be freed either way. */
bool choice_items_load(ChoiceItems *items, const char *path, int64_t limit, const Vocab *vocab, Error *err);
void choice_items_free(ChoiceItems *items);
