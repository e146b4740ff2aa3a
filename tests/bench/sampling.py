"""Loading GPT-2 124M and sampling one sequence from it, beside transformers in fp32, in turns on the same threads.

Usage: sampling.py BIN_FOLDER GPT2_FOLDER [ROUNDS]
Each is a whole process that prints its tokens as they come, and is timed by their arrival.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from training import THREADS, TORCH_ENVIRONMENT

PROMPT, TOKENS = "The history of the printing press", 128


class Times(NamedTuple):
    text: bytes
    to_first_token: float
    tokens_per_s: float


def peer(folder: str) -> None:
    import torch
    from transformers import AutoTokenizer, GPT2LMHeadModel

    torch.set_num_threads(THREADS)
    model, tokenizer = GPT2LMHeadModel.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)
    ids, cache = torch.tensor([tokenizer.encode(PROMPT)]), None
    print(PROMPT, end="")
    with torch.inference_mode():
        for _ in range(TOKENS):  # a bare loop, which is faster than generate()
            output = model(ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values
            print(tokenizer.decode(ids[0]), end="", flush=True)


def timed(*command: object, **options: object) -> Times:
    started, text, arrivals = time.perf_counter(), b"", []
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    with subprocess.Popen([str(word) for word in command], **streams, **options) as process:
        while piece := process.stdout.read(4096):
            text += piece
            if len(text) > len(PROMPT):
                arrivals.append(time.perf_counter())
    assert process.returncode == 0
    return Times(text.rstrip(), arrivals[0] - started, (TOKENS - 1) / (arrivals[-1] - arrivals[0]))


def show(name: str, ours: list[float], theirs: list[float]) -> None:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(
        f"{name:28}{statistics.median(ours):8.2f}{statistics.median(theirs):14.2f}"
        f"{statistics.median(ratios):7.2f}  {min(ratios):.2f} to {max(ratios):.2f}"
    )


def main() -> None:
    tools, gpt2, rounds = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 5
    sample = [tools / "sample", "--device=cpu", f"--threads={THREADS}", "--temperature=0", f"--tokens={TOKENS}"]
    runs = {"fp32": [], "bf16": [], "peer": []}
    for _ in range(rounds):
        for precision in "fp32", "bf16":
            runs[precision].append(timed(*sample, "--prompt", PROMPT, f"--precision={precision}", gpt2))
        runs["peer"].append(timed(sys.executable, __file__, "--peer", gpt2, env=TORCH_ENVIRONMENT))
    assert runs["fp32"][0].text == runs["peer"][0].text
    print(f"Sampling on {THREADS} threads: the median of {rounds} interleaved rounds")
    print(f"{'':28}{'lmpipe':>8}{'transformers':>14}{'ratio':>7}  range of the ratio")
    for name, precision, field in (
        ("tokens/s", "fp32", "tokens_per_s"),
        ("tokens/s, ours in bf16", "bf16", "tokens_per_s"),
        ("seconds to the first token", "fp32", "to_first_token"),
    ):
        show(name, *([getattr(run, field) for run in runs[who]] for who in (precision, "peer")))


if __name__ == "__main__":
    peer(sys.argv[2]) if sys.argv[1] == "--peer" else main()
