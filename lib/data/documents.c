#include "data/documents.h"

#include "base/arith.h"
#include "base/progress.h"

enum { BLOCK_TOKENS = 1 << 14 };

typedef struct {
    int64_t first, count;
    int32_t ids[BLOCK_TOKENS];
} Block;

static bool read_block(const Documents *documents, int64_t index, Block *block, Error *err) {
    block->first = index * BLOCK_TOKENS;
    block->count = min64(BLOCK_TOKENS, documents->tokens.count - block->first);
    return documents->tokens.read(&documents->tokens, block->first, block->count, block->ids, err);
}

/* A search for starts, from the first token on. */
typedef struct {
    int64_t found;
    int64_t earliest; /* The first token that may be the next. */
} Scan;

/* Returns whether the block's token `i` is a start, and if so counts it. */
static bool scan_token(Scan *scan, const Documents *documents, const Block *block, int64_t i) {
    const int64_t at = block->first + i;
    if (block->ids[i] != documents->end_of_text && at != 0) return false;
    if (at < scan->earliest || at + documents->spacing > documents->tokens.count) return false;
    scan->found++;
    scan->earliest = at + documents->spacing;
    return true;
}

static bool read_closed(const Tokens *closed, int64_t first, int64_t count, int32_t *ids, Error *err) {
    const Documents *documents = closed->source;
    const int64_t stored = min64(count, documents->tokens.count - first);
    if (stored < count) ids[stored] = documents->end_of_text;
    return documents->tokens.read(&documents->tokens, first, stored, ids, err);
}

bool documents_index_rows(Documents *documents, Tokens tokens, int32_t end_of_text, int64_t length, Error *err) {
    *documents = (Documents){.tokens = tokens,
                             .closed = {.count = tokens.count + 1, .read = read_closed, .source = documents},
                             .end_of_text = end_of_text,
                             .spacing = length};
    Progress progress = progress_start(30);
    Block block;
    Scan scan = {0};
    for (int64_t index = 0; index * BLOCK_TOKENS < tokens.count; index++) {
        if (!buffer_append(&documents->scans, &scan, sizeof scan, err)) return false;
        if (!read_block(documents, index, &block, err)) return false;
        for (int64_t i = 0; i < block.count; i++) scan_token(&scan, documents, &block, i);
        progress_update(&progress, (double)(block.first + block.count) / (double)tokens.count, "finding the documents");
    }
    documents->count = scan.found;
    return true;
}

bool documents_index(Documents *documents, Tokens tokens, int32_t end_of_text, Error *err) {
    return documents_index_rows(documents, tokens, end_of_text, 1, err);
}

/* Finds the block by bisection, and the document by counting through the block. */
static bool find_start(const Documents *documents, int64_t wanted, int64_t *start, Error *err) {
    const Scan *scans = (const Scan *)documents->scans.data;
    int64_t low = 0;
    int64_t high = (int64_t)(documents->scans.size / sizeof *scans);
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (scans[middle].found <= wanted) {
            low = middle;
        } else {
            high = middle;
        }
    }

    Block block;
    if (!read_block(documents, low, &block, err)) return false;
    Scan scan = scans[low];
    for (int64_t i = 0; i < block.count; i++) {
        if (!scan_token(&scan, documents, &block, i)) continue;
        *start = block.first + i;
        if (scan.found == wanted + 1) return true;
    }
    return fail(err, "the data has changed since its documents were counted");
}

bool documents_find_row(const Documents *documents, int64_t index, Window *window, Error *err) {
    *window = (Window){.count = documents->spacing};
    return find_start(documents, index, &window->first, err);
}

bool documents_find(const Documents *documents, int64_t index, Window *window, Error *err) {
    int64_t start;
    int64_t end = documents->tokens.count;
    if (!find_start(documents, index, &start, err)) return false;
    if (index + 1 < documents->count && !find_start(documents, index + 1, &end, err)) return false;
    *window = (Window){.first = start, .count = end - start};
    return true;
}

static bool find_row(const Portion *portion, int64_t row, Window *window, Error *err) {
    const Documents *documents = portion->index;
    if (!documents_find(documents, row, window, err)) return false;
    window->count = min64(window->count, documents->row_length);
    return true;
}

bool documents_as_rows(Mix *mix, Documents *documents, int32_t end_of_text, int64_t length, Error *err) {
    for (int i = 0; i < mix->count; i++) {
        Portion *portion = &mix->portions[i];
        Documents *own = &documents[i];
        if (portion->tokens.count == 0 || portion->chats) continue;
        if (own->count == 0 && !documents_index(own, portion->tokens, end_of_text, err)) {
            documents_free(own);
            return false;
        }
        own->row_length = length;
        portion->tokens = own->closed;
        portion->rows = own->count;
        portion->find_row = find_row;
        portion->index = own;
    }
    return true;
}

void documents_free(Documents *documents) {
    buffer_free(&documents->scans);
    *documents = (Documents){0};
}
