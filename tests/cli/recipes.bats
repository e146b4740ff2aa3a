#!/usr/bin/env bats
# Presets, the options that they are made of, and watching a run.
load common

plan() { train -q --dry-run --json "$@"; }
items() { echo '{"ctx": "the cat", "endings": ["sat on", "dog the"], "label": 0}' >items; }

@test "the presets have their published sizes" {
    for pair in gpt2:124439808 mistral:124439808 myllm:320145408 gpt2-medium:354823168 gpt2-large:774030080 gpt2-xl:1557611200; do
        same "$(plan --preset "${pair%:*}" 2>/dev/null | jq .parameters)" "${pair#*:}"
    done
    same "$(plan --preset slm --tokens 81.92M | jq -c '[.parameters, .steps]')" "[$((2 * 50257 * 768 + 1024 * 768 + 12 * (11 * 768 + 4) * 768 + 2 * 768)),10000]"
    refused 2 "no length of its own" plan --preset slm
}

@test "every preset that is listed trains, at a small size" {
    make_data
    items
    train_small --ckpt base
    same "$(train --preset list | cut -d ' ' -f 1 | LC_ALL=C sort | xargs)" "chat fast fast-tiny finetune gpt2 gpt2-large gpt2-medium gpt2-xl mistral myllm nano picl slm speedrun speedrun-tiny tiny"
    for preset in $(train --preset list | cut -d ' ' -f 1); do
        case $preset in picl | finetune | chat) start=(--init base) ;; *) start=() ;; esac
        train_small --ckpt "$preset" --preset "$preset" "${start[@]}" --eval hellaswag=items --val-tokens 64
        metric "$preset" loss | jq -e 'length == 12 and (.[9:] | add) < (.[:3] | add)'
        sample -q --tokens 20 "$preset" >/dev/null
    done
}

# To fast's 162,167,808 come six value tables of 50,257 x 768, 36 + 1 gates of 16, and 12 + 2 gains of 768.
@test "a preset has the values of its base's base" {
    same "$(plan --preset speedrun | jq -c '[.parameters, .config.context, .config.norm, .config.heads]')" \
        "[$((162167808 + 6 * 50257 * 768 + 37 * 16 + 14 * 768)),1024,\"rms\",6]"
}

@test "a model with few layers takes its preset's last windows, but a user's are never cut" {
    same "$(plan --preset speedrun --layers 2 | jq -c .config.window)" "$(plan --preset fast --window 256,0 | jq -c .config.window)"
    refused 2 "4 windows for 2 layers" plan --preset speedrun --layers 2 --window 256,256,256,0
}

@test "a mistyped preset or value is given the nearest" {
    refused 2 "did you mean mistral?" plan --preset mistrel
    echo 'activation = swigul' >a.conf
    refused 2 "did you mean swiglu?" plan --config a.conf
    refused 2 "RoPE turns pairs" plan --positions rope --width 12
}

@test "--dropout replaces a preset's rates, and a single place's goes over it" {
    rates='.config | [with_entries(select(.key | startswith("dropout")))[]]'
    same "$(plan --preset myllm --eval-every 0 | jq -c "$rates")" "[0,0,0.1,0,0.15]"
    same "$(plan --preset myllm --eval-every 0 --dropout-attention 0 --dropout 0.2 | jq -c "$rates")" "[0.2,0,0.2,0.2,0]"
}

@test "each place's dropout changes the loss, and the micro-batch does not change its bits" {
    make_data
    toy folder model
    run=(train -q --shards data --init model --batch-tokens 96 --steps 2 --lr 0)
    "${run[@]}" --ckpt none
    for place in embedding attention attention-branch mlp-branch activation; do
        "${run[@]}" --ckpt "$place" "--dropout-$place" 0.3
        "${run[@]}" --ckpt "$place-1" "--dropout-$place" 0.3 --micro-batch 1
        near "$(metric "$place-1" loss)" "$(metric "$place" loss)" 1e-5
        run -1 near "$(metric "$place" loss)" "$(metric none loss)" 1e-3
        same "$(metric "$place" val_loss)" "$(metric none val_loss)"
    done
}

@test "recomputation saves memory and changes no bit" {
    make_data
    for shape in "" "--activation swiglu --positions rope --no-projection --dropout-activation 0.1" \
        "--value-gate --value-residual --residual-scale --smear --backout --kv-heads 1"; do
        read -ra shape <<<"$shape"
        rm -rf kept again
        train_small --ckpt kept --layers 3 --dropout 0.1 "${shape[@]}"
        train_small --ckpt again --layers 3 --dropout 0.1 "${shape[@]}" --recompute
        same "$(digest again)" "$(digest kept)"
    done
    (($(plan --preset gpt2 --micro-batch 64 --recompute 2>/dev/null | jq .memory_bytes) < $(plan --preset gpt2 --micro-batch 64 2>/dev/null | jq .memory_bytes) / 3))
}

@test "the init schemes have their deviations" {
    make_data
    spread() {
        rm -rf out
        train_small --ckpt out --width 160 --layers 4 --steps 1 --lr 0 --val-every 0 "$@"
        ckpt-inspect --json --tensors out | jq -c '[.tensors[] | select(.name | test("0.*(expand|contract).weight")).std]'
    }
    near "$(spread)" "[0.02, 0.00707]" 2e-4
    near "$(spread --init-scheme myllm)" "[0.05, 0.01976]" 4e-4
    near "$(spread --init-scheme plain --init-mlp-by-depth)" "[0.02, 0.01]" 2e-4
}

@test "validation gives perplexity, accuracy and bits per byte" {
    repeat 500 'hello worlds' | tr '\n' ' ' >text
    tokenize_bytes text | shard -q -o data
    train_small --ckpt out --steps 150
    jq -es 'last | (.val_perplexity / (.val_loss | exp) - 1 | fabs) < 1e-9 and .val_accuracy > 0.9
        and (.val_bits_per_byte * (2 | log) - .val_loss | fabs) < 1e-9' out/metrics.jsonl
    tokenize -q text | shard -q -o words
    train -q --shards words "${SMALL[@]}" --steps 1 --ckpt two
    near "$(jq -s 'last | .val_loss / (2 | log) / .val_bits_per_byte' two/metrics.jsonl)" 6.5 0.05
}

@test "tasks and samples come at their intervals, equal the tools', and change no bit" {
    make_data
    items
    sentences 5 >text
    train_small --ckpt plain --dropout 0.1 --val-every 0
    train_small --ckpt out --dropout 0.1 --val-every 4 --eval hellaswag=items --eval loss=text --eval-every 5 --prompt the --prompt "a d" --samples 2 --sample-every 7
    same "$(digest out)" "$(digest plain)"
    same "$(jq -sc '[map(select(.eval).step), map(select(.prompt).step)] | map(unique)' out/metrics.jsonl)" "[[4,9,11],[6,11]]"
    near "$(metric out eval.loss | jq last)" "$(evaluate -q --json --task loss --data text out | jq .loss)" 1e-6
    same "$(metric out sample | jq -c '.[-2:]')" "$(sample -q --json --prompt "a d" --samples 2 --tokens 50 --top-k 50 --temperature 1 out | jq -sc 'map(.text)')"
}

@test "missing evaluation data is found before anything is written" {
    make_data
    refused 1 "fetch.sh hellaswag" train_small --ckpt out --eval hellaswag
    refused 1 "absent" train_small --ckpt out --eval loss=absent
    [ ! -e out ]
}

@test "the folder keeps the log of every start, even under -q" {
    make_data
    train_small --ckpt out --stop-after 2
    train_small --ckpt out
    [[ $(<out/train.log) == ==*lmpipe*parameters*"step     0  loss"*epoch*paused*==*"resuming at step 2"*finished* ]]
    grep -q 'lmpipe [0-9]' out/resolved.conf
}

@test "fast-tiny keeps its bits across threads, pauses and recomputing, and starts from even odds" {
    make_data
    train_small --preset fast-tiny --dropout 0.1 --ckpt whole --threads 1
    train_small --preset fast-tiny --dropout 0.1 --ckpt parts --threads 3 --stop-after 5
    train_small --preset fast-tiny --dropout 0.1 --ckpt parts --recompute
    same "$(digest parts)" "$(digest whole)"
    near "$(metric whole loss | jq first)" "$(jq -n '257 | log')" 1e-6
    refused 1 "--optimizer was" train_small --preset fast-tiny --dropout 0.1 --ckpt parts --optimizer adamw
}

# Two of three blocks have a value embedding, each of one KV head of 8, for 257 ids.
@test "value embeddings learn at the embeddings' rate and add no FLOPs, and the backout starts at a fifth" {
    make_data
    local shape=(--layers 3 --kv-heads 1 --backout --steps 2)
    train_small --ckpt with "${shape[@]}" --value-embeddings --ckpt-initial --lr-scale-embedding 0
    train_small --ckpt without "${shape[@]}"
    same "$(ckpt-inspect --compare --json with without | jq -sc '[.[0].parameters - .[1].parameters, .[0].flops - .[1].flops]')" \
        "[$((257 * 2 * 8)),0]"
    same "$(ckpt-inspect --json --diff with/initial.bin with | jq -c '[.tensors[].name | select(test("value|backout"))]')" '["backout_gain"]'
    near "$(ckpt-inspect --json --tensors with/initial.bin | jq '.tensors[] | select(.name == "backout_gain") | [.min, .max]')" "[-0.2, -0.2]" 1e-7
    for format in llmc gguf; do refused 1 "--value-embeddings, --backout" ckpt-convert with --to $format -o exported; done
}

@test "a group whose rate is scaled to 0 stays as it began" {
    make_data
    train_small --ckpt out --ckpt-initial --untied-head --lr-scale-embedding 0 --lr-scale-matrices 0 --layers 1
    same "$(ckpt-inspect --json --diff out/initial.bin out | jq -c '[.tensors[].name | select(test("norm|bias") | not)]')" '["head.weight"]'
}

@test "--decay-last follows the run's length, and gives way to --decay-from" {
    start() { plan --preset fast-tiny "$@" | jq -c '.config | [."decay-from", ."momentum-warmup"]'; }
    same "$(start --steps 200) $(start --steps 200 --decay-from 7) $(start --steps 2000 --decay-last 0.1)" "[100,20] [7,20] [1800,100]"
}
