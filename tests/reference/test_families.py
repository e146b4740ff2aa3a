"""Llama, Mistral and Qwen beside transformers: coming in, trained on, and going out."""

import json

import pytest
import torch
from families import FAMILIES, greedy_sample, log_probability_gap, save_family
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer
from safetensors.torch import load_file
from test_training import error
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "First Citizen:\nBefore we proceed any further, hear me speak."
CHAT = [{"role": "user", "content": "Speak."}]


def load(folder, **options):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(loading.values())
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_comes_in_and_goes_out(tool, tmp_path, family):
    model, tokenizer = save_family(family, tmp_path / "in")
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 1
    gap = log_probability_gap(tool, tmp_path / "in", model, tokenizer, PROMPT)
    print(f"log-probabilities within {gap:.1e}")
    assert gap < 1e-4

    tool("ckpt-convert", tmp_path / "in", "-o", tmp_path / "out")
    back, back_tokenizer = load(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    assert type(back) is type(model)
    assert back_tokenizer.encode(PROMPT) == tokenizer.encode(PROMPT)
    assert back_tokenizer.apply_chat_template(CHAT) == tokenizer.apply_chat_template(CHAT)
    ids = torch.randint(len(tokenizer), (2, 150))
    assert error(back(ids).logits, model(ids).logits) < 1e-6

    # What we write has transformers 4's keys.
    assert log_probability_gap(tool, tmp_path / "out", model, tokenizer, PROMPT) == gap


@pytest.fixture
def follow(tool, tmp_path, english):
    """Trains for ten steps here and in PyTorch, and returns the largest gap between the losses."""

    def run(folder, model, tokenizer, rows, length, lr, masked=False):
        records = "".join(json.dumps({"text": text}) + "\n" for text in english[:60_000].split("\n\n"))
        stream = tool("tokenize", "--format=jsonl", "--tokenizer", folder, stdin=records.encode())
        tool("shard", "-o", tmp_path / "data", "--val-fraction=0", stdin=stream)
        lines = tool("tokenize", "--decode", "--ids", stdin=stream).splitlines()
        ids = torch.tensor([int(word) for line in lines for word in [tokenizer.eos_token_id, *line.split()]])
        options = f"""--json --no-shuffle --seq-len {length} --batch-tokens {rows * length} --micro-batch 2 --steps 10
                      --lr {lr} --warmup 0 --schedule constant --weight-decay 0.1 --val-every 0
                      --mask-documents={masked}"""
        folders = ["--shards", tmp_path / "data", "--init", folder, "--ckpt", tmp_path / "run"]
        metrics = list(map(json.loads, tool("train", *folders, *options.split()).splitlines()))

        model.get_input_embeddings().padding_idx = None  # lmpipe trains every row of the table.
        by_rank = {rank: [p for p in model.parameters() if p.dim() == rank] for rank in (1, 2)}
        groups = [{"params": by_rank[1], "weight_decay": 0}, {"params": by_rank[2], "weight_decay": 0.1}]
        optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))
        gaps = []
        for step, line in enumerate(metrics):
            part = ids[step * rows * length :][: rows * length + 1]
            inputs = part[:-1].view(rows, length)
            logits = logits_of_documents(model, inputs, tokenizer.eos_token_id) if masked else model(inputs).logits
            loss = functional.cross_entropy(logits.flatten(0, 1).double(), part[1:])
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            gaps.append(abs(line["loss"] - loss.item()))
            assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        print(f"{len(gaps)} losses within {max(gaps):.1e}")
        assert len(gaps) == 10
        return max(gaps)

    return run


def logits_of_documents(model, rows, end_of_text):
    """Each document is given to the model by itself."""

    def of_row(row):
        starts = [at for at in range(1, len(row)) if row[at] == end_of_text]
        return torch.cat([model(document[None]).logits[0] for document in row.tensor_split(starts)])

    return torch.stack([of_row(row) for row in rows])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("family", ["llama3", "mistral, window", "qwen2, windows", "qwen3, windows and yarn"])
def test_training_a_family_follows_pytorch(tool, tmp_path, follow, family, masked):
    model, tokenizer = save_family(family, tmp_path / "in")
    assert follow(tmp_path / "in", model, tokenizer, rows=3, length=130, lr=1e-3, masked=masked) < 1e-4

    # The run keeps its family, its start token and its chat template.
    tool("ckpt-convert", tmp_path / "run", "-o", tmp_path / "out")
    back, back_tokenizer = load(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    assert type(back) is type(model)
    assert back_tokenizer.apply_chat_template(CHAT) == tokenizer.apply_chat_template(CHAT)
    assert log_probability_gap(tool, tmp_path / "run", back, tokenizer, PROMPT) < 1e-4
    assert log_probability_gap(tool, tmp_path / "run", model, back_tokenizer, PROMPT) < 1e-2


def test_smollm2_gives_transformers_log_probabilities_and_greedy_text(tool, smollm2, english):
    model, tokenizer = load(smollm2), AutoTokenizer.from_pretrained(smollm2)
    gap = log_probability_gap(tool, smollm2, model, tokenizer, english[:1500], tokens=30)
    print(f"log-probabilities within {gap:.1e}")
    assert gap < 1e-3
    for prompt in "The history of the printing press", "def fibonacci(n):", "In 1969, 3 men":
        ids = torch.tensor([tokenizer.encode(prompt)])
        made = model.generate(ids, do_sample=False, max_new_tokens=40)[0, ids.shape[1] :]
        assert greedy_sample(tool, smollm2, prompt, 40)["text"] == tokenizer.decode(made, skip_special_tokens=True)


def test_training_smollm2_follows_pytorch(smollm2, follow):
    model, tokenizer = load(smollm2), AutoTokenizer.from_pretrained(smollm2)
    assert follow(smollm2, model, tokenizer, rows=2, length=64, lr=1e-4) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_any_float_type_comes_in(tool, tmp_path, dtype):
    model, _ = save_family("qwen3", tmp_path / "unused")
    table = model.model.embed_tokens.weight.data
    every_byte = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn if dtype.itemsize > 1 else dtype)
    table[:4] = every_byte.float().nan_to_num(0, 0, 0).view(4, 64)
    model.to(dtype).save_pretrained(tmp_path / "in")
    tool("ckpt-convert", tmp_path / "in", "-o", tmp_path / "out")
    stored, ours = load_file(tmp_path / "in/model.safetensors"), load_file(tmp_path / "out/model.safetensors")
    assert {values.dtype for values in stored.values()} == {dtype}
    assert all(torch.equal(ours[name], values.float()) for name, values in stored.items())


def test_fp16_is_rounded_as_pytorch_rounds_it(tool, tmp_path):
    model, _ = save_family("llama2", tmp_path / "unused")
    table = model.model.embed_tokens.weight.data
    table *= torch.logspace(-8, 4, len(table))[:, None]
    table[0, :5] = torch.tensor([65519, 2.0**-25, 1.5 * 2.0**-24, 1 + 2.0**-11, 1 + 3 * 2.0**-11])
    model.save_pretrained(tmp_path / "in")
    tool("ckpt-convert", tmp_path / "in", "--precision=fp16", "-o", tmp_path / "out")
    ours = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(ours[name], values.half()) for name, values in model.state_dict().items())


def test_sampling_stops_where_generate_does(tool, tmp_path):
    model, tokenizer = save_family("llama3", tmp_path / "in")
    made = greedy_sample(tool, tmp_path / "in", PROMPT, 30)["ids"]
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, made[-1]]
    model.generation_config.save_pretrained(tmp_path / "in")
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    expected = model.generate(ids, do_sample=False, max_new_tokens=40)[0, ids.shape[1] : -1].tolist()
    tool("ckpt-convert", tmp_path / "in", "-o", tmp_path / "out")
    for folder in "in", "out":
        sample = greedy_sample(tool, tmp_path / folder, PROMPT, 40)
        assert (sample["ids"], sample["ended_by"]) == (expected, "end_of_text")
    assert load(tmp_path / "out").generation_config.eos_token_id == model.generation_config.eos_token_id


@pytest.mark.parametrize("family", ["llama3", "mistral"])
def test_tasks_get_the_start_token_as_in_the_harness(tool, tmp_path, english, family):
    model, tokenizer = save_family(family, tmp_path / "in")
    harness = HFLM(pretrained=model, tokenizer=tokenizer, softmax_dtype="float64")

    def evaluate(task, name):
        words = ["--task", task, "--data", tmp_path / name, "--per-item", "--json", tmp_path / "in"]
        return list(map(json.loads, tool("evaluate", *words).splitlines()))[:-1]

    (tmp_path / "items.jsonl").write_text(json.dumps({"goal": "Speak.", "sol1": "we know", "sol2": "no", "label": 0}))
    requests = [Instance("", {}, ("Question: Speak.\nAnswer:", choice), 0) for choice in (" we know", " no")]
    expected = [-value for value, _ in harness.loglikelihood(requests, disable_tqdm=True)]
    assert evaluate("piqa", "items.jsonl")[0]["losses"] == pytest.approx(expected, abs=1e-4)

    page = " = Title = \n" + " ".join(english[:900].split()) + "\n"
    (tmp_path / "page.txt").write_text(page)
    request = Instance("", {}, (wikitext_detokenizer({"page": page}),), 0)
    (expected,) = harness.loglikelihood_rolling([request], disable_tqdm=True)
    assert sum(window["loss"] for window in evaluate("wikitext:harness", "page.txt")) == pytest.approx(
        -expected, rel=1e-6
    )


# transformers has no class for any of these.
OUR_OWN = {
    "fast": "--preset fast --init-zero=no",
    "slm": "--preset slm --pad-documents=no",
    "grouped gpt2": "--kv-heads 2 --head-size 12 --window 5,0 --scale-by-layer --embedding-norm --activation gelu",
    "windows": "--preset myllm --qkv-bias --qk-norm-gain --window 4,9 --rope-scaling yarn --rope-factor 2 --kv-heads 1",
    "later records": "--preset fast --init-zero=no --value-gate --residual-scale --smear --backout --kv-heads 2",
    "values": "--positions rope --rope-scaling llama3 --rope-factor 4 --rope-base 90 --value-residual --kv-heads 2",
}


@pytest.mark.parametrize("shape", OUR_OWN)
def test_any_other_model_goes_out_with_its_own_code(tool, tmp_path, english, monkeypatch, shape):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "merges").touch()
    stream = tool("tokenize", "--merges", tmp_path / "merges", stdin=english[:50_000].encode())
    tool("shard", "-o", tmp_path / "data", stdin=stream)
    options = f"""{OUR_OWN[shape]} --layers 3 --heads 4 --width 32 --context 130 --batch-tokens 520 --steps 30 --lr 1e-2
                  --warmup 1 --val-every 0 --eval-every 0 --sample-every 0"""
    tool("train", "--shards", tmp_path / "data", "--ckpt", tmp_path / "run", *options.split())
    tool("ckpt-convert", tmp_path / "run", "-o", tmp_path / "out")
    model = load(tmp_path / "out", trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True, padding_side="left")
    assert type(model).__name__ == "LmpipeForCausalLM"
    gap = log_probability_gap(tool, tmp_path / "run", model, tokenizer, PROMPT)
    print(f"log-probabilities within {gap:.1e}")
    assert gap < 1e-4

    # generate() uses the KV cache, and here pads one prompt on the left.
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [PROMPT, "All:"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    made = model.generate(**batch, do_sample=False, max_new_tokens=20)[:, batch["input_ids"].shape[1] :]
    assert made.tolist() == [greedy_sample(tool, tmp_path / "run", prompt, 20)["ids"] for prompt in prompts]

    ids = torch.tensor([tokenizer.encode(PROMPT)])
    output = model(ids, labels=ids)
    assert output.loss.item() == pytest.approx(functional.cross_entropy(output.logits[0, :-1], ids[0, 1:]).item())
    model.save_pretrained(tmp_path / "again")
    assert json.loads(tool("ckpt-inspect", "--json", "--diff", tmp_path / "run", tmp_path / "again"))["same_weights"]
