#!/usr/bin/env bats
# Several simulated GPUs, joined by the stand-in for NCCL.
# shellcheck disable=SC2030,SC2031,SC2154 # what a test exports is for that test alone, and bats sets $stderr
load ../cli/common

SMALL=(--layers 3 --heads 1 --width 32 --context 16 --batch-tokens 80 --micro-batch 2 --steps 4 --lr 2e-3 --clip 0.5
    --dropout 0.1 --val-tokens 50 --precision fp32 --device cuda)
TRAIN=(train -q --shards data "${SMALL[@]}")
export LMPIPE_CUDA_MODULE=${LMPIPE_BUILD:-$ROOT/build}/sim/cuda.so LMPIPE_SIM=devices=2

teardown() {
    processes train | xargs -r kill -KILL
    no_lost_failures
}

start_long_run() {
    LMPIPE_SIM=devices=3 LMPIPE_SIM_LOG=log "${TRAIN[@]}" --ckpt out --steps 100000 "$@" 2>said 3>&- &
    job=$!
    wait_until has_steps out 2
    mapfile -t children < <(pgrep -P "$job")
}

# by_hand RANK_VARIABLE LOCAL_RANK_VARIABLE ARGUMENT...: two ranks, as a launcher without MPI starts them.
by_hand() {
    env "$1=1" "$2=1" "${@:3}" 3>&- &
    env "$1=0" "$2=0" "${@:3}"
    wait $!
}

@test "two GPUs give one GPU's losses at every stage, whether collectives run early or late" {
    make_data
    train_small --ckpt alone --gpus 1
    for stage in 0 1 2 3; do
        LMPIPE_SIM_LOG=log train_small --ckpt late$stage --gpus 2 --zero $stage
        LMPIPE_SIM=devices=2,eager-collectives train_small --ckpt early$stage --zero $stage
        near "$(curve late$stage)" "$(curve alone)" 1e-5
        same "$(digest early$stage)" "$(digest late$stage)"
        same "$(ls -A late$stage)" "$(ls -A alone)"
    done
    same "$(tally log 'communicators destroyed') $(tally log 'communicators aborted')" "8 0"
}

@test "sharded master weights in bf16 save and resume on any number of GPUs" {
    make_data
    train_small --ckpt whole --precision bf16 --zero 0
    train_small --ckpt parts --precision bf16 --zero 1 --stop-after 2
    cp -R parts three
    train_small --ckpt parts --precision bf16 --zero 1
    LMPIPE_SIM=devices=3 train_small --ckpt three --precision bf16 --zero 3
    near "$(curve parts)" "$(curve whole)" 1e-5
    near "$(curve three)" "$(curve whole)" 5e-3
}

@test "a step sends the bytes that the plan says" {
    make_data
    for way in "--zero 0" "--zero 2" "--zero 3 --optimizer muon" "--zero 1 --precision bf16 --bf16-gradients"; do
        read -ra options <<<"$way"
        rm -rf ./*.log out-*
        for steps in 1 2; do LMPIPE_SIM_LOG=$steps.log train_small --ckpt out-$steps "${options[@]}" --steps $steps --val-every 0; done
        added=$(($(tally 2.log 'bytes sent') - $(tally 1.log 'bytes sent')))
        near $((added / 2)) "$(train_small --dry-run --json "${options[@]}" | jq .bytes_sent)" 100
    done
}

@test "a model that does not fit is refused with the fewest GPUs and the least stage at which it would" {
    export LMPIPE_SIM=megabytes=16000 LMPIPE_CUDA_SIMPLE=1
    local plan=(train --dry-run --preset gpt2 --layers 32 --heads 32 --width 2048 --precision bf16) gpus stage
    is_refused() { "${plan[@]}" "$@" 2>&1 >/dev/null | grep -q "would be refused"; }
    for given in "--gpus 1" "--gpus 8 --zero 0"; do
        read -ra options <<<"$given"
        run -0 --separate-stderr "${plan[@]}" "${options[@]}"
        read -r gpus stage < <(sed -nE 's/.*It would fit on ([0-9]+) GPUs with --zero ([0-3]).*/\1 \2/p' <<<"$stderr")
        if is_refused --gpus "$gpus" --zero "$stage"; then false; fi
        is_refused --gpus "$gpus" --zero $((stage - 1))
        ((gpus == options[1])) || is_refused --gpus $((gpus - 1)) --zero 3
    done
    same "$gpus $stage" "8 1" # 1.7B parameters then take 12 GiB, and one row takes 2
    refused 0 "It would not fit on 1024 ranks either" "${plan[@]}" --width 32768
}

# The shape is that of Llama 3 70B, whose 70,553,706,496 parameters are published.
@test "a 70B Llama fits 64 cards of 80 GB" {
    export LMPIPE_SIM=megabytes=76000 LMPIPE_CUDA_SIMPLE=1
    echo 1 2 3 4 | tokenize -q --format ids --vocab-size 128256 | shard -q -o data --val-fraction 0
    run -0 --separate-stderr train --dry-run --json --shards data --layers 80 --width 8192 --heads 64 --kv-heads 8 \
        --mlp-width 28672 --activation swiglu --norm rms --positions rope --no-bias --untied-head --context 8192 \
        --batch-tokens 4194304 --steps 1 --precision bf16 --recompute --gpus 64 --zero 3
    jq -e '.parameters == 70553706496 and .memory_bytes < 76000 * 1048576' <<<"$output"
}

@test "torchrun's and srun's ranks meet in the run folder, whatever a dead launch left there" {
    make_data
    train_small --ckpt own
    mkdir torch
    printf %0128d 0 >torch/.launch-0000000000000000-1
    WORLD_SIZE=2 by_hand RANK LOCAL_RANK "${TRAIN[@]}" --ckpt torch
    SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=5 by_hand SLURM_PROCID SLURM_LOCALID "${TRAIN[@]}" --ckpt slurm
    same "$(digest torch) $(digest slurm) $(find torch slurm -name '.*')" "$(digest own) $(digest own) "
    refused 1 "rank 1 did not turn up" env WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 "${TRAIN[@]}" --ckpt none --rank-timeout 1
    [[ ! -e none ]]
}

@test "torchrun's ranks meet however each spells the master's address" {
    make_data
    train_small --ckpt own
    export WORLD_SIZE=2 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none
    MASTER_ADDR=localhost RANK=0 LOCAL_RANK=0 train_small --ckpt out --rank-timeout 20 3>&- &
    job=$!
    MASTER_ADDR=127.0.0.1 RANK=1 LOCAL_RANK=1 train_small --ckpt out --rank-timeout 20
    ends_with 0 "$job"
    same "$(digest out)" "$(digest own)"
}

@test "launches of evaluate that share a directory and a port do not mix their ranks" {
    make_data
    for seed in 1 2; do train_small --ckpt $seed --seed $seed --gpus 1 --steps 1; done
    score() { evaluate -q --json --precision fp32 --task loss --limit 150 --rank-timeout 20 "$@" | jq .loss; }
    rank() { WORLD_SIZE=2 MASTER_PORT=29500 RANK=$1 LOCAL_RANK=$1 score "${@:2}"; }
    rank 1 2 3>&- &
    job=$!
    wait_until compgen -G '.launch-*'
    refused 1 "rank 1 did not turn up" rank 0 1 --rank-timeout 2
    near "$(rank 0 2)" "$(score --gpus 1 2)" 1e-6
    ends_with 0 "$job"
}

@test "under srun a rank opens no card but its own, which may admit only one process" {
    make_data
    train_small --ckpt own
    local rank=(env "LMPIPE_CUDA_MODULE=${LMPIPE_BUILD:-$ROOT/build}/tests/exclusive.so" "WRAPPED_MODULE=$LMPIPE_CUDA_MODULE"
        SLURM_STEP_NUM_TASKS=2 "${TRAIN[@]}" --device auto --ckpt out --rank-timeout 20)
    SLURM_PROCID=0 SLURM_LOCALID=0 "${rank[@]}" 3>&- &
    job=$!
    wait_until test -d out
    SLURM_PROCID=1 SLURM_LOCALID=0 refused 1 "card 0 is busy" "${rank[@]}"
    SLURM_PROCID=1 SLURM_LOCALID=1 "${rank[@]}"
    ends_with 0 "$job"
    same "$(digest out)" "$(digest own)"
}

@test "a rank of srun's or torchrun's that cannot use its GPU gives the cause, and does not start MPI in vain" {
    make_data
    local cause="the NVIDIA driver is too old" command=("${TRAIN[@]}" --device auto --ckpt out --rank-timeout 5)
    export LMPIPE_SIM=devices=2,driver=10020
    RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 refused 1 "launch with mpirun (the CPU was chosen because $cause" "${command[@]}"
    export SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=1
    refused 1 "launch with srun --mpi=pmix (the CPU was chosen because $cause" "${command[@]}"
    refused 1 "launch with srun --mpi=pmix (the CPU was chosen because --device cpu" "${command[@]}" --device cpu
    PMIX_RANK=1 SLURM_GPUS_ON_NODE=2 refused 1 "rank 1: srun gave this machine's ranks 2 GPUs, but $cause" "${command[@]}"

    # A copy of train has no MPI beside it, and so stops where MPI would start.
    mkdir bin
    cp "$(command -v train)" bin
    PMIX_RANK=1 PATH=$PWD/bin:$PATH refused 1 "rank 1 takes the CPU: $cause" "${command[@]}"
    [[ ! -e out ]]
}

# The variables are those that Slurm 22.05 sets for --gpus-per-node=2, and for --gpus-per-task=1.
@test "srun's ranks name the options to use if they have one processor each, or do not see each other's GPUs" {
    make_data
    export SLURM_STEP_NUM_TASKS=2 SLURM_GPUS_ON_NODE=2
    local first_processor
    first_processor=$(awk -F '[\t,-]' '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)
    CUDA_VISIBLE_DEVICES=0,1 by_hand SLURM_PROCID SLURM_LOCALID taskset -c "$first_processor" "${TRAIN[@]}" --ckpt node 2>said
    same "$(grep -o 'srun --cpus-per-task\|--gpus-per-node' said)" "srun --cpus-per-task"
    (($(nproc) > 1)) || skip "this machine has one processor"
    CUDA_VISIBLE_DEVICES=0 by_hand SLURM_PROCID SLURM_LOCALID "${TRAIN[@]}" --ckpt task 2>said
    same "$(grep -o 'srun --cpus-per-task\|only 1 of the job.s 2 GPUs\|--gpus-per-node=2' said | paste -sd ,)" \
        "only 1 of the job's 2 GPUs,--gpus-per-node=2"
}

@test "a run whose first save would go over the job's memory is refused before its first step" {
    unshare --map-root-user --mount true || skip "this user may make no mount namespace"
    make_data
    # shellcheck disable=SC2016 # for the shell in the namespace, where the cgroups are covered by files of the test's
    local limited=(unshare --map-root-user --mount sh -c 'mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory &&
        echo "$0" | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes && exec "$@"')
    local bytes
    bytes=$((12 * $(train_small --dry-run --json | jq .parameters)))
    refused 1 "ask for more with --mem" "${limited[@]}" $((bytes - 1)) "${TRAIN[@]}" --ckpt out
    [[ ! -s out/metrics.jsonl ]]
    "${limited[@]}" $bytes "${TRAIN[@]}" --ckpt out
    ckpt-inspect --verify out
}

@test "under mpirun the id travels by MPI" {
    make_data
    train_small --ckpt own
    "${MPIRUN[@]}" -n 2 "${TRAIN[@]}" --ckpt mpi
    same "$(digest mpi)" "$(digest own)"
}

@test "evaluate uses every GPU, but one for a pipe" {
    make_data
    train_small --ckpt out
    score() { evaluate -q --json --precision fp32 --task loss --limit 150 "$@" out | jq -c '[.items, .loss]'; }
    near "$(LMPIPE_SIM_LOG=log score)" "$(score --gpus 1)" 1e-6
    same "$(tally log 'communicators destroyed')" 2
    same "$(sentences 30 | tokenize_bytes | score --data - | jq first)" 150
}

@test "too few GPUs, two ranks on one, and a missing NCCL are named" {
    make_data
    refused 1 "--gpus 3, but this machine shows 2 GPUs" train_small --ckpt out --gpus 3
    LMPIPE_SIM=devices=1 WORLD_SIZE=2 refused 1 "Duplicate GPU" by_hand RANK LOCAL_RANK "${TRAIN[@]}" --ckpt out --rank-timeout 5
    export LMPIPE_SIM=devices=2,no-nccl
    refused 1 "--gpus 2: cannot load NCCL" train_small --ckpt out --gpus 2
    refused 0 "using only one GPU: cannot load NCCL" train_small --ckpt out
}

@test "a signal to the launching process pauses all ranks" {
    make_data
    start_long_run
    kill -TERM "$job"
    ends_with 75 "$job"
    same "$(ckpt-inspect --json out | jq .step)" "$(metric out step | jq max)"
}

@test "a killed rank is named with its step, and the others abort" {
    make_data
    start_long_run
    kill -KILL "${children[1]}"
    ends_with 1 "$job"
    grep -E 'rank 1 died of signal 9 \(Killed\) in step [0-9]+' said
    no_process train
    (($(tally log 'communicators aborted') > 0))
}

@test "a stopped rank is named with its step, and killed" {
    make_data
    start_long_run --rank-timeout 3
    kill -STOP "${children[2]}"
    ends_with 1 "$job"
    grep -E 'has waited 3s in step [0-9]+ for rank 2,' said
    no_process train
}

@test "the ranks die with the process that launched them" {
    make_data
    start_long_run
    kill -KILL "$job"
    wait_until no_process train
}
