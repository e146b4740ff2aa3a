#include "base/arith.h"
#include "base/random.h"
#include "tests/check.h"
#include "text/split.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#include <stdio.h>

static Span span_of(const char *text) { return (Span){text, strlen(text)}; }

/* Worked out from the regular expression; | marks each cut. */
static void words_are_cut_by_gpt2s_rule(void **state) {
    static const char *const cases[] = {"I|'ll| say| don|'t|,| DON|'|T", "a|  | b|\n|\n|c|  ", "x|1| 22|.|5|e| ?!'|s",
                                        "naïve| 日本語|。|٣٤|\t|é", "'|x|'re|d"};
    for (int c = 0; c < COUNT_OF(cases); c++) {
        char text[64] = {0}, marked[128] = {0}, *to = text;
        for (const char *from = cases[c]; *from; from++) {
            if (*from != '|') *to++ = *from;
        }
        to = marked;
        for (size_t at = 0, size; text[at]; at += size) {
            size = split_word(text + at, strlen(text + at));
            to += sprintf(to, "%s%.*s", at ? "|" : "", (int)size, text + at);
        }
        assert_string_equal(marked, cases[c]);
    }
}

static void text_in_pieces_gives_the_ids_of_the_whole_and_they_spell_it(void **state) {
    static const char *const parts[] = {" ", "  ", "\n", "'", "s",        "ll", "re",   "the",
                                        "7", "é",  "語", "😀", "\xc2\xa0", "!",  "\xff", "\xe2\x80"};
    Error err;
    Vocab vocab = vocab_gpt2();
    Tokenizer *tokenizer = tokenizer_new(&vocab, &err);
    assert_ok(tokenizer, err);
    for (uint64_t seed = 0; seed < 200; seed++) {
        Buffer text = {0}, spelled = {0};
        Ids whole = {0}, pieces = {0};
        for (uint64_t i = 0; i < 100; i++)
            assert_ok(buffer_printf(&text, &err, "%s", parts[random_bits(seed, i) % COUNT_OF(parts)]), err);
        assert_ok(tokenizer_encode(tokenizer, span_of(text.data), &whole, &err), err);
        Span held = {text.data, 0};
        for (size_t arrived = 1; arrived <= text.size; arrived++) {
            held.size++;
            assert_ok(tokenizer_encode_start(tokenizer, &held, &pieces, &err), err);
        }
        assert_ok(tokenizer_encode(tokenizer, held, &pieces, &err), err);
        assert_int_equal(ids_count(&pieces), ids_count(&whole));
        assert_memory_equal(pieces.bytes.data, whole.bytes.data, whole.bytes.size);
        for (int64_t i = 0; i < ids_count(&whole); i++) {
            Span bytes = bpe_bytes(tokenizer_bpe(tokenizer), ids_data(&whole)[i]);
            assert_ok(buffer_append(&spelled, bytes.start, bytes.size, &err), err);
        }
        assert_string_equal(spelled.data, text.data);
        buffer_free(&text), buffer_free(&spelled), ids_free(&whole), ids_free(&pieces);
    }
    tokenizer_free(tokenizer);
}

/* The first is the example of maximal subparts in chapter 3 of the Unicode Standard. */
static void broken_characters_are_mended_as_unicode_recommends(void **state) {
    static const char *const cases[][2] = {{"\x61\xf1\x80\x80\xe1\x80\xc2\x62\x80\x63\x80\xbf\x64", "a���b�c��d"},
                                           {"\xed\xa0\x80", "���"},
                                           {"\xc0\xaf", "��"},
                                           {"é\xf0\x9f\x98", "é�"}};
    for (int c = 0; c < COUNT_OF(cases); c++) {
        Error err;
        Buffer mended = {0};
        assert_ok(utf8_append_mended(&mended, span_of(cases[c][0]), &err), err);
        assert_string_equal(mended.data, cases[c][1]);
        buffer_free(&mended);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(words_are_cut_by_gpt2s_rule),
        cmocka_unit_test(text_in_pieces_gives_the_ids_of_the_whole_and_they_spell_it),
        cmocka_unit_test(broken_characters_are_mended_as_unicode_recommends),
    };
    return cmocka_run_group_tests_name("text", tests, NULL, NULL);
}
