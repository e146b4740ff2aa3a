#!/usr/bin/env bats
# train-retriever. Its loss and gradient are compared with PyTorch's in tests/reference/test_retriever.py.
load common

# A text is a topic, which all three tasks share, and a number that is written in its task's way. So BM25 pairs texts
# by topic, and only the letters tell the task.
setup_file() {
    cd "$BATS_FILE_TMPDIR" || return
    make_data
    train_small --ckpt base --steps 1
    seq 0 59 | jq -c '{task: "t\(. % 3)", text: "\(["alpha", "bravo", "delta", "echo"][. % 4]) \(["x", "y", "z"][. % 3])\(.)"}' >examples
}

retrain() { train-retriever -q --examples "$BATS_FILE_TMPDIR/examples" --init "$BATS_FILE_TMPDIR/base" --queries 6 --lr 1e-2 "$@"; }

own_task_share() {
    jq -r .text "$BATS_FILE_TMPDIR/examples" | tokenize_bytes --lines | pack-icl -q --json --presplit --mode icl --val-paragraphs 0 --shots 4 "$@" |
        jq -s '[.[:-1][] | .query as $query | .demonstrations[] | if . % 3 == $query % 3 then 1 else 0 end] | add / length'
}

@test "it learns what marks a task, and its run folder serves as an encoder" {
    retrain --ckpt out --epochs 4
    same "$(metric out loss | jq length)" 40
    jq -en "$(own_task_share --encoder out) > 0.95 and $(own_task_share --encoder "$BATS_FILE_TMPDIR/base") < 0.9 and $(own_task_share) < 0.5"
}

@test "a positive has the query's task, negatives have another, and hard ones share its words" {
    retrain --ckpt out --steps 1 --hard-negatives 2
    sed -n 's/^=== .*example //p' out/first_batch.txt | jq -es '[_nwise(5)] | length == 6 and all(.[0] as $query
        | .[1] != $query and .[1] % 3 == $query % 3 and (.[2:] | all(. % 3 != $query % 3)) and (.[3:] | all(. % 4 == $query % 4)))'
}

@test "a paused run ends with the same bits, and resumes only with the same examples and loss" {
    retrain --ckpt whole --steps 4
    retrain --ckpt paused --steps 4 --stop-after 2
    refused 1 "trained with other --examples, --queries, --hard-negatives or --temperature" retrain --ckpt paused --steps 4 --temperature 1
    retrain --ckpt paused --steps 4
    same "$(digest paused)" "$(digest whole)"
}

@test "micro-batches, ranks and bf16 change only the rounding" {
    retrain --ckpt whole --steps 3
    retrain --ckpt split --steps 3 --micro-batch 5 --recompute
    near "$(metric split loss)" "$(metric whole loss)" 1e-4
    retrain --ckpt narrow --steps 3 --precision bf16
    near "$(metric narrow loss)" "$(metric whole loss)" 0.1
    [[ -e ${LMPIPE_BUILD:-$ROOT/build}/lib/lmpipe/mpi.so ]] || skip "no MPI"
    "${MPIRUN[@]}" -n 2 train-retriever -q --examples "$BATS_FILE_TMPDIR/examples" --init "$BATS_FILE_TMPDIR/base" --queries 5 --lr 1e-2 \
        --ckpt two --steps 3 --micro-batch 17 --zero 3 --threads 1
    retrain --ckpt one --steps 3 --queries 5
    near "$(metric two loss)" "$(metric one loss)" 1e-4
}

@test "examples that cannot be contrasted are refused with their line" {
    faulty() { refused 1 "$1" train-retriever --examples mine.csv --init "$BATS_FILE_TMPDIR/base" --ckpt out; }
    printf '%s\n' task,text a,one a,two >mine.csv
    faulty "all the examples have one task"
    echo b,three >>mine.csv
    faulty "mine.csv, line 4: no other example has this one's task"
    echo b,four >>mine.csv
    faulty "there are 4 examples, but one step takes 64"
    echo ,five >>mine.csv
    faulty 'mine.csv, line 6: an example needs the texts "task" and "text"'
    absent out
}
