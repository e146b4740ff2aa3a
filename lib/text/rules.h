/* How a corpus is to be read. All zeros is the default; tokenize(1) says what each does. */
#pragma once

#include <stdbool.h>

typedef enum { FORMAT_AUTO, FORMAT_TEXT, FORMAT_JSONL, FORMAT_IDS } TextFormat;
#define FORMAT_CHOICES "auto|text|jsonl|ids"

typedef enum { INVALID_ERROR, INVALID_REPLACE, INVALID_KEEP } InvalidBytes;
#define INVALID_CHOICES "error|replace|keep"

typedef enum { NORMALIZE_NONE, NORMALIZE_NFC, NORMALIZE_NFKC } Normalization;
#define NORMALIZE_CHOICES "none|nfc|nfkc"

typedef struct {
    TextFormat format;
    InvalidBytes invalid;
    Normalization normalize;
    const char *encoding, *field, *separator; /* each may be NULL */
    bool raw, special, skip_bad;
} TextRules;

/* Then nothing is unpacked or refused. */
static inline bool takes_any_bytes(const TextRules *rules) { return rules->raw && rules->invalid == INVALID_KEEP; }

static inline const char *text_field(const TextRules *rules) { return rules->field ? rules->field : "text"; }
