"""fast-tiny's model and optimizers beside their definitions in PyTorch, in double precision."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from test_training import error
from torch.nn import functional

LAYERS, HEADS, WIDTH, LENGTH, ROWS, CAP = 3, 2, 48, 40, 5, 4
RATES = {"tokens.weight": 3.0, "value_embeddings.weight": 3.0, "head.weight": 0.5}
LR, MATRIX_SCALE, DECAY, RISE_STEPS, STEPS = 4e-3, 2, 0.1, 4, 8

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
POLAR_EXPRESS = [  # The values that nanochat and modded-nanogpt both use.
    (8.156554525, -22.483292926, 15.878769915),
    (4.042929935, -2.808917466, 0.500017845),
    (3.891667802, -2.772484153, 0.506064818),
    (3.285753658, -2.368129493, 0.464490242),
    (2.346541326, -1.709782838, 0.423235512),
]
LATER_RECORDS = dict.fromkeys(["polar-express", "normuon", "cautious-decay", "decay-matrices-only"], "yes")
LATER_RECORDS |= {"weight-decay": 2, "weight-decay-schedule": "cosine", "align-documents": "yes"}
LATER_RECORDS |= dict.fromkeys(["value-gate", "residual-scale", "smear", "backout"], "yes")


def norm(x, weight=None):
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-5)


def turned(x):
    half = x.shape[-1] // 2
    angles = torch.arange(LENGTH).double()[:, None] * 10000 ** (-torch.arange(half).double() / half)
    return torch.cat(
        [
            x[..., :half] * angles.cos() - x[..., half:] * angles.sin(),
            x[..., half:] * angles.cos() + x[..., :half] * angles.sin(),
        ],
        -1,
    )


def gates(x, weight):
    return 2 * torch.sigmoid(functional.rms_norm(x[..., :16], (16,), eps=1e-5) @ weight.view(-1, 16).T)


def logits_of(w, ids, head_size, qkv_widths):
    x = w["tokens.weight"][ids]
    if "smear_gain" in w:
        x = torch.cat([x[:, :1], x[:, 1:] + w["smear_gain"] * gates(x[:, 1:], w["smear_gate"]) * x[:, :-1]], 1)
    x = first = norm(x, w["embedding.norm.weight"])
    first_values = None
    inputs = []
    for layer in range(LAYERS):
        block = f"blocks.{layer}."
        inputs.append(x)
        q, k, v = functional.linear(
            norm(x, w[block + "attention.norm.weight"]), w[block + "attention.qkv.weight"]
        ).split(qkv_widths, -1)
        first_values = v if first_values is None else first_values
        v = v + w[block + "attention.value_gain"] * first_values
        if "value_embeddings.weight" in w and layer in (0, 2):
            gate = gates(x, w["value_gates"].chunk(2)[layer // 2]).repeat_interleave(head_size, -1)
            v = v + gate * w["value_embeddings.weight"][ids].chunk(2, -1)[layer // 2]
        q, k, v = (part.unflatten(-1, (-1, head_size)).transpose(1, 2) for part in (q, k, v))
        attended = functional.scaled_dot_product_attention(
            turned(norm(q)), turned(norm(k)), v, is_causal=True, enable_gqa=True
        )
        x = x * (1 + w.get(block + "residual_gain", 0))
        x = x + functional.linear(attended.transpose(1, 2).flatten(2), w[block + "attention.project.weight"])
        wide = functional.linear(norm(x, w[block + "mlp.norm.weight"]), w[block + "mlp.expand.weight"]).relu().square()
        x = x + functional.linear(wide, w[block + "mlp.contract.weight"]) + w[block + "shortcut_gain"] * first
    if "backout_gain" in w:
        x = x + w["backout_gain"] * inputs[1]
    return CAP * torch.tanh(functional.linear(norm(x, w["norm.weight"]), w["head.weight"]) / CAP)


def rows_of(documents, aligned):
    """Each row has its inputs, and then its last target."""
    if not aligned:
        ids = [token for document in documents for token in document]
        return [ids[first : first + LENGTH + 1] for first in range(0, len(ids), LENGTH)]
    rows, row = [], []
    for document in documents:
        row += document
        if len(row) >= LENGTH:
            rows.append([*row, 256][: LENGTH + 1])
            row = []
    return rows


def orthogonalised(direction, polar_express):
    """Through the singular values, on which each step is a polynomial."""
    length = 1.02 * direction.norm() + 1e-6 if polar_express else direction.norm() + 1e-7
    left, values, right = torch.linalg.svd(direction / length, full_matrices=False)
    for a, b, c in POLAR_EXPRESS if polar_express else NEWTON_SCHULZ:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def muon_change(direction, second_moments, key, extras):
    change = orthogonalised(direction, "polar-express" in extras)
    rows, columns = change.shape
    if "normuon" in extras:
        squares = change.square().mean(1 if rows >= columns else 0, keepdim=True)
        second_moments[key] = second_moments.get(key, 0 * squares).lerp(squares, 1 - extras.get("normuon-beta", 0.9))
        scaled = change / second_moments[key].clamp(min=1e-10).sqrt()
        change = scaled * change.norm() / scaled.norm()
    return change * max(1, rows / columns) ** 0.5


def weight_decay_at(step, warmth, extras):
    factors = {"constant": 1, "cosine": math.cos(math.pi / 2 * step / STEPS) ** 2, "lr": warmth}
    return extras.get("weight-decay", DECAY) * factors[extras.get("weight-decay-schedule", "constant")]


def step_adamw(adamw, warmth, decay, extras):
    """PyTorch's AdamW has no cautious decay, so that is applied here, to the weights that its step has shrunk."""
    before = [group["params"][0].detach().clone() for group in adamw.param_groups]
    cautious = "cautious-decay" in extras
    for group in adamw.param_groups:
        group["lr"] = warmth * group["peak"]
        group["weight_decay"] = 0 if cautious else decay * group["decays"]
    adamw.step()
    for group, old in zip(adamw.param_groups, before, strict=True):
        new = group["params"][0].data
        if cautious:
            new -= group["lr"] * decay * group["decays"] * old * ((old - new) * old > 0)


@pytest.mark.parametrize(
    ("kv_heads", "head_size", "extras"),
    [
        (HEADS, WIDTH // HEADS, {}),
        (1, 40, {}),
        (HEADS, WIDTH // HEADS, {"polar-express": "yes"}),
        (1, 40, {"normuon": "yes", "normuon-beta": 0.6}),
        (1, 40, {"cautious-decay": "yes", "weight-decay": 2, "weight-decay-schedule": "lr", "warmup": 5}),
        (1, 40, LATER_RECORDS),
    ],
)
def test_losses_and_weights_follow_pytorchs(tool, english, tmp_path, kv_heads, head_size, extras):
    qkv_widths = [HEADS * head_size, kv_heads * head_size, kv_heads * head_size]
    (tmp_path / "merges").touch()
    words = english[:20_000].split()
    documents = [" ".join(words[i : i + 1 + i % 11]).encode() for i in range(0, len(words), 12)]
    stream = tool("tokenize", "--merges", tmp_path / "merges", "--lines", stdin=b"\n".join(documents))
    tool("shard", "-o", tmp_path / "data", "--val-fraction", 0, stdin=stream)
    lines = tool("tokenize", "--decode", "--ids", stdin=stream).splitlines()
    rows = rows_of([[256, *map(int, line.split())] for line in lines], "align-documents" in extras)
    shape = {
        "layers": LAYERS,
        "heads": HEADS,
        "kv-heads": kv_heads,
        "head-size": head_size,
        "width": WIDTH,
        "context": LENGTH,
        "soft-cap": CAP,
        "batch-tokens": ROWS * LENGTH,
    }
    rules = {
        "lr": LR,
        "lr-scale-embedding": 3,
        "lr-scale-head": 0.5,
        "lr-scale-matrices": MATRIX_SCALE,
        "weight-decay": DECAY,
    }
    rules |= {
        "steps": STEPS,
        "momentum-warmup": RISE_STEPS,
        "schedule": "constant",
        "warmup": 0,
        "clip": 0.5,
        "init-zero": "no",
    }
    options = [f"--{key}={value}" for key, value in (shape | rules | extras).items()]
    options += ["--preset=fast-tiny", "--no-shuffle", "--micro-batch=2", "--val-every=0", "--ckpt-initial", "--json"]
    ours = [
        json.loads(line)
        for line in tool("train", "--shards", tmp_path / "data", "--ckpt", tmp_path / "run", *options).splitlines()
    ]

    w = {name: tensor.double().requires_grad_() for name, tensor in load_file(tmp_path / "run/initial.bin").items()}
    momenta = {
        name: torch.zeros_like(tensor) for name, tensor in w.items() if name.startswith("blocks") and tensor.dim() == 2
    }
    decayed = [] if "decay-matrices-only" in extras else RATES
    second_moments = {}
    groups = [
        {"params": [w[name]], "peak": LR * RATES.get(name, 1), "decays": name in decayed}
        for name in w
        if name not in momenta
    ]
    adamw, gap = torch.optim.AdamW(groups, betas=(0.9, 0.95)), 0
    for step, line in enumerate(ours):
        batch = torch.tensor(rows[step * ROWS :][:ROWS])
        logits = logits_of(w, batch[:, :-1], head_size, qkv_widths)
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        length = torch.nn.utils.clip_grad_norm_(w.values(), 0.5).item()
        gap = max(gap, abs(loss.item() - line["loss"]), abs(length / line["grad_norm"] - 1))
        warmth = min(1, (step + 1) / extras.get("warmup", 1))
        decay = weight_decay_at(step, warmth, extras)
        step_adamw(adamw, warmth, decay, extras)
        keep = 0.85 + 0.1 * min(1, step / RISE_STEPS)
        for name, momentum in momenta.items():
            direction = w[name].grad.lerp(momentum.lerp_(w[name].grad, 1 - keep), keep)
            parts = direction.split(qkv_widths) if "qkv" in name else [direction]
            change = torch.cat([muon_change(part, second_moments, (name, i), extras) for i, part in enumerate(parts)])
            shrunk = w[name].data * (change * w[name].data >= 0) if "cautious-decay" in extras else w[name].data
            w[name].data -= warmth * LR * MATRIX_SCALE * (decay * shrunk + change)
        for tensor in w.values():
            tensor.grad = None
    final = load_file(tmp_path / f"run/step_{STEPS - 1}.bin")
    worst = max(error(final[name].double(), tensor.detach()) for name, tensor in w.items())
    print(f"losses and gradient norms within {gap:.1e}, final weights within {worst:.1e}")
    assert len(ours) == STEPS
    assert gap < 1e-4
    assert worst < 1e-3
    for name in momenta if "normuon" in extras else []:
        expected = torch.cat([moment.flatten() for key, moment in second_moments.items() if key[0] == name])
        stored = final["adamw.v." + name].flatten().double()
        assert error(stored[: len(expected)], expected) < 1e-3
        assert not stored[len(expected) :].any()
