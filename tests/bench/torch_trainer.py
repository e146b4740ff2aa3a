"""The peer: GPT-2 in PyTorch, with SDPA, fused AdamW and a padded vocabulary. Prints each step's tokens/s.

Usage: torch_trainer.py eager|onednn|compiled LAYERS HEADS WIDTH CONTEXT ROWS LENGTH STEPS THREADS
eager is fp32 on the CPU. onednn is the same with its matmuls in oneDNN, which beats MKL on some processors.
compiled is torch.compile with bf16 autocast, on the GPU if there is one.
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 50304


class OneDnnLinear(torch.autograd.Function):
    """PyTorch has no switch for this, but its compiler calls the same operator."""

    @staticmethod
    def matmul(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")

    @staticmethod
    def forward(context, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(x, weight)
        return OneDnnLinear.matmul(x, weight, bias)

    @staticmethod
    def backward(context, d_out: torch.Tensor) -> tuple:
        x, weight = context.saved_tensors
        rows = d_out.flatten(0, -2)
        d_bias = rows.sum(0) if context.needs_input_grad[2] else None
        return OneDnnLinear.matmul(d_out, weight.T), OneDnnLinear.matmul(x.flatten(0, -2).T, rows.T).T, d_bias


class Block(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.to_qkv(stream).chunk(3, -1))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        stream = stream + self.project(attended.transpose(1, 2).flatten(2))
        return stream + self.mlp(stream)


class Trainer:
    def __init__(self, layers: int, heads: int, width: int, context: int, compiled: bool) -> None:
        self.compiled = compiled
        self.device = "cuda" if compiled and torch.cuda.is_available() else "cpu"
        self.tokens = nn.Embedding(VOCABULARY, width).to(self.device)
        self.positions = nn.Embedding(context, width).to(self.device)
        self.body = nn.Sequential(*(Block(heads, width) for _ in range(layers)), nn.LayerNorm(width)).to(self.device)
        self.parameters = [self.tokens.weight, self.positions.weight, *self.body.parameters()]
        matrices, vectors = ([p for p in self.parameters if p.dim() == rank] for rank in (2, 1))
        for matrix in matrices:
            nn.init.normal_(matrix, std=0.02)
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.95), fused=True)
        self.forward = torch.compile(self.loss_of) if compiled else self.loss_of

    def loss_of(self, ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.compiled):
            hidden = self.body(self.tokens(ids[:, :-1]) + self.positions.weight[: ids.shape[1] - 1])
            logits = functional.linear(hidden, self.tokens.weight)
            return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def step(self, micro_batches: torch.Tensor) -> float:
        """Takes (micro-batches, rows, length + 1) ids, waits for the device, and returns the loss."""
        total = torch.zeros((), device=self.device)
        for ids in micro_batches:
            loss = self.forward(ids) / len(micro_batches)
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()


def main() -> None:
    layers, heads, width, context, rows, length, steps, threads = map(int, sys.argv[2:])
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    if sys.argv[1] == "onednn":
        functional.linear = lambda x, weight, bias=None: OneDnnLinear.apply(x, weight, bias)
    trainer = Trainer(layers, heads, width, context, compiled=sys.argv[1] == "compiled")
    for _ in range(steps):
        ids = torch.randint(50257, (1, rows, length + 1), device=trainer.device)
        started = time.perf_counter()
        trainer.step(ids)
        print(rows * length / (time.perf_counter() - started))


if __name__ == "__main__":
    main()
