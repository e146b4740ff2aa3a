#!/usr/bin/env bats
# Checkpoints that several ranks write and verify together, under real MPI.
# shellcheck disable=SC2154,SC2016 # bats sets $stderr, and train expands its commands
load common
load faults

TRAIN=(train -q --shards data --layers 3 --heads 2 --width 16 --context 16 --batch-tokens 96 --steps 8 --lr 1e-2
    --threads 1 --val-every 0 --log-every 1 --ckpt-every 2 --rank-timeout 20 --zero 3)

teardown() {
    processes train | xargs -r kill -KILL
    no_lost_failures
}

on_ranks() { "${MPIRUN[@]}" -n "$1" "${TRAIN[@]}" "${@:2}"; }

# with_faulty_rank RANK WORLD_SIZE 'CALL N ACTION' ARGUMENT...: the caller's FAULT_ variables say where.
with_faulty_rank() {
    local rank words=()
    for ((rank = 0; rank < $2; rank++)); do
        words+=(: -n 1)
        ((rank != $1)) || words+=("${PRELOAD[@]}" "ASAN_OPTIONS=${ASAN_OPTIONS:-}:verify_asan_link_order=0:detect_leaks=0" "FAULT=$3")
        words+=("${TRAIN[@]}" "${@:4}")
    done
    "${MPIRUN[@]}" "${words[@]:1}"
}

damage_last_byte() { flip_byte "$1" $(($(stat -c %s "$1") - 1)); }

@test "ranks that cannot open rank 0's file have their parts gathered, to the same bytes, with one warning" {
    make_data
    local options=("${LATER_MUON[@]}" --zero 2 --ckpt-initial --keep 2 --keep-weights)
    on_ranks 3 --ckpt together "${options[@]}" 2>said
    [[ $(<said) != *gathers* ]]
    FAULT_FILE=.partial with_faulty_rank 2 3 "open 0 hide" --ckpt gathered "${options[@]}" 2>said
    same "$(grep -c 'rank 2: cannot open gathered/initial.bin.partial.*rank 0 gathers' said) $(grep -c gathers said)" "1 1"
    same "$(steps_in together), $(steps_in together weights)" "5 7, 1 3"
    same "$(ls -A gathered)" "$(ls -A together)"
    for file in together/*.bin; do cmp "$file" "gathered/${file#*/}"; done
    ckpt-inspect --verify together
}

# Two ranks add their gradients in the same order at any stage. Only the norm, and so clipping, would differ.
@test "the ranks write the very values that rank 0 writes alone at stage 0" {
    make_data
    on_ranks 2 --ckpt alone --clip 0 --zero 0
    on_ranks 2 --ckpt together --clip 0
    local bytes
    bytes=$((12 * $(ckpt-inspect --json alone | jq .parameters)))
    for step in 1 3 5 7; do cmp <(tail -c $bytes alone/step_$step.bin) <(tail -c $bytes together/step_$step.bin); done
}

@test "training goes on while the ranks write, and the checkpoint is of the step at which it began" {
    make_data
    on_ranks 2 --ckpt whole --ckpt-every 4
    FAULT_FILE=step_3.bin.partial FAULT_COMMAND='timeout 15 sh -c "until grep -q step.:6 out/metrics.jsonl; do sleep 0.05; done"' \
        with_faulty_rank 1 2 "fsync 1 run" --ckpt out --ckpt-every 4
    same "$(grep -E '^step +(6 +loss|3 +saved)' out/train.log | awk '{ print $3 }' | xargs)" "loss saved"
    cmp whole/step_3.bin out/step_3.bin
}

# killed_while_saving RANK 'CALL N' STEPS: the rank dies in the save of step 3, and STEPS are then in the folder.
killed_while_saving() {
    rm -rf out
    cp -R paused out
    run ! with_faulty_rank "$1" 3 "$2 kill" --ckpt out --stop-after 2
    wait_until no_process train
    same "$(steps_in out)" "$3"
    ckpt-inspect --verify out
    on_ranks 3 --ckpt out
    absent 'out/*.partial'
    ends_as_whole out
}

make_paused_and_whole() {
    make_data
    on_ranks 3 --ckpt whole
    on_ranks 3 --ckpt paused --stop-after 2
}

# bats test_tags=slow
@test "a rank that is killed as it writes, syncs or sums leaves the last checkpoint, which resumes to the same bits" {
    make_paused_and_whole
    for rank in 0 1 2; do
        for moment in "write 3" "fsync 1" "read 1"; do FAULT_FILE=step_3.bin.partial killed_while_saving $rank "$moment" 1; done
    done
}

# bats test_tags=slow
@test "rank 0 may be killed as it makes the draft, before the rename or after it" {
    make_paused_and_whole
    FAULT_FILE=step_3.bin.partial killed_while_saving 0 "write 2" 1
    FAULT_AFTER=header_checksum killed_while_saving 0 "rename 1" 1
    # It syncs its parts, the metrics, the header and then the folder.
    FAULT_AFTER=header_checksum killed_while_saving 0 "fsync 4" "1 3"
}

@test "one rank's failure to write, sync or read back is named, and the save is tried again" {
    make_data
    on_ranks 2 --ckpt whole
    for call in write fsync read; do
        FAULT_FILE=step_7.bin.partial with_faulty_rank 1 2 "$call 1 fail" --ckpt $call 2>said
        grep -E "rank 1: cannot (write|read) $call/step_7.bin: Input/output error; trying again" said
        absent "$call/*.partial"
        ends_as_whole $call
    done
}

@test "a disk that fills under one rank ends the run after two tries, and leaves no temporary file" {
    make_data
    FAULT_FILE=step_3.bin FAULT_FULL=.partial refused 1 "rank 2: cannot write out/step_" \
        with_faulty_rank 2 3 "write 2 fill" --ckpt out
    [[ $stderr == *"No space left on device; trying again"*"No space left on device. The last checkpoint, out/step_1.bin, is intact"* ]]
    same "$(steps_in out)" 1
    absent 'out/*.partial'
}

@test "writes that the file system loses get no checksum, and rank 0 then writes alone" {
    make_data
    on_ranks 2 --ckpt whole
    FAULT_FILE=.partial refused 1 "is saved as out/step_7.bin, but the ranks did not read back from out/step_1.bin" \
        with_faulty_rank 1 2 "write 2 drop" --ckpt out
    absent out/step_1.bin
    ckpt-inspect --verify out
    cmp whole/step_7.bin out/step_7.bin
}

@test "a checkpoint does not wait for sampling that begins while it is written" {
    make_data
    on_ranks 2 --ckpt out --ckpt-every 0 --ckpt-at 0 --prompt the --sample-every 2 --samples 1000000 3>&- &
    local job=$!
    wait_until test -e out/step_0.bin
    kill -TERM "$(processes train 0)"
    ends_with 75 "$job"
    same "$(steps_in out)" "0 1"
}

@test "a folder that moves while the ranks write keeps the checkpoint, and one that is removed is made again" {
    make_data
    on_ranks 2 --ckpt whole
    FAULT_FILE=step_3.bin.partial FAULT_COMMAND='mv out moved' with_faulty_rank 1 2 "fsync 1 run" --ckpt out
    same "$(steps_in moved)" "1 3 5 7"
    ends_as_whole moved
    FAULT_FILE=step_7.bin.partial FAULT_COMMAND='rm -r out' with_faulty_rank 1 2 "fsync 1 run" --ckpt out
    same "$(steps_in out)" 7
    ends_as_whole out
}

@test "a save that is under way when the run diverges is completed" {
    make_data
    FAULT_FILE=step_0.bin.partial FAULT_COMMAND='sleep 0.5' refused 1 "The last checkpoint, out/step_0.bin, is intact" \
        with_faulty_rank 1 2 "fsync 1 run" --ckpt out --ckpt-every 1 --lr 1e15 --warmup 0 --clip 0 --max-skips 2
    ckpt-inspect --verify out
    absent 'out/*.partial'
}

@test "damage that another rank finds is passed over, in the run's own folder and in a parent's" {
    make_data
    on_ranks 3 --ckpt whole
    on_ranks 3 --ckpt out --stop-after 4
    damage_last_byte out/step_3.bin
    refused 1 "rank 2: out/step_3.bin is damaged" on_ranks 3 --ckpt other --resume-from out/step_3.bin
    on_ranks 2 --ckpt branch --branch-from out 2>said
    grep "rank 1: out/step_3.bin is damaged: adamw.v.* fails its checksum; trying the checkpoint before it" said
    same "$(ckpt-inspect --json branch | jq .parent.step)" 1

    # A dry run has no other ranks to read for it.
    "${TRAIN[@]}" --ckpt out --dry-run --gpus 3 2>said
    grep "out/step_3.bin is damaged" said

    on_ranks 3 --ckpt out 2>said
    grep "rank 2: out/step_3.bin is damaged" said
    [[ -e out/step_3.bin.damaged ]]
    ends_as_whole out
}

@test "a checkpoint that a rank cannot see, or sees another of, is not taken for damaged" {
    make_data
    on_ranks 2 --ckpt out --stop-after 4
    mkdir elsewhere
    cp -R data elsewhere/
    apart() { "${MPIRUN[@]}" -n 1 "${TRAIN[@]}" --ckpt out : -n 1 -wdir elsewhere "${TRAIN[@]}" --ckpt out; }
    refused 1 "rank 1: cannot open out/step_3.bin: No such file or directory; every rank must see the run folder" apart
    mkdir elsewhere/out
    cp out/step_1.bin elsewhere/out/step_3.bin
    refused 1 "rank 1: its out/step_3.bin is not the one that rank 0 has" apart
    flip_byte elsewhere/out/step_3.bin 100
    refused 1 "every rank must see the run folder" apart
    [[ $stderr != *"trying the checkpoint before"* ]]
    same "$(steps_in out)" "1 3"
}
