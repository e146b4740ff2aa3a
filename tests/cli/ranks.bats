#!/usr/bin/env bats
# Several ranks on the CPU, under real MPI.
# shellcheck disable=SC2154,SC2016 # bats sets $stderr, rank_in_phase sets $fault, and train expands its commands
load common
load faults

# As in_phase, for a rank under mpirun. Its words would otherwise turn on the leak checker that MPIRUN turns off.
rank_in_phase() {
    in_phase "$@"
    fault+=("ASAN_OPTIONS=${ASAN_OPTIONS:-}:verify_asan_link_order=0:detect_leaks=0")
}

TRAIN=(train -q --shards data "${SMALL[@]}" --threads 1)

on_ranks() { "${MPIRUN[@]}" -n "$1" "${TRAIN[@]}" "${@:2}"; }

start_long_run() {
    "${MPIRUN[@]}" -n 3 "${TRAIN[@]}" --ckpt out --steps 100000 --zero 1 --ckpt-every 20 --keep 2 "$@" 2>said 3>&- &
    job=$!
    wait_until has_steps out 45
}

teardown() {
    processes train | xargs -r kill -KILL
    no_lost_failures
}

@test "only rank 0 logs, prints and samples" {
    make_data
    run -0 --separate-stderr on_ranks 2 --ckpt out --quiet=no --json --prompt the --sample-tokens 3 --val-every 0
    same "$(grep -c '^model' <<<"$stderr") $(grep -c finished <<<"$stderr") ${#lines[@]}" "1 1 13"
    same "$output" "$(cat out/metrics.jsonl)"
}

@test "evaluate on 3 ranks counts each item once" {
    make_data
    train_small --ckpt out
    sentences 7 | jq -Rc '{query: ., choices: ["the cat", "sat on"], gold: 0}' >items.jsonl
    for task in "loss --stride 5" "hellaswag --data items.jsonl --per-item"; do
        # shellcheck disable=SC2206 # several words
        local command=(evaluate -q --json --threads 1 --task $task out)
        near "$("${MPIRUN[@]}" -n 3 "${command[@]}" | jq -sc '[.. | numbers]')" "$("${command[@]}" | jq -sc '[.. | numbers]')" 1e-5
    done
    refused 2 "several ranks cannot all read -" "${MPIRUN[@]}" -n 2 evaluate --task loss --data - out
}

@test "ranks with other options, data or weights are refused, once" {
    make_data
    make_data other 300
    differing() { "${MPIRUN[@]}" -n 1 "${TRAIN[@]}" --ckpt out "${@:1:2}" : -n 1 "${TRAIN[@]}" --ckpt out "${@:3}"; }
    refused 1 "rank 1: --val-every on rank 0 is 2 and here 3" differing --val-every 2 --val-every 3
    same "$(grep -c ^train: <<<"$stderr")" 1
    refused 1 "rank 1: it does not have the same data as rank 0" differing --seed 0 --shards other
    [[ ! -e out ]]

    mkdir a b
    train_small --ckpt a/start
    train_small --ckpt b/start --seed 1
    local tune=(train -q --shards "$PWD/data" --ckpt "$PWD/out" --init start --batch-tokens 96)
    refused 1 "the same weights as rank 0" "${MPIRUN[@]}" -n 1 -wdir a "${tune[@]}" : -n 1 -wdir b "${tune[@]}"
}

@test "an error reaches the user however long rank 0 takes to print it" {
    make_data
    mkfifo slow
    sh -c 'sleep 4; cat' <slow >said 3>&- &
    local reader=$!

    # Rank 0's standard error is a pipe that is full until the reader wakes.
    run -1 "${MPIRUN[@]}" -n 1 bash -c 'exec 2>slow; head -c 65536 /dev/zero >&2; exec "$@"' rank \
        "${TRAIN[@]}" --ckpt out --val-every 2 : -n 1 "${TRAIN[@]}" --ckpt out --val-every 3
    wait $reader
    grep -aq -e "--val-every on rank 0 is 2 and here 3" said
}

@test "a signal to one rank makes all save or pause, and so does the time limit" {
    make_data
    start_long_run --ckpt-every 0
    kill -USR1 "$(processes train 1)"
    wait_until compgen -G 'out/step_*.bin'
    kill -TERM "$(processes train 2)"
    ends_with 75 "$job"
    same "$(ckpt-inspect --json out | jq .step)" "$(metric out step | jq max)"
    run -75 on_ranks 2 --ckpt timed --steps 100000 --max-time 1
    same "$(ckpt-inspect --json timed | jq .step)" "$(metric timed step | jq max)"
}

# bats test_tags=slow
@test "a signal to one rank in any phase saves the steps of all, and none is repeated" {
    make_watched_data
    local command=("${WATCHED[@]}" --zero 3 --layers 3 --steps 16)
    "${MPIRUN[@]}" -n 2 "${command[@]}" --ckpt whole
    local -A place=([step]="1 TERM" [validation]="5 HUP" [task]="7 INT" [sampling]="9 XCPU" [saving]="11 USR2")
    for phase in "${PHASES[@]}"; do
        rank_in_phase "$phase" "${place[$phase]% *}" run "kill -${place[$phase]#* } \$(<other.pid)"
        run -75 "${MPIRUN[@]}" -n 1 "${fault[@]}" "${command[@]}" --ckpt out : \
            -n 1 bash -c 'echo $$ >other.pid; exec "$@"' rank "${command[@]}" --ckpt out
    done
    "${MPIRUN[@]}" -n 2 "${command[@]}" --ckpt out
    cmp whole/step_15.bin out/step_15.bin
    same "$(timeless_metrics out)" "$(timeless_metrics whole)"
    same "$(steps_taken out)" "$(seq -s " " 0 15)"
}

@test "an output that closes under rank 0 saves the steps of all" {
    make_watched_data
    local command=("${WATCHED[@]}" --zero 1 --json)
    "${MPIRUN[@]}" -n 2 "${command[@]}" --ckpt whole >printed
    rank_in_phase validation 3 close
    run -75 "${MPIRUN[@]}" -n 1 "${fault[@]}" "${command[@]}" --ckpt out : -n 1 "${command[@]}" --ckpt out
    grep "paused by a closed output after step 3" out/train.log
    "${MPIRUN[@]}" -n 2 "${command[@]}" --ckpt out >printed
    ends_as_whole out
    same "$(steps_taken out)" "0 1 2 3 4 5 6 7"
}

@test "a signal to another rank interrupts rank 0's sampling" {
    make_watched_data
    rank_in_phase sampling 1 run 'kill -TERM $(<other.pid)'
    run -75 "${MPIRUN[@]}" -n 1 "${fault[@]}" "${WATCHED[@]}" --ckpt out --samples 1B : \
        -n 1 bash -c 'echo $$ >other.pid; exec "$@"' rank "${WATCHED[@]}" --ckpt out --samples 1B
    same "$(steps_in out)" 1
}

# bats test_tags=slow
@test "data that one rank loses, or a disk that fills under rank 0, costs no step" {
    make_watched_data
    local command=("${WATCHED[@]}" --zero 1 --rank-timeout 20 --ckpt)
    "${MPIRUN[@]}" -n 2 "${command[@]}" whole
    mkdir elsewhere
    cp -R data items.jsonl elsewhere/
    apart() { "${MPIRUN[@]}" -n 1 "${fault[@]}" "${command[@]}" "$PWD/out" : -n 1 -wdir elsewhere "${command[@]}" "$PWD/out"; }

    rank_in_phase step 1 run 'truncate -s 1024 elsewhere/data/*_000000.bin; rm elsewhere/items.jsonl'
    refused 1 "rank 1: " apart
    [[ $stderr == *train_000000.bin*"is intact"* ]]
    cp data/*.bin elsewhere/data/
    cp items.jsonl elsewhere/

    rank_in_phase step 4 run 'truncate -s 1024 elsewhere/data/val_000000.bin; rm elsewhere/items.jsonl'
    refused 1 "the validation after step 7 failed: rank 1: " apart
    [[ $stderr == *"items.jsonl after step 7 failed: rank 1: "* ]]
    same "$(steps_taken out), $(digest out)" "0 1 2 3 4 5 6 7, $(digest whole)"

    rank_in_phase task 3 fill
    FAULT_FULL=/full/ refused 1 "No space left on device" "${MPIRUN[@]}" -n 2 "${fault[@]}" "${command[@]}" full
    [[ $stderr != *"has waited"* ]]
}

@test "all ranks skip a bad step, and stop together when the run diverges" {
    make_data
    refused 1 "the run diverged" on_ranks 2 --zero 2 --ckpt out --lr 1e15 --clip 0 --max-skips 2
    same "$(grep -c diverged <<<"$stderr")" 1
}

@test "a killed rank ends the job, which names the step and leaves no process" {
    make_data
    start_long_run
    kill -KILL "$(processes train 0)"
    ends_with 137 "$job"
    grep -E 'rank 1 got SIGTERM in step [0-9]+|rank [12], step [0-9]+' said
    wait_until no_process train
    on_ranks 2 --ckpt out --steps 100000 --stop-after 1
}

@test "a stopped rank is named, and ends the job" {
    make_data
    start_long_run --rank-timeout 3
    kill -STOP "$(processes train 1)"
    ends_with 1 "$job"
    grep -E 'has waited 3s in step [0-9]+ for rank 1, so the job ends' said
    wait_until no_process train
    on_ranks 2 --ckpt out --steps 100000 --stop-after 1
    prints_nothing find out -name '.*'
}

@test "a launcher that cannot be served is refused, unless --alone says to ignore it" {
    make_data
    refused 1 "torchrun started 2 ranks, but on the CPU" env RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 "${TRAIN[@]}" --ckpt out
    refused 1 "LOCAL_RANK is not set" env RANK=0 WORLD_SIZE=2 "${TRAIN[@]}" --ckpt out
    refused 1 "RANK is '2', but must be from 0 to 1" env RANK=2 WORLD_SIZE=2 "${TRAIN[@]}" --ckpt out
    refused 2 "mpirun -n 2 starts ranks on the CPU" train_small --ckpt out --device cpu --gpus 2
    refused 2 "leave --gpus out" on_ranks 2 --ckpt out --gpus 2
    mkdir bin
    cp "$(command -v train)" bin
    refused 1 "started by mpirun, but this build has no MPI" "${MPIRUN[@]}" -n 2 bin/train --shards data --ckpt out
    refused 1 "started by srun, but this build has no MPI" env PMIX_RANK=1 SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=2 bin/train --shards data --ckpt out
    [[ ! -e out ]]
    RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 train_small --ckpt out --alone
    SLURM_NTASKS=8 SLURM_PROCID=0 train_small --ckpt batch
    same "$(digest out)" "$(digest batch)"
}

# GPT-2 124M's blocks' matrices have 84,934,656 floats. Muon's own workspace is under 16 MB on one thread.
@test "Muon keeps no second moment" {
    plan() { train -q --json --dry-run --device cpu --threads 1 --preset gpt2 --optimizer "$1" | jq .memory_bytes; }
    near "$(($(plan adamw) - $(plan muon)))" $((4 * 84934656)) 16e6
}

@test "the Slurm script requeues a paused run, and only that" {
    make_data
    mkdir bin
    printf '#!/bin/sh\nshift 2\nexec "$@"\n' >bin/srun
    printf '#!/bin/sh\necho "$@" >>asked\n' >bin/scontrol
    chmod +x bin/*
    local script=(env "PATH=$PWD/bin:$PATH" SLURM_JOB_ID=7 "$ROOT/pipelines/slurm.sh" "${TRAIN[@]:1}")
    "${script[@]}" --ckpt finished
    run -1 "${script[@]}" --ckpt finished --seed 1
    [[ ! -e asked ]]
    "${script[@]}" --ckpt out --steps 100000 --max-time 0.5
    same "$(cat asked)" "requeue 7"
}

# bats test_tags=no-tools
@test "the Slurm script passes its processors on to srun" {
    mkdir bin
    printf '#!/bin/sh\necho "$@"\n' >bin/srun
    chmod +x bin/srun
    run -0 env "PATH=$PWD/bin:$PATH" SLURM_JOB_ID=7 SLURM_CPUS_PER_TASK=6 "$ROOT/pipelines/slurm.sh" --ckpt out
    [[ $output == *" --cpus-per-task=6 train --ckpt out" ]]
}

@test "a rank that mpirun binds to one core says how to get the rest, and then takes its share of them" {
    make_data
    local command=(train --shards data "${SMALL[@]}" --device cpu --stop-after 1 --ckpt) all bound
    threads_in() { sed -nE 's/.*using the CPU .* ([0-9]+) threads?\).*/\1/p' "$1/train.log"; }
    "${command[@]}" alone
    all=$(threads_in alone)
    bound=$("${MPIRUN[@]}" -n 1 nproc)
    ((bound < all)) || skip "this machine has only one core"

    refused 0 "where it could have $all; pass mpirun --bind-to none" "${MPIRUN[@]}" -n 1 "${command[@]}" bound
    "${MPIRUN[@]}" -n 1 --bind-to none "${command[@]}" free
    "${MPIRUN[@]}" -n 2 --bind-to none "${command[@]}" shared
    same "$(threads_in bound) $(threads_in free) $(threads_in shared)" "$bound $all $((all / 2))"

    # A binding or a number of threads that the user chose is no mistake.
    "${MPIRUN[@]}" -n 1 --bind-to core "${command[@]}" chosen
    "${MPIRUN[@]}" -n 1 "${command[@]}" one --threads 1
    same "$(grep -l -e --bind-to ./*/train.log)" ./bound/train.log
}
