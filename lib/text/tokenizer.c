#include "text/tokenizer.h"

#include "text/split.h"

#include <stdlib.h>
#include <string.h>

enum { CACHE_BITS = 16, KEY_BYTES = 15, CACHED_IDS = 4 };

/* Most words have been seen before. The cache is direct-mapped: a new word takes the place of an old one. */
typedef struct {
    uint64_t key[2];         /* the word, padded with zeros, and its length in the last byte */
    int32_t ids[CACHED_IDS]; /* padded with -1 */
} CachedWord;

struct Tokenizer {
    Bpe *bpe;
    Buffer scratch;
    CachedWord cache[1 << CACHE_BITS];
};

Tokenizer *tokenizer_new(const Vocab *vocab, Error *err) {
    Bpe *bpe = bpe_new(vocab, err);
    Tokenizer *tokenizer = bpe ? memory_new(1, sizeof *tokenizer, err) : NULL;
    if (!tokenizer) return bpe_free(bpe), NULL;
    tokenizer->bpe = bpe;
    return tokenizer;
}

const Bpe *tokenizer_bpe(const Tokenizer *tokenizer) { return tokenizer->bpe; }

/* `readable` bytes follow the word's start; where that is enough, whole loads and masks replace a copy. */
static inline void make_key(uint64_t key[2], Span word, size_t readable) {
    key[0] = key[1] = 0;
    if (readable >= 2 * sizeof *key) {
        memcpy(key, word.start, 2 * sizeof *key);
        uint64_t mask = ((uint64_t)1 << 8 * (word.size % 8)) - 1;
        key[0] &= word.size < 8 ? mask : UINT64_MAX;
        key[1] &= word.size < 8 ? 0 : mask;
    } else {
        memcpy(key, word.start, word.size);
    }
    key[1] |= (uint64_t)word.size << 56;
}

/* As bpe_merge; `ids` has room for CACHED_IDS at least. */
static inline int64_t encode_word(Tokenizer *tokenizer, Span word, size_t readable, int32_t *ids, Error *err) {
    if (word.size > KEY_BYTES) return bpe_merge(tokenizer->bpe, word, ids, &tokenizer->scratch, err);
    uint64_t key[2];
    make_key(key, word, readable);
    CachedWord *cached =
        &tokenizer->cache[(key[0] * 0x9e3779b97f4a7c15 + key[1] * 0xbf58476d1ce4e5b9) >> (64 - CACHE_BITS)];
    if (cached->key[0] == key[0] && cached->key[1] == key[1]) {
        memcpy(ids, cached->ids, sizeof cached->ids);
        return 1 + (cached->ids[1] >= 0) + (cached->ids[2] >= 0) + (cached->ids[3] >= 0);
    }
    int64_t count = bpe_merge(tokenizer->bpe, word, ids, &tokenizer->scratch, err);
    if (count > 0 && count <= CACHED_IDS) {
        memcpy(cached->key, key, sizeof key);
        for (int i = 0; i < CACHED_IDS; i++) cached->ids[i] = i < count ? ids[i] : -1;
    }
    return count;
}

static bool encode(Tokenizer *tokenizer, Span *text, size_t margin, Ids *ids, Error *err) {
    if (!buffer_reserve(&ids->bytes, (text->size + CACHED_IDS) * sizeof(int32_t), err)) return false;
    int64_t count = ids_count(ids);
    Span rest = *text;
    while (rest.size) {
        Span word = {rest.start, split_word(rest.start, rest.size)};
        if (word.size > WORD_MAX_BYTES) {
            return fail(err, "one word, or one run of white space, is over the limit of %s",
                        label_bytes(WORD_MAX_BYTES).text);
        }
        if (word.size + margin > rest.size) break;
        int64_t added = encode_word(tokenizer, word, rest.size, ids_data(ids) + count, err);
        if (added < 0) return false;
        count += added;
        rest = (Span){rest.start + word.size, rest.size - word.size};
    }
    ids_resize(ids, count);
    *text = rest;
    return true;
}

bool tokenizer_encode(Tokenizer *tokenizer, Span text, Ids *ids, Error *err) {
    return encode(tokenizer, &text, 0, ids, err);
}

bool tokenizer_encode_start(Tokenizer *tokenizer, Span *text, Ids *ids, Error *err) {
    return encode(tokenizer, text, SPLIT_LOOKAHEAD, ids, err);
}

void tokenizer_free(Tokenizer *tokenizer) {
    if (!tokenizer) return;
    bpe_free(tokenizer->bpe);
    buffer_free(&tokenizer->scratch);
    free(tokenizer);
}
