"""Neighbours by brute force, in plain Python.

Usage: nearest.py text COUNT | bm25 PARAGRAPHS SHOTS | vectors FILE COUNT SHOTS | ids FILE ROWS_AS_JSON
"""

import json
import math
import random
import re
import struct
import sys
from collections import Counter
from pathlib import Path


def text(count):
    draw = random.Random(2)
    words = ["Straße", "STRASSE", "é", "É", *(f"w{i}" for i in range(600))]
    for _ in range(int(count)):
        chosen = draw.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=draw.randint(3, 30))
        print(draw.choice([" ", ", ", "—"]).join(chosen))


def nearest(scores, query, shots):
    others = [(-score, other) for other, score in enumerate(scores) if other != query]
    print(json.dumps([other for _, other in sorted(others)[: int(shots)]], separators=(",", ":")))


def bm25(path, shots):
    bags = [
        Counter(re.findall(r"\w+", json.loads(line)["text"].casefold())) for line in Path(path).read_text().splitlines()
    ]
    having, mean = Counter(word for bag in bags for word in bag), sum(bag.total() for bag in bags) / len(bags)
    idf = {word: math.log(1 + (len(bags) - count + 0.5) / (count + 0.5)) for word, count in having.items()}
    weights = [
        {word: idf[word] * n / (n + 1.5 * (0.25 + 0.75 * bag.total() / mean)) for word, n in bag.items()}
        for bag in bags
    ]
    for query, bag in list(enumerate(bags))[::10]:
        nearest([round(sum(n * other.get(word, 0) for word, n in bag.items()), 9) for other in weights], query, shots)


def save(path, kind, code, rows):
    header = str({"descr": kind, "fortran_order": False, "shape": (len(rows), len(rows[0]))}).encode() + b"\n"
    data = b"".join(struct.pack(f"<{len(row)}{code}", *row) for row in rows)
    Path(path).write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + data)


def vectors(path, count, shots):
    draw = random.Random(3)
    rows = [[draw.randint(-999, 999) / 64 for _ in range(7)] for _ in range(int(count))]
    save(path, "<f2", "e", rows)
    for query, row in list(enumerate(rows))[::100]:
        nearest(
            [sum(a * b for a, b in zip(row, other, strict=True)) / math.hypot(*other) for other in rows], query, shots
        )


def ids(path, rows):
    save(path, "<i8", "q", json.loads(rows))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
