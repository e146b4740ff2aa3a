#include "text/split.h"

#include "base/arith.h"

#include <utf8proc.h>

typedef enum { OTHER, LETTER, NUMBER, SPACE } CharClass;

typedef struct {
    CharClass class;
    size_t size;
} Char;

static const struct {
    int32_t first;
    CharClass class;
} RUNS[] = {
#include "text/unicode/classes.inc"
};

static Char beyond_ascii(const uint8_t *text, size_t size) {
    int32_t code;
    utf8proc_ssize_t length = utf8proc_iterate(text, (utf8proc_ssize_t)size, &code);
    if (length < 1) return (Char){OTHER, 1};
    int64_t low = 0;
    for (int64_t high = COUNT_OF(RUNS); high - low > 1;) {
        int64_t middle = (low + high) / 2;
        *(RUNS[middle].first <= code ? &low : &high) = middle;
    }
    return (Char){RUNS[low].class, (size_t)length};
}

static inline Char char_at(const char *text, size_t size) {
    unsigned byte = (uint8_t)*text;
    if ((byte | 0x20) - 'a' < 26) return (Char){LETTER, 1};
    if (byte == ' ' || byte - '\t' < 5) return (Char){SPACE, 1};
    if (byte < 0x80) return (Char){byte - '0' < 10 ? NUMBER : OTHER, 1};
    return beyond_ascii((const uint8_t *)text, size);
}

/* The length of the contraction after an apostrophe, or 0. */
static size_t contraction(const char *text, size_t size) {
    if (size >= 1 && (text[0] == 's' || text[0] == 't' || text[0] == 'm' || text[0] == 'd')) return 1;
    if (size < 2) return 0;
    return ((text[0] == 'r' || text[0] == 'v') && text[1] == 'e') || (text[0] == 'l' && text[1] == 'l') ? 2 : 0;
}

size_t split_word(const char *text, size_t size) {
    size_t suffix = text[0] == '\'' ? contraction(text + 1, size - 1) : 0;
    if (suffix) return 1 + suffix;

    size_t start = text[0] == ' ' && size > 1; /* one space joins whatever follows */
    Char first = char_at(text + start, size - start);
    size_t last = start, end = start + first.size;
    while (end < size) {
        Char next = char_at(text + end, size - end);
        if (next.class != first.class) break;
        last = end;
        end += next.size;
    }
    /* White space leaves its last character to the word after it. */
    return first.class == SPACE && end < size && last > 0 ? last : end;
}
