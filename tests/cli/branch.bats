#!/usr/bin/env bats
# train --branch-from. plot.bats has how a branch is drawn.
# shellcheck disable=SC2154 # bats sets $stderr
load common

RECIPE=(--preset fast-tiny --dropout 0.1 --weight-decay 0.1 --warmup 2 --momentum-warmup 10 --val-every 4)
COOL_DOWN=(--steps 14 --schedule linear)

make_parent() {
    make_data
    train_small --ckpt parent "${RECIPE[@]}" --schedule constant --ckpt-at 7
}

# A corpus whose ids count up from FIRST, so that a row's first id tells its source and its place.
make_counting() { seq "$2" $(($2 + 399)) | xargs | tokenize -q --format ids --vocab-size 1300 | shard -q -o "$1" --val-fraction 0; }
COUNTING=(--layers 1 --heads 1 --width 4 --context 4 --batch-tokens 24 --val-every 0 --steps 20)

# The second id of each row of a run's first step.
first_rows() { awk '!/^===/ { print $2 }' "$1/first_batch.txt"; }

# rows_at RUN STEP OPTION...: those of the first step of a branch, `probe`, that leaves RUN there.
rows_at() {
    rm -rf probe
    train -q --branch-from "$1/step_$(($2 - 1)).bin" --ckpt probe --stop-after 1 "${@:3}"
    first_rows probe
}

@test "a cool-down that branches from a constant rate has the bits of a run that was planned so" {
    make_parent
    before=$(contents parent)
    train_small --ckpt planned "${RECIPE[@]}" "${COOL_DOWN[@]}" --decay-from 8
    run -0 --separate-stderr train -q --branch-from parent/step_7.bin --ckpt short "${COOL_DOWN[@]}"
    same "said: $stderr" "said: "
    train_small --branch-from parent/step_7.bin --ckpt spelled "${RECIPE[@]}" "${COOL_DOWN[@]}" --decay-from 8
    train -q --config short/resolved.conf --ckpt repeated
    for branch in short spelled repeated; do
        same "$(digest $branch)" "$(digest planned)"
        same "$(without_rates $branch)" "$(without_rates planned | jq -c 'select(.step >= 8)')"
    done
    different "$(curve short | jq '.[2]')" "$(metric parent loss | jq '.[10]')"
    same "$(contents parent)" "$before"
}

@test "a branch keeps its parent's warm-up, and its ratio of the last rate to the peak" {
    make_data
    train_small --ckpt parent --warmup 6 --min-lr 0.004 --stop-after 2
    near "$(train --branch-from parent --dry-run --json --steps 8 --lr 0.1 | jq '[.first_step, .config.warmup, .config["min-lr"]]')" \
        "[2, 6, 0.04]" 1e-12
}

@test "a branch records its parent, and the same command resumes it after the parent has moved or gone" {
    make_parent
    train -q --branch-from parent/step_7.bin --ckpt whole "${COOL_DOWN[@]}"
    same "$(ckpt-inspect --json whole | jq -c .parent)" \
        "{\"path\":\"parent/step_7.bin\",\"step\":7,\"weights_digest\":\"$(digest parent/step_7.bin)\"}"
    [[ $(ckpt-inspect whole) == *$'parent\n  path           parent/step_7.bin\n'* ]]
    same "$(<whole/parent_metrics.jsonl)" "$(sed '/"step":8/,$d' parent/metrics.jsonl)"

    local command=(train -q --branch-from parent/step_7.bin --ckpt paused "${COOL_DOWN[@]}")
    "${command[@]}" --stop-after 2
    rm paused/step_9.bin
    refused 0 "starts again from step 8" "${command[@]}" --stop-after 1
    mv parent moved
    train -q --branch-from moved/step_7.bin --ckpt paused --stop-after 2
    rm -r moved
    "${command[@]}"
    same "$(digest paused) $(without_rates paused)" "$(digest whole) $(without_rates whole)"
    refused 1 "--lr was 0.01 and is now 0.5" "${command[@]}" --lr 0.5
}

@test "a run folder stands for its newest checkpoint, and the branch stays there as the parent goes on" {
    make_data
    train_small --ckpt parent --stop-after 4
    train -q --branch-from parent --ckpt child --stop-after 2
    train_small --ckpt parent
    run -0 --separate-stderr train -q --branch-from parent/ --ckpt child
    same "$(ckpt-inspect --json child | jq .parent.step) $(digest child) [$stderr]" "3 $(digest parent) []"
}

@test "a branch keeps its own best checkpoint, and is compared by its own validations" {
    make_data
    train_small --ckpt parent --val-every 1 --ckpt-at 7
    train -q --branch-from parent/step_7.bin --ckpt child --lr 3 --schedule constant --ckpt-every 1 --keep 1
    best=$(jq -s 'map(select(.val_loss)) | min_by(.val_loss).step' child/metrics.jsonl)
    ((best < 11)) && [[ -e child/step_$best.bin ]] || fail "the best is step $best, of: $(ls child)"
    same "$(ckpt-inspect --compare --json child | jq -c '[.best_val_step, .tokens, .finished]')" "[$best,1152,true]"
}

@test "under a new mix each source goes on where it was, and a new one starts at its first row" {
    make_counting a 0
    make_counting b 400
    make_counting c 800
    train -q "${COUNTING[@]}" --shards a:2 --shards b:1 --ckpt parent --no-shuffle --stop-after 3
    # Three steps of six rows have taken 12 rows of a and 6 of b. Row r's second id is the source's first plus 4r.
    same "$(rows_at parent 3 --shards c:1 --shards b:1 --shards a:1 | sort -n | xargs)" "48 52 424 428 800 804"
    mv probe child
    same "$(rows_at child 4 | sort -n | xargs)" "56 60 432 436 808 812"
    same "$(rows_at child 4 --shards b | xargs)" "432 436 440 444 448 452"
    near "$(metric probe epoch)" "[0.14]" 1e-9
}

@test "a shuffled source keeps its order in a new mix, and that branch resumes" {
    make_counting a 0
    make_counting b 400
    train -q "${COUNTING[@]}" --shards a --ckpt parent --stop-after 3
    same "$(rows_at parent 3 --shards b:1 --shards a:1 | awk '$1 < 400')" "$(rows_at parent 3 | head -n 3)"

    local command=(train -q --branch-from parent --shards b:1 --shards a:1)
    "${command[@]}" --ckpt whole
    "${command[@]}" --ckpt paused --stop-after 5
    "${command[@]}" --ckpt paused
    same "$(digest paused)" "$(digest whole)"
}

@test "a branch that cannot keep its place in the data says so, and starts a new pass" {
    make_counting a 0
    make_counting b 400
    train -q "${COUNTING[@]}" --shards a --ckpt parent --no-shuffle --stop-after 3
    refused 0 "starts a new pass: --seq-len was 4 and is now 3" rows_at parent 3 --seq-len 3
    same "$(xargs <<<"$output")" "0 3 6 9 12 15 18 21"
    mv a moved
    same "$(rows_at parent 3 --shards moved | xargs)" "72 76 80 84 88 92"
    refused 0 "the parent's data cannot be compared" rows_at parent 3 --shards moved:1 --shards b:1
    same "$(sort -n <<<"$output" | xargs)" "0 4 8 400 404 408"
}

@test "a branch that does not match its parent is refused by naming the difference, and nothing is written" {
    make_parent
    sentences 400 | tokenize -q --lines | shard -q -o gpt2
    local branch=(train --branch-from parent/step_7.bin --ckpt child)
    refused 1 "is of another model: --layers was 2 and is now 3, --width was 16 and is now 32" "${branch[@]}" --layers 3 --width 32
    refused 1 '--norm was "rms" and is now "layer"' "${branch[@]}" --preset tiny "${SMALL[@]}"
    refused 1 "gpt2 has ids up to 50,256, outside the vocabulary" "${branch[@]}" --shards gpt2
    refused 1 '--optimizer was "muon" and is now "adamw"' "${branch[@]}" --optimizer adamw --override
    refused 1 "--batch-tokens was 96 and is now 32" "${branch[@]}" --batch-tokens 32
    refused 2 "would begin at step 8, but it has only 8 steps" "${branch[@]}" --steps 8
    refused 2 "--init and --branch-from each give the weights" "${branch[@]}" --init parent
    refused 2 "no checkpoint yet for --resume-from" "${branch[@]}" --resume-from 3

    ckpt-convert -q parent --to weights -o weights.bin
    refused 1 "holds only weights, so no run branches from it" train --branch-from weights.bin --ckpt child
    refused 1 "holds only weights" train --branch-from "$BATS_TEST_DIRNAME/released/0.2.0/llmc.bin" --ckpt child
    refused 1 "data has no sound checkpoint to branch from" train --branch-from data --ckpt child
    refused 1 "--branch-from: cannot open parent/step_6.bin" train --branch-from parent/step_6.bin --ckpt child
    flip_byte parent/step_7.bin $(($(stat -c %s parent/step_7.bin) - 1))
    refused 1 "checksum" "${branch[@]}"
    absent child
}

@test "a branch that ends before its parent's decay cools down by itself" {
    make_data
    train_small --ckpt parent "${RECIPE[@]}" --steps 40 --schedule linear --decay-last 0.2 --stop-after 8
    train_small --ckpt planned "${RECIPE[@]}" --steps 14 --schedule linear --decay-from 8
    train -q --branch-from parent --ckpt child --steps 14
    same "$(digest child)" "$(digest planned)"
}

@test "a branch says that missing data is its parent's, and that --epochs counts the parent's steps" {
    make_parent
    mv data moved
    refused 1 "that is the parent's data, so give --shards" train --branch-from parent --ckpt child --steps 14
    make_data other 300
    run -0 train --branch-from parent/step_7.bin --ckpt child --shards other --epochs 1 --dry-run
    [[ $output == *"--epochs counts the parent's 8 steps too"* ]]
}

@test "not even --override lets a branch into its parent's folder, or another run's" {
    make_parent
    train_small --ckpt other --stop-after 2
    train -q --branch-from parent/step_7.bin --ckpt child --stop-after 1
    before=$(for run in parent other child; do contents $run; done)
    refused 2 "is the parent's own folder" train --branch-from parent/step_7.bin --ckpt ./parent --override
    refused 2 "is the parent's own folder" train --branch-from child --ckpt child --override
    refused 1 "is of a run that is no branch" train --branch-from parent/step_7.bin --ckpt other --override
    refused 1 "is of a branch from parent/step_7.bin" train --branch-from parent/step_11.bin --ckpt child --override
    same "$(for run in parent other child; do contents $run; done)" "$before"
}

@test "a run that began with --init, and a released run, can be branched" {
    make_data
    train_small --ckpt model
    train -q --shards data --init model --ckpt tuned --steps 6 --batch-tokens 32 --ckpt-at 2
    rm -r model
    train -q --branch-from tuned/step_2.bin --ckpt child
    same "$(digest child)" "$(digest tuned)"

    cp -R "$BATS_TEST_DIRNAME"/released/0.2.0/{run,shards} .
    train -q --branch-from run --shards shards --ckpt of-released
    train -q --config run/resolved.conf --shards shards --ckpt run
    same "$(digest of-released)" "$(digest run)"
}

# bats test_tags=slow
@test "ranks branch into a new mix as one process does" {
    make_parent
    make_data other 300
    local branch=(train -q --branch-from parent/step_7.bin --shards other:1 --shards data:2 "${COOL_DOWN[@]}")
    "${branch[@]}" --ckpt alone
    "${MPIRUN[@]}" -n 2 "${branch[@]}" --ckpt ranks --zero 2 --threads 1 --stop-after 2
    "${MPIRUN[@]}" -n 2 "${branch[@]}" --ckpt ranks --zero 2 --threads 1
    near "$(curve ranks)" "$(curve alone)" 1e-5
}
