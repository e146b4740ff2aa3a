#!/usr/bin/env bats
# The CPU's collectives under real MPI. mpi_ranks.c holds the tests and their expected values.
# bats file_tags=no-tools
load common

on_ranks() { # COUNT TEST
    timeout 120 "${MPIRUN[@]}" -n "$1" "${LMPIPE_BUILD:-$ROOT/build}/tests/mpi-ranks" "$2"
}

@test "floats are summed in the order of the ranks, and bf16 is rounded once" {
    for ranks in 1 2 3 5; do on_ranks $ranks sums; done
}

@test "an all-gather, in place or not, and a broadcast give every rank the same" {
    for ranks in 2 3; do on_ranks $ranks copies; done
}

@test "sends progress together, match in order, and leave the other ranks out" {
    for ranks in 2 3; do on_ranks $ranks sends; done
}

@test "a collective completes while a rank only computes" {
    on_ranks 2 overlap
    rm summed
    on_ranks 3 overlap
}

@test "a collective that waits for a late rank takes little processor time" {
    on_ranks 2 idling
}

@test "releasing a collective's memory drops it, and releasing other memory does not" {
    on_ranks 2 release
}

@test "a rank leaves by itself without waiting for its collectives" {
    on_ranks 2 abort
}

@test "a wait reports a collective that failed, with no await" {
    on_ranks 2 failure
}
