#!/usr/bin/env bats
# Two ranks on two hosts: network namespaces of this test's own, joined only to each other. It needs root.
load ../cli/common

TIMEOUT=4

hosts() { "$ROOT/tests/network/hosts.sh" "$HOSTS" "$@"; }

setup_file() {
    export HOSTS=lmpipe-$$
    hosts make
}

teardown() {
    for host in 1 2; do ip netns pids "$HOSTS-$host" | xargs -r kill -KILL; done
    no_lost_failures
}

teardown_file() { hosts remove; }

on_two_hosts() {
    hosts wire up
    hosts mpirun "$(command -v train)" -q --shards data "${SMALL[@]}" --threads 1 --zero 3 --dropout 0.1 \
        --rank-timeout $TIMEOUT "$@"
}

# The job ends in time after a command, with a message; the same job then resumes, as if nothing had happened.
survives() {
    local options=(--steps 100000 --ckpt-every 10 --keep 2 --val-every 0)
    make_data
    on_two_hosts --ckpt out "${options[@]}" 2>said 3>&- &
    local job=$!
    wait_until has_steps out 25
    "${@:2}"
    local started=$SECONDS
    for program in train mpirun orted; do wait_until no_process $program; done
    if wait "$job"; then false; fi
    echo "# ended in $((SECONDS - started)) s" >&3
    ((SECONDS - started < TIMEOUT + 10))
    grep -E "$1" said

    on_two_hosts --ckpt out "${options[@]}" --stop-after 5
    on_two_hosts --ckpt unbroken "${options[@]}" --stop-after $(($(ckpt-inspect --json out | jq .step) + 1))
    same "$(digest out)" "$(digest unbroken)"
}

signal_rank() { kill "-$1" "$(processes train "$2")"; }

@test "two hosts train over TCP, to the losses of one process" {
    make_data
    train_small --ckpt alone --dropout 0.1
    sent() { ip -n "$HOSTS-2" -json -stats link show wire | jq '.[0].stats64.tx.bytes'; }
    local before
    before=$(sent)
    on_two_hosts --ckpt out
    near "$(curve out)" "$(curve alone)" 1e-5
    (($(sent) - before > 12 * $(train_small --dry-run --json --gpus 2 --zero 3 | jq .bytes_sent) * 3 / 4))
}

@test "a killed rank ends the job" { survives 'rank 0.* step [0-9]+' signal_rank KILL 1; }
@test "a stopped rank ends the job" { survives 'in step [0-9]+ for rank 1' signal_rank STOP 1; }
@test "a cut link ends the job" { survives 'rank 0.* step [0-9]+' hosts wire down; }
