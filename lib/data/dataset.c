#include "data/dataset.h"

#include "base/arith.h"
#include "base/checksum.h"
#include "data/foreign.h"
#include "data/stream.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

bool dataset_source_has_conversations(const DataSource *source) {
    return holds_conversations(&source->folders[0].manifest.vocab);
}

const Vocab *dataset_vocab(const Dataset *data) {
    static const Vocab gpt2 = VOCAB_OF_GPT2;
    if (data->vocab) return data->vocab;
    for (const DataSource *source = data->sources; source < data->sources + data->count; source++) {
        if (dataset_source_has_conversations(source)) return &source->folders[0].manifest.vocab;
    }
    return data->count ? &data->sources[0].folders[0].manifest.vocab : &gpt2;
}

int64_t dataset_row_length(const Dataset *data) {
    return data->count ? data->sources[0].folders[0].manifest.row_length : 0;
}

static Label contents_of(const Shards *shards) {
    return contents_label(&shards->manifest.vocab, shards->manifest.row_length);
}

/* `shards` is the newest folder. */
static bool check_conversations(const Dataset *data, const Shards *shards, Error *err) {
    const Vocab *vocab = &shards->manifest.vocab;
    const Shards *joined = data->sources[data->count - 1].folders;
    if (holds_conversations(vocab) != holds_conversations(&joined->manifest.vocab))
        return fail_usage(err, "%s holds %s, and %s holds %s; to mix them, give each a weight, as in %s:1 and %s:1",
                          joined->folder, contents_of(joined).text, shards->folder, contents_of(shards).text,
                          joined->folder, shards->folder);
    for (const DataSource *source = data->sources; source < data->sources + data->count; source++) {
        const Shards *other = source->folders;
        if (holds_conversations(vocab) && dataset_source_has_conversations(source) &&
            !vocab_same_template(vocab, &other->manifest.vocab))
            return fail(err, "%s holds %s, and %s holds %s; their templates differ, so they cannot be mixed",
                        other->folder, contents_of(other).text, shards->folder, contents_of(shards).text);
    }
    return true;
}

static bool check_mixable(const Shards *shards, const Shards *first, Error *err) {
    if (shards->manifest.row_length != first->manifest.row_length)
        return fail(err,
                    "%s holds %s, but %s holds %s; they cannot be mixed, but pack-icl --lm takes a folder of documents",
                    shards->folder, contents_of(shards).text, first->folder, contents_of(first).text);
    if (!vocab_equal(&shards->manifest.vocab, &first->manifest.vocab))
        return fail(err, "the tokenizer of %s is %s, but that of %s is %s; they cannot be mixed", shards->folder,
                    vocab_label(&shards->manifest.vocab).text, first->folder, vocab_label(&first->manifest.vocab).text);
    return true;
}

/* Appends a folder of shards to the newest source. */
static bool add_folder(Dataset *data, const char *folder, Error *err) {
    DataSource *source = &data->sources[data->count - 1];
    Shards *folders = realloc(source->folders, (size_t)(source->count + 1) * sizeof *folders);
    if (!folders) return fail(err, "out of memory");
    source->folders = folders;
    Shards *shards = &folders[source->count++];
    if (!shards_open(shards, folder, err)) return false;
    const Shards *first = data->sources[0].folders;
    const uint64_t digest = manifest_digest(&shards->manifest);
    data->digest = shards == first ? digest : checksum(&digest, sizeof digest, data->digest);
    return check_mixable(shards, first, err) && check_conversations(data, shards, err);
}

static bool holds_shards(const char *folder) {
    return path_exists(path_join(folder, MANIFEST_NAME).text) || path_exists(path_join(folder, UNFINISHED_NAME).text) ||
           foreign_is_folder(folder);
}

/* A run folder may lie among the parts of its own data. These are the first files that train writes to one. */
static bool is_run_folder(const char *folder) {
    if (path_exists(path_join(folder, MANIFEST_NAME).text)) return false;
    return path_exists(path_join(folder, "train.log").text) || path_exists(path_join(folder, "resolved.conf").text);
}

/* Adds a folder of shards, or each subfolder of a folder of them. Every subfolder must then be whole, so that a part
   whose job failed is not left out unnoticed. */
static bool add_path(Dataset *data, const char *path, Error *err) {
    if (!path_is_folder(path) || holds_shards(path)) return add_folder(data, path, err);
    Listing listing;
    int subfolders = 0;
    bool ok = folder_list(&listing, path, err);
    for (int i = 0; ok && i < listing.count; i++) {
        const Path part = path_join(path, listing.entries[i]->d_name);
        if (!path_is_folder(part.text) || is_run_folder(part.text)) continue;
        subfolders++;
        ok = add_folder(data, part.text, err);
    }
    listing_free(&listing);
    if (ok && subfolders == 0) return add_folder(data, path, err); /* This says what the folder lacks. */
    return ok;
}

/* Splits DIR[:WEIGHT]. Without a weight, `weight` is 0. A folder whose own name has a colon keeps it. */
static bool parse_name(const char *name, Path *path, double *weight, Error *err) {
    *path = path_of("%s", name);
    *weight = 0;
    char *colon = strrchr(path->text, ':');
    if (!colon || strchr(colon, '/') || path_exists(name)) return true;
    char *end;
    *weight = strtod(colon + 1, &end);
    if (*end || !(*weight >= 1e-6 && *weight <= 1e6))
        return fail_usage(err, "in %s, the weight must be a number from 1e-6 to 1e6", name);
    *colon = '\0';
    return true;
}

bool dataset_open(Dataset *data, const char *const *names, int count, Error *err) {
    *data = (Dataset){0};
    Path path;
    double weight;
    bool is_mix = false;
    for (int i = 0; i < count; i++) {
        if (!parse_name(names[i], &path, &weight, err)) return false;
        if (weight > 0) is_mix = true;
    }
    if (is_mix && count > MAX_PORTIONS) return fail_usage(err, "a mix has at most %d sources", MAX_PORTIONS);

    for (int i = 0; i < count; i++) {
        if (!parse_name(names[i], &path, &weight, err)) return false;
        if (weight == 0) weight = 1;
        if (is_mix || i == 0) data->sources[data->count++].weight = weight;
        if (!add_path(data, path.text, err)) return false;
        if (is_mix && count > 1) data->digest = checksum(&weight, sizeof weight, data->digest);
    }
    if (dataset_row_length(data) && data->count > MAX_PORTIONS / 2)
        return fail_usage(err, "a mix of packed rows has at most %d sources", MAX_PORTIONS / 2);
    return true;
}

static int64_t source_tokens(const DataSource *source, Split split) {
    int64_t tokens = 0;
    for (int i = 0; i < source->count; i++) tokens += source->folders[i].manifest.splits[split].tokens;
    return tokens;
}

int64_t dataset_tokens(const Dataset *data, Split split) {
    const Mix mix = dataset_mix(data, split);
    return mix_tokens(&mix);
}

static bool read_source(const Tokens *tokens, int64_t first, int64_t count, int32_t *ids, Error *err) {
    for (const Shards *folder = ((const DataSource *)tokens->source)->folders; count > 0; folder++) {
        const Tokens own = shards_tokens(folder, (Split)tokens->part);
        const int64_t taken = max64(0, min64(count, own.count - first));
        if (taken && !own.read(&own, first, taken, ids, err)) return false;
        first = max64(0, first - own.count);
        ids += taken;
        count -= taken;
    }
    return true;
}

static int64_t source_rows(const DataSource *source, Split split, RowKind kind) {
    int64_t rows = 0;
    for (int i = 0; i < source->count; i++) rows += source->folders[i].manifest.splits[split].rows[kind].count;
    return rows;
}

int64_t dataset_rows(const Dataset *data, Split split, RowKind kind) {
    int64_t rows = 0;
    for (int i = 0; i < data->count; i++) rows += source_rows(&data->sources[i], split, kind);
    return rows;
}

/* Finds a packed row among a source's folders, and places its window in the tokens of them all. */
static bool find_row(const Portion *portion, int64_t row, Window *window, Error *err) {
    const Split split = (Split)portion->tokens.part;
    const DataSource *source = portion->index;
    const Shards *folder = source->folders;
    int64_t tokens_before = 0;
    while (row >= folder->manifest.splits[split].rows[portion->kind].count) {
        row -= folder->manifest.splits[split].rows[portion->kind].count;
        tokens_before += folder->manifest.splits[split].tokens;
        folder++;
    }
    if (!shards_find_row(folder, split, portion->kind, row, window, err)) return false;
    window->first += tokens_before;
    return true;
}

/* Adds a portion for each source that has rows of this kind. They divide `share` by their weights. */
static void add_portions(Mix *mix, const Dataset *data, Split split, RowKind kind, double share) {
    const int first = mix->count;
    double total_weight = 0;
    for (int i = 0; i < data->count; i++) {
        const DataSource *source = &data->sources[i];
        const int64_t rows = source_rows(source, split, kind);
        if (kind != ROW_DOCUMENT && rows == 0) continue;
        const Tokens tokens = {
            .count = source_tokens(source, split), .read = read_source, .source = source, .part = (int)split};
        mix->portions[mix->count++] = (Portion){.tokens = tokens,
                                                .share = source->weight,
                                                .kind = kind,
                                                .rows = rows,
                                                .find_row = find_row,
                                                .index = source};
        total_weight += source->weight;
    }
    for (int i = first; i < mix->count; i++) mix->portions[i].share = mix->portions[i].share / total_weight * share;
}

Mix dataset_mix(const Dataset *data, Split split) {
    Mix mix = {.row_length = dataset_row_length(data)};
    if (!mix.row_length) {
        add_portions(&mix, data, split, ROW_DOCUMENT, 1);
        return mix;
    }
    const bool has_both = dataset_rows(data, split, ROW_ICL) > 0 && dataset_rows(data, split, ROW_LM) > 0;
    const double share = has_both ? 0.5 : 1;
    add_portions(&mix, data, split, ROW_ICL, share);
    add_portions(&mix, data, split, ROW_LM, share);
    return mix;
}

bool dataset_portions_are_same(const Portion *first, const Portion *second) {
    const DataSource *ours = first->tokens.source;
    const DataSource *theirs = second->tokens.source;
    if (first->kind != second->kind || ours->count != theirs->count) return false;
    for (int i = 0; i < ours->count; i++) {
        if (manifest_digest(&ours->folders[i].manifest) != manifest_digest(&theirs->folders[i].manifest)) return false;
    }
    return true;
}

ConversationTotals dataset_conversations(const Dataset *data, Split split) {
    ConversationTotals totals = {0};
    for (const DataSource *source = data->sources; source < data->sources + data->count; source++) {
        for (int i = 0; i < source->count; i++) conversations_add_up(&source->folders[i].conversations[split], &totals);
    }
    return totals;
}

static bool pack_source(const DataSource *source, Split split, PackingRules rules, ChatRows *rows, Error *err) {
    int64_t tokens_before = 0;
    for (const Shards *folder = source->folders; folder < source->folders + source->count; folder++) {
        if (!conversations_append(&rows->conversations, &folder->conversations[split], tokens_before, err))
            return false;
        tokens_before += folder->manifest.splits[split].tokens;
    }
    return chat_rows_pack(rows, rules, err);
}

bool dataset_pack(const Dataset *data, Split split, PackingRules rules, ChatRows *rows, Mix *mix, Error *err) {
    for (int i = 0; i < data->count; i++) {
        if (!dataset_source_has_conversations(&data->sources[i])) continue;
        if (rows[i].length == 0 && !pack_source(&data->sources[i], split, rules, &rows[i], err)) {
            chat_rows_free(&rows[i]);
            return false;
        }
        chat_rows_serve(&rows[i], &mix->portions[i]);
    }
    return true;
}

void dataset_close(Dataset *data) {
    for (DataSource *source = data->sources; source < data->sources + data->count; source++) {
        for (int i = 0; i < source->count; i++) shards_close(&source->folders[i]);
        free(source->folders);
    }
    data->count = 0;
}
