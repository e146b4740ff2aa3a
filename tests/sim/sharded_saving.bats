#!/usr/bin/env bats
# Checkpoints that several simulated GPUs write together, from copies in the host's memory.
# shellcheck disable=SC2016,SC2154 # other shells expand those commands, and bats sets $stderr
load ../cli/common
load ../cli/faults

TRAIN=(train -q --shards data --layers 3 --heads 1 --width 32 --context 16 --batch-tokens 64 --steps 4 --lr 2e-3 --clip 0
    --val-every 0 --ckpt-every 1 --keep 0 --precision bf16 --device cuda --rank-timeout 20)
export LMPIPE_CUDA_MODULE=${LMPIPE_BUILD:-$ROOT/build}/sim/cuda.so LMPIPE_SIM=devices=2

teardown() {
    processes train | xargs -r kill -KILL
    no_lost_failures
}

# as_rank RANK COMMAND...: one of two, as torchrun starts them.
as_rank() { env WORLD_SIZE=2 "RANK=$1" "LOCAL_RANK=$1" "${@:2}" 3>&-; }

@test "GPUs that write their own shares give the bytes that gathering gives, and resume to the same bits" {
    make_data
    local command=("${TRAIN[@]}" "${LATER_MUON[@]}" --zero 2)
    "${command[@]}" --ckpt together --stop-after 2
    "${command[@]}" --ckpt together
    FAULT_FILE=.partial refused 0 "rank 0 gathers" with_fault "open 0 hide" "${command[@]}" --ckpt gathered
    for step in 0 1 2 3; do cmp together/step_$step.bin gathered/step_$step.bin; done
    ckpt-inspect --verify together
}

@test "rank 0 removes the temporary file when another rank dies as it writes" {
    make_data
    local command=("${TRAIN[@]}" --zero 1 --rank-timeout 3 --ckpt out)
    as_rank 1 "${PRELOAD[@]}" "FAULT=write 2 kill" FAULT_FILE=step_1.bin.partial "${command[@]}" &
    refused 1 "The last checkpoint, out/step_0.bin, is intact" as_rank 0 "${command[@]}"
    ends_with 137 $!
    absent 'out/*.partial'
}

# on_hosts BYTES HOST_OF_RANK_0 HOST_OF_RANK_1 COMMAND...: two ranks, whose cgroups seem to allow so many bytes.
on_hosts() {
    unshare --map-root-user --mount bash -ec '
        mount -t tmpfs none /sys/fs/cgroup
        mkdir /sys/fs/cgroup/memory
        echo "$1" | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes
        on_host() { WORLD_SIZE=2 RANK=$1 LOCAL_RANK=$1 unshare --uts sh -c "hostname $2 && exec \"\$@\"" rank "${@:3}"; }
        trap wait EXIT
        on_host 1 "$3" "${@:4}" &
        on_host 0 "$2" "${@:4}"' on_hosts "$@"
}

@test "a host needs memory for its own ranks' shares, and for a whole copy only if rank 0 must gather" {
    unshare --map-root-user --mount --uts true || skip "this user may make no namespaces"
    make_data
    local command=("${TRAIN[@]}" --zero 1 --steps 1) bytes
    bytes=$((9 * $("${TRAIN[@]}" --dry-run --json | jq .parameters)))
    refused 1 "ask for more with --mem" on_hosts $bytes first first "${command[@]}" --ckpt one
    on_hosts $bytes first second "${command[@]}" --ckpt two
    ckpt-inspect --verify two
    FAULT_FILE=.partial refused 1 "ask for more with --mem" \
        on_hosts $bytes first second "${PRELOAD[@]}" "FAULT=open 0 hide" "${command[@]}" --ckpt gathered
}
