"""Tokens and time that fast-tiny needs for the validation loss of GPT-2 with AdamW, in one pass over English.

Usage: tokens.py BIN_FOLDER GPT2_FOLDER
Both have tiny's shape, the first 2,048 ids of GPT-2's tokenizer, and a schedule that ends with the run.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from prose import prose
from training import THREADS, output_of

BATCH_TOKENS, STEPS = 2048, 1000
RATES = 2e-3, 4e-3, 8e-3
SHARES = 0.33, 0.4


def make_shards(tools: Path, gpt2: Path, folder: Path) -> Path:
    merges = folder / "merges.txt"
    merges.write_text("\n".join((gpt2 / "merges.txt").read_text().splitlines()[: 2048 - 256]))
    blocks = dict.fromkeys(" ".join(block.split()) for block in re.split(r"\n\s*\n", prose()))
    stream = output_of(
        tools / "tokenize", "-q", "--format=text", "--lines", "--merges", merges, input="\n".join(blocks).encode()
    )
    output_of(tools / "shard", "-q", "--shuffle", "-o", folder / "shards", input=stream)
    return folder / "shards"


def train(tools: Path, shards: Path, name: str, steps: int, *options: str) -> tuple[float, float]:
    """Prints the curve. Returns its end, and the seconds that the steps took."""
    fixed = [
        "-q",
        "--json",
        "--device=cpu",
        f"--threads={THREADS}",
        f"--batch-tokens={BATCH_TOKENS}",
        "--val-tokens=65536",
    ]
    with tempfile.TemporaryDirectory() as run:
        output = output_of(
            tools / "train",
            *fixed,
            "--shards",
            shards,
            "--ckpt",
            run,
            f"--steps={steps}",
            f"--val-every={steps // 5}",
            *options,
        )
    lines = [json.loads(line) for line in output.splitlines()]
    assert max(line.get("epoch", 0) for line in lines) < 1
    curve, seconds = (
        [line["val_loss"] for line in lines if "val_loss" in line],
        sum(BATCH_TOKENS / line["tokens_per_s"] for line in lines if "loss" in line),
    )
    print(f"{name:20}{steps * BATCH_TOKENS:10,}{seconds:9.1f} ", *(f"{loss:.3f}" for loss in curve), flush=True)
    return curve[-1], seconds


def main() -> None:
    tools = Path(sys.argv[1]).resolve()
    print(f"{'':20}{'tokens':>10}{'seconds':>9}  validation loss at each fifth")
    with tempfile.TemporaryDirectory() as scratch:
        shards, plain, fast = make_shards(tools, Path(sys.argv[2]), Path(scratch)), [], []
        for turn, rate in enumerate(RATES):
            plain.append(train(tools, shards, f"tiny, --lr {rate}", STEPS, "--preset=tiny", f"--lr={rate}"))
            if turn < len(SHARES):
                fast.append(train(tools, shards, "fast-tiny", round(SHARES[turn] * STEPS), "--preset=fast-tiny"))
    bar, seconds = min(plain)
    for share, (loss, own) in zip(SHARES, fast, strict=True):
        verdict = "at or under" if loss <= bar else "above"
        print(f"{share} of the tokens and {own / seconds:.2f} of the time: {loss:.3f}, {verdict} {bar:.3f}")


if __name__ == "__main__":
    main()
