#include "eval/choice_items.h"

#include "base/checksum.h"
#include "text/utf8.h"

#include <stdlib.h>
#include <string.h>

enum { ITEMS_MAX_BYTES = 1 << 30 };

typedef struct {
    const char *context, *endings, *gold;
} Schema;

static const Schema ORIGINAL = {"ctx", "endings", "label"}, CLEANED = {"query", "choices", "gold"};

typedef struct {
    ChoiceItems *items;
    Tokenizer *tokenizer;
    int32_t end_of_text;
    Buffer text;
} Loader;

static Span string_of(Json *value) {
    return (Span){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

/* An integer; or, as the data set's copy on Hugging Face has it, its digits in a string. */
static bool read_gold(const Json *json, const char *key, ChoiceItem *item) {
    const char *digits = json_get_text(json, key);
    if (!digits) return json_get_int(json, key, 0, item->count - 1, &item->gold);
    item->gold = strtoll(digits, NULL, 10);
    return *digits && !digits[strspn(digits, "0123456789")] && item->gold < item->count;
}

static bool add_row(Loader *loader, Span context, Span ending, ChoiceRow *row, Error *err) {
    Ids *ids = &loader->items->ids;
    row->first = ids_count(ids);
    /* The ending's first token needs something before it. */
    if (!(context.size ? tokenizer_encode(loader->tokenizer, context, ids, err)
                       : ids_append(ids, &loader->end_of_text, 1, err)))
        return false;
    int64_t ending_first = ids_count(ids);
    loader->text.size = 0;
    bool ok = buffer_append(&loader->text, " ", 1, err) &&
              buffer_append(&loader->text, ending.start, ending.size, err) &&
              tokenizer_encode(loader->tokenizer, (Span){loader->text.data, loader->text.size}, ids, err);
    row->count = ids_count(ids) - row->first;
    row->ending = ids_count(ids) - ending_first;
    return ok;
}

static bool add_item(Loader *loader, const Json *json, Error *err) {
    const Schema *schema =
        json_get_text(json, CLEANED.context) && !json_get_text(json, ORIGINAL.context) ? &CLEANED : &ORIGINAL;
    Json *context = json_get(json, schema->context, json_type_string),
         *endings = json_get(json, schema->endings, json_type_array);
    if (!context || !endings)
        return fail(err, "an item needs the text \"%s\" and the list \"%s\"", schema->context, schema->endings);
    ChoiceItem item = {.count = (int64_t)json_object_array_length(endings)};
    if (item.count < 2 || item.count > MAX_CHOICES)
        return fail(err, "\"%s\" must have from 2 to %d entries", schema->endings, MAX_CHOICES);
    if (!read_gold(json, schema->gold, &item)) {
        return fail(err, "\"%s\" must be a whole number from 0 to %d (a test split has no answers)", schema->gold,
                    (int)item.count - 1);
    }
    for (int64_t i = 0; i < item.count; i++) {
        Json *ending = json_object_array_get_idx(endings, (size_t)i);
        if (!json_object_is_type(ending, json_type_string))
            return fail(err, "every entry of \"%s\" must be text", schema->endings);
        if (!add_row(loader, string_of(context), string_of(ending), &item.rows[i], err)) return false;
    }
    loader->items->count++;
    return buffer_append(&loader->items->items, &item, sizeof item, err);
}

static bool add_line(Loader *loader, Span line, Error *err) {
    if (utf8_valid_prefix(line) != line.size) return fail(err, "not UTF-8; convert the file with iconv");
    Json *json = json_parse(line.start, line.size, err);
    bool ok = json ? add_item(loader, json, err) : fail_more(err, "; the file must hold one JSON object on each line");
    json_free(json);
    return ok;
}

bool choice_items_load(ChoiceItems *items, const char *path, int64_t limit, const Vocab *vocab, Error *err) {
    Buffer file = {0};
    Loader loader = {items, tokenizer_new(vocab, err), vocab->end_of_text, {0}};
    bool ok = loader.tokenizer && text_load(path, ITEMS_MAX_BYTES, &file, err);
    Lines lines = lines_of(file.data, file.size);
    for (Span line; ok && (!limit || items->count < limit) && lines_next(&lines, &line);) {
        ok = !span_trim(line).size || add_line(&loader, line, err) ||
             fail_at(err, "%s, line %lld: ", path, (long long)lines.number);
    }
    items->checksum =
        checksum(items->items.data, items->items.size, checksum(items->ids.bytes.data, items->ids.bytes.size, 0));
    tokenizer_free(loader.tokenizer);
    buffer_free(&loader.text);
    buffer_free(&file);
    return ok && (items->count || fail(err, "%s holds no items", path));
}

void choice_items_free(ChoiceItems *items) {
    buffer_free(&items->items);
    ids_free(&items->ids);
}
