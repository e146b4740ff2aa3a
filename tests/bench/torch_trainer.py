"""The peer: GPT-2 in eager PyTorch, with SDPA, fused AdamW and a padded vocabulary. Prints each step's tokens/s.

Usage: torch_trainer.py LAYERS HEADS WIDTH CONTEXT ROWS LENGTH STEPS THREADS
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 50304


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


def main() -> None:
    layers, heads, width, context, rows, length, steps, threads = map(int, sys.argv[1:])
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    tokens, positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
    body = nn.Sequential(*(Block(heads, width) for _ in range(layers)), nn.LayerNorm(width))
    parameters = [tokens.weight, positions.weight, *body.parameters()]
    matrices, vectors = ([p for p in parameters if p.dim() == rank] for rank in (2, 1))
    for matrix in matrices:
        nn.init.normal_(matrix, std=0.02)
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.95), fused=True)

    for _ in range(steps):
        ids = torch.randint(50257, (rows, length + 1))
        started = time.perf_counter()
        hidden = body(tokens(ids[:, :-1]) + positions.weight[:length])
        loss = functional.cross_entropy(functional.linear(hidden, tokens.weight).flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(rows * length / (time.perf_counter() - started))


if __name__ == "__main__":
    main()
