"""Finds the fast paths that fail on this card, so that the other checks can go on without them.

The module's self-test survives a wrong result, but not a fault or a hang. So where the module does not open cleanly,
each path is tried by itself, in a process of its own.
"""

import math
from functools import partial

from job import Check, Failure, Job, Stage
from machine import Machine
from process import Result
from training_checks import LOSS_LIMITS, expect_same_weights, losses

# Each word of LMPIPE_CUDA_OFF, with the operations' tests that reach its path.
PATHS = {
    "flash": ["attention_*", "cached_attention_*"],
    "decode": ["cached_attention_*", "sequences_*"],
    "epilogues": ["linear_*", "gelu_*"],
    "gelu": ["linear_*", "gelu_*"],
    "bgrad": ["linear_*"],
    "norm": ["norm_*"],
    "qkv": ["prepare_qkv_*"],
    "logits": ["head_*"],
    "cudnn": ["attention_matches_*"],
    "gqa": ["attention_matches_where_heads_share_*"],
    "hopper-mlp": ["linear_matches_*"],
    "hopper-head": ["head_*"],
    "hopper-attention": ["attention_matches_in_whole_*"],
}
PART_OF = {"gelu": "epilogues", "bgrad": "epilogues", "gqa": "cudnn"}
SECONDS_TO_OPEN = 30


def all_but(path: str | None) -> list[str]:
    return [other for other in PATHS if other not in (path, PART_OF.get(path))]


def opening(job: Job, precision: str, off: list[str]) -> tuple[list[object], dict[str, str]]:
    command = [job.machine.tool("train"), "-q", "--dry-run", "--device=cuda", "--gpus=1", f"--precision={precision}"]
    return command, job.environment(precision, off) | job.machine.simulating("self-test")


def try_to_open(job: Job, precision: str, off: list[str]) -> Result:
    return job.attempt(*opening(job, precision, off), seconds=math.inf if job.machine.simulated else SECONDS_TO_OPEN)


def is_clean(result: Result) -> bool:
    return result.succeeded() and not result.stderr


def complaint(result: Result) -> str:
    return result.stderr[0] if result.stderr else f"train {result.ending()}"


def check_paths(precision: str, job: Job) -> None:
    together = try_to_open(job, precision, off=[])
    if is_clean(together):
        return
    without_any = try_to_open(job, precision, off=all_but(None))
    if not is_clean(without_any):
        raise Failure(f"even without fast paths: {complaint(without_any)}", without_any.transcript())

    broken = []
    for path in PATHS:
        if PART_OF.get(path) in broken:
            continue
        alone = try_to_open(job, precision, off=all_but(path))
        if is_clean(alone):
            continue
        broken.append(path)
        job.machine.broken_paths[precision].append(path)
        details = job.diagnosed(alone, *opening(job, precision, all_but(path)))
        job.fail(f"{path}, which the other checks in {precision} go without: {complaint(alone)}", details)
    if not broken:
        job.fail(f"no path fails by itself, but together: {complaint(together)}", together.transcript())

    # With the self-test off, a wrong path stays on, and the reference shows how it is wrong at more shapes.
    for path in broken:
        with job.part():
            job.operations(precision, PATHS[path], {"LMPIPE_CUDA_OFF": ",".join([*all_but(path), "self-test"])})


def check_graph_replay(job: Job) -> None:
    simple = {"LMPIPE_CUDA_SIMPLE": "1"}
    expected = losses(job, "eager", {"steps": 4, "no_graphs": True}, simple)
    with job.part():
        job.expect_close("losses beside eager launches'", losses(job, "graphs", {"steps": 4}, simple), expected, 0)
        expect_same_weights(job, "graphs", "eager")
    if job.failures:
        job.note("the other checks go without graphs")
        for precision in LOSS_LIMITS:
            job.machine.broken_paths[precision].append("graphs")


def checks(machine: Machine) -> list[Check]:
    return [
        *(Check(f"fast-paths-{name}", Stage.FAST_PATHS, partial(check_paths, name)) for name in machine.precisions),
        Check("fast-paths-graphs", Stage.FAST_PATHS, check_graph_replay, seconds=40),
    ]
