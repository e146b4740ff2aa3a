#!/usr/bin/env bats
# Jobs under a real Slurm and a real torchrun, on node.sh's cluster and on simulated GPUs. It needs root.
# shellcheck disable=SC2016,SC2030,SC2031,SC2154 # the ranks expand their own commands, and in_phase sets $fault
load ../cli/common
load ../cli/faults

OPTIONS=(--shards data --layers 2 --heads 1 --width 32 --context 16 --batch-tokens 128 --steps 8 --lr 2e-3 --dropout 0.1
    --val-tokens 50 --precision fp32 --zero 1 --log-every 1 --rank-timeout 200)
SCRIPT=$ROOT/pipelines/slurm.sh
TWO_GPUS=(--ntasks-per-node=2 --gpus-per-node=2)
export LMPIPE_CUDA_MODULE=${LMPIPE_BUILD:-$ROOT/build}/sim/cuda.so LMPIPE_SIM=devices=2

# Slurm looks at time limits every half minute.
export PATIENCE=240

on_node() { nsenter --target "$NODE" --net --uts --ipc --pid --mount --wd="$PWD" "$@"; }
node_is_idle() { [[ $(on_node sinfo --noheader --format %T) == idle ]]; }

setup_file() {
    "$ROOT/tests/venv.sh" reference python -c '' # The node has no network to install it from.
    export SLURM_CONF=$BATS_FILE_TMPDIR/slurm.conf NODE
    "$ROOT/tests/cluster/node.sh" "$BATS_FILE_TMPDIR" 3>&- &
    wait_until test -e "$BATS_FILE_TMPDIR/slurmd.pid"
    NODE=$(pgrep -P $!)
    wait_until node_is_idle
}

teardown() {
    on_node scancel --user root
    tail -n 40 ./slurm-*.out 2>/dev/null || true
    no_lost_failures
}

teardown_file() { kill -KILL "$NODE"; }

# submit SBATCH_ARGUMENT...: sets $job, and returns once that has left the queue for good.
submit() {
    job=$(on_node sbatch --parsable "$@")
    wait_until has_ended
}

has_ended() { [[ $(job_field JobState) =~ ^(COMPLETED|FAILED|TIMEOUT|CANCELLED)$ ]]; }
job_field() { on_node scontrol show job "$job" | grep -oP "(?<![\w/])$1=\K\S+"; }

# after_step_2 RANK_VARIABLE COMMAND: from now on, rank 0 of train runs the command once it has logged step 2.
after_step_2() {
    in_phase step 2 run "$2"
    mkdir bin
    {
        echo '#!/bin/bash'
        printf '[[ $%s != 0 ]] || exec %s %q "$@"\n' "$1" "${fault[*]@Q}" "$(command -v train)"
        printf 'exec %q "$@"\n' "$(command -v train)"
    } >bin/train
    chmod +x bin/train
    PATH=$PWD/bin:$PATH
}

# The run in out/ paused once, took each step once, and has the last checkpoint and the metrics of the one in whole/.
paused_and_ended_as_whole() {
    same "$(grep -c 'paused by SIGTERM' out/train.log), $(steps_taken out)" "1, 0 1 2 3 4 5 6 7"
    ends_as_whole out
}

@test "slurm.sh on eight GPUs pauses before its time limit, is requeued, and ends with the bits of an unbroken run" {
    export LMPIPE_SIM=devices=8
    make_data
    train -q "${OPTIONS[@]}" --ckpt whole --gpus 8

    # The limit is brought within the script's five minutes, until Slurm's signal ends the sleep.
    after_step_2 SLURM_PROCID 'trap : TERM; limit() { scontrol update JobId=$SLURM_JOB_ID TimeLimit=$1; }
        limit 5; sleep 120; limit 60'
    submit --cpus-per-task=4 --mem=0 "$SCRIPT" "${OPTIONS[@]}" --ckpt out
    same "$(job_field JobState) $(job_field Restarts) $(job_field NumCPUs)" "COMPLETED 1 32"
    same "$(job_field TRES | grep -o 'mem=[^,]*')" mem=500G
    paused_and_ended_as_whole
}

@test "ranks on the CPU under srun --mpi=pmix are requeued too, and end with the bits of mpirun's" {
    export LMPIPE_SIM=devices=0 SLURM_MPI_TYPE=pmix
    make_data
    "${MPIRUN[@]}" -n 2 train -q "${OPTIONS[@]}" --ckpt whole
    after_step_2 SLURM_PROCID 'trap : TERM; scancel --signal=TERM $SLURM_JOB_ID.$SLURM_STEP_ID & sleep 120'
    submit --ntasks-per-node=2 --gpus-per-node=0 "$SCRIPT" "${OPTIONS[@]}" --ckpt out
    same "$(job_field JobState) $(job_field Restarts)" "COMPLETED 1"
    grep "using the CPU .*: the NVIDIA driver sees no GPU" out/train.log
    paused_and_ended_as_whole
}

@test "a job whose GPUs cannot be used fails with the cause, and is not requeued" {
    export LMPIPE_SIM=devices=2,driver=10020
    make_data
    for mpi in none pmix; do
        SLURM_MPI_TYPE=$mpi submit "${TWO_GPUS[@]}" "$SCRIPT" "${OPTIONS[@]}" --ckpt out
        same "$(job_field JobState) $(job_field ExitCode) $(job_field Restarts)" "FAILED 1:0 0"
        same "$(grep -c "2 GPUs, but the NVIDIA driver is too old" "slurm-$job.out")" 2
    done
    refused 1 "launch with srun --mpi=pmix (the CPU was chosen because the NVIDIA driver is too old" \
        on_node srun --ntasks=2 train "${OPTIONS[@]}" --ckpt out
}

@test "a rank of slurm.sh is bound to all the processors that sbatch was asked for" {
    (($(nproc) > 1)) || skip "this machine has one processor"
    make_data
    SLURM_CPU_BIND=threads submit --ntasks-per-node=1 --gpus-per-node=0 --cpus-per-task=2 --mem=1G \
        "$SCRIPT" "${OPTIONS[@]}" --ckpt out --device cpu
    grep -F ", 2 threads)" out/train.log
}

# bats test_tags=no-tools
@test "sbatch takes each of its ways to ask for processors and memory beside slurm.sh" {
    for option in --mem=3G --mem-per-cpu=1G --mem-per-gpu=1G --cpus-per-task=2 --cpus-per-gpu=2; do
        on_node sbatch --test-only "$option" "$SCRIPT" --help
    done
}

@test "--gpus-per-task and --gpu-bind draw a warning, and --gpus-per-node does not" {
    make_data
    launch() { on_node srun --ntasks=2 --cpus-per-task=2 "${@:2}" train -q "${OPTIONS[@]}" --stop-after 1 --ckpt "$1"; }
    launch per-node --gpus-per-node=2
    launch per-task --gpus-per-task=1
    launch bound --gpus-per-node=2 --gpu-bind=single:1
    same "$(grep -l 'ask Slurm for --gpus-per-node=2' ./*/train.log | xargs)" "./bound/train.log ./per-task/train.log"
}

@test "a task of sweep.sh's array is requeued, and keeps its processors and its bits" {
    (($(nproc) > 1)) || skip "this machine has one processor"
    make_data
    train -q "${OPTIONS[@]}" --ckpt whole --device cpu --seed 1
    after_step_2 SLURM_PROCID 'kill -TERM $PPID'
    SLURM_CPU_BIND=threads on_node "$ROOT/pipelines/sweep.sh" --slurm --sbatch --cpus-per-task=2 grid seed=1 -- \
        "${OPTIONS[@]}" --device cpu
    ln -s grid/seed=1 out
    grep -F ", 2 threads)" out/train.log
    paused_and_ended_as_whole
}

torchrun() { on_node "$ROOT/tests/venv.sh" reference torchrun --no-python "$@"; }

@test "torchrun restarts a paused job, which ends with the bits of an unbroken run" {
    make_data
    train -q "${OPTIONS[@]}" --ckpt whole --gpus 2
    after_step_2 RANK 'kill -TERM $PPID'
    torchrun --standalone --nproc-per-node 2 --max-restarts 1 train "${OPTIONS[@]}" --ckpt out
    paused_and_ended_as_whole
}

@test "two torchruns that spell the master's address differently pause, start again, and end with the same bits" {
    make_data
    train -q "${OPTIONS[@]}" --ckpt whole --gpus 2
    after_step_2 RANK 'kill -TERM $PPID'

    # agent NODE_RANK ADDRESS. The two stand for two machines but share one's GPUs, so the second takes the second.
    agent() {
        torchrun --nnodes 2 --node-rank "$1" --master-addr "$2" env LOCAL_RANK="$1" train "${OPTIONS[@]}" --ckpt out
    }
    for expected in 1 0; do
        agent 0 localhost 3>&- &
        run "-$expected" agent 1 127.0.0.1
        ends_with "$expected" $!
    done
    paused_and_ended_as_whole
}
