"""OpenAI's GPT-2 124M, in our tools and in transformers."""

import json

import pytest
import torch
from transformers import GPT2LMHeadModel


@pytest.fixture(scope="module")
def model(gpt2):
    return GPT2LMHeadModel.from_pretrained(gpt2).eval().requires_grad_(False)


@pytest.mark.parametrize("prompt", ["Once upon a time", "The capital of France is", "日本語の文章は"])
def test_greedy_text_is_the_same(tool, gpt2, model, encoding, prompt):
    ids = torch.tensor([encoding.encode_ordinary(prompt)])
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=48, do_sample=False)[0].tolist()
    found = tool("sample", "--prompt", prompt, "--temperature", 0, "--tokens", 48, gpt2).decode()
    assert found == encoding.decode([token for token in expected if token != 50256]) + "\n"


def test_the_loss_on_a_text_is_the_same(tool, gpt2, model, encoding, english, tmp_path):
    (tmp_path / "text").write_text(english[:10_000])
    ids = torch.tensor([[50256, *encoding.encode_ordinary(english[:10_000])][:1024]])
    found = json.loads(tool("evaluate", "--task", "loss", "--json", "--limit", 1023, "--data", tmp_path / "text", gpt2))
    assert found["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


def test_hellaswag_choices_are_the_same_on_200_items(tool, gpt2, model, encoding, hellaswag):
    output = tool("evaluate", "--task", "hellaswag", "--per-item", "--json", "--limit", 200, "--data", hellaswag, gpt2)
    *ours, summary = map(json.loads, output.splitlines())
    assert len(ours) == 200
    for found, item in zip(ours, map(json.loads, hellaswag.read_text().splitlines()[:200]), strict=True):
        context = encoding.encode_ordinary(item["ctx"])
        endings = [encoding.encode_ordinary(" " + ending) for ending in item["endings"]]
        rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(context + ending) for ending in endings], batch_first=True)
        logits = model(rows, logits_to_keep=rows.shape[1] - len(context) + 1).logits.log_softmax(-1)
        losses = [-logits[i, range(len(ending)), ending] for i, ending in enumerate(endings)]
        assert found["choice"] == min(range(4), key=lambda i: losses[i].sum())  # noqa: B023
        assert found["choice_norm"] == min(range(4), key=lambda i: losses[i].mean())  # noqa: B023
    print(f"acc {summary['acc']}, acc_norm {summary['acc_norm']}")
