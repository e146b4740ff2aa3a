"""train beside PyTorch, from the same weights and rows."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

ROWS, LENGTH, WIDTH = 6, 72, 96
NAMES = {
    "transformer.": "",
    "wte": "tokens",
    "wpe": "positions",
    "ln_f": "norm",
    "ln_1": "attention.norm",
    "ln_2": "mlp.norm",
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.project",
    "mlp.c_fc": "mlp.expand",
    "mlp.c_proj": "mlp.contract",
}


def stored(checkpoint, name, state=""):
    """Our tensor for one of transformers' parameters, laid out as theirs."""
    ours = name
    for theirs, word in NAMES.items():
        ours = ours.replace(theirs, word)
    tensor = checkpoint[state + re.sub(r"^h\.", "blocks.", ours)]
    return tensor.T if ".c_" in name and tensor.dim() == 2 else tensor


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    config = GPT2Config(n_layer=3, n_head=3, n_embd=WIDTH, n_positions=80)
    model = GPT2LMHeadModel(config).eval()  # without dropout
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "init")
    return model


@pytest.fixture
def train(tool, tmp_path, english):
    tool("shard", "-o", tmp_path / "data", stdin=tool("tokenize", stdin=english[:100_000].encode()))

    def run(steps, clip):
        folders = ["--shards", tmp_path / "data", "--init", tmp_path / "init", "--ckpt", tmp_path / "run"]
        options = f"""--json --no-shuffle --seq-len {LENGTH} --batch-tokens {ROWS * LENGTH} --micro-batch 4
                      --steps {steps} --clip {clip} --lr 1e-3 --warmup 0 --schedule constant --weight-decay 0.1
                      --val-every 0"""
        lines = tool("train", *folders, *options.split()).splitlines()
        return list(map(json.loads, lines)), load_file(tmp_path / f"run/step_{steps - 1}.bin")

    return run


@pytest.fixture
def loss_at(model, encoding, english):
    ids = torch.tensor([50256, *encoding.encode_ordinary(english[:100_000])])

    def loss(step):
        part = ids[step * ROWS * LENGTH :][: ROWS * LENGTH + 1]
        return torch.nn.functional.cross_entropy(model(part[:-1].view(ROWS, LENGTH)).logits.flatten(0, 1), part[1:])

    return loss


def test_every_gradient_matches(model, train, loss_at):
    _, checkpoint = train(steps=1, clip=0)
    loss_at(0).backward()
    # After one step, Adam's first moment is (1 - beta1) times the gradient.
    errors = {name: error(stored(checkpoint, name, "adamw.m.") / 0.1, p.grad) for name, p in model.named_parameters()}
    print(f"{len(errors)} tensors; the largest relative error is {max(errors.values()):.1e}")
    assert all(value < 1e-4 for value in errors.values()), errors


def test_ten_steps_match(model, train, loss_at):
    metrics, checkpoint = train(steps=10, clip=1)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == d], "weight_decay": w} for d, w in [(1, 0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    gaps = []
    for step in range(10):
        loss = loss_at(step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        gaps.append(abs(metrics[step]["loss"] - loss.item()))
        assert metrics[step]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)

    errors = {}
    for name, parameter in model.named_parameters():
        found, expected = stored(checkpoint, name), parameter.data
        if name.endswith("c_attn.bias"):  # the keys' bias cancels in the softmax, so Adam moves it by rounding noise
            found, expected = found.view(3, WIDTH)[::2], expected.view(3, WIDTH)[::2]
        errors[name] = error(found, expected)
    print(f"losses differ by at most {max(gaps):.1e}; final weights by {max(errors.values()):.1e}, relatively")
    assert all(gap < 1e-4 for gap in gaps), gaps
    assert all(value < 1e-4 for value in errors.values()), errors
