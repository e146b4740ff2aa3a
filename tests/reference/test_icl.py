"""pack-icl beside NumPy, transformers and FAISS; what retrieval does for real text; and the method's effect."""

import csv
import itertools
import json
import random
import shlex
import statistics
import subprocess
import sys
from collections import Counter

import numpy
import pytest
import regex
import torch
from conftest import ROOT
from safetensors.torch import load_file
from test_training import error, stored
from torch.nn.functional import cross_entropy
from transformers import GPT2LMHeadModel

EACH_SOURCE = 400
ALONE = "\u3040-\u9fff"  # kana and ideographs
WORD = regex.compile(rf"(?V1)[[\p{{L}}\p{{M}}\p{{N}}]--[{ALONE}]]+|[\p{{L}}&&[{ALONE}]]")


def objects(output):
    return [line for line in map(json.loads, output.splitlines()) if line.get("kind") != "summary"]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture(scope="module")
def sources(task_folder):
    """Paragraphs without their labels, each with the name of its source."""

    def lines(task, name, encoding="utf-8"):
        return list((task_folder(task, "icl") / task / name).open(encoding=encoding))

    texts = {
        "sst": [line[2:] for line in lines("sst2", "stsa.binary.train")],
        "mr": [line[2:] for line in lines("mr", "rt-polarity.all", "cp1252")],
        "subj": [line[2:] for line in lines("subj", "subj.all", "cp1252")],
        "agnews": [" ".join(row[1:]) for row in csv.reader(lines("agnews", "test.csv")[1:])],
        "rte": [json.loads(line)["premise"] for line in lines("rte", "train.jsonl")],
        "cb": [json.loads(line)["premise"] for line in lines("cb", "train.jsonl")],
        "wikitext": [line for line in (task_folder("wikitext") / "wiki.test.raw").open() if 80 < len(line) < 600],
    }
    draw = random.Random(0)
    pool = [
        (text.strip(), name) for name, some in texts.items() for text in draw.sample(some, min(EACH_SOURCE, len(some)))
    ]
    return dict(draw.sample(pool, len(pool)))


@pytest.fixture(scope="module")
def pack(tool, sources):
    stream = tool("tokenize", "--format=jsonl", stdin=jsonl(sources))
    return lambda *options: objects(
        tool("pack-icl", "--presplit", "--mode=icl", "--json", "--val-paragraphs=0", *options, stdin=stream)
    )


def test_bm25_neighbours_are_the_nearest_by_bm25s(pack):
    import bm25s

    words = [WORD.findall(line["text"].casefold()) for line in pack("--paragraphs")]
    peer = bm25s.BM25(dtype="float64")
    peer.index(words, show_progress=False)
    rows = pack("--seq-len=8192")
    assert len(rows) > 0.99 * len(words)
    for row in rows:
        scores = peer.get_scores(words[row["query"]])
        scores[row["query"]] = 0
        best = numpy.sort(scores[scores > 0])[-16:]
        assert scores[row["demonstrations"]] == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dense_neighbours_are_numpys(pack, sources, tmp_path, dtype):
    vectors = numpy.random.default_rng(0).normal(size=(len(sources), 50)).astype(dtype)
    numpy.save(tmp_path / "vectors.npy", vectors)
    units = vectors.astype("float64") / numpy.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = units @ units.T - 9 * numpy.eye(len(units))
    found = numpy.array(
        [row["demonstrations"] for row in pack("--embeddings", tmp_path / "vectors.npy", "--seq-len=8192")]
    )
    assert numpy.take_along_axis(cosines, found, 1) == pytest.approx(numpy.sort(cosines)[:, -16:], abs=1e-6)
    assert (found == cosines.argsort()[:, -16:]).mean() > 0.999


def own_source_share(rows, sources):
    names = list(sources.values())
    return statistics.mean(names[other] == names[row["query"]] for row in rows for other in row["demonstrations"])


def test_retrieved_neighbours_come_from_the_querys_source(pack, sources):
    bm25, chance = (own_source_share(pack(f"--retriever={name}"), sources) for name in ("bm25", "random"))
    print(f"of {len(sources)} paragraphs {dict(Counter(sources.values()))}: BM25 {bm25:.3f}, random {chance:.3f}")
    assert bm25 > 2 * chance


def test_the_faiss_script_and_an_encoder_find_like_paragraphs(tool, sources, gpt2, tmp_path):
    few = dict(list(sources.items())[:300])
    stream = tool("tokenize", "--format=jsonl", stdin=jsonl(few))
    packing = ["pack-icl", "--presplit", "--mode=icl", "--shots=4", "--val-paragraphs=20"]
    (tmp_path / "paragraphs").write_bytes(tool(*packing, "--paragraphs", stdin=stream))
    subprocess.run(
        [sys.executable, ROOT / "pipelines/neighbours.py", tmp_path / "paragraphs", tmp_path / "ids.npy"], check=True
    )
    shares = {}
    for way in ("--retriever", "random"), ("--neighbours", tmp_path / "ids.npy"), ("--encoder", gpt2):
        rows = objects(tool(*packing, "--json", *way, stdin=stream))
        assert [len(row["demonstrations"]) for row in rows] == [4] * 300
        shares[way[0]] = own_source_share(rows, few)
    print(shares)
    assert min(shares["--neighbours"], shares["--encoder"]) > 2 * shares["--retriever"]


def test_filter_scores_are_transformers_and_favour_retrieval(pack, gpt2):
    options = ["--filter", gpt2, "--threshold=-99", "--seq-len=256", "--icl-rows=64"]
    retrieved, chance = pack(*options), pack(*options, "--retriever=random")
    model = GPT2LMHeadModel.from_pretrained(gpt2).eval().requires_grad_(False)

    def losses(ids):
        return cross_entropy(model(torch.tensor([ids[:-1]])).logits[0], torch.tensor(ids[1:]), reduction="none")

    for row in retrieved[:4]:
        ends, together = [0] + [at + 1 for at, token in enumerate(row["ids"]) if token == 198], losses(row["ids"])
        gains = [losses(row["ids"][start:end]) - together[start : end - 1] for start, end in itertools.pairwise(ends)]
        print(f"score {row['score']:.6f}, transformers {torch.cat(gains).mean().item():.6f}")
        assert row["score"] == pytest.approx(torch.cat(gains).mean().item(), abs=1e-3)

    scores = [[row["score"] for row in rows] for rows in (retrieved, chance)]
    means = [statistics.mean(some) for some in scores]
    spread = sum(statistics.variance(some) / len(some) for some in scores) ** 0.5
    print(f"mean scores {means[0]:.3f} and {means[1]:.3f}: {(means[0] - means[1]) / spread:.1f} standard errors apart")
    assert means[0] - means[1] > 3 * spread


@pytest.mark.parametrize("ratio", [0, 0.5, 1])
def test_the_mixed_loss_and_its_gradient_are_pytorchs(tool, english, tmp_path, ratio):
    (tmp_path / "merges").touch()
    stream = tool("tokenize", "--lines", "--merges", tmp_path / "merges", stdin=english[:5000].encode())
    packed = tool("pack-icl", "--presplit", "--seq-len=96", "--loss=query", stdin=stream)
    tool("shard", "-o", tmp_path / "data", stdin=packed)
    shape = "--layers=2 --heads=2 --width=32 --context=96 --batch-tokens=576 --micro-batch=4 --no-shuffle --steps=1"
    options = [*shape.split(), "--clip=0", "--ckpt-initial", "--val-every=0", "--json", f"--lm-ratio={ratio}"]
    ours = json.loads(tool("train", "--shards", tmp_path / "data", "--ckpt", tmp_path / "run", *options))
    tool("ckpt-convert", tmp_path / "run/initial.bin", "-o", tmp_path / "start")

    model, means = GPT2LMHeadModel.from_pretrained(tmp_path / "start").eval(), {}
    rows = objects(tool("tokenize", "--decode", "--json", stdin=packed))
    for kind in "icl", "lm":
        losses = []
        for row in [row for row in rows if row["kind"] == kind][:3]:
            ids = torch.tensor(row["ids"])
            losses.append(
                cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")[row["loss_from"] - 1 :]
            )
        means[kind] = torch.cat(losses).mean()
        assert ours[f"loss_{kind}"] == pytest.approx(means[kind].item(), abs=1e-5)
    loss = (means["icl"] + ratio * means["lm"]) / (1 + ratio)
    loss.backward()
    saved = load_file(tmp_path / "run/step_0.bin")
    gradients = {
        name.removeprefix("adamw.m."): moment / 0.1 for name, moment in saved.items() if name.startswith("adamw.m.")
    }
    worst = max(error(stored(gradients, name), tensor.grad) for name, tensor in model.named_parameters())
    print(f"loss within {abs(ours['loss'] - loss.item()):.1e}, gradients within {worst:.1e}")
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert worst < 1e-4


TASKS, INPUTS, PARAGRAPHS = 8, 32, 8000
WORDS = [a + b for a in "bcdfghjklmnp" for b in "abcdefghijklmnopqrstuvwx"]


def hidden_tasks(seed):
    """All tasks share the inputs, and each has answers of its own. Returns paragraphs, and items by their shots."""
    draw = random.Random(seed)
    words = draw.sample(WORDS, len(WORDS))
    inputs, answers = words[:INPUTS], [words[INPUTS * (task + 1) :][:INPUTS] for task in range(TASKS)]

    def paragraph(task):
        return " ".join(f"{inputs[i]} {answers[task][i]}" for i in draw.sample(range(INPUTS), 3))

    def item(shots):
        task, asked = draw.randrange(TASKS), draw.randrange(INPUTS)
        unseen = (
            text for text in iter(lambda: paragraph(task), None) if text not in seen and inputs[asked] not in text
        )
        shown = "".join(text + "\n" for text in itertools.islice(unseen, shots))
        return {"query": shown + inputs[asked], "choices": [own[asked] for own in answers], "gold": task}

    corpus = [paragraph(draw.randrange(TASKS)) for _ in range(PARAGRAPHS)]
    seen = set(corpus)
    return corpus, {shots: [item(shots) for _ in range(500)] for shots in (0, 4)}


def test_only_retrieved_rows_teach_a_model_to_use_demonstrations(tool, tmp_path):
    firsts = sorted({word[0] for word in WORDS})
    merges = [f"Ġ {a}" for a in firsts] + [f"{space}{word[0]} {word[1]}" for space in ("Ġ", "") for word in WORDS]
    (tmp_path / "merges").write_text("\n".join(merges))
    ways = {"retrieved": ["--retriever=bm25"], "random": ["--retriever=random"], "plain": ["--mode=lm"]}
    model = shlex.split(
        "--layers=2 --heads=2 --width=64 --context=49 --batch-tokens=1568 --steps=500 --lr=3e-3 --val-every=0"
    )
    accuracy = {(way, shots): [] for way in ways for shots in (0, 4)}
    for seed in range(3):
        corpus, items = hidden_tasks(seed)
        stream = tool("tokenize", "--format=jsonl", "--merges", tmp_path / "merges", stdin=jsonl(corpus))
        for way, options in ways.items():
            data, run = tmp_path / f"{way}{seed}", tmp_path / f"{way}{seed}.run"
            tool(
                "shard",
                "-o",
                data,
                stdin=tool("pack-icl", "--presplit", "--shots=6", "--seq-len=49", *options, stdin=stream),
            )
            tool("train", "--shards", data, "--ckpt", run, f"--seed={seed}", *model)
            for shots, some in items.items():
                lines = "".join(json.dumps(item) + "\n" for item in some).encode()
                accuracy[way, shots].append(
                    json.loads(tool("evaluate", "--json", "--task=choice", "--data=-", run, stdin=lines))["acc"]
                )
    print(*accuracy.items(), sep="\n")
    gains = {way: [b - a for a, b in zip(accuracy[way, 0], accuracy[way, 4], strict=True)] for way in ways}
    assert min(gains["retrieved"]) > 0.3 + max(gains["random"] + gains["plain"])
