#!/usr/bin/env bats
load common

LLAMA=(--norm rms --positions rope --activation swiglu)
loss_of() { evaluate -q --json --task loss --data data "$1" | jq .loss; }

@test "every form gives back the same weights and scores" {
    make_data
    train_small --ckpt out
    for form in hf weights; do
        ckpt-convert -q out --to $form -o $form
        same "$(digest $form) $(loss_of $form)" "$(digest out) $(loss_of out)"
    done
    refused 0 "no place for this model's tokenizer" ckpt-convert hf --to llmc -o llmc
    same "$(digest llmc)" "$(digest out)"
    same "$(ckpt-inspect --json weights | jq .step)" 11
    refused 1 "holds only weights" train_small --ckpt again --resume-from weights
}

# bats test_tags=slow,no-sanitizers
@test "a model of twice the memory allowed is converted to every form, averaged, compared and verified" {
    make_data
    train_small --ckpt out --layers 20 --width 256 --steps 1 --val-every 0
    local limit=$((4 * $(ckpt-inspect --json out | jq .parameters) / 2 / 1024))
    limited() { (ulimit -d $limit && "$@"); }
    for form in hf weights llmc; do
        limited ckpt-convert -q out --to $form -o $form
        same "$(limited digest $form)" "$(digest out)"
    done
    limited ckpt-convert -q --average out hf --to weights -o mean
    limited ckpt-inspect --verify --tensors out
    limited ckpt-inspect --json --diff mean out | jq -e .same_weights
    limited ckpt-convert -q out --to gguf -o limited.gguf
    ckpt-convert -q out --to gguf -o free.gguf
    cmp limited.gguf free.gguf
}

@test "Llama's shape, an untied head and exact GELU travel through Hugging Face" {
    make_data
    for options in "${LLAMA[*]}" "${LLAMA[*]} --no-bias --untied-head" "--untied-head --activation gelu --scale-by-layer --mlp-width 24"; do
        # shellcheck disable=SC2086 # several words
        train_small --ckpt out --steps 2 $options
        ckpt-convert -q out -o hf --force
        same "$(ckpt-inspect --json --diff hf out | jq -c '[.same_weights, .config]')" '[true,{}]'
        rm -r out
    done
}

@test "a model without biases gets zeros" {
    make_data
    train_small --ckpt out --no-bias
    ckpt-convert -q out -o hf
    near "$(loss_of hf)" "$(loss_of out)" 1e-6
}

@test "bf16 is half the size, and the nearest value in every form" {
    toy folder model "" 1.0117187
    for form in hf llmc weights; do ckpt-convert -q model --to $form --precision bf16 -o $form 2>/dev/null; done
    same "$(digest llmc) $(digest weights)" "$(digest hf) $(digest hf)"
    ckpt-inspect --json --diff weights model | jq -e '.tensors | length == 1 and first.max_difference <= 1 / 256'
    ckpt-inspect --verify weights >/dev/null
    (($(stat -c %s hf/model.safetensors) < $(stat -c %s model/model.safetensors) * 3 / 5))
}

@test "llm.c's file has its header, and each tensor of all layers together" {
    toy folder model
    ckpt-convert -q model --to llmc -o model.bin 2>/dev/null
    PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$ROOT/tests/cli python3 -c '
import struct, toy
values = toy.WEIGHTS["wte.weight"] + [0] * (384 - 260) * 8 + toy.WEIGHTS["wpe.weight"]
for layer in "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj":
    for name in (f"h.{h}.{layer}.{part}" for part in ("weight", "bias") for h in range(2)):
        outputs = toy.SHAPES[name][-1]
        values += [value for out in range(outputs) for value in toy.WEIGHTS[name][out::outputs]]
values += toy.WEIGHTS["ln_f.weight"] + toy.WEIGHTS["ln_f.bias"]
header = struct.pack("<8i992x", 20240326, 3, 16, 260, 2, 2, 8, 384)
open("expected", "wb").write(header + struct.pack(f"<{len(values)}f", *values))'
    cmp model.bin expected
    truncate -s -4 model.bin
    refused 1 "its header calls for" ckpt-inspect model.bin
}

@test "what a form cannot express is refused by its option, and leaves nothing" {
    make_data
    train_small --steps 1 --ckpt llama "${LLAMA[@]}"
    train_small --steps 1 --ckpt odd --no-projection --norm rms
    refused 1 "llm.c cannot express this model's --norm rms, --positions rope, --activation swiglu" ckpt-convert llama --to llmc -o x
    refused 1 "cannot express this model's --norm rms, --no-projection" ckpt-convert odd --to gguf -o x
    toy folder broken "" inf
    refused 1 "norm.weight has values that are not finite" ckpt-convert broken -o x
    refused 1 "cannot write" with_full_disk 8 ckpt-convert llama -o x
    absent 'x*'
}

@test "nothing is replaced unasked, and bare ids stay bare" {
    seq 3000 | tokenize -q --format ids --vocab-size 50257 | shard -q -o data
    train_small --ckpt out --steps 1
    toy folder model
    before=$(contents model)
    refused 1 "model is not empty" ckpt-convert out -o model
    refused 1 "--force replaces it" ckpt-convert out --to weights -o model/config.json
    same "$(contents model)" "$before"
    ckpt-convert -q out -o model --force
    same "$(ls model) $(ckpt-inspect --json --diff model out | jq -c .config)" $'config.json\nmodel.safetensors {}'
}

@test "pickled weights get the line that converts them" {
    toy folder "it's"
    mv "it's"/model.safetensors kept
    printf 'PK\3\4 and more' >"it's/pytorch_model.bin"
    refused 1 "save_pretrained(sys.argv[1])' 'it'\''s'" sample "it's"
    refused 1 "save_pretrained" sample "it's/pytorch_model.bin"
    echo '{"weight_map": {"wte.weight": "../kept"}}' >"it's/model.safetensors.index.json"
    refused 1 "must name a file of this folder" sample "it's"
}
