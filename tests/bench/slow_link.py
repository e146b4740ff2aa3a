"""Two ranks on two hosts: their speed on a slow link beside a fast one, and how long a save pauses them.

The slow link takes half of a step's time on the fast one to carry that step's bytes. A machine's speed drifts, so the
link changes between the steps of one run. It needs root and an idle machine.

Usage: slow_link.py BIN_FOLDER [ROUNDS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from training import WARM_STEPS, Work, make_shards, output_of

HOSTS = [Path(__file__).resolve().parents[1] / "network" / "hosts.sh", f"lmpipe-{os.getpid()}"]
STAGES = range(4)
STEPS_ON_A_LINK = 3
STEPS_OF_A_SAVE = 4  # Its three phases begin in the steps after it.

# Each rank has one micro-batch. GPT-2's table, a third of its parameters, travels when there is nothing to compute.
BLOCKS = Work(12, 6, 384, 256, 4, 256, 0)
GPT2 = Work(12, 12, 768, 1024, 2, 256, 0)


class Training(NamedTuple):
    tools: Path
    shards: Path
    work: Work
    stage: int

    def command(self, steps: int, *more: object) -> list[object]:
        common = ["-q", "--json", "--device=cpu", "--threads=1", f"--shards={self.shards}", f"--zero={self.stage}"]
        return [self.tools / "train", *common, *self.work._replace(steps=steps).options(), *more]

    def bytes_sent(self) -> int:
        return int(json.loads(output_of(*self.command(1, "--dry-run", "--gpus=2")))["bytes_sent"])

    def seconds(self, steps: int, *more: object) -> Iterator[float]:
        """Each step's, as it ends, from the line of the step before. So all that lies between two steps counts."""
        with tempfile.TemporaryDirectory() as run:
            words = [str(word) for word in (*HOSTS, "mpirun", *self.command(steps, "--ckpt=out", *more))]
            with subprocess.Popen(words, stdout=subprocess.PIPE, cwd=run) as job:
                before = time.monotonic()
                for _ in job.stdout:
                    now = time.monotonic()
                    yield now - before
                    before = now
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, words)


def step_seconds_on(rate: object, steps: Iterator[float]) -> float:
    """The step that is under way as the link changes does not count."""
    output_of(*HOSTS, "rate", rate)
    return statistics.mean(islice(steps, 1, STEPS_ON_A_LINK))


def show_speed(name: str, training: Training, rounds: int) -> None:
    bits = 8 * training.bytes_sent()
    output_of(*HOSTS, "rate", "full")
    steps = training.seconds(WARM_STEPS + 2 * STEPS_ON_A_LINK * rounds)
    list(islice(steps, WARM_STEPS))
    fast_steps, rates, ratios = [], [], []
    for _ in range(rounds):
        fast_steps.append(step_seconds_on("full", steps))
        rates.append(round(bits / (fast_steps[-1] / 2)))
        ratios.append(fast_steps[-1] / step_seconds_on(rates[-1], steps))
    list(steps)
    print(
        f"{name:24}{training.stage:6}{statistics.median(fast_steps):8.2f}{statistics.median(rates) / 1e6:8.0f}"
        f"{statistics.median(ratios):7.2f}  {min(ratios):.2f} to {max(ratios):.2f}",
        flush=True,
    )


def show_pause(training: Training, rounds: int) -> None:
    """What the steps after a save lose beside those before it: the slowest of them, and all of them together."""
    output_of(*HOSTS, "rate", "full")
    every = 2 * STEPS_OF_A_SAVE
    seconds = list(training.seconds(rounds * every + STEPS_OF_A_SAVE, f"--ckpt-every={every}"))
    longest, total = [], []
    for first in range(every, len(seconds), every):
        step = statistics.mean(seconds[first - STEPS_OF_A_SAVE : first])
        delays = [after / step - 1 for after in seconds[first : first + STEPS_OF_A_SAVE]]
        longest.append(max(delays))
        total.append(sum(delays))
    for name, steps in ("delays one step by", longest), ("costs in all", total):
        print(
            f"At stage {training.stage} a save {name} {statistics.median(steps):.2f} steps"
            f" ({min(steps):.2f} to {max(steps):.2f})",
            flush=True,
        )


def main() -> None:
    tools, rounds = Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 7
    output_of(*HOSTS, "make")
    try:
        output_of(*HOSTS, "wire", "up")
        with tempfile.TemporaryDirectory() as byte_shards, tempfile.TemporaryDirectory() as gpt2_shards:
            make_shards(tools, Path(byte_shards), f"--merges={os.devnull}")
            make_shards(tools, Path(gpt2_shards))
            print(f"The share of their speed that two ranks keep: the median of {rounds} interleaved rounds")
            print(f"{'':24}{'stage':>6}{'step, s':>8}{'Mbit/s':>8}{'kept':>7}  range")
            for stage in STAGES:
                show_speed("12 layers of 384, bytes", Training(tools, Path(byte_shards), BLOCKS, stage), rounds)
            show_speed("GPT-2 124M", Training(tools, Path(gpt2_shards), GPT2, STAGES[-1]), rounds)
            for stage in STAGES[0], STAGES[-1]:
                show_pause(Training(tools, Path(byte_shards), BLOCKS, stage), rounds)
    finally:
        output_of(*HOSTS, "remove")


if __name__ == "__main__":
    main()
