#!/usr/bin/env bats
# Masks of documents, and how the options of attention go with the rest of train.
load common

WIDE=(--heads 4 --kv-heads 2 --head-size 6 --window "5,0" --positions rope --rope-scaling yarn --rope-factor 2 --qkv-bias
    --qk-norm-gain --mask-documents --optimizer muon --context 48 --batch-tokens 240 --steps 6)

@test "under --mask-documents a row's loss is that of its documents alone, in training, validation and evaluate" {
    toy folder model
    printf 'one\n' >a
    printf 'x' >b
    printf 'the third' >c
    printf 'more' >d
    # With their end-of-text tokens the first three are 5, 2 and 10 long, so a row of 16 ends with the third's last letter.
    tokenize_bytes a b c d >stream
    shard -q -o data stream --val stream
    expected=$(jq -n "($(toy document a) + $(toy document b) + 9 * $(toy loss c 16)) / 16")
    unchanging=(train -q --shards data --init model --no-shuffle --batch-tokens 16 --val-tokens 16 --steps 1 --lr 0)
    "${unchanging[@]}" --ckpt masked --mask-documents
    near "$(curve masked)" "[$expected, $expected]" 1e-5
    near "$(evaluate -q --json --task loss --limit 16 masked | jq .loss)" "$expected" 1e-5
    "${unchanging[@]}" --ckpt plain
    metric plain loss | jq -e "first - $expected | fabs > 0.01"
}

@test "they keep their bits across threads, pauses and recomputing" {
    make_data
    train_small "${WIDE[@]}" --dropout 0.1 --ckpt whole --threads 1
    train_small "${WIDE[@]}" --dropout 0.1 --ckpt parts --threads 3 --stop-after 3
    train -q --config parts/resolved.conf --ckpt parts --recompute
    same "$(digest parts)" "$(digest whole)"
    refused 1 "--mask-documents was" train_small "${WIDE[@]}" --dropout 0.1 --ckpt parts --mask-documents=false
}

@test "they give the same losses at every ZeRO stage" {
    make_data
    train_small "${WIDE[@]}" --ckpt alone
    for stage in 0 1 3; do
        "${MPIRUN[@]}" -n 3 train -q --shards data "${SMALL[@]}" "${WIDE[@]}" --threads 1 --zero $stage --ckpt $stage
        near "$(curve $stage)" "$(curve alone)" 1e-5
    done
}

@test "a shape that cannot be is refused by its options" {
    plan() { train --dry-run --layers 2 --heads 4 --width 16 "$@"; }
    refused 2 "--heads 4 is not a multiple of --kv-heads 3" plan --kv-heads 3
    refused 2 "--window lists 3 windows for 2 layers" plan --window 1,2,3
    refused 2 "change --head-size" plan --positions rope --head-size 5
    refused 2 "under --no-projection" plan --no-projection --head-size 8
    refused 2 "needs a --rope-factor" plan --positions rope --rope-scaling linear
    refused 2 "must be below --rope-beta-fast, 4" plan --positions rope --rope-scaling llama3 --rope-factor 2 --rope-beta-slow 4
    refused 2 "norm-epsilon must be between 0 and 1" plan --norm-epsilon 0
}
