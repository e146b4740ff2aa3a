#include "data/tokens.h"

#include <string.h>

static bool read_memory(const Tokens *tokens, int64_t first, int64_t count, int32_t *ids, Error *err) {
    memcpy(ids, (const int32_t *)tokens->source + first, (size_t)count * sizeof *ids);
    return true;
}

Tokens tokens_in_memory(const int32_t *ids, int64_t count) { return (Tokens){count, read_memory, ids, 0}; }

int64_t mix_tokens(const Mix *mix) {
    int64_t tokens = 0;
    for (int i = 0; i < mix->count; i++) tokens += mix->portions[i].tokens.count;
    return tokens;
}
