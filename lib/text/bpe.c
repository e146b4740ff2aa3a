#include "text/bpe.h"

#include "base/checksum.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { NO_ID = -1, SPELLED_CODES = 256 + 68, TOKEN_MAX_BYTES = 4096 };

/* Two open-addressed tables of `mask` + 1 slots. An earlier merge makes a lower id, so an id is also its rank. */
struct Bpe {
    Buffer bytes;
    uint32_t *ends; /* where each id's bytes end */
    int32_t count, byte_ids[256];
    int16_t spelled_bytes[SPELLED_CODES]; /* the byte that a character of merges.txt stands for, or -1 */
    size_t mask;
    int32_t *by_bytes; /* id + 1, or 0 in an empty slot */
    struct Merge {
        int32_t left, right, id; /* id is 0 in an empty slot */
    } * by_pair;
};

Span bpe_bytes(const Bpe *bpe, int32_t id) {
    uint32_t start = id ? bpe->ends[id - 1] : 0;
    return (Span){bpe->bytes.data + start, bpe->ends[id] - start};
}

static int32_t *bytes_slot(const Bpe *bpe, Span bytes) {
    for (size_t at = checksum(bytes.start, bytes.size, 0);; at++) {
        int32_t *slot = &bpe->by_bytes[at & bpe->mask];
        if (!*slot) return slot;
        Span held = bpe_bytes(bpe, *slot - 1);
        if (held.size == bytes.size && memcmp(held.start, bytes.start, bytes.size) == 0) return slot;
    }
}

static inline struct Merge *pair_slot(const Bpe *bpe, int32_t left, int32_t right) {
    for (size_t at = ((uint64_t)left << 24 | (uint64_t)right) * 0x9e3779b97f4a7c15 >> 36;; at++) {
        struct Merge *slot = &bpe->by_pair[at & bpe->mask];
        if (!slot->id || (slot->left == left && slot->right == right)) return slot;
    }
}

static bool add_token(Bpe *bpe, Span bytes, Error *err) {
    if (!buffer_append(&bpe->bytes, bytes.start, bytes.size, err)) return false;
    bpe->ends[bpe->count++] = (uint32_t)bpe->bytes.size;
    int32_t *slot = bytes_slot(bpe, bytes);
    if (!*slot) *slot = bpe->count;
    return true;
}

/* GPT-2 numbers the printable bytes first and spells each as itself; the rest follow, spelled from U+0100 up. */
static bool add_bytes(Bpe *bpe, Error *err) {
    memset(bpe->spelled_bytes, 0xff, sizeof bpe->spelled_bytes);
    int next_code = 256;
    for (int pass = 0; pass < 2; pass++) {
        for (int byte = 0; byte < 256; byte++) {
            bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
            if (printable == (pass == 1)) continue;
            bpe->spelled_bytes[printable ? byte : next_code++] = (int16_t)byte;
            bpe->byte_ids[byte] = bpe->count;
            if (!add_token(bpe, (Span){&(char){(char)byte}, 1}, err)) return false;
        }
    }
    return true;
}

int32_t bpe_find_spelled(const Bpe *bpe, Span spelled) {
    char bytes[TOKEN_MAX_BYTES];
    size_t size = 0;
    for (size_t at = 0; at < spelled.size; size++) {
        int32_t code;
        utf8proc_ssize_t length =
            utf8proc_iterate((const uint8_t *)spelled.start + at, (utf8proc_ssize_t)(spelled.size - at), &code);
        if (length < 1 || code >= SPELLED_CODES || bpe->spelled_bytes[code] < 0 || size == sizeof bytes) return NO_ID;
        bytes[size] = (char)bpe->spelled_bytes[code];
        at += (size_t)length;
    }
    return size ? *bytes_slot(bpe, (Span){bytes, size}) - 1 : NO_ID;
}

static bool add_merge(Bpe *bpe, Span line, Error *err) {
    const char *space = memchr(line.start, ' ', line.size);
    size_t left_size = space ? (size_t)(space - line.start) : 0;
    int32_t left = bpe_find_spelled(bpe, (Span){line.start, left_size});
    int32_t right = space ? bpe_find_spelled(bpe, (Span){space + 1, line.size - left_size - 1}) : NO_ID;
    if (left == NO_ID || right == NO_ID) {
        return fail(err, "merge %d of the table is not two known tokens with a space between them", bpe->count - 255);
    }
    struct Merge *slot = pair_slot(bpe, left, right);
    if (!slot->id) *slot = (struct Merge){left, right, bpe->count};

    char joined[2 * TOKEN_MAX_BYTES];
    Span a = bpe_bytes(bpe, left), b = bpe_bytes(bpe, right);
    memcpy(mempcpy(joined, a.start, a.size), b.start, b.size);
    return add_token(bpe, (Span){joined, a.size + b.size}, err);
}

static bool build(Bpe *bpe, const Vocab *vocab, Error *err) {
    const char *merges = vocab_merges(vocab);
    if (!merges)
        return fail(err,
                    "these ids come with no tokenizer that lmpipe knows, so they cannot be turned into text or back");
    size_t slots = 1024;
    while (slots < 2 * (size_t)vocab->size) slots *= 2;
    bpe->mask = slots - 1;
    bpe->ends = memory_new((size_t)vocab->size, sizeof *bpe->ends, err);
    bpe->by_bytes = memory_new(slots, sizeof *bpe->by_bytes, err);
    bpe->by_pair = memory_new(slots, sizeof *bpe->by_pair, err);
    bool ok = bpe->ends && bpe->by_bytes && bpe->by_pair && add_bytes(bpe, err);
    Lines lines = lines_of(merges, strlen(merges));
    for (Span line; ok && lines_next(&lines, &line);) ok = add_merge(bpe, line, err);
    return ok && add_token(bpe, (Span){END_OF_TEXT, strlen(END_OF_TEXT)}, err);
}

Bpe *bpe_new(const Vocab *vocab, Error *err) {
    Bpe *bpe = memory_new(1, sizeof *bpe, err);
    if (bpe && build(bpe, vocab, err)) return bpe;
    bpe_free(bpe);
    return NULL;
}

/* The word is a linked list of tokens, each at the place of its first byte. A min-heap holds the merges that were
   possible when they were pushed, as (id << 32 | place): the lowest rank comes first, and the leftmost among equals. */
typedef struct {
    const Bpe *bpe;
    int32_t *ids;
    uint32_t *next, *previous, size;
    uint64_t *heap;
    size_t heap_size;
} Word;

static int32_t merged_at(const Word *word, uint32_t at) {
    bool paired = word->ids[at] != NO_ID && word->next[at] < word->size;
    return paired ? pair_slot(word->bpe, word->ids[at], word->ids[word->next[at]])->id : 0;
}

static void offer(Word *word, uint32_t at) {
    uint64_t id = (uint64_t)merged_at(word, at), entry = id << 32 | at;
    if (!id) return;
    size_t i = word->heap_size++;
    for (; i && word->heap[(i - 1) / 2] > entry; i = (i - 1) / 2) word->heap[i] = word->heap[(i - 1) / 2];
    word->heap[i] = entry;
}

static uint64_t take_best(Word *word) {
    uint64_t *heap = word->heap, best = heap[0], moved = heap[--word->heap_size];
    size_t i = 0;
    for (size_t child = 1; child < word->heap_size; i = child, child = 2 * i + 1) {
        child += child + 1 < word->heap_size && heap[child + 1] < heap[child];
        if (moved <= heap[child]) break;
        heap[i] = heap[child];
    }
    heap[i] = moved;
    return best;
}

int64_t bpe_merge(const Bpe *bpe, Span bytes, int32_t *ids, Buffer *scratch, Error *err) {
    /* Each merge takes one entry and pushes at most two, so the heap stays under twice the size. */
    if (!buffer_reserve(scratch, bytes.size * 2 * (sizeof(uint64_t) + sizeof(uint32_t)), err)) return -1;
    Word word = {.bpe = bpe, .ids = ids, .size = (uint32_t)bytes.size, .heap = (uint64_t *)scratch->data};
    word.next = (uint32_t *)(word.heap + 2 * bytes.size);
    word.previous = word.next + bytes.size;
    for (uint32_t at = 0; at < word.size; at++) {
        ids[at] = bpe->byte_ids[(uint8_t)bytes.start[at]];
        word.next[at] = at + 1;
        word.previous[at] = at - 1;
    }
    for (uint32_t at = 0; at < word.size; at++) offer(&word, at);
    while (word.heap_size) {
        uint64_t entry = take_best(&word);
        uint32_t at = (uint32_t)entry;
        if (merged_at(&word, at) != (int32_t)(entry >> 32)) continue; /* one of the pair has since merged elsewhere */
        ids[at] = (int32_t)(entry >> 32);
        ids[word.next[at]] = NO_ID;
        word.next[at] = word.next[word.next[at]];
        if (word.next[at] < word.size) word.previous[word.next[at]] = at;
        if (at) offer(&word, word.previous[at]);
        offer(&word, at);
    }
    int64_t count = 0;
    for (uint32_t at = 0; at < word.size; at = word.next[at]) ids[count++] = ids[at];
    return count;
}

void bpe_free(Bpe *bpe) {
    if (!bpe) return;
    buffer_free(&bpe->bytes);
    free(bpe->ends);
    free(bpe->by_bytes);
    free(bpe->by_pair);
    free(bpe);
}
