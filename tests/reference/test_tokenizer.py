import random

import pytest


@pytest.fixture
def check(tool, encoding):
    def compare(text):
        ours = list(map(int, tool("tokenize", "--raw", "--ids", stdin=text.encode()).split()))
        same = ours == encoding.encode_ordinary(text)  # apart, so that pytest does not print millions of ids
        assert same
        print(f"{len(ours):,} ids are equal")

    return compare


def test_real_text_gives_tiktokens_ids(check, english):
    check(english)


def test_every_character_gives_tiktokens_ids(check):
    characters = (chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    check("".join(f"a{c}1{c}! {c}'s\n" for c in characters))


def test_random_mixes_give_tiktokens_ids(check):
    parts = [*" \t\n\r\u00a0\u2003\u0085'’sdmtSa1٣²é語😀\u0301.-", "  ", "ll", "re", "ve", "the", "ing", "000"]
    check("x" + "".join(random.Random(0).choices(parts, k=1_000_000)))
