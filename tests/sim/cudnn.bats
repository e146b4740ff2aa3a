#!/usr/bin/env bats
# Attention through the stand-in for cuDNN, which interprets the module's list of operations.
# shellcheck disable=SC2030,SC2031,SC2034,SC2154 # exports are for one test, common reads SMALL, and bats sets $stderr
load ../cli/common

BUILD=${LMPIPE_BUILD:-$ROOT/build}
SMALL=(--layers 1 --heads 2 --width 32 --context 128 --batch-tokens 384 --micro-batch 2 --steps 3 --lr 1e-2
    --val-every 0 --device cuda)
export LMPIPE_CUDA_MODULE=$BUILD/sim/cuda.so LMPIPE_SIM=cudnn,self-test

needs_cudnn() { grep -q cudnnBackendExecute "$LMPIPE_CUDA_MODULE" || skip "SKIPPED: cudnn_graph.h was not found"; }

# bats test_tags=no-tools
@test "cuDNN's list of operations is attention, by the operations' own reference" {
    needs_cudnn
    LMPIPE_SIM_LOG=log "$BUILD/tests/ops-driver" "$LMPIPE_CUDA_MODULE" bf16 'attention_matches*'
    same "$(tally log "cuDNN's calls")" $((4 + 2 * 3)) # the self-test, and the three cases of whole tiles
}

@test "training through cuDNN follows the CPU, and graphs change no bit" {
    needs_cudnn
    make_data
    train_small --ckpt cpu --device cpu
    LMPIPE_SIM_LOG=log refused 0 "" train_small --ckpt with
    same "$stderr$(tally log "cuDNN's calls")" $((4 + 3 * 2 * 2)) # the self-test, then steps x passes x directions
    train_small --ckpt without --no-graphs
    near "$(curve with)" "$(curve cpu)" 2e-2
    near "$(metric with grad_norm)" "$(metric cpu grad_norm)" 2e-2
    same "$(digest with)" "$(digest without)"
}

@test "--no-deterministic takes cuDNN's usual backward pass, which needs less memory and serves on later cards too" {
    needs_cudnn
    make_data
    train_small --device cpu --ckpt cpu
    LMPIPE_SIM=cudnn,self-test,capability=100 LMPIPE_SIM_LOG=log train_small --ckpt gpu --no-deterministic
    near "$(curve gpu)" "$(curve cpu)" 2e-2
    (($(tally log "cuDNN's calls") > 4))
    planned() { LMPIPE_SIM=cudnn train_small --dry-run --json --context 4096 --batch-tokens 4096 "$@" | jq .memory_bytes; }
    (($(planned --no-deterministic) < $(planned) - 2 ** 24))
    LMPIPE_SIM='' refused 0 "--no-deterministic has no effect without cuDNN" train_small --dry-run --no-deterministic
}

@test "a reversed mask is caught at start-up, and our own kernel takes over" {
    needs_cudnn
    make_data
    LMPIPE_CUDA_NO_CUDNN=1 train_small --ckpt ours --steps 1
    LMPIPE_SIM=$LMPIPE_SIM,reversed-mask refused 0 "the self-test found cuDNN's attention off" train_small --ckpt out --steps 1
    same "$(digest out)" "$(digest ours)"
}

@test "where cuDNN refuses a pass it says so, and our own kernel takes up its logsumexp" {
    needs_cudnn
    make_data
    train_small --ckpt cpu --device cpu --steps 1
    for machine in refuse-cudnn-{plan,call}=6; do # after the self-test's four, and the first forward pass
        LMPIPE_SIM=$LMPIPE_SIM,$machine refused 0 "cuDNN refuses attention's backward pass for 2 rows of 128" \
            train_small --ckpt "out/$machine" --steps 1
        near "$(metric "out/$machine" grad_norm)" "$(metric cpu grad_norm)" 2e-2
    done
}

@test "the device's name says whether cuDNN is used" {
    needs_cudnn
    name() { train -q --json --dry-run --device cuda "$@" | jq -r .device; }
    same "$(name)" "simulated GPU (sm_90, bf16) with cuDNN"
    same "$(name --precision fp32)" "simulated GPU (sm_90, fp32)"
    same "$(LMPIPE_SIM=$LMPIPE_SIM,refuse-cudnn-plan=1 name)" "simulated GPU (sm_90, bf16)"
    same "$(LMPIPE_SIM=cudnn,capability=100 name)" "simulated GPU (sm_100, bf16)"
    same "$(LMPIPE_SIM=cudnn,cudnn-version=90800 name)" "simulated GPU (sm_90, bf16)"
}
