#!/usr/bin/env bats
# CUDA graphs and --tune, on the simulated GPU.
# shellcheck disable=SC2030,SC2031,SC2034,SC2154 # exports are for one test, common reads SMALL, and bats sets $stderr
load ../cli/common

# Five rows in passes of 2, 2 and 1. The learning rate changes in every step.
SMALL=(--layers 1 --heads 1 --width 32 --context 8 --batch-tokens 40 --micro-batch 2 --steps 5 --warmup 2 --lr 2e-3
    --val-tokens 16 --precision fp32 --device cuda)
export LMPIPE_CUDA_MODULE=${LMPIPE_BUILD:-$ROOT/build}/sim/cuda.so

# Fails if the command warns of anything but an overflow.
silently() {
    "$@" 2>said || fail "$(<said)" || return
    prints_nothing sed '/: overflow/d' <(without_option_warnings said)
}

# Trains into `with` and `without`, whose bits must agree. More graphs are launched than made, so some were replayed.
graphs_change_nothing() {
    LMPIPE_SIM_LOG=with.log silently train_small --ckpt with "$@"
    LMPIPE_SIM_LOG=without.log silently train_small --ckpt without --no-graphs "$@"
    same "$(digest with) $(curve with)" "$(digest without) $(curve without)"
    same "$(tally without.log 'graphs made')" 0
    (($(tally with.log 'graphs launched') > $(tally with.log 'graphs made')))
}

@test "graphs change no bit under dropout, uneven passes, and validation and sampling between steps" {
    make_data
    graphs_change_nothing --precision bf16 --dropout 0.1 --dropout-activation 0.1 --val-every 2 --prompt a --sample-tokens 2 --sample-every 2

    # The losses' copy cuts each of two kinds of pass in two, and the update is one piece. The first of each is plain.
    same "$(tally with.log 'graphs made') $(tally with.log 'graphs launched')" "5 $((2 * (15 - 2) + 4))"
}

@test "graphs change no bit under Muon, as its momentum rises" {
    make_data
    graphs_change_nothing --preset fast-tiny --dropout 0.1 --clip 0.1
}

@test "graphs change no bit under NorMuon, as its weight decay falls; it resumes, and follows the CPU" {
    make_data
    graphs_change_nothing "${LATER_MUON[@]}"
    train_small --ckpt paused "${LATER_MUON[@]}" --stop-after 2
    train_small --ckpt paused "${LATER_MUON[@]}"
    same "$(digest paused)" "$(digest with)"
    train_small --ckpt cpu "${LATER_MUON[@]}" --device cpu
    near "$(curve with)" "$(curve cpu)" 1e-4
}

@test "graphs change no bit in fp16, as the loss scale falls" {
    make_data
    toy folder model "" 1000
    SMALL=(--device cuda --precision fp16 --init model --seq-len 2 --batch-tokens 2 --steps 12 --lr 1e-4 --val-every 0)
    LMPIPE_CUDA_SIMPLE=1 graphs_change_nothing
    jq -es 'map(select(.lr)) | any(.skipped == "overflow") and (map(select(.skipped | not)) | length > 2)' with/metrics.jsonl
}

@test "graphs change no bit on two ranks at ZeRO stage 3, where one sits a pass out" {
    make_data
    LMPIPE_SIM=devices=2 graphs_change_nothing --layers 3 --zero 3 --dropout 0.1 --optimizer muon --val-every 2
    LMPIPE_SIM=devices=2,eager-collectives train_small --ckpt early --layers 3 --zero 3 --dropout 0.1 --optimizer muon --val-every 2
    same "$(digest early)" "$(digest without)"
}

@test "a capture that the driver refuses is one warning, and nothing is lost" {
    make_data
    train_small --ckpt plain --dropout 0.1 --no-graphs
    for machine in refuse-capture=1 refuse-capture=4 no-room-for-graphs; do
        LMPIPE_SIM=$machine refused 0 "cannot make a CUDA graph" train_small --ckpt $machine --dropout 0.1
        same "$(wc -l <<<"$stderr") $(digest $machine)" "1 $(digest plain)"
    done
}

@test "--tune takes the fastest algorithm, and its trial leaves no trace" {
    make_data
    train_small --ckpt untuned --dropout 0.1
    for fastest in 0 1 2; do LMPIPE_SIM=fastest=$fastest silently train_small --ckpt tuned$fastest --dropout 0.1 --tune; done
    same "$(digest tuned0)" "$(digest untuned)"
    same "$(for run in tuned?; do digest "$run"; done | sort -u | wc -l)" 3
    near "$(curve tuned2)" "$(curve untuned)" 1e-5
}

@test "a tuned run keeps its bits when it resumes and the times have changed, on one rank and on two" {
    make_data
    for gpus in 1 2; do
        run=(silently train_small --tune --zero 2 --gpus "$gpus")
        LMPIPE_SIM=devices=2,fastest=2 "${run[@]}" --ckpt whole$gpus
        LMPIPE_SIM=devices=2,fastest=2 "${run[@]}" --ckpt parts$gpus --stop-after 2
        LMPIPE_SIM=devices=2,fastest=1 LMPIPE_SIM_LOG=log "${run[@]}" --ckpt parts$gpus
        cmp whole$gpus/step_4.bin parts$gpus/step_4.bin
    done
    same "$(tally log 'algorithm 1')" 0
    (($(tally log 'algorithm 2') > 0))
}

@test "on another card or library, a tuned run warns and is tuned afresh" {
    make_data
    LMPIPE_SIM=fastest=2 train_small --ckpt paused --tune --stop-after 2
    for machine in capability=80 cublas-version=1; do
        cp -R paused $machine
        rm -f log
        LMPIPE_SIM=$machine,fastest=1 LMPIPE_SIM_LOG=log \
            refused 0 "tuned for another device or library" train_small --ckpt $machine --tune
        (($(tally log 'algorithm 1') > $(tally log 'algorithm 2')))
    done
}
