#!/usr/bin/env bats
# Each option of train acts, or is named in a warning. The exit status stays 0, as it was before there were warnings.
# shellcheck disable=SC2154 # bats sets $stderr
load common
load faults

# Each option of --help, with a value that base.conf does not give it.
CHANGES=(shards=other ckpt=out preset=mistral config=seed.conf init=model depth=2
    layers=3 heads=4 width=8 mlp-width=8 context=8 norm=rms positions=rope activation=gelu no-bias untied-head
    no-projection scale-by-layer qk-norm embedding-norm value-residual embedding-shortcut soft-cap=1 norm-epsilon=0.1
    value-embeddings value-gate residual-scale smear backout
    kv-heads=1 head-size=4 qkv-bias qk-norm-gain window=3 rope-{base=50,scaling=linear,factor=3,original-context=64}
    rope-{beta-slow=0.01,beta-fast=2,attention-factor=2} init-scheme=plain init-mlp-by-depth init-zero
    dropout{,-embedding,-attention,-attention-branch,-mlp-branch,-activation}"=0.2"
    steps=3 epochs=0.01 tokens=96 batch-tokens=64 seq-len=8 micro-batch=1 recompute seed=1 pad-documents no-shuffle
    align-documents mask-documents lm-ratio=2 optimizer=muon lr=0.02 lr-scale-{embedding,head,matrices}"=2" min-lr=0 warmup=2 schedule=linear
    decay-from=2 decay-last=0.5 weight-decay=0.5 decay-all clip=0.01 clip-value=1e-4 beta1=0.5 beta2=0.5 epsilon=0.1
    weight-decay-schedule=cosine decay-matrices-only cautious-decay polar-express normuon normuon-beta=0.5
    momentum=0.5 momentum-warmup=3 skip-loss-spikes=0.5 skip-norm-spikes=0.5 max-skips=1
    log-every=3 val-every=1 val-tokens=16 eval=hellaswag=items.jsonl eval-every=1 eval-limit=1 eval-stride=4
    prompt=a sample-every=1 samples=2 sample-tokens=2 sample-top-k=2 sample-temperature=0.1
    ckpt-every=3 ckpt-time=0.001 ckpt-at=0 ckpt-schedule=1:2 ckpt-initial keep=1 keep-weights
    resume-from=paused/step_0.bin skip-data=1 branch-from=paused override stop-after=1 max-time=1h
    gpus=1 rank-timeout=1m alone zero=1 bf16-gradients device=cpu precision=bf16 threads=2 tune no-graphs
    no-deterministic profile dry-run json quiet)

make_inputs() {
    make_watched_data
    make_data other 300
    echo 'seed = 2' >seed.conf
    printf '%s\n' 'shards = data' 'layers = 2' 'heads = 2' 'width = 16' 'context = 16' 'batch-tokens = 32' 'steps = 4' \
        'lr = 0.01' 'val-tokens = 32' 'ckpt-every = 2' 'threads = 1' >base.conf
    train -q --config base.conf --ckpt model
    train -q --config base.conf --ckpt paused --stop-after 1
}
BASE=(train --config base.conf)

# What a run has done, without its speeds. The plan is left out, since it may only repeat an option.
outcome() {
    rm -rf out
    "$@" --ckpt out >printed 2>said || fail "$*: $(<said)" || return
    [[ -e out ]] || return 0
    wc -l <printed
    ls out
    digest out
    timeless_metrics out
    steps_taken out
    grep ^memory said || true
}

# each_acts_or_warns "EXCEPTION..." OPTION...: in a run with these options, each change but those named must show.
each_acts_or_warns() {
    local usual found change name faults=()
    usual=$(outcome "${BASE[@]}" "${@:2}")
    for change in "${CHANGES[@]}"; do
        name=${change%%=*}
        [[ " $1 " != *" $name "* ]] || continue
        found=$(outcome "${BASE[@]}" "${@:2}" "--$change")
        if grep -q -e "--$name has no effect" said; then
            [[ $found == "$usual" ]] || faults+=("--$change is said to have no effect, but it has")
        else
            [[ $found != "$usual" ]] || faults+=("--$change is silently ignored")
        fi
    done
    ((${#faults[@]} == 0)) || fail "${faults[@]}"
}

# These set limits that a short and sound run does not meet, change only its speed, or cannot be given alone.
UNSEEN="ckpt max-skips ckpt-time max-time device threads skip-data"

# idle "NAME..." COMMAND...: the command succeeds, and warns of just these options, in alphabetical order.
idle() {
    rm -rf out
    "${@:2}" >/dev/null 2>said || fail "$(<said)" || return
    same "idle: $(sed -n 's/.* -*\([a-z-]*\) has no effect.*/\1/p' said | sort | xargs)" "idle: $1"
}

@test "the list of changes has every option of --help" {
    same "$(printf '%s\n' "${CHANGES[@]%%=*}" | sort)" \
        "$(train --help | sed -n 's/^  \(-., \)\{0,1\}--\([a-z0-9-]*\).*/\2/p' | grep -vx 'help\|version' | sort)"
}

# bats test_tags=slow
@test "each option that is given twice is named once, unless it is a list" {
    make_inputs
    for change in "${CHANGES[@]}"; do
        local name=${change%%=*} expected=1 more=()
        case $name in
        shards | config | eval | prompt) expected=0 ;;
        skip-data) more=(--resume-from paused/step_0.bin) ;;
        esac
        [[ $name == dry-run ]] || more+=(--dry-run)
        "${BASE[@]}" "--$change" "--$change" "${more[@]}" >/dev/null 2>said || fail "--$change: $(<said)"
        same "$name $(grep -c -e "--$name is given more than once" said || true)" "$name $expected"
    done
}

@test "a repeated option takes its last value, a list takes them all, and overriding a file is no repeat" {
    make_inputs
    refused 0 "--lr is given more than once; only the last value, '3', is used" "${BASE[@]}" --dry-run --json --lr 2 --lr 3
    same "$(jq .config.lr <<<"$output")" 3
    printf 'seed = 1\nseed = 2\n' >twice.conf
    refused 0 "twice.conf, line 2: seed is given more than once" "${BASE[@]}" --dry-run --config twice.conf
    run -0 --separate-stderr "${BASE[@]}" -q --dry-run --json --config seed.conf --seed 3 --prompt a --prompt b
    same "$(jq -c '.config | [.seed, .prompt]' <<<"$output") [$stderr]" '[3,["a","b"]] []'
}

# bats test_tags=slow,no-sanitizers
@test "each option changes a plain run, or is said to have no effect" {
    make_inputs
    each_acts_or_warns "$UNSEEN"
}

# bats test_tags=slow,no-sanitizers
@test "each option changes a run that has Muon, a task and samples, or is said to have no effect" {
    make_inputs
    sentences 3 >text
    printf '%s\n' 'optimizer = muon' 'untied-head = true' 'eval = loss=text' 'prompt = the' 'sample-tokens = 4' \
        'schedule = constant' 'weight-decay = 0' 'steps = 12' 'val-every = 0' 'val-tokens = 16384' >watched.conf
    # Here --min-lr moves only the rate's last bit, and what --recompute saves is too little to show in the plan.
    each_acts_or_warns "$UNSEEN init resume-from branch-from optimizer untied-head min-lr recompute" --config watched.conf
}

# bats test_tags=slow,no-sanitizers
@test "each of RoPE's options changes a run under each scaling, or is said to have no effect" {
    make_inputs
    mapfile -t CHANGES < <(printf '%s\n' "${CHANGES[@]}" | grep '^rope-')
    for scaling in none linear llama3 yarn; do
        printf '%s\n' 'positions = rope' 'context = 256' 'seq-len = 16' 'head-size = 32' "rope-scaling = $scaling" >rope.conf
        [[ $scaling == none ]] || echo 'rope-factor = 2' >>rope.conf
        each_acts_or_warns rope-scaling --config rope.conf
    done
}

@test "NorMuon's beta and each option of the weight decay change a run that has both" {
    make_inputs
    CHANGES=(normuon-beta=0.5 weight-decay-schedule={cosine,lr} decay-matrices-only cautious-decay)
    each_acts_or_warns "" --optimizer muon --normuon
    each_acts_or_warns "" --optimizer muon --normuon --schedule constant
    refused 2 "--decay-all and --decay-matrices-only contradict" "${BASE[@]}" --dry-run --decay-all --decay-matrices-only
}

@test "options for new weights have no effect under --init" {
    make_inputs
    idle "init-mlp-by-depth init-scheme init-zero" "${BASE[@]}" --ckpt out --init model --init-scheme plain --init-zero \
        --init-mlp-by-depth --seed 1
    idle seed "${BASE[@]}" --ckpt out --init model --no-shuffle --seed 1
    idle "" "${BASE[@]}" --ckpt out --init model --no-shuffle --seed 1 --dropout 0.1
}

@test "options that the data, the schedule or an interval of 0 leave nothing to do are named" {
    make_inputs
    sentences 400 | tokenize_bytes --lines | tee stream | shard -q -o unsplit --val-fraction 0
    pack-icl -q --mode lm --seq-len 16 stream | shard -q -o packed
    local plan=("${BASE[@]}" --dry-run)
    idle "val-every val-tokens" "${plan[@]}" --shards unsplit --val-every 2 --val-tokens 16
    idle "align-documents lm-ratio pad-documents" "${plan[@]}" --shards packed --pad-documents --align-documents --lm-ratio 2
    idle align-documents "${plan[@]}" --pad-documents --align-documents
    refused 0 "the weight in --shards data:3 has no effect" "${plan[@]}" --shards data:3
    idle micro-batch "${plan[@]}" --micro-batch 3
    idle "min-lr schedule" "${plan[@]}" --decay-from 3 --min-lr 0 --schedule linear
    idle min-lr "${plan[@]}" --schedule constant --min-lr 0
    idle decay-last "${plan[@]}" --decay-from 1 --decay-last 0.5
    idle "warmup weight-decay" "${plan[@]}" --lr 0 --warmup 2 --weight-decay 0.5
    idle "eval eval-limit" "${plan[@]}" --eval-every 0 --eval hellaswag=items.jsonl --eval-limit 2
    idle eval-stride "${plan[@]}" --eval hellaswag=items.jsonl --eval-stride 4
    idle "prompt samples" "${plan[@]}" --sample-every 0 --prompt the --samples 2
    idle sample-top-k "${plan[@]}" --prompt the --sample-temperature 0 --sample-top-k 5
    idle ckpt-at "${plan[@]}" --ckpt-at 1,4
}

@test "options that a dry run, a list of presets or a resumed run cannot use are named" {
    make_inputs
    idle "max-time profile stop-after" "${BASE[@]}" --dry-run --stop-after 1 --max-time 1h --profile
    idle "json lr" train --preset list --json --lr 1
    idle ckpt-initial "${BASE[@]}" --ckpt paused --ckpt-initial --override
}

@test "a config file's line is named by its number, but presets and a run's own config draw no warning" {
    make_inputs
    printf '# Muon\nmomentum = 0.9\n' >muon.conf
    refused 0 "muon.conf, line 2: momentum has no effect without --optimizer muon" "${BASE[@]}" --config muon.conf --dry-run
    for preset in $(train --preset list | cut -d ' ' -f 1); do
        case $preset in picl | finetune | chat) start=(--init model) ;; *) start=() ;; esac
        idle "" "${BASE[@]}" --preset "$preset" "${start[@]}" --ckpt "$preset"
        idle "" train --config "$preset/resolved.conf" --ckpt out
    done
}

@test "several ranks warn once" {
    make_inputs
    idle momentum "${MPIRUN[@]}" -n 2 "${BASE[@]}" --ckpt out --momentum 0.5 --zero 1 --rank-timeout 1m --seed 1 --seed 2
    same "$(grep -c 'more than once' said)" 1
}
