#!/usr/bin/env bats
# ZeRO's stages on the CPU, under real MPI: they change memory and traffic, and no result.
# shellcheck disable=SC2154 # bats sets $stderr
load common
load faults

TRAIN=(train -q --shards data "${SMALL[@]}" --threads 1)

# Five rows, which no count but one divides, in passes that leave some ranks out of the last. With five layers, every
# pass of stage 3 uses each of its buffers again.
UNEVEN=(--layers 5 --batch-tokens 80 --micro-batch 1 --dropout 0.1 --clip 0.5 --val-every 4 --val-tokens 100)

# GPT-2 124M's parameters, the same with their padding, and those of one of its 12 blocks.
PARAMETERS=124439808 ALL=124475904 BLOCK=$((85054464 / 12))

on_ranks() { "${MPIRUN[@]}" -n "$1" "${TRAIN[@]}" "${@:2}"; }

teardown() {
    processes train | xargs -r kill -KILL
    no_lost_failures
}

@test "1, 2 and 3 ranks at every ZeRO stage give the same losses and norms" {
    make_data
    train_small --ckpt alone "${UNEVEN[@]}"
    for run in 1:3 {2,3}:{0,1,2,3}; do
        on_ranks "${run%:*}" --zero "${run#*:}" --ckpt "$run" "${UNEVEN[@]}"
        near "$(curve "$run")" "$(curve alone)" 1e-5
        near "$(metric "$run" grad_norm)" "$(metric alone grad_norm)" 1e-5
        same "$(metric "$run" val_tokens)" "[100,100,100]"
        same "$(ls -A "$run")" "$(ls -A alone)"
    done
}

@test "more ranks than rows, an untied head and recomputing change nothing, with one layer or several" {
    make_data
    for layers in 1 4; do
        local options=(--layers "$layers" --batch-tokens 32 --untied-head --no-bias --no-projection --recompute --steps 4)
        train_small --ckpt alone$layers "${options[@]}"
        for stage in 2 3; do
            on_ranks 3 --zero $stage --ckpt $layers-$stage "${options[@]}"
            near "$(curve $layers-$stage)" "$(curve alone$layers)" 1e-5
        done
    done
}

@test "a run moves between stages and numbers of ranks, and where they stay it keeps its bits" {
    make_data
    on_ranks 2 --zero 3 --ckpt whole "${UNEVEN[@]}"
    on_ranks 2 --zero 3 --ckpt two "${UNEVEN[@]}" --stop-after 3
    cp -R two moved
    on_ranks 2 --zero 3 --ckpt two "${UNEVEN[@]}"
    same "$(digest two)" "$(digest whole)"

    on_ranks 3 --zero 1 --ckpt moved "${UNEVEN[@]}" --stop-after 2
    train_small --ckpt moved "${UNEVEN[@]}" --stop-after 2
    on_ranks 3 --zero 3 --ckpt moved "${UNEVEN[@]}" --stop-after 2
    on_ranks 2 --zero 2 --ckpt moved "${UNEVEN[@]}"
    near "$(curve moved)" "$(curve whole)" 1e-5
}

@test "at stage 3, ranks with uneven shares of a validation, tasks and samples get one process's results" {
    local command=("${WATCHED[@]}" --layers 4 --steps 4 --val-tokens 112 --eval own.conf --sample-temperature 0)
    results() { jq -c 'select(.lr | not)' "$1/metrics.jsonl" | jq -sc "[.. | $2]"; }
    make_watched_data
    printf '%s\n' '{"q": "the cat", "a": "sat"}' '{"q": "on", "a": "the"}' >written.jsonl
    printf '%s\n' 'scorer = written' 'data = written.jsonl' 'template = {q}' 'answer = a' 'tokens = 5' >own.conf
    "${command[@]}" --ckpt alone
    "${MPIRUN[@]}" -n 3 "${command[@]}" --ckpt out --zero 3
    same "$(jq -sc '[(map(.eval // empty) | length), (map(.sample // empty) | length)]' out/metrics.jsonl)" "[4,4]"
    near "$(results out numbers)" "$(results alone numbers)" 1e-4
    same "$(results out strings)" "$(results alone strings)"
}

@test "Muon and the shortcuts give the same losses at every ZeRO stage" {
    local options=("${UNEVEN[@]}" --preset fast-tiny --value-gate --residual-scale --smear --backout --steps 8)
    make_data
    train_small --ckpt alone "${options[@]}"
    for stage in 0 1 2 3; do
        on_ranks 3 --zero $stage --ckpt $stage "${options[@]}"
        near "$(curve $stage)" "$(curve alone)" 1e-5
    done
}

@test "in bf16, Muon's owners keep the master weights, and a pause changes no bit" {
    local options=("${UNEVEN[@]}" "${LATER_MUON[@]}" --precision bf16 --steps 6)
    make_data
    on_ranks 2 --zero 0 --ckpt unsharded "${options[@]}"
    on_ranks 2 --zero 1 --ckpt whole "${options[@]}"
    on_ranks 2 --zero 1 --ckpt paused "${options[@]}" --stop-after 3
    on_ranks 2 --zero 1 --ckpt paused "${options[@]}"
    near "$(curve whole)" "$(curve unsharded)" 1e-5
    same "$(digest paused)" "$(digest whole)"
}

@test "NorMuon's second moments pass between one process and sharded ranks, and take a float for each neuron" {
    local options=("${UNEVEN[@]}" "${LATER_MUON[@]}" --layers 3 --activation swiglu --kv-heads 1 --steps 8)
    make_data
    train_small --ckpt alone "${options[@]}"
    train_small --ckpt paused "${options[@]}" --stop-after 3
    cp -R paused mixed
    train_small --ckpt paused "${options[@]}"
    same "$(digest paused)" "$(digest alone)"
    on_ranks 3 --zero 3 --ckpt mixed "${options[@]}" --stop-after 2
    train_small --ckpt mixed "${options[@]}"
    near "$(curve mixed)" "$(curve alone)" 1e-4

    # A block of GPT-2 has four square matrices of 768, and two of 768 by 3,072. Each of two ranks owns half.
    plan() { "${MPIRUN[@]}" -n 2 train -q --preset gpt2 --optimizer muon --zero 1 --threads 1 --dry-run --json "$@" | jq .memory_bytes; }
    same "$(($(plan --normuon) - $(plan)))" $((4 * 12 * (4 * 768 + 2 * 3072) / 2))
}

@test "--init loads each rank's shards" {
    make_data
    train_small --ckpt start --layers 3
    local tune=(train -q --shards data --init start --batch-tokens 96 --steps 3 --optimizer muon --lr 1e-2 --threads 1)
    "${tune[@]}" --ckpt alone
    "${MPIRUN[@]}" -n 3 "${tune[@]}" --ckpt out --zero 3
    near "$(curve out)" "$(curve alone)" 1e-5
    near "$(metric out grad_norm)" "$(metric alone grad_norm)" 1e-5
}

# bf16 keeps 8 bits, so rounding moves a norm by less than 1 / 256 of itself.
@test "--bf16-gradients rounds the gradients at every stage, and needs bf16" {
    local options=("${UNEVEN[@]}" --precision bf16 --steps 2 --clip 0)
    make_data
    for stage in 0 1 3; do
        on_ranks 2 --zero $stage --ckpt exact$stage "${options[@]}"
        on_ranks 2 --zero $stage --ckpt rounded$stage "${options[@]}" --bf16-gradients
        jq -en --argjson a "$(metric exact$stage grad_norm)" --argjson b "$(metric rounded$stage grad_norm)" \
            '$a[0] != $b[0] and ($b[0] / $a[0] - 1 | fabs) < 1 / 256'
        near "$(curve rounded$stage)" "$(curve exact$stage)" 2e-3
    done
    refused 2 "--bf16-gradients needs --precision bf16 or fp8" on_ranks 2 --ckpt out --bf16-gradients
}

@test "a dry run gives memory and traffic for any number of ranks" {
    plan() { train -q --json --dry-run --device cpu --preset gpt2 --micro-batch 16 --gpus 8 --zero "$1" "${@:3}" | jq ".$2"; }
    local blocks_spared=$((12 * BLOCK - 2 * BLOCK - 12 * BLOCK / 8)) padding=100000
    near "$(($(plan 0 memory_bytes) - $(plan 1 memory_bytes)))" $((PARAMETERS * 8 - ALL * 8 / 8)) $padding
    near "$(($(plan 1 memory_bytes) - $(plan 2 memory_bytes)))" $((4 * blocks_spared)) $padding
    near "$(($(plan 2 memory_bytes) - $(plan 3 memory_bytes)))" $((4 * blocks_spared)) $padding

    # A step is four micro-batches. Each pass but the first finds two blocks gathered already.
    same "$(plan 0 ranks) $(plan 0 bytes_sent)" "8 $((ALL * 8 * 7 / 8))"
    same "$(plan 0 bytes_sent --precision bf16 --bf16-gradients)" $((ALL * 4 * 7 / 8))
    near "$(plan 2 bytes_sent)" $(((ALL * 8 + 3 * 12 * BLOCK * 4) * 7 / 8)) $((4 * padding))
    near "$(plan 3 bytes_sent)" $(((ALL * 8 + (3 * 12 + 7 * 10) * BLOCK * 4) * 7 / 8)) $((4 * padding))
}

@test "at stage 3 each of four ranks plans a quarter of the weights, gradients and optimizer state" {
    state() {
        train --dry-run --device cpu --preset gpt2 --micro-batch 1 --precision bf16 "$@" 2>/dev/null |
            grep -oE '(weights|gradients|optimizer) [0-9.]+ [MG]iB' |
            awk '{ mib += $2 * ($3 == "GiB" ? 1024 : 1) } END { print mib }'
    }
    near "$(state --gpus 4 --zero 3)" $((ALL * 18 / 4 / 1048576)) 2
    near "$(state --gpus 4 --zero 3 --optimizer muon)" $(((ALL * 18 - 84934656 * 4) / 4 / 1048576)) 2
}
