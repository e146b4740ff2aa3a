"""What each option of the later records is worth: alone, and among the others. It takes about half an hour.

Usage: ablations.py BIN_FOLDER GPT2_FOLDER
The data is that of tokens.py. Every run has speedrun-tiny's rates, so the options are all that differs.
"""

import functools
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tokens import SEEDS, SHORT_TOKENS, make_shards, train

DECAY = "--weight-decay=0.1 --decay-matrices-only --cautious-decay --weight-decay-schedule=cosine"
NONE = "--heads=4 --value-gate=no --residual-scale=no --smear=no --backout=no --polar-express=no --normuon=no"

# The options that turn each one on, and those that turn it off if it is one of the whole's eight.
CHANGES = {
    "value embeddings": ("--value-embeddings", "--value-gate=no"),
    "their gate": ("--value-gate", "--value-gate=no --value-embeddings"),
    "residual scale": ("--residual-scale", "--residual-scale=no"),
    "smear": ("--smear", "--smear=no"),
    "backout": ("--backout", "--backout=no"),
    "heads of 64": ("--heads=2", "--heads=4"),
    "Polar Express": ("--polar-express", "--polar-express=no"),
    "NorMuon": ("--normuon", "--normuon=no"),
    "a head of 128": ("--heads=1", None),
    "short windows": ("--window=32,32,32,0", None),
    "cautious decay": (DECAY, None),
    "aligned rows": ("--align-documents", None),
}


def gain(without: list[float], with_it: list[float]) -> str:
    """A seed's two runs have the same rows, so the spread is that of their differences."""
    gains = [before - after for before, after in zip(without, with_it, strict=True)]
    return f"{statistics.mean(gains):+.3f} ({statistics.stdev(gains):.3f})"


def print_table(losses: Callable[[str], list[float]]) -> None:
    """`losses` gives each seed's loss under some options."""
    whole = losses("")
    none = losses(NONE)
    rows = [("the first eight", "", gain(none, whole))]
    for name, (on, off) in CHANGES.items():
        alone = gain(losses(f"{NONE} --value-embeddings") if name == "their gate" else none, losses(f"{NONE} {on}"))
        rows.append((name, alone, gain(losses(off), whole) if off else gain(whole, losses(on))))
    print(f"The loss is {statistics.mean(none):.3f} with none, and {statistics.mean(whole):.3f} with the first eight.")
    for row in [("Fall in loss (deviation)", "alone", "in the whole"), *rows]:
        print("{:26}{:>16}{:>16}".format(*row))


def main() -> None:
    tools = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        shards = make_shards(tools, Path(sys.argv[2]), Path(scratch))

        @functools.cache
        def losses(options: str) -> list[float]:
            preset = f"--preset=speedrun-tiny --residual-scale --backout --window=0 --precision=bf16 {options}"
            return [train(tools, shards, SHORT_TOKENS, f"{preset} --seed={seed}").loss for seed in SEEDS]

        print_table(losses)


if __name__ == "__main__":
    main()
