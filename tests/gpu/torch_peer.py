"""Repeats a run of GPT-2 under torch.compile in bf16, and prints each step's loss and tokens/s as a line of JSON.

The run has saved initial.bin, has taken its rows in order from one shard, and has AdamW's settings of the gpt2 preset.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))
from torch_trainer import Trainer

SHARD_HEADER_BYTES = 1024
BLOCK_PARTS = {
    "attention.norm": "to_qkv.0",
    "attention.qkv": "to_qkv.1",
    "attention.project": "project",
    "mlp.norm": "mlp.0",
    "mlp.expand": "mlp.1",
    "mlp.contract": "mlp.3",
}


def trainer_from(weights: dict[str, torch.Tensor], layers: int, heads: int) -> Trainer:
    """PyTorch's softmax includes the vocabulary's padding, which adds at most 1e-3 to GPT-2's loss."""
    context, width = weights["positions.weight"].shape
    trainer = Trainer(layers, heads, width, context, compiled=True)
    modules = {"norm": str(layers)}
    for layer in range(layers):
        modules |= {f"blocks.{layer}.{ours}": f"{layer}.{theirs}" for ours, theirs in BLOCK_PARTS.items()}
    kinds = ("weight", "bias")
    trainer.body.load_state_dict(
        {f"{theirs}.{kind}": weights[f"{ours}.{kind}"] for ours, theirs in modules.items() for kind in kinds}
    )
    with torch.no_grad():
        trainer.positions.weight.copy_(weights["positions.weight"])
        trainer.tokens.weight.zero_()[: len(weights["tokens.weight"])] = weights["tokens.weight"]
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--initial", "--shard":
        parser.add_argument(name, type=Path, required=True)
    for name in "--layers", "--heads", "--micro-batch", "--batch-tokens":
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("rates", type=float, nargs="+", help="each step's learning rate")
    run = parser.parse_args()

    trainer = trainer_from(load_file(run.initial), run.layers, run.heads)
    context = len(trainer.positions.weight)
    stored = torch.frombuffer(bytearray(run.shard.read_bytes()), dtype=torch.uint16, offset=SHARD_HEADER_BYTES)
    ids = stored.long().to(trainer.device)
    for step, rate in enumerate(run.rates):
        rows = ids[step * run.batch_tokens :][: run.batch_tokens + 1].unfold(0, context + 1, context)
        micro_batches = rows.reshape(-1, run.micro_batch, context + 1).contiguous()
        for group in trainer.optimizer.param_groups:
            group["lr"] = rate
        started = time.perf_counter()
        loss = trainer.step(micro_batches)
        print(
            json.dumps({"loss": loss, "tokens_per_s": run.batch_tokens / (time.perf_counter() - started)}), flush=True
        )


if __name__ == "__main__":
    main()
