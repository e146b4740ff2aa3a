#!/usr/bin/env bats
# Every example of the README, the man pages and --help. A page's run in order, in a folder that has what they read.
# shellcheck disable=SC2016,SC2030,SC2031 # the stand-ins have variables of their own, and exports are for one test
# bats file_tags=no-sanitizers
load common

stand_in() { # FILE SCRIPT
    printf '#!/bin/bash\n%s\n' "$2" >"$1"
    chmod +x "$1"
}

# Prints its arguments as words of a stand-in's script.
quoted() { printf '%q ' "$@"; }
real() { quoted "$(command -v "$1")"; }

# Models and their vocabulary are shrunk. What needs GPUs or a cluster is planned and not run, and what needs the
# network is only checked.
make_stand_ins() {
    mkdir bin pipelines
    ln -s "$ROOT"/pipelines/* pipelines
    rm pipelines/fetch.sh
    stand_in bin/train 'case $* in
        *--gpus*) more=(--dry-run --ckpt planned) ;;
        *chats/*) more=(--steps 1 --val-every 0 --sample-every 0) ;;
        *--init*) more=(--batch-tokens 2048 --stop-after 1 --val-every 0) ;;
        *) more=(--layers 1 --heads 1 --width 4 --context 1024 --seq-len 4 --batch-tokens 8 --val-tokens 8) ;;
        esac; exec '"$(real train)"' -q "$@" "${more[@]}"'
    stand_in bin/sample "[[ \$* != *--chat* ]] || exec $(real sample) --tokens 2 \"\$@\" < <(head -n 2 chats.jsonl); exec $(real sample) \"\$@\""
    stand_in bin/train-retriever "exec $(real train-retriever) -q \"\$@\" --queries 2 --steps 1"
    echo '#version: 0.2' >bytes.txt
    stand_in bin/tokenize "[[ \$* == *--decode* || \$* == *--tokenizer* ]] || set -- --merges $(quoted "$PWD/bytes.txt") \"\$@\"; exec $(real tokenize) \"\$@\""
    stand_in bin/mpirun "options=(); while [[ \$3 == -* ]]; do options+=(\"\$3\" \"\$4\"); shift 2; done
        PATH=${PATH@Q} exec $(quoted "${MPIRUN[@]}") -n 2 \"\${options[@]}\" ${PWD@Q}/bin/\"\${@:3}\""
    stand_in bin/torchrun '[[ $3 == --no-python ]] && exec "${@:4}" --dry-run'
    stand_in bin/sbatch '[[ -x $3 ]] && exec train "${@:4}" --dry-run'
    stand_in bin/sudo 'exec "$@"'
    stand_in bin/scp '[[ $2 == *: ]]'
    stand_in bin/ssh 'bash -n -c "$2"'
    stand_in bin/make "MAKEFLAGS='' exec $(real make) -n -C ${ROOT@Q} MAKE=: NVCC= \"\$@\""
    stand_in bin/man "ls ${ROOT@Q}/man/\$1.?"
    stand_in pipelines/fetch.sh 'for name; do grep -q "^$name " pipelines/sources.txt || exit; done'
}

setup_file() {
    mkdir "$BATS_FILE_TMPDIR/given"
    cd "$BATS_FILE_TMPDIR/given" || return
    export CUDA_VISIBLE_DEVICES=
    make_stand_ins
    PATH=$PWD/bin:$PATH

    sentences 900 | paste -d ' ' - - - - - - | sed G >corpus
    head -n 4 corpus | tee notes.txt >questions.txt
    sentences 4 | jq -Rc '{task: (input_line_number % 2), text: .}' >tasks.jsonl
    sentences 400 | jq -Rc '{prompt: .[:8], completion: .[8:]}' >chats.jsonl
    mkdir pile
    jq -Rc '{text: .}' corpus | zstd -q >pile/00.jsonl.zst
    tokenize -q corpus | tee train.tok valid.tok >corpus.tok
    for folder in data web books; do shard -q -o $folder corpus.tok; done
    train --shards data --ckpt out
    ckpt-convert -q out -o gpt2
    cp -R out tuned
    ln -s gpt2 smollm2

    mkdir cache
    echo '{"query": "the cat", "choices": ["sat", "ran"], "gold": 0}' | tee cache/hellaswag_val.jsonl >cache/piqa_val.jsonl
    echo '{"text": "the cat sat"}' >cache/lambada_test.jsonl
    make_core_data cache/core
}

enter() {
    cd "$BATS_TEST_TMPDIR" || return
    rm -rf page
    cp -R "$BATS_FILE_TMPDIR/given" page
    cd page || return
    export LMPIPE_DATA=$PWD/cache PATH=$BATS_FILE_TMPDIR/given/bin:$PATH
}

# Runs commands, without the files that they are to make.
try() {
    enter
    grep -oP '(-o|--ckpt) \K[\w.-]+' <<<"$1" | xargs rm -rf || true
    bash -exo pipefail -c "$1" </dev/null
}

# blocks PAGE [SECTION] prints the literal displays of a man page, or only those from that section on.
blocks() {
    sed -n "/^\.Sh ${2:-}/,\$p" "$ROOT/man/$1" | sed -n '/^\.Bd -literal/,/^\.Ed/{/^\./!p}; s/^\.Dl //p' | sed 's/\\e/\\/g'
}

@test "the README's examples run" {
    commands=$(sed -n 's/^    //p' "$ROOT/README.md")
    [[ $commands == *"tokenize |"* ]]
    try "$commands"
}

@test "the man pages' examples run" {
    for page in "$ROOT"/man/*.[17] lmpipe-metrics.5; do
        commands=$(blocks "${page##*/}")
        [[ $commands || $page != *.1 ]]
        try "$commands"
    done
}

@test "each tool's --help has examples that its man page has too" {
    for tool in "${LMPIPE_BUILD:-$ROOT/build}"/bin/*; do
        examples=$("$tool" --help | sed -n '/^Examples:/,/^$/s/^  //p')
        same "$(grep -xFf <(blocks "${tool##*/}.1") <<<"$examples")" "$examples"
    done
}

@test "the example config trains, the example template writes, and the example task scores" {
    enter
    blocks lmpipe-config.5 EXAMPLE >mine.conf
    same "$("${LMPIPE_BUILD:-$ROOT/build}/bin/train" -q --config mine.conf --dry-run --json |
        jq -c '[.steps, .config.width]')" "[5000,256]"
    blocks lmpipe-chat.5 >alpaca.conf
    same "$(tokenize -q --json --chat-template alpaca.conf <<<'{"prompt": "q", "completion": "a"}' | jq -r .text)" \
        $'### Instruction:\nq\n\n### Response:\na<|endoftext|>'
    blocks lmpipe-task.5 >mail.conf
    { echo subject,spam; printf '%s\n' {a,b,c,d}{" cat,0"," dog,1"}; } >mail.csv
    same "$(evaluate -q --json --task ./mail.conf out | jq -c '[.task, .shots]')" '["mail",4]'
}
