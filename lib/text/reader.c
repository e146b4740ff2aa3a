#include "text/reader.h"

#include "base/filekind.h"
#include "base/label.h"
#include "base/progress.h"
#include "text/utf8.h"

#include <string.h>
#include <unistd.h>

enum { PIECE_BYTES = 256 << 10, SNIFF_BYTES = 1024 };

bool text_reader_open(TextReader *reader, const char *path, TextRules rules, Error *err) {
    *reader = (TextReader){.file = FILE_CLOSED, .rules = rules};
    if (path_is_folder(path)) return fail(err, "%s is a folder; name the text files in it", path);
    if (!file_open_input(&reader->file, path, err)) return false;
    if (isatty(reader->file.fd)) note("reading text from the terminal; end it with Ctrl-D");
    return true;
}

/* Keeps other formats from being taken for prose. */
static bool check_start(const TextReader *reader, Span start, Error *err) {
    const char *name = reader->file.name.text, *kind = file_kind(start.start, start.size);
    if (reader->rules.raw && reader->rules.invalid == INVALID_KEEP) return true;
    if (kind) return fail(err, "%s is %s", name, kind);
    if (!reader->rules.raw && memchr(start.start, 0, start.size < SNIFF_BYTES ? start.size : SNIFF_BYTES)) {
        return fail(err,
                    "%s holds NUL bytes, so it is binary or UTF-16; convert it to UTF-8, or pass --raw to keep them",
                    name);
    }
    start = span_without_bom(start);
    if (start.size > 2 && memcmp(start.start, "{\"", 2) == 0) {
        warning("%s looks like JSON but is read as plain text; jq -r .text extracts a field", name);
    }
    return true;
}

/* CRLF and a lone CR become LF, as in Python's text mode. Returns the new size. */
static size_t unify_line_ends(char *text, size_t size) {
    char *to = memchr(text, '\r', size);
    if (!to) return size;
    for (const char *from = to, *end = text + size; from < end; from++) {
        bool pair = *from == '\r' && from + 1 < end && from[1] == '\n';
        if (!pair) *to++ = (char)(*from == '\r' ? '\n' : *from);
    }
    return (size_t)(to - text);
}

static bool append_checked(const TextReader *reader, Span piece, Buffer *out, Error *err) {
    if (reader->rules.invalid == INVALID_REPLACE) return utf8_append_mended(out, piece, err);
    size_t valid = reader->rules.invalid == INVALID_KEEP ? piece.size : utf8_valid_prefix(piece);
    if (valid == piece.size) return buffer_append(out, piece.start, piece.size, err);
    return fail(err,
                "%s is not UTF-8: byte 0x%02X at offset %s. Convert it (iconv -f WINDOWS-1252 -t UTF-8, say), or pass "
                "--invalid replace or --invalid keep",
                reader->file.name.text, (uint8_t)piece.start[valid],
                label_count(reader->offset + (piece.start + valid - reader->held.data)).text);
}

bool text_reader_next(TextReader *reader, Buffer *out, Error *err) {
    Buffer *held = &reader->held;
    int64_t got = buffer_reserve(held, PIECE_BYTES, err)
                      ? file_read(&reader->file, held->data + held->size, PIECE_BYTES, err)
                      : -1;
    if (got < 0) return false;
    held->size += (size_t)got;
    reader->ended = got < PIECE_BYTES;

    Span piece = {held->data, held->size};
    if (!reader->ended) piece.size -= piece.start[piece.size - 1] == '\r' ? 1 : utf8_unfinished_suffix(piece);
    size_t taken = piece.size, start = out->size;
    if (!reader->offset && !check_start(reader, piece, err)) return false;
    if (!reader->offset && !reader->rules.raw) piece = span_without_bom(piece);
    if (!append_checked(reader, piece, out, err)) return false;
    if (!reader->rules.raw) out->size = start + unify_line_ends(out->data + start, out->size - start);
    buffer_drop_front(held, taken);
    reader->offset += (int64_t)taken;
    return true;
}

void text_reader_close(TextReader *reader) {
    file_close(&reader->file);
    buffer_free(&reader->held);
}
