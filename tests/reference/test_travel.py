"""Models that were trained here in transformers, theirs here, and metrics in W&B and TensorBoard."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest
import torch
from conftest import ROOT
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "First Citizen:\nWe are naïve — 日本"
SMALL = shlex.split("--layers 2 --heads 2 --width 32 --context 64 --batch-tokens 256 --lr 1e-2 --warmup 1")
SMALL += ["--eval-every=0", "--sample-every=0"]
SHAPES = {
    "gpt2": "--preset gpt2",
    "mistral": "--preset mistral",
    "myllm": "--preset myllm",
    "bare gpt2": "--no-bias --untied-head --activation gelu",
    "bare llama": "--preset myllm --no-bias --untied-head",
}


@pytest.fixture
def train(tool, english, tmp_path):
    def run(*options, tokenize=()):
        if not (tmp_path / "data").exists():
            tool("shard", "-o", tmp_path / "data", stdin=tool("tokenize", *tokenize, stdin=english[:50_000].encode()))
        tool("train", "--shards", tmp_path / "data", "--ckpt", tmp_path / "run", *SMALL, "--val-tokens=256", *options)
        return tmp_path / "run"

    return run


def digest(tool, model):
    return json.loads(tool("ckpt-inspect", "--json", model))["weights_digest"]


@pytest.mark.parametrize("shape", SHAPES)
def test_transformers_gives_our_log_probabilities(tool, train, tmp_path, shape):
    run, folder = train("--steps=12", *SHAPES[shape].split()), tmp_path / "exported"
    tool("ckpt-convert", run, "-o", folder)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    prompt, gap = AutoTokenizer.from_pretrained(folder).encode(PROMPT), 0
    for line in tool(
        "sample", "--logprobs", "--prompt", PROMPT, "--tokens=30", "--samples=8", "--temperature=2", run
    ).splitlines():
        ours = json.loads(line)
        logits = model.eval()(torch.tensor([prompt + ours["ids"]])).logits[0, len(prompt) - 1 : -1]
        theirs = logits.log_softmax(-1)[range(len(ours["ids"])), ours["ids"]]
        gap = max(gap, (theirs - torch.tensor(ours["logprobs"])).abs().max().item())
    print(f"log-probabilities within {gap:.1e}")
    assert gap < 1e-4

    model.save_pretrained(tmp_path / "pieces", max_shard_size="20KB")
    assert len(list((tmp_path / "pieces").glob("*.safetensors"))) > 2
    assert digest(tool, tmp_path / "pieces") == digest(tool, folder)
    assert shape == "bare gpt2" or digest(tool, folder) == digest(tool, run)


def test_a_tokenizer_of_ones_own_travels(tool, train, gpt2, english, tmp_path):
    merges = tmp_path / "merges.txt"
    merges.write_text("".join(list((gpt2 / "merges.txt").open())[:500]))
    tool("ckpt-convert", train("--steps=1", tokenize=("--merges", merges)), "-o", tmp_path / "exported")
    text = PROMPT + english[:2000]
    ours = tool("tokenize", "--merges", merges, "--raw", "--ids", stdin=text.encode())
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").encode(text) == [int(word) for word in ours.split()]


def test_half_precision_is_pytorchs_in_both_directions(tool, train, tmp_path):
    run = train("--steps=3")
    tool("ckpt-convert", run, "--to=weights", "--precision=bf16", "-o", tmp_path / "half.bin")
    full, half = load_file(run / "step_2.bin"), load_file(tmp_path / "half.bin")
    assert all(torch.equal(values, full[name].bfloat16()) for name, values in half.items())
    tool("ckpt-convert", run, "-o", tmp_path / "exported")
    for dtype in torch.float16, torch.bfloat16:
        AutoModelForCausalLM.from_pretrained(tmp_path / "exported").to(dtype).save_pretrained(tmp_path / "narrow")
        tool("ckpt-convert", tmp_path / "narrow", "--to=weights", "--force", "-o", tmp_path / "back.bin")
        assert all(
            torch.equal(values, full[name].to(dtype).float())
            for name, values in load_file(tmp_path / "back.bin").items()
        )


def test_the_line_that_we_print_converts_a_pickle(tool, train, tmp_path):
    run, folder = train("--steps=1"), tmp_path / "it's pickled"
    tool("ckpt-convert", run, "-o", folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    said = subprocess.run([f"{os.environ['LMPIPE_BUILD']}/bin/sample", folder], capture_output=True, text=True).stderr
    subprocess.run(said.splitlines()[-1].replace("python", sys.executable, 1), shell=True, check=True)
    assert digest(tool, folder) == digest(tool, run)


def follow(run, client, *options):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    return subprocess.Popen(
        [sys.executable, ROOT / "pipelines/follow.py", run, "--to", client, *options], env=os.environ | offline
    )


def losses(run):
    return [(line["step"], line["loss"]) for line in map(json.loads, (run / "metrics.jsonl").open()) if "loss" in line]


def test_tensorboard_follows_a_run_that_goes_back(train):
    def shown():
        events = EventAccumulator(
            str(run / "tensorboard"), size_guidance={"tensors": 0}, purge_orphaned_data=False
        ).Reload()
        return [
            (event.step, pytest.approx(make_ndarray(event.tensor_proto).item())) for event in events.Tensors("loss")
        ]

    run = train("--steps=8", "--ckpt-every=2", "--stop-after=5")
    assert follow(run, "tensorboard", "--once").wait() == 0
    before, follower = losses(run), follow(run, "tensorboard")
    time.sleep(3)
    train("--steps=8", "--resume-from=1", "--skip-data=1")
    assert follower.wait(timeout=60) == 0
    assert before + losses(run)[2:] == shown()


def test_a_resumed_run_is_one_wandb_run(train):
    run = train("--steps=6", "--stop-after=3")
    assert follow(run, "wandb", "--once").wait() == 0
    time.sleep(1)  # its folders are named by the second
    assert follow(train("--steps=6"), "wandb").wait() == 0
    first, second = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    for step, loss in losses(run):
        assert [repr(loss).encode() in part.read_bytes() for part in (first, second)] == [step < 3, step >= 3]
