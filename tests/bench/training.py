"""Training speed beside eager PyTorch. The two take turns on the same threads; run it on an idle machine.

Usage: training.py BIN_FOLDER [ROUNDS]
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# Huge pages, and a heap that keeps what it has, make PyTorch much faster on a CPU.
TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=64000000000"
TORCH_ENVIRONMENT = {**os.environ, "GLIBC_TUNABLES": TUNABLES}
THREADS = len(os.sched_getaffinity(0))
WARM_STEPS = 2  # not timed: they touch memory for the first time


class Work(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    rows: int
    length: int
    steps: int

    def options(self) -> list[str]:
        same = [f"--{name}={getattr(self, name)}" for name in ("layers", "heads", "width", "context", "steps")]
        return [
            *same,
            f"--seq-len={self.length}",
            f"--batch-tokens={self.rows * self.length}",
            "--lr=1e-4",
            "--val-every=0",
        ]


WORKS = {
    "GPT-2 124M, 4 x 256": Work(12, 12, 768, 1024, 4, 256, WARM_STEPS + 3),
    "4 layers, width 128, 16 x 128": Work(4, 4, 128, 128, 16, 128, WARM_STEPS + 10),
}


def output_of(*command: object, **options: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, **options).stdout


def make_shards(tools: Path, folder: Path, *tokenize_options: str) -> None:
    words = random.Random(0)
    text = " ".join("".join(words.choices("etaoinshrdlu", k=words.randint(1, 8))) for _ in range(100_000))
    stream = output_of(tools / "tokenize", "-q", *tokenize_options, input=text.encode())
    output_of(tools / "shard", "-q", "-o", folder, input=stream)


def our_rates(tools: Path, shards: Path, work: Work, device: str = "cpu") -> list[float]:
    options = [*work.options(), f"--threads={THREADS}", f"--device={device}", "--gpus=1", f"--shards={shards}"]
    with tempfile.TemporaryDirectory() as run:
        lines = output_of(tools / "train", "-q", "--json", "--ckpt", run, *options)
    return [json.loads(line)["tokens_per_s"] for line in lines.splitlines()]


def torch_rates(work: Work, mode: str = "eager") -> list[float]:
    script = Path(__file__).resolve().with_name("torch_trainer.py")
    lines = output_of(sys.executable, script, mode, *work, THREADS, env=TORCH_ENVIRONMENT)
    return [float(line) for line in lines.splitlines()]


def main() -> None:
    tools, rounds = Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 5
    print(f"Training tokens/s on {THREADS} threads: the median of {rounds} interleaved rounds")
    print(f"{'':32}{'lmpipe':>8}{'PyTorch':>9}{'ratio':>7}  range of the ratio")
    with tempfile.TemporaryDirectory() as shards:
        make_shards(tools, Path(shards))
        for name, work in WORKS.items():
            ours, theirs = [], []
            for _ in range(rounds):
                ours.append(statistics.median(our_rates(tools, Path(shards), work)[WARM_STEPS:]))
                theirs.append(statistics.median(torch_rates(work)[WARM_STEPS:]))
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            print(
                f"{name:32}{statistics.median(ours):8,.0f}{statistics.median(theirs):9,.0f}"
                f"{statistics.median(ratios):7.2f}  {min(ratios):.2f} to {max(ratios):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
