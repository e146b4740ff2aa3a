#!/usr/bin/env bats
# Under --align-documents each row starts where a document does. tests/reference/test_fast.py has its losses.
load common

ALIGNED=(train --shards data --layers 1 --heads 1 --width 8 --context 6 --align-documents --val-every 0)
rows() { grep -v '^===' "$1/first_batch.txt" | sed 's/<|endoftext|>/^/g' | xargs; }

@test "a row starts with the first document that the row before has not entered, and the plan counts what is kept" {
    printf '%s\n' ab cdefgh ijklm n o pqrstuvwxyz ABCDE | tokenize_bytes --lines | shard -q -o data --val-fraction 0
    "${ALIGNED[@]}" -q --ckpt out --no-shuffle --batch-tokens 24 --steps 2
    same "$(rows out)" "^ab^cde ^ijklm^ ^n^o^pq ^ABCDE^"
    same "$(metric out epoch)" "[1,2]"
    [[ $("${ALIGNED[@]}" -q --dry-run --batch-tokens 24) == *"4 aligned rows"*"the rows hold 63.2% of the tokens"* ]]
    refused 1 "data gives 4 rows under --align-documents, but one step takes 5" "${ALIGNED[@]}" --ckpt more --batch-tokens 30
}

@test "aligned rows of a mix resume, and leave validation as it is" {
    make_data
    make_data other 300
    local options=(--shards other:2 --align-documents --context 40 --batch-tokens 160)
    train_small "${options[@]}" --ckpt whole
    same "$(grep -c '^<|endoftext|>' whole/first_batch.txt)" 4
    train_small "${options[@]}" --ckpt paused --stop-after 5
    train_small "${options[@]}" --ckpt paused
    same "$(digest paused)" "$(digest whole)"
    train_small --ckpt still --lr 0 --align-documents
    train_small --ckpt plain --lr 0
    same "$(metric still val_loss)" "$(metric plain val_loss)"
    different "$(metric still loss)" "$(metric plain loss)"
}
