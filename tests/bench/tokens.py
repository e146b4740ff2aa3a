"""The tokens and the time that speedrun-tiny needs for the validation loss of other recipes, over three seeds.

Usage: tokens.py BIN_FOLDER GPT2_FOLDER
All have tiny's depth, width and context, make one pass over English, and have a schedule that ends with the run.
"""

import json
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from prose import prose, wit
from training import THREADS, output_of

SEEDS = 1, 2, 3  # The recipes were tuned with seed 0.
LONG_TOKENS = 2_048_000
SHORT_TOKENS = LONG_TOKENS // 5
TUNED_ADAMW = (
    "--preset=tiny --batch-tokens=1024 --lr=2e-3 --lr-scale-embedding=3 --beta1=0.8 --beta2=0.99 "
    "--warmup=200 --schedule=linear --decay-last=0.5 --min-lr=1e-4"
)


class Recipe(NamedTuple):
    tokens: int
    options: str


class Result(NamedTuple):
    loss: float
    seconds: float  # of the steps alone


def shard(tools: Path, text: str, folder: Path, *options: object) -> Path:
    """Each paragraph that is not a repeat is a document."""
    blocks = dict.fromkeys(" ".join(block.split()) for block in re.split(r"\n\s*\n", text))
    stream = output_of(tools / "tokenize", "-q", "--format=text", "--lines", *options, input="\n".join(blocks).encode())
    held_out = [] if options else ["--val-tokens=32768"]
    output_of(tools / "shard", "-q", "--shuffle", *held_out, "-o", folder, input=stream)
    return folder


def make_shards(tools: Path, gpt2: Path, folder: Path) -> Path:
    """Dictionaries and manuals in the first 2,048 ids of GPT-2's tokenizer. The recipes were tuned on these."""
    merges = folder / "merges.txt"
    merges.write_text("\n".join((gpt2 / "merges.txt").read_text().splitlines()[: 2048 - 256]))
    return shard(tools, prose(), folder / "shards", "--merges", merges)


def train(tools: Path, shards: Path, tokens: int, options: str) -> Result:
    fixed = f"-q --json --device=cpu --threads={THREADS} --tokens={tokens} --val-tokens=65536 --val-every=100000"
    with tempfile.TemporaryDirectory() as run:
        output = output_of(tools / "train", *fixed.split(), "--shards", shards, "--ckpt", run, *options.split())
    lines = [json.loads(line) for line in output.splitlines()]
    steps = [line for line in lines if "loss" in line]
    assert steps[-1]["epoch"] <= 1
    result = Result(loss=lines[-1]["val_loss"], seconds=sum(tokens / len(steps) / s["tokens_per_s"] for s in steps))
    print(f"{tokens:10,} tokens {result.seconds:6.1f} s   loss {result.loss:.3f}   {options}", flush=True)
    return result


def compare(tools: Path, shards: Path, name: str, theirs: Recipe, our_tokens: int) -> None:
    """The two take turns."""
    recipes = theirs, Recipe(our_tokens, "--preset=speedrun-tiny")
    runs = [
        [train(tools, shards, tokens, f"{options} --precision=bf16 --seed={seed}") for tokens, options in recipes]
        for seed in SEEDS
    ]
    bar, ours = (Result(*map(statistics.mean, zip(*seeds, strict=True))) for seeds in zip(*runs, strict=True))
    shares = f"{our_tokens / theirs.tokens:.2f} of the tokens and {ours.seconds / bar.seconds:.2f} of the time"
    verdict = "at or under" if ours.loss <= bar.loss else "above"
    print(f"speedrun-tiny, with {shares}: {ours.loss:.3f}, {verdict} {name}'s {bar.loss:.3f}\n")


def main() -> None:
    tools = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        tuned_on = make_shards(tools, Path(sys.argv[2]), Path(scratch))
        compare(tools, tuned_on, "AdamW", Recipe(LONG_TOKENS, TUNED_ADAMW), SHORT_TOKENS)
        unseen = shard(tools, wit(), Path(scratch) / "wit")
        fast = Recipe(300 * 2048, "--preset=fast-tiny --batch-tokens=2048")
        compare(tools, unseen, "fast-tiny", fast, round(0.65 * fast.tokens))


if __name__ == "__main__":
    main()
