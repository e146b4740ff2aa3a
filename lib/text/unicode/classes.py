"""Writes classes.inc: the letters, numbers and white space of GPT-2's splitting rule.

    pip install unicodedata2==16.0.0 && python3 classes.py > classes.inc

tiktoken and Hugging Face tokenizers classify by Unicode 16.0. A table of our own keeps the ids equal to theirs
whichever Unicode version the machine's libraries know.
"""

import itertools

import unicodedata2

CLASSES = {"L": "LETTER", "N": "NUMBER", "Z": "SPACE"}


def class_of(code: int) -> str:
    if 0x09 <= code <= 0x0D or code == 0x85:
        return "SPACE"
    return CLASSES.get(unicodedata2.category(chr(code))[0], "OTHER")


def main() -> None:
    print(f"/* Written by classes.py from Unicode {unicodedata2.unidata_version}. Each run lasts until the next. */")
    runs = [f"{{0x{next(codes):X}, {name}}}," for name, codes in itertools.groupby(range(0x110000), class_of)]
    for at in range(0, len(runs), 6):
        print(" ".join(runs[at : at + 6]))


if __name__ == "__main__":
    main()
