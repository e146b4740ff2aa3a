#!/usr/bin/env bats
# Each folder of released/ is what tests/fuzz/samples.sh wrote with that release's tools. None is ever changed.
# A folder after-VERSION has only the kinds of file that came after that release.
load common

# Runs a check in a copy of each release's folder that has FILE.
in_each() { # FILE CHECK
    local found=("$BATS_TEST_DIRNAME"/released/*/"$1") file
    for file in "${found[@]}"; do
        echo "release $(basename "${file%/*}")"
        cp -R "${file%/*}" "$BATS_TEST_TMPDIR/copy"
        cd "$BATS_TEST_TMPDIR/copy" || return
        "$2"
        cd ..
        rm -r copy
    done
}

documents() {
    for stream in gpt2.tok own.tok <(shard -q --cat shards); do tokenize --decode --lines "$stream" | cmp - text; done
    for stream in wide.tok <(shard -q --cat wide); do same "$(tokenize --decode --ids "$stream")" "1 70000 3"; done
    shard -q --verify shards
}

@test "released streams and shards give back their text" { in_each shards documents; }

paused_run() {
    ckpt-inspect -q --verify run >/dev/null
    same "$(digest run)" "$(cat digest)"
    train -q --config run/resolved.conf --ckpt anew
    train -q --config run/resolved.conf --ckpt run
    near "$(curve run)" "$(curve anew)" 1e-4
    [ -e run/step_3.bin ]
}

@test "a released run resumes from its checkpoint, and its config repeats it" { in_each run paused_run; }

sharded_run() {
    cp -R run alone
    train -q --config run/resolved.conf --ckpt alone
    "${MPIRUN[@]}" -n 3 train -q --config run/resolved.conf --ckpt run --zero 3 --threads 1
    near "$(curve run)" "$(curve alone)" 1e-5
    ckpt-inspect -q --verify run/step_3.bin
}

@test "a released run resumes on three ranks at ZeRO stage 3" { in_each run sharded_run; }

# Up to 0.2.0, end-of-text was no target in a padded row, validation did not pad, and --init was known only by name.
tuned_run() {
    tune() {
        train -q --shards shards --init "$@" --pad-documents --batch-tokens 32 --steps 6 --lr 1e-2 --val-every 2 \
            --ckpt tuned --resume-from 0 --skip-data 1
    }
    tune hf --stop-after 1
    tune hf/ --stop-after 1
    tune llmc.bin
    near "$(curve tuned)" "$(cat tuned.losses)" 1e-5
    absent 'tuned/abandoned-*'
}

@test "a released run that pads its rows keeps its rule, and does not go back a second time" { in_each tuned tuned_run; }

packed_rows() {
    rows() { tokenize --decode --json "$1" | sort; }
    same "$(rows <(shard -q --cat packed))" "$(rows packed.tok)"
    rows packed.tok | jq -r 'select(.kind == "icl") | .text' | sort -u | grep . | cmp - <(sort text)
    train -q --shards packed --ckpt out --layers 1 --heads 1 --width 4 --batch-tokens 96 --steps 1
}

@test "released packed rows hold their paragraphs, and train" { in_each packed packed_rows; }

exports() {
    same "$(digest hf) $(digest llmc.bin)" "$(cat digest) $(cat digest)"
    near "$(ckpt-inspect --json --diff run bf16.bin | jq .max_difference)" 0 "1 / 256"
}

@test "released exports hold the run's weights" { in_each hf exports; }

whole_tokenizer() {
    for stream in pipeline.tok <(shard -q --cat pipeline); do tokenize --decode --lines "$stream" | cmp - text; done
    tokenize -q --lines --tokenizer pipeline.bin text | cmp - pipeline.tok
    evaluate -q --json --task loss --data pipeline pipeline.bin | jq -e '.loss > 0'
}

@test "released files that carry a tokenizer.json still have all of it" { in_each pipeline.tok whole_tokenizer; }

later_attention() {
    sample -q --logprobs --temperature 0 --tokens 8 --prompt 'the cat' grouped.bin >found
    near "$(jq -c '[.ids, .logprobs]' found)" "$(jq -c '[.ids, .logprobs]' grouped.sample)" 1e-5
}

@test "a released model with grouped keys, windows and a start token samples as it did" { in_each grouped.bin later_attention; }

conversations() {
    expected=$(jq -c '"<|endoftext|>User: \(.prompt)\n\nAssistant: \(.completion)<|endoftext|>"' chats.jsonl)
    for stream in chats.tok <(shard -q --cat chats); do same "$(tokenize --decode --json "$stream" | jq -c .text)" "$expected"; done
    for model in chat.bin chat-hf; do tokenize -q --tokenizer $model chats.jsonl | cmp - chats.tok; done
    train -q --shards chats --init chat.bin --ckpt out --steps 1
}

@test "released conversations keep their text, and models their template" { in_each chats.tok conversations; }

@test "this version has its folder" {
    version=$(train --version)
    [[ -e $BATS_TEST_DIRNAME/released/${version##* }/digest ]]
}
