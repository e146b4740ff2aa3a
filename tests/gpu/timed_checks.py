"""Speed and memory at the size of GPT-2 124M. Each of these has the card to itself."""

import importlib.util
import json
import shutil
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import corpus
from job import Check, Job, Skipped, Stage, flags
from machine import memory_mib
from training_checks import HOPPER_PATHS, LOSS_LIMITS

WARM_STEPS = 2  # These are not timed: the first makes the libraries' plans, and the second captures the graphs.
NO_SELF_TEST = ["self-test"]  # The fast paths have been checked by now, and cuDNN would take seconds to compile for it.
TORCH_PEER = Path(__file__).resolve().with_name("torch_peer.py")


def timed_run(job: Job, preset: str) -> dict[str, object]:
    where = {"shards": corpus.timed_shards(job.machine), "ckpt": "out", "device": "cuda", "gpus": 1}
    return {"preset": preset, "val_every": 0, **where, **job.sizes.timed_model}


def plan_of(job: Job, options: dict[str, object]) -> dict:
    return job.tool("train", options | {"dry_run": True}, environment=job.environment(off=NO_SELF_TEST))[0]


@dataclass
class Timing:
    steps: list[dict]  # the metrics of every step
    used_mib: int | None  # what the run added to the card's used memory, if nvidia-smi says

    def median(self, key: str) -> float:
        return statistics.median(step[key] for step in self.steps[WARM_STEPS:])


def time_steps(job: Job, options: dict[str, object], steps: int, off: list[str] | None = None) -> Timing:
    """The run is killed after these steps, which saves the time of a checkpoint."""
    before = memory_mib("used")
    during = []

    def is_last(line: str) -> bool:
        if json.loads(line)["step"] < WARM_STEPS + steps - 1:
            return False
        during.extend(memory_mib("used"))
        return True

    shutil.rmtree(job.folder / "out", ignore_errors=True)
    lines = job.tool("train", options, environment=job.environment(off=off), stop_at=is_last)
    job.expect(all(line["loss"] is not None and "skipped" not in line for line in lines), "a step was not finite")
    return Timing(lines, sum(during) - sum(before) if before and during else None)


def check_speed(preset: str, job: Job) -> None:
    """The preset as a user would type it, with its own batch and the default micro-batch."""
    options = timed_run(job, preset)
    plan = plan_of(job, options)
    timing = time_steps(job, options, job.sizes.timed_steps)
    shape = f"{plan['batch_tokens']:,} tokens a step in micro-batches of {plan['config']['micro-batch']} rows"
    mfu = f", MFU {timing.median('mfu'):.1%}" if timing.steps[-1].get("mfu") else ""
    job.measured(f"{shape}, on {plan['device']}", f"{timing.median('tokens_per_s'):,.0f} tokens/s{mfu}")
    job.note("losses: " + " ".join(f"{step['loss']:.3f}" for step in timing.steps))

    if job.machine.is_hopper:
        with job.part():
            unasked = time_steps(job, options, job.sizes.timed_steps, HOPPER_PATHS + NO_SELF_TEST)
            job.measured("without LMPIPE_CUDA_ON=hopper", f"{unasked.median('tokens_per_s'):,.0f} tokens/s")

    planned_mib = plan["memory_bytes"] // 2**20
    if timing.used_mib is None:
        job.note(f"memory: {planned_mib:,} MiB planned; nvidia-smi does not say how much was used")
        return
    rest = f"the other {timing.used_mib - planned_mib:,} are CUDA's context, the libraries and the graphs"
    job.measured("memory", f"{planned_mib:,} MiB planned and {timing.used_mib:,} used; {rest}")


def one_micro_batch(job: Job, preset: str) -> dict[str, object]:
    """A step of at most 64 rows, and of at most half of what we could fit, since PyTorch needs more memory."""
    options = timed_run(job, preset)
    config = plan_of(job, options)["config"]
    rows = min(64, max(1, config["micro-batch"] // 2))
    shape = {name: config[name] for name in ("layers", "heads", "width", "context")}
    return options | shape | {"micro_batch": rows, "batch_tokens": rows * config["context"]}


def check_kernels(preset: str, job: Job) -> None:
    """Each kernel's time, and its share of the card's peak FLOPs or bandwidth."""
    options = one_micro_batch(job, preset) | {"steps": 3}
    command = [job.machine.tool("train"), "-q", *flags(options)]
    result = job.run(command, job.environment(off=NO_SELF_TEST) | {"LMPIPE_CUDA_PROFILE": "1"})
    table = [line for line in result.stderr if " calls " in line]
    job.expect(any("of peak" in line for line in table) or job.machine.simulated, "no kernel has a share of a peak")
    job.note(f"over {options['steps']} steps of {options['micro_batch']} x {options['context']} tokens")
    for line in table:
        row = line.removeprefix("train: ").removeprefix("warning: ")
        job.note(row.partition("  ")[0] if job.machine.simulated else row)


def check_torch(job: Job) -> None:
    """lmpipe and then torch.compile, from the same weights and rows, with the preset's batch."""
    if not all(importlib.util.find_spec(package) for package in ("torch", "safetensors")):
        raise Skipped("this Python has no PyTorch and safetensors to compare with")
    if not job.machine.simulated:  # Without a GPU, the peer would silently time the CPU.
        job.run([sys.executable, "-c", "import torch; torch.zeros(1, device='cuda'); print(torch.__version__)"], {})
    options = timed_run(job, "gpt2") | {"no_shuffle": True, "ckpt_initial": True, "warmup": 0, "lr": 1e-4}
    config = plan_of(job, options)["config"]
    ours = time_steps(job, options, job.sizes.timed_steps, NO_SELF_TEST)

    rows = config["batch-tokens"] // config["context"]
    fitting = one_micro_batch(job, "gpt2")["micro_batch"]
    peer = {name: config[name] for name in ("layers", "heads", "batch-tokens")}
    peer["micro-batch"] = max(count for count in range(1, fitting + 1) if rows % count == 0)
    peer["initial"] = "out/initial.bin"
    peer["shard"] = corpus.timed_shards(job.machine) / "train_000000.bin"
    lines = job.run([sys.executable, TORCH_PEER, *flags(peer), *(step["lr"] for step in ours.steps)], {}).stdout
    theirs = Timing([json.loads(line) for line in lines], used_mib=None)

    their_speed = theirs.median("tokens_per_s")
    our_speed = ours.median("tokens_per_s")
    job.measured(f"torch.compile, in micro-batches of {peer['micro-batch']} rows", f"{their_speed:,.0f} tokens/s")
    job.measured("lmpipe", f"{our_speed:,.0f} tokens/s, which is {our_speed / their_speed:.2f} times that")
    if job.machine.simulated:  # Its vocabulary of bytes is mostly padding in the peer.
        return
    found, expected = ([step["loss"] for step in run.steps] for run in (ours, theirs))
    job.expect_close("losses beside PyTorch's in bf16", found, expected, LOSS_LIMITS["bf16"])


# Each choice, with the options and the words of LMPIPE_CUDA_OFF that reverse it, under the preset that it bears on.
SWITCHES = {
    "gpt2": [
        ("without hopper-attention, and with --no-deterministic", {"no_deterministic": True}, ["hopper-attention"]),
        *((f"without {word}", {}, [word]) for word in (*HOPPER_PATHS, "bgrad")),
        ("without hopper-mlp and gelu", {}, ["hopper-mlp", "gelu"]),
        ("without hopper-attention and cudnn", {}, ["hopper-attention", "cudnn"]),
        ("with --tune", {"tune": True}, []),
        *((f"without {word}", {}, [word]) for word in ("graphs", "epilogues", "norm")),
        ("without hopper-head and logits", {}, ["hopper-head", "logits"]),
    ],
    "fast": [
        ("without qkv", {}, ["qkv"]),
        ("without hopper-head", {}, ["hopper-head"]),
        ("without hopper-head and logits", {}, ["hopper-head", "logits"]),
    ],
}


def check_switches(preset: str, job: Job) -> None:
    """What each choice is worth on this card."""
    options = one_micro_batch(job, preset)
    has_cudnn = plan_of(job, options)["device"].endswith("with cuDNN")
    for name, more, off in [("as it comes", {}, []), *SWITCHES[preset]]:
        is_idle = off and set(off) <= set(HOPPER_PATHS) and not more and not job.machine.is_hopper
        if is_idle or ("no_deterministic" in more and not has_cudnn):
            continue
        with job.part():
            timing = time_steps(job, options | more, 2 * job.sizes.timed_steps, off + NO_SELF_TEST)
            job.measured(name, f"{timing.median('tokens_per_s'):,.0f} tokens/s")


def alone(name: str, function: Callable[[Job], None], seconds: float) -> Check:
    return Check(name, Stage.ALONE, function, seconds)


MAIN_CHECKS = [
    alone("speed", partial(check_speed, "gpt2"), seconds=60),
    alone("kernels", partial(check_kernels, "gpt2"), seconds=60),
    alone("torch", check_torch, seconds=150),
]
FURTHER_CHECKS = [
    alone("switches", partial(check_switches, "gpt2"), seconds=150),
    alone("speed-fast", partial(check_speed, "fast"), seconds=60),
    alone("kernels-fast", partial(check_kernels, "fast"), seconds=60),
    alone("switches-fast", partial(check_switches, "fast"), seconds=60),
]
