"""Small training runs, each beside another that must give the same result: the CPU's, or the GPU's by another way."""

import shutil

import corpus
from job import Check, Failure, Job, Skipped, Stage

# How far a loss may be from that of the CPU in fp32.
LOSS_LIMITS = {"bf16": 2e-2, "fp32": 1e-4, "tf32": 2e-3, "fp16": 4e-3}

# The CPU's runs share the machine with the other checks.
ON_THE_CPU = {"device": "cpu", "threads": 4}

HOPPER_PATHS = ["hopper-mlp", "hopper-head", "hopper-attention"]
COMMUNICATOR_TEST = "a_communicator_of_one_gets_its_own_values_back"


def small_run(job: Job, folder: str) -> dict[str, object]:
    return {
        "shards": corpus.small_shards(job.machine),
        "ckpt": folder,
        "preset": "tiny",
        "device": "cuda",
        "gpus": 1,
        "lr": 1e-3,
        "micro_batch": 2,
        "val_tokens": job.sizes.small_model["batch_tokens"],
        **job.sizes.small_model,
    }


def losses(job: Job, folder: str, options: dict[str, object], environment: dict[str, str] | None = None) -> list[float]:
    """Trains the small model, and returns each step's loss and each validation's, in their order."""
    lines = job.tool("train", small_run(job, folder) | options, environment=environment)
    return [line["loss"] if "loss" in line else line["val_loss"] for line in lines]


def digest(job: Job, folder: str) -> str:
    return job.tool("ckpt-inspect", {}, folder)[0]["weights_digest"]


def expect_same_weights(job: Job, folder: str, other: str) -> None:
    job.expect(digest(job, folder) == digest(job, other), f"the runs '{folder}' and '{other}' end in other weights")


def follow_the_cpu(job: Job, options: dict[str, object], precisions: list[str]) -> None:
    expected = losses(job, "cpu", options | ON_THE_CPU)
    for precision in precisions:
        with job.part():
            found = losses(job, precision, options | {"precision": precision})
            job.expect_close(f"losses in {precision} beside the CPU's", found, expected, LOSS_LIMITS[precision])


def check_loss_curve(job: Job) -> None:
    follow_the_cpu(job, {}, job.machine.precisions)


def check_fast_preset(job: Job) -> None:
    """RMSNorm, RoPE, the norm of queries and keys, the shortcuts, the soft cap and Muon, at the small model's size."""
    precisions = [name for name in job.machine.precisions if name in ("bf16", "fp32")]
    follow_the_cpu(job, {"preset": "fast"}, precisions or job.machine.precisions)


def check_resume(job: Job) -> None:
    whole = losses(job, "whole", {})
    parts = losses(job, "parts", {"stop_after": 2}) + losses(job, "parts", {})
    job.expect_close("a resumed run's losses beside a whole one's", parts, whole, 0)
    last = f"step_{job.sizes.small_model['steps'] - 1}.bin"
    same = (job.folder / "whole" / last).read_bytes() == (job.folder / "parts" / last).read_bytes()
    job.expect(same, f"a resumed run's {last} differs from a whole one's")


def check_graphs(job: Job) -> None:
    """These options bring every kind of argument that changes between replays: dropout's keys, AdamW's and Muon's."""
    if "graphs" in job.environment()["LMPIPE_CUDA_OFF"]:
        raise Skipped("graphs are off")
    options = {"dropout": 0.1, "optimizer": "muon", "warmup": 2}
    expected = losses(job, "eager", options | {"no_graphs": True})
    job.expect_close("losses beside eager launches'", losses(job, "graphs", options), expected, 0)
    expect_same_weights(job, "graphs", "eager")


def check_tuning(job: Job) -> None:
    """Two timings may choose differently, so the second run resumes from the first one's checkpoint."""
    options = {"tune": True, "ckpt_at": 1}
    tuned = losses(job, "tuned", options)
    early = job.folder / "tuned/step_1.bin"
    job.expect(b"SMs, cuBLASLt" in early.read_bytes(), "the checkpoint holds no tuned choices")
    (job.folder / "resumed").mkdir()
    shutil.copy(early, job.folder / "resumed")
    job.expect_close("a resumed run's losses beside the tuned one's", losses(job, "resumed", options), tuned[2:], 0)
    expect_same_weights(job, "resumed", "tuned")


def check_cudnn(job: Job) -> None:
    """cuDNN's attention beside our own, and then again without graphs, since its backward pass must repeat its bits."""
    installed = job.machine.simulating("cudnn") | job.environment(off=["hopper-attention"])
    plan = job.tool("train", {"dry_run": True, "device": "cuda", "gpus": 1}, environment=installed)[0]
    if "with cuDNN" not in plan["device"]:
        raise Skipped("cuDNN is absent, is turned off, or is not used on this card; the heading has its version")
    options = job.sizes.cudnn_rows | {"val_every": 0}
    found = losses(job, "cudnn", options, installed)
    with job.part():
        ours = losses(job, "ours", options, job.environment(off=["hopper-attention", "cudnn"]))
        job.expect_close("losses beside those of our own kernel", found, ours, LOSS_LIMITS["bf16"])
        job.expect(digest(job, "cudnn") != digest(job, "ours"), "the bits are our own kernel's, so cuDNN did not run")
    again = losses(job, "again", options | {"no_graphs": True}, installed)
    job.expect_close("losses beside those of a second run", again, found, 0)
    expect_same_weights(job, "again", "cudnn")


def check_hopper(job: Job) -> None:
    """The kernels for Hopper beside the others, and then again without graphs, since they must repeat their bits."""
    if not job.machine.is_hopper:
        raise Skipped("this card is no Hopper")
    options = job.sizes.cudnn_rows | {"head_size": 64, "val_every": 0}
    found = losses(job, "hopper", options)
    with job.part():
        others = losses(job, "others", options, job.environment(off=[*HOPPER_PATHS, "cudnn"]))
        job.expect_close("losses beside those of the other kernels", found, others, LOSS_LIMITS["bf16"])
        job.expect(digest(job, "hopper") != digest(job, "others"), "the bits are the others', so Hopper's did not run")
    again = losses(job, "again", options | {"no_graphs": True})
    job.expect_close("losses beside those of a second run", again, found, 0)
    expect_same_weights(job, "again", "hopper")


def check_nccl(job: Job) -> None:
    """A communicator of one rank, and where there are several GPUs, training on all of them."""
    try:
        job.operations("fp32", [COMMUNICATOR_TEST])
    except Failure as failure:
        if any("cannot load NCCL" in line or "has no NCCL" in line for line in failure.details):
            raise Skipped("NCCL is absent") from failure
        raise
    job.note("a communicator of one rank works")
    cards = job.machine.simulating("devices=2")
    ranks = job.tool("train", {"dry_run": True, "device": "cuda"}, environment=cards)[0]["ranks"]
    if ranks == 1:
        return
    options = {"precision": "fp32", "dropout": 0.1}
    expected = losses(job, "alone", options)
    for stage in range(4):
        with job.part():
            found = losses(job, f"zero-{stage}", options | {"gpus": ranks, "zero": stage, "rank_timeout": 30}, cards)
            job.expect_close(f"losses on {ranks} GPUs at ZeRO stage {stage} beside one's", found, expected, 1e-5)


CHECKS = [
    Check("loss-curve", Stage.SIDE_BY_SIDE, check_loss_curve),
    Check("fast-preset", Stage.SIDE_BY_SIDE, check_fast_preset),
    Check("cudnn", Stage.SIDE_BY_SIDE, check_cudnn),
    Check("hopper", Stage.SIDE_BY_SIDE, check_hopper),
    Check("resume", Stage.SIDE_BY_SIDE, check_resume),
    Check("graphs", Stage.SIDE_BY_SIDE, check_graphs),
    Check("tuning", Stage.SIDE_BY_SIDE, check_tuning),
    Check("nccl", Stage.SIDE_BY_SIDE, check_nccl),
]
