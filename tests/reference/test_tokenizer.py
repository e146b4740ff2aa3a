import os
import random
import subprocess

import pytest
from prose import prose
from tokenizers import ByteLevelBPETokenizer


@pytest.fixture
def check(tool, encoding):
    def compare(text):
        ours = list(map(int, tool("tokenize", "--raw", "--ids", stdin=text.encode()).split()))
        same = ours == encoding.encode_ordinary(text)  # apart, so that pytest does not print millions of ids
        assert same
        print(f"{len(ours):,} ids are equal")

    return compare


def test_real_text_gives_tiktokens_ids(check):
    check(prose())


def test_every_character_gives_tiktokens_ids(check):
    characters = (chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    check("".join(f"a{c}1{c}! {c}'s\n" for c in characters))


def test_random_mixes_give_tiktokens_ids(check):
    parts = [*" \t\n\r\u00a0\u2003\u0085'’sdmtSa1٣²é語😀\u0301.-", "  ", "ll", "re", "ve", "the", "ing", "000"]
    check("x" + "".join(random.Random(0).choices(parts, k=1_000_000)))


def test_long_words_give_tiktokens_ids(check):
    draw = random.Random(1)
    alphabets = ["a", "ab", "etaoin", "0", "0123456789", "-", "-=", "*.", "ÃÂ", "語の", " ", "\n", " \n"]
    check("x".join("".join(draw.choices(a, k=draw.randint(1, 3000))) + "!1" for a in alphabets * 40))


def test_input_that_arrives_a_few_bytes_at_a_time_gives_the_same_ids(encoding):
    text = "".join(random.Random(2).choices([*" \n'sé語😀1.", "ll", "  "], k=200_000))
    command = f"dd bs=3 status=none | {os.environ['LMPIPE_BUILD']}/bin/tokenize -q --ids"
    ours = list(map(int, subprocess.check_output(command, shell=True, input=text.encode()).split()))
    same = ours == encoding.encode_ordinary(text)
    assert same


def test_a_megabyte_of_spaces_gives_hugging_faces_ids(tool, gpt2):
    """tiktoken panics on it."""
    text = " " * 1_000_000 + "a"
    expected = ByteLevelBPETokenizer(str(gpt2 / "vocab.json"), str(gpt2 / "merges.txt")).encode(text).ids
    same = list(map(int, tool("tokenize", "--ids", stdin=text.encode()).split())) == expected
    assert same


def test_a_newly_trained_table_gives_hugging_faces_ids(tool, tmp_path):
    """It has over 65,536 ids."""
    text = prose()[::-1][:12_000_000]
    theirs = ByteLevelBPETokenizer()
    theirs.train_from_iterator([text], vocab_size=70_000, min_frequency=1, show_progress=False)
    theirs.save_model(str(tmp_path))
    sample = text[::2][:500_000] + text[:500_000]
    stream = tool("tokenize", "--merges", tmp_path / "merges.txt", stdin=sample.encode())
    ours = list(map(int, tool("tokenize", "--decode", "--ids", stdin=stream).split()))
    same = ours == theirs.encode(sample).ids
    assert same and max(ours) > 65_536
