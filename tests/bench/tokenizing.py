"""tokenize beside tiktoken and gigatoken, taking turns on the same threads; run it on an idle machine.

Ours is the whole process, writing to /dev/null. A peer's is one call on text that is in memory, in a new process, so
that no cache is warm. Each peer is timed both on the whole text and on documents, and its better time counts.

Usage: tokenizing.py BIN_FOLDER GPT2_FOLDER [ROUNDS]
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prose import prose

THREADS = sorted({1, len(os.sched_getaffinity(0))})


def documents_of(text: str) -> list[str]:
    """Paragraphs, joined into documents of a web page's size."""
    return re.findall(r"(?s).{1,4000}(?:.*?\n\n|.*)", text)


def time_peer(name: str, form: str, threads: str, gpt2: str, path: str) -> None:
    text = Path(path).read_text()
    files = f"{gpt2}/merges.txt", f"{gpt2}/vocab.json"
    if name == "tiktoken":
        import tiktoken.load
        from tiktoken_ext.openai_public import r50k_pat_str

        ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(*files)
        peer = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
        given = text if form == "whole" else documents_of(text)
        encode = (
            peer.encode_to_numpy
            if form == "whole"
            else lambda texts: peer.encode_ordinary_batch(texts, num_threads=int(threads))
        )
    else:
        os.environ["RAYON_NUM_THREADS"] = threads
        import gigatoken
        from tokenizers import ByteLevelBPETokenizer

        peer = gigatoken.Tokenizer.from_json(ByteLevelBPETokenizer(*reversed(files)).to_str())
        given = text.encode() if form == "whole" else [document.encode() for document in documents_of(text)]
        encode = peer.encode if form == "whole" else peer.encode_batch
    encode(given[:1])
    started = time.perf_counter()
    encode(given)
    print(time.perf_counter() - started)


def peer_seconds(name: str, threads: int, gpt2: str, path: Path) -> float:
    commands = (
        [sys.executable, __file__, "--peer", name, form, str(threads), gpt2, path] for form in ("whole", "documents")
    )
    return min(float(subprocess.check_output(command)) for command in commands)


def our_seconds(tools: str, threads: int, path: Path) -> float:
    started = time.perf_counter()
    subprocess.run([f"{tools}/tokenize", "-q", f"--threads={threads}", path], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def main(tools: str, gpt2: str, rounds: str = "5") -> None:
    text, times = prose(), {}
    with tempfile.TemporaryDirectory() as folder:
        plain, lines, word = Path(folder, "prose.txt"), Path(folder, "prose.jsonl"), Path(folder, "word.txt")
        megabytes = plain.write_bytes(text.encode()) / 1e6
        lines.write_text("".join(json.dumps({"text": d, "id": n}) + "\n" for n, d in enumerate(documents_of(text))))
        word.write_text("word")
        for _ in range(int(rounds)):
            for threads in THREADS:
                for name, path in ("text", plain), ("JSON Lines", lines), ("start-up", word):
                    times.setdefault((name, threads), []).append(our_seconds(tools, threads, path))
                for name in "gigatoken", "tiktoken":
                    times.setdefault((name, threads), []).append(peer_seconds(name, threads, gpt2, plain))

    def ratio(slow: tuple[str, int], fast: tuple[str, int]) -> str:
        ratios = [a / b for a, b in zip(times[slow], times[fast], strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    print(f"Tokenizing {megabytes:.1f} MB: the median of {rounds} interleaved rounds; ratios are to our plain text")
    for threads in THREADS:
        for name in "text", "JSON Lines", "gigatoken", "tiktoken":
            rate = megabytes / statistics.median(times[name, threads])
            print(f"{threads:3} threads  {name:11}{rate:7.1f} MB/s  {ratio((name, threads), ('text', threads))}")
    print(f"{THREADS[-1]} threads over 1: {ratio(('text', 1), ('text', THREADS[-1]))}")
    print(f"start-up: {1e3 * statistics.median(times['start-up', THREADS[-1]]):.0f} ms")


if __name__ == "__main__":
    time_peer(*sys.argv[2:]) if sys.argv[1] == "--peer" else main(*sys.argv[1:])
