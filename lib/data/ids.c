#include "data/ids.h"

#include <string.h>

void ids_pack(void *to, const int32_t *ids, int64_t count, const Vocab *vocab) {
    bool wide = vocab_id_size(vocab) == sizeof *ids;
    if (wide && count) memcpy(to, ids, (size_t)count * sizeof *ids);
    for (int64_t i = 0; !wide && i < count; i++) memcpy((char *)to + 2 * i, &(uint16_t){(uint16_t)ids[i]}, 2);
}

bool ids_unpack(int32_t *ids, const void *from, int64_t count, const Vocab *vocab, Error *err) {
    bool wide = vocab_id_size(vocab) == sizeof *ids;
    if (wide && count) memcpy(ids, from, (size_t)count * sizeof *ids);
    for (int64_t i = 0; !wide && i < count; i++) {
        uint16_t id;
        memcpy(&id, (const char *)from + 2 * i, sizeof id);
        ids[i] = id;
    }
    uint32_t largest = 0;
    for (int64_t i = 0; i < count; i++) largest = (uint32_t)ids[i] > largest ? (uint32_t)ids[i] : largest;
    return largest < (uint32_t)vocab->size ||
           fail(err, "id %u is outside the vocabulary, whose ids run from 0 to %d", largest, vocab->size - 1);
}
