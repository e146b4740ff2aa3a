"""Two one-thread MPI ranks beside one, and each rank's memory beside the plan. Run it on an idle machine.

Usage: ranks.py BIN_FOLDER [ROUNDS]
"""

import json
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from training import WARM_STEPS, Work, make_shards, output_of

MPIRUN = shlex.split("mpirun --allow-run-as-root --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo")
WORKS = {
    "GPT-2 124M, 4 x 256": Work(12, 12, 768, 1024, 4, 256, WARM_STEPS + 1),
    "4 layers, width 128, 16 x 128": Work(4, 4, 128, 128, 16, 128, WARM_STEPS + 4),
}
WEIGHED = Work(12, 12, 768, 1024, 8, 32, 2)
WEIGHED_RANKS = 4

# Runs a rank, and prints its number and its peak resident size in one write, so that the ranks' lines do not mix.
WEIGH = """import os, resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
os.write(1, f"{os.environ['OMPI_COMM_WORLD_RANK']} {peak}\\n".encode())"""


def training(tools: Path, shards: str, work: Work, stage: int) -> list[object]:
    return [
        tools / "train",
        "-q",
        "--device=cpu",
        "--threads=1",
        f"--shards={shards}",
        f"--zero={stage}",
        *work.options(),
    ]


def rate(tools: Path, shards: str, work: Work, ranks: int, stage: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        lines = output_of(*MPIRUN, "-n", ranks, *training(tools, shards, work, stage), "--json", "--ckpt", run)
    return statistics.median(json.loads(line)["tokens_per_s"] for line in lines.splitlines()[WARM_STEPS:])


def show_speed(tools: Path, shards: str, rounds: int) -> None:
    print(f"Tokens/s of one-thread ranks at ZeRO stage 1: the median of {rounds} interleaved rounds")
    print(f"{'':32}{'one':>8}{'two':>8}{'ratio':>7}  range of the ratio")
    for name, work in WORKS.items():
        pairs = [[rate(tools, shards, work, ranks, ranks - 1) for ranks in (1, 2)] for _ in range(rounds)]
        one, two = (statistics.median(rates) for rates in zip(*pairs, strict=True))
        ratios = [pair[1] / pair[0] for pair in pairs]
        print(
            f"{name:32}{one:8,.0f}{two:8,.0f}{statistics.median(ratios):7.2f}  {min(ratios):.2f} to {max(ratios):.2f}",
            flush=True,
        )


def show_memory(tools: Path, shards: str) -> None:
    print(f"MiB for GPT-2 124M on {WEIGHED_RANKS} ranks, which end by saving")
    print(f"{'stage':>6}{'plan':>8}" + "".join(f"{f'rank {rank}':>8}" for rank in range(WEIGHED_RANKS)))
    for stage in range(4):
        command = training(tools, shards, WEIGHED, stage)
        plan = json.loads(output_of(*command, "--dry-run", "--json", f"--gpus={WEIGHED_RANKS}"))["memory_bytes"]
        with tempfile.TemporaryDirectory() as run:
            launcher = [*MPIRUN, "--oversubscribe", "-n", WEIGHED_RANKS]
            lines = output_of(*launcher, sys.executable, "-c", WEIGH, *command, "--ckpt", run)
        peaks = [int(line.split()[1]) for line in sorted(lines.splitlines())]
        print(f"{stage:6}" + "".join(f"{size / 2**20:8,.0f}" for size in (plan, *peaks)), flush=True)


def main() -> None:
    tools, rounds = Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 3
    with tempfile.TemporaryDirectory() as shards:
        make_shards(tools, Path(shards))
        show_speed(tools, shards, rounds)
        show_memory(tools, shards)


if __name__ == "__main__":
    main()
