#!/usr/bin/env bats
# train --depth. The expected values are worked out by hand from nanochat's rules.
# shellcheck disable=SC2154 # bats sets $stderr
load common

# chosen "OPTION..." ARGUMENT...: the values that a dry run gives those options, as an array.
chosen() { train -q --dry-run --json "${@:2}" 2>/dev/null | jq -c --arg names "$1" '[.config[$names | splits(" ")]]'; }

# A block's matrices have 12 width^2 weights, and the head 50,257 width. That makes 123,532,032 at depth 12, and
# 756,672,000 at depth 24: 6.1253 times as many, whose power 0.383 is 2.002.
@test "--depth sets the shape, the length, the batch and the rates" {
    local shape="layers width heads mlp-width batch-tokens steps decay-from"
    local rates="lr lr-scale-embedding lr-scale-head lr-scale-matrices"
    same "$(chosen "preset schedule" --depth 12)" '["fast","linear"]'
    same "$(chosen "$shape" --depth 12)" "[12,768,6,3072,524288,2827,989]"
    near "$(chosen "$rates" --depth 12)" "[0.008, 40, 1, 2.5]" 0
    same "$(chosen "$shape" --depth 24)" "[24,1536,12,6144,1048576,8659,3031]"
    near "$(chosen "$rates" --depth 24)" "[0.0113137, 28.2842712, 0.7071068, 2.5]" 1e-7
    same "$(chosen "$shape" --depth 5)" "[5,384,3,1536,262144,1288,451]"
    near "$(chosen "weight-decay lr min-lr lr-scale-head" --depth 24 --preset gpt2)" "[0.0230880, 0.0008485, 0.0000849, 1]" 1e-7
    same "$(chosen schedule --depth 24 --preset gpt2)" '["linear"]'
    [[ $(train -q --dry-run --depth 12) == *"depth     12: 1,482,162,176 tokens; rates 0.32 for embeddings, 0.008 for the head, 0.02 for matrices"* ]]
}

@test "what the user gives wins, and the later rules follow from it" {
    near "$(chosen "batch-tokens steps lr" --depth 12 --batch-tokens 131072)" "[131072, 11310, 0.004]" 0
    near "$(chosen "steps batch-tokens lr decay-from" --depth 12 --steps 100)" "[100, 524288, 0.008, 35]" 0
    near "$(chosen "width heads batch-tokens lr-scale-embedding" --depth 12 --width 192)" "[192, 1, 262144, 80]" 0
    same "$(chosen "width heads" --depth 5 --head-size 64) $(chosen "width heads" --depth 5 --heads 4)" "[320,5] [384,4]"
    printf '%s\n' 'lr = 0.5' 'lr-scale-embedding = 2' 'weight-decay = 0.25' 'schedule = sqrt' 'decay-from = 7' >mine.conf
    same "$(chosen "lr lr-scale-embedding weight-decay schedule decay-from" --depth 24 --config mine.conf)" '[0.5,2,0.25,"sqrt",7]'
}

# With 257 ids, fast-tiny has 819,328 such weights, and depth 1 has 229,504. The ratio's power 0.383 is 0.614.
@test "a run scales from its preset by its own vocabulary, resumes, repeats from its config, and branches" {
    make_data data 2000
    local dial=(--shards data --preset fast-tiny --depth 1)
    same "$(chosen "width batch-tokens steps" "${dial[@]}")" "[128,256,10758]"
    train -q "${dial[@]}" --ckpt whole --stop-after 4
    train -q "${dial[@]}" --ckpt paused --stop-after 2
    train -q --branch-from paused --ckpt branch --stop-after 2
    train -q "${dial[@]}" --ckpt paused --stop-after 2
    run -0 --separate-stderr train -q --config whole/resolved.conf --ckpt repeated --stop-after 4
    same "said: $stderr" "said: "
    for run in paused branch repeated; do same "$(digest $run)" "$(digest whole)"; done

    refused 1 "--depth was 1 and is now 2" train --branch-from whole --ckpt deeper --depth 2
    refused 2 "--depth 2 is the number of layers, but --layers is 1" train --config whole/resolved.conf --ckpt deeper --depth 2
    refused 2 "--depth and --init each give the model's shape" train --shards data --ckpt deeper --init whole --depth 2
    refused 2 "the preset finetune has no shape of its own for --depth" train --dry-run --preset finetune --depth 2
}

@test "a sweep over depths gives scaling.sh its runs, labelled by their depth" {
    make_data data 2000
    "$ROOT/pipelines/sweep.sh" grid depth=1,3 -- --shards data --preset fast-tiny --steps 2 --val-tokens 128 >table 2>said
    same "$("$ROOT/pipelines/scaling.sh" --json grid/*/ 2>said | jq -c '[.runs[].label | split(" ")[0]]')" '["depth=1","depth=3"]'
}
