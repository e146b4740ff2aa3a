"""Two ranks on two hosts: their speed on a slow link beside a fast one, and how long a save pauses them.

The slow link takes half of a step's computing time to carry that step's bytes. It needs root and an idle machine.

Usage: slow_link.py BIN_FOLDER [ROUNDS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from training import WARM_STEPS, Work, make_shards, output_of

HOSTS = [Path(__file__).resolve().parents[1] / "network" / "hosts.sh", f"lmpipe-{os.getpid()}"]
STAGES = range(4)
STEPS_BETWEEN_SAVES = 5

# Each rank has one micro-batch. GPT-2's table, a third of its parameters, travels when there is nothing to compute.
BLOCKS = Work(12, 6, 384, 256, 4, 256, WARM_STEPS + 5)
GPT2 = Work(12, 12, 768, 1024, 2, 256, WARM_STEPS + 3)


class Training(NamedTuple):
    tools: Path
    shards: Path
    work: Work
    stage: int

    def command(self, *more: object) -> list[object]:
        common = ["-q", "--json", "--device=cpu", "--threads=1", f"--shards={self.shards}", f"--zero={self.stage}"]
        return [self.tools / "train", *common, *self.work.options(), *more]

    def bytes_sent(self) -> int:
        return int(json.loads(output_of(*self.command("--dry-run", "--gpus=2")))["bytes_sent"])

    def seconds(self, *more: object) -> list[float]:
        """From each step's line to the next one's, so that all between two steps counts. The first is step 1's."""
        with tempfile.TemporaryDirectory() as run:
            words = [str(word) for word in (*HOSTS, "mpirun", *self.command("--ckpt=out", *more))]
            with subprocess.Popen(words, stdout=subprocess.PIPE, cwd=run) as job:
                times = [time.monotonic() for _ in job.stdout]
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, words)
        return [later - earlier for earlier, later in pairwise(times)]

    def step_seconds(self, bits_a_second: object) -> float:
        output_of(*HOSTS, "rate", bits_a_second)
        return statistics.median(self.seconds()[WARM_STEPS - 1 :])


def show_speed(name: str, training: Training, rounds: int) -> None:
    fast_steps, rates, ratios = [], [], []
    for _ in range(rounds):
        fast_steps.append(training.step_seconds("full"))
        rates.append(round(8 * training.bytes_sent() / (fast_steps[-1] / 2)))
        ratios.append(fast_steps[-1] / training.step_seconds(rates[-1]))
    print(
        f"{name:24}{training.stage:6}{statistics.median(fast_steps):8.2f}{statistics.median(rates) / 1e6:8.0f}"
        f"{statistics.median(ratios):7.2f}  {min(ratios):.2f} to {max(ratios):.2f}",
        flush=True,
    )


def show_pause(training: Training) -> None:
    """A save goes on during the steps after it, so all that those lose counts as its pause."""
    output_of(*HOSTS, "rate", "full")
    saves = 3
    steps = f"--steps={(saves + 1) * STEPS_BETWEEN_SAVES}"
    timed = slice(STEPS_BETWEEN_SAVES - 1, None)
    without = training.seconds(steps)[timed]
    saving = training.seconds(steps, f"--ckpt-every={STEPS_BETWEEN_SAVES}")[timed]
    lost = (sum(saving) - sum(without)) / saves
    print(f"Stage {training.stage}: a save costs {lost / statistics.median(without):.2f} of a step", flush=True)


def main() -> None:
    tools, rounds = Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 3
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
                show_pause(Training(tools, Path(byte_shards), BLOCKS, stage))
    finally:
        output_of(*HOSTS, "remove")


if __name__ == "__main__":
    main()
