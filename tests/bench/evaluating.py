"""Scoring speed with GPT-2 124M beside a batched transformers loop, in turns on the same threads.

Usage: evaluating.py BIN_FOLDER FETCHED_FOLDER DATA_FOLDER [ROUNDS]
Our time is the whole process. The peer's is its loop alone, over rows that are tokenized and sorted by length.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from training import THREADS, TUNABLES, output_of

BATCH_ROWS = 8
Row = tuple[list[int], int]  # ids, and how many of the last are scored


def peer_seconds(model, rows: list[Row]) -> float:
    import torch

    rows, started = sorted(rows, key=lambda row: len(row[0])), time.perf_counter()
    for first in range(0, len(rows), BATCH_ROWS):
        batch = rows[first : first + BATCH_ROWS]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[:-1]) for ids, _ in batch], batch_first=True)
        with torch.inference_mode():
            for logits, (row, scored) in zip(model(ids, use_cache=False).logits, batch, strict=True):
                torch.nn.functional.cross_entropy(
                    logits[len(row) - 1 - scored : len(row) - 1], torch.tensor(row[-scored:])
                )
    return time.perf_counter() - started


def hellaswag_rows(encode, items: list[dict], data: Path) -> list[Row]:
    documents = [json.loads(line) for line in data.read_text().splitlines()[: len(items)]]
    pairs = [(encode(doc["ctx"]), encode(" " + ending)) for doc in documents for ending in doc["endings"]]
    return [(context + ending, len(ending)) for context, ending in pairs]


def sst2_rows(encode, items: list[dict], data: Path) -> list[Row]:
    answers = [encode(" Negative\n"), encode(" Positive\n")]
    scored, pool = (file.read_text().splitlines() for file in (data, data.with_suffix(".train")))

    def asked(line: str) -> list[int]:
        return encode(f"Sentence: {line[2:]} Label:")

    shown = [
        token
        for number in items[0]["demonstrations"]
        for token in asked(pool[number - 1]) + answers[int(pool[number - 1][0])]
    ]
    return [(shown + asked(scored[item["line"] - 1]) + answer, len(answer)) for item in items for answer in answers]


def main() -> None:
    if os.environ.get("GLIBC_TUNABLES") != TUNABLES:
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | {"GLIBC_TUNABLES": TUNABLES}).returncode)
    del os.environ["GLIBC_TUNABLES"]
    import torch
    from transformers import AutoTokenizer, GPT2LMHeadModel

    tools, fetched, shared = (Path(word) for word in sys.argv[1:4])
    rounds, gpt2 = int(sys.argv[4]) if len(sys.argv) > 4 else 3, fetched / "gpt2"
    torch.set_num_threads(THREADS)
    model, encode = GPT2LMHeadModel.from_pretrained(gpt2).eval(), AutoTokenizer.from_pretrained(gpt2).encode
    works = [
        ("hellaswag", 50, shared / "eval/hellaswag_original_1000.jsonl", hellaswag_rows),
        ("sst2", 50, shared / "icl/sst2/stsa.binary.dev", sst2_rows),
    ]
    print(f"Items/s on {THREADS} threads: the median of {rounds} interleaved rounds")
    print(f"{'':12}{'lmpipe':>8}{'transformers':>14}{'ratio':>7}  range of the ratio")
    for task, count, local, rows_of in works:
        if not local.exists():
            output_of(Path(__file__).parents[2] / "pipelines/fetch.sh", task)
        command = [
            tools / "evaluate",
            "-q",
            "--json",
            "--per-item",
            "--device=cpu",
            f"--threads={THREADS}",
            f"--task={task}",
        ]
        command += [f"--limit={count}", "--seeds=1", gpt2, *(["--data", local] if local.exists() else [])]
        ours, theirs = [], []
        for _ in range(rounds):
            started = time.perf_counter()
            *items, summary = map(json.loads, output_of(*command).splitlines())
            ours.append(time.perf_counter() - started)
            theirs.append(peer_seconds(model, rows_of(encode, items, Path(summary["data"]))))
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{task:12}{count / statistics.median(ours):8.2f}{count / statistics.median(theirs):14.2f}"
            f"{statistics.median(ratios):7.2f}  {min(ratios):.2f} to {max(ratios):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
