"""The text that the checks train on, and its shards."""

import json
import math
import os
import shlex
from pathlib import Path

from job import Job
from machine import Machine

# The timed runs take half a million tokens in a step, and a peer may want a whole micro-batch to validate on.
TIMED_TOKENS = 5_000_000
TIMED_VALIDATION_TOKENS = 200_000


def text_file(machine: Machine) -> Path:
    return machine.scratch / "text.txt"


def small_shards(machine: Machine) -> Path:
    return machine.scratch / "small-shards"


def timed_shards(machine: Machine) -> Path:
    return machine.scratch / "timed-shards"


def tokenize_command(machine: Machine) -> list[str]:
    """The simulator gets a vocabulary of bytes, since GPT-2's would take it minutes."""
    merges = [f"--merges={os.devnull}"] if machine.simulated else []
    return [str(machine.tool("tokenize")), "-q", "--format=text", *merges]


def run_pipeline(job: Job, *stages: list[object]) -> None:
    line = " | ".join(shlex.join(map(str, stage)) for stage in stages)
    job.run(["sh", "-c", line], job.environment())


def prepare(job: Job) -> None:
    """Makes the shards that all checks share. The timed ones repeat the text until there is enough of it."""
    machine = job.machine
    text = text_file(machine)
    text.write_bytes(b"\n".join(path.read_bytes() for path in machine.text))
    tokenize = tokenize_command(machine)
    shard = [machine.tool("shard"), "-q", "-o"]
    run_pipeline(job, [*tokenize, text], [*shard, small_shards(machine), "--val-tokens=2000"])

    tokens = json.loads(job.run([*tokenize, "--count", text], job.environment()).stdout[0])
    copies = [text] * math.ceil(TIMED_TOKENS / tokens)
    held_out = f"--val-tokens={TIMED_VALIDATION_TOKENS}"
    run_pipeline(job, ["cat", *copies], tokenize, [*shard, timed_shards(machine), held_out])
