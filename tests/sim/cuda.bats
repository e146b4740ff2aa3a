#!/usr/bin/env bats
# The tools on the simulated GPU.
# shellcheck disable=SC2030,SC2031 # what a test exports is for that test alone
load ../cli/common
load ../cli/chat

BUILD=${LMPIPE_BUILD:-$ROOT/build}
SMALL=(--layers 2 --heads 2 --width 64 --context 40 --batch-tokens 120 --micro-batch 2 --steps 6 --lr 2e-3 --val-tokens 100)
export LMPIPE_CUDA_MODULE=$BUILD/sim/cuda.so

# Fails if the command says anything on standard error, as it does when something falls back.
silently() {
    "$@" 2>said || fail "$(<said)" || return
    prints_nothing without_option_warnings said
}
on_gpu() { silently train_small --device cuda "$@"; }

operations() {
    LMPIPE_SIM=ask-cublas,self-test LMPIPE_SIM_LOG=$BATS_FILE_TMPDIR/$1.log "$BUILD/tests/ops-driver" "$LMPIPE_CUDA_MODULE" "$1"
}

# bats test_tags=no-tools
@test "every operation passes in every precision, and that launches every kernel" {
    { operations fp32; operations fp16; } 3>&- &
    operations bf16
    operations tf32
    operations fp8

    # With two multiprocessors, each of Hopper's blocks takes many tiles.
    LMPIPE_CUDA_ON=hopper LMPIPE_SIM=hopper,multiprocessors=2,self-test LMPIPE_SIM_LOG=$BATS_FILE_TMPDIR/hopper.log \
        "$BUILD/tests/ops-driver" "$LMPIPE_CUDA_MODULE" bf16 'linear_matches_*' 'head_*' 'attention_matches_in_whole_*'
    for precision in fp32 fp16 bf16 fp8; do
        [[ $precision == fp8 ]] && tests='fp8_*' || tests='linear_applies_*'
        LMPIPE_CUDA_SIMPLE=1 LMPIPE_SIM_LOG=$BATS_FILE_TMPDIR/simple.log "$BUILD/tests/ops-driver" "$LMPIPE_CUDA_MODULE" $precision "$tests"
    done
    wait $!
    cat "$BATS_FILE_TMPDIR"/*.log >log
    # shellcheck disable=SC2016 # awk's fields
    prints_nothing awk -F '\t' '$2 ~ /^kernel/ { n[$2] += $1 } END { for (k in n) if (!n[k]) print k }' log

    # The log knows a kernel by its launch, so one that nothing launches is found in the source.
    same "$(grep -ohzP '__global__ void\s+(__launch_bounds__\(.*?\)\s+)?\K\w+' "$ROOT"/kernels/cuda/*.cu* | tr '\0' '\n' | sort)" \
        "$({ echo probe; grep -oP 'kernel (\{anonymous\}::|hopper_\w+::)?\K\w+' log; } | sort -u)"
    (($(tally log "answers of the real cuBLASLt") > 0))
}

# bats test_tags=no-tools
@test "without epilogues, separate kernels give the same results" {
    LMPIPE_SIM=no-epilogues,self-test "$BUILD/tests/ops-driver" "$LMPIPE_CUDA_MODULE" bf16 '*gelu*'
}

# bats test_tags=no-tools
@test "without the fused kernels, the simple ones give the same results" {
    LMPIPE_CUDA_SIMPLE=1 "$BUILD/tests/ops-driver" "$LMPIPE_CUDA_MODULE" bf16 'norm_*' 'prepare_qkv_*'
}

@test "losses follow the CPU's in every precision" {
    make_data
    train_small --device cpu --ckpt cpu
    for precision in fp32:1e-4 tf32:2e-3 bf16:2e-2 fp16:4e-3; do
        on_gpu --ckpt "${precision%:*}" --precision "${precision%:*}"
        near "$(curve "${precision%:*}")" "$(curve cpu)" "${precision#*:}"
    done
}

@test "a step waits once, allocates and plans nothing, and uses the fast paths" {
    make_data
    LMPIPE_CUDA_SIMPLE=1 LMPIPE_SIM_LOG=simple on_gpu --ckpt slow --steps 1 --val-every 0
    LMPIPE_SIM_LOG=short on_gpu --ckpt one --steps 1 --val-every 0
    LMPIPE_SIM_LOG=long on_gpu --ckpt four --steps 4 --val-every 0
    added() { echo $(($(tally long "$1") - $(tally short "$1"))); }
    same "$(added waits) $(added allocations) $(added plans)" "3 0 0"

    # In each of 3 steps x 2 micro-batches x 2 layers: three biases, GELU_AUX_BIAS, DGELU and two BGRADB.
    same "$(added 'epilogue 4') $(added 'epilogue 164') $(added 'epilogue 192') $(added 'epilogue 512')" "36 12 12 24"
    same "$(grep tiled_ long | cut -f1 | sort -u)" 0
    same "$(grep flash_ simple | cut -f1 | sort -u)" 0
}

@test "Hopper's kernels follow the CPU in both presets, and change no bit with graphs or the card's size" {
    make_data
    export LMPIPE_CUDA_ON=hopper
    for preset in gpt2 fast; do
        whole_tiles=(--preset "$preset" --layers 1 --heads 1 --context 128 --batch-tokens 384 --steps 3 --warmup 1 --val-tokens 128)
        train_small --device cpu --ckpt "cpu-$preset" "${whole_tiles[@]}"
        LMPIPE_SIM=hopper LMPIPE_SIM_LOG=log on_gpu --ckpt "$preset" "${whole_tiles[@]}"
        LMPIPE_SIM=hopper,multiprocessors=2 on_gpu --ckpt "small-$preset" "${whole_tiles[@]}" --no-graphs
        near "$(curve "$preset")" "$(curve "cpu-$preset")" 2e-2
        same "$(digest "small-$preset")" "$(digest "$preset")"
    done
    same "$(grep 'flash_\|cross_entropy<Pack<__nv_bfloat16' log | cut -f1 | sort -u)" 0
    # shellcheck disable=SC2016 # awk's fields
    prints_nothing awk -F '\t' '$2 ~ /wgmma_/ { n[$2] += $1 } END { for (k in n) if (!n[k]) print k }' log
}

@test "Hopper's kernels run only when asked for, and a card that cannot run them says so" {
    make_data
    LMPIPE_SIM=hopper LMPIPE_SIM_LOG=log on_gpu --ckpt unasked --steps 1 --val-every 0
    same "$(grep wgmma_ log | cut -f1 | sort -u)" 0
    for machine in hopper,capability=80 hopper,built-for=80; do
        LMPIPE_CUDA_ON=hopper LMPIPE_SIM=$machine run -0 train --dry-run --device cuda
        [[ $output == *"LMPIPE_CUDA_ON=hopper has no effect"* ]]
    done
    LMPIPE_CUDA_ON=hoper refused 1 "LMPIPE_CUDA_ON has 'hoper', but it takes only hopper" train --dry-run --device cuda
}

@test "a paused run ends with the bits of an unbroken one" {
    make_data
    on_gpu --ckpt whole --val-every 2
    on_gpu --ckpt parts --val-every 2 --stop-after 3
    on_gpu --ckpt parts --val-every 2
    cmp whole/step_5.bin parts/step_5.bin
    on_gpu --ckpt unvalidated --val-every 0
    same "$(digest unvalidated)" "$(digest whole)"
}

@test "every model option follows the CPU under dropout, and recomputation changes no bit" {
    make_data
    odd=(--norm rms --positions rope --activation swiglu --no-bias --untied-head --scale-by-layer --dropout 0.1 --dropout-activation 0.1 --steps 3)
    train_small --device cpu --ckpt cpu "${odd[@]}"
    on_gpu --ckpt fp32 --precision fp32 "${odd[@]}"
    on_gpu --ckpt kept "${odd[@]}"
    on_gpu --ckpt again "${odd[@]}" --recompute --prompt the --sample-tokens 3 --sample-every 1
    near "$(curve fp32)" "$(curve cpu)" 1e-4
    near "$(curve kept)" "$(curve cpu)" 2e-2
    same "$(digest again)" "$(digest kept)"
}

@test "the later records' options follow the CPU, and decode as it does" {
    make_data
    later=(--preset fast-tiny --layers 3 --kv-heads 1 --value-gate --residual-scale --smear --backout --align-documents "${LATER_MUON[@]}" --steps 4)
    train_small --device cpu --ckpt cpu "${later[@]}"
    on_gpu --ckpt graphs "${later[@]}"
    on_gpu --ckpt plain "${later[@]}" --no-graphs --recompute
    on_gpu --ckpt fp8 "${later[@]}" --precision fp8
    LMPIPE_SIM=devices=2 on_gpu --ckpt fp32 "${later[@]}" --precision fp32 --zero 2
    near "[$(curve graphs), $(curve fp8)]" "[$(curve cpu), $(curve cpu)]" 2e-2
    near "$(curve fp32)" "$(curve cpu)" 1e-4
    same "$(digest plain)" "$(digest graphs)"
    greedy() { sample -q --prompt the --temperature 0 --tokens 6 --logprobs --json "$@" cpu | jq -c .logprobs; }
    near "$(greedy --device cuda --precision fp32)" "$(greedy --device cpu)" 1e-4
}

@test "grouped keys, windows and masked documents follow the CPU, on one GPU and sharded on two" {
    make_data
    wide=(--heads 4 --kv-heads 2 --head-size 32 --window "9,0" --positions rope --rope-scaling llama3 --rope-factor 2
        --qkv-bias --qk-norm-gain --mask-documents --optimizer muon --steps 4)
    train_small --device cpu --ckpt cpu "${wide[@]}"
    on_gpu --ckpt graphs "${wide[@]}"
    on_gpu --ckpt plain "${wide[@]}" --no-graphs --recompute
    LMPIPE_SIM=devices=2 on_gpu --ckpt fp32 "${wide[@]}" --precision fp32 --zero 2
    near "$(curve graphs)" "$(curve cpu)" 2e-2
    near "$(curve fp32)" "$(curve cpu)" 1e-4
    same "$(digest plain)" "$(digest graphs)"
    greedy() { sentences 2 | sample -q --prompts - --temperature 0 --tokens 6 --logprobs "$@" cpu | jq -sc 'map(.logprobs)'; }
    near "$(greedy --device cuda --precision fp32)" "$(greedy --device cpu)" 1e-4
}

@test "packed conversations, mixed with text, follow the CPU, and graphs change no bit" {
    make_data
    make_chats chats 200
    mixed=(--shards chats:1 --steps 4 --val-every 2)
    train_small --device cpu --ckpt cpu "${mixed[@]}"
    on_gpu --ckpt graphs "${mixed[@]}" --precision fp32
    on_gpu --ckpt plain "${mixed[@]}" --precision fp32 --no-graphs
    near "$(curve graphs)" "$(curve cpu)" 1e-4
    same "$(digest plain)" "$(digest graphs)"
}

@test "in fp16 an overflow halves the loss scale, which a checkpoint keeps" {
    make_data
    toy folder model "" 1000
    run=(train -q --shards data --device cuda --precision fp16 --init model --seq-len 2 --batch-tokens 2 --steps 12 --lr 1e-4)
    "${run[@]}" --ckpt whole
    "${run[@]}" --ckpt parts --stop-after 5
    "${run[@]}" --ckpt parts
    jq -es 'map(select(.lr)) | first.loss_scale == 2048 and any(.skipped == "overflow")
        and ([.[:-1], .[1:]] | transpose | all(.[1].loss_scale * (if .[0].skipped then 2 else 1 end) == .[0].loss_scale))' whole/metrics.jsonl
    cmp whole/step_11.bin parts/step_11.bin
}

@test "a checkpoint moves from the CPU to the GPU and back" {
    make_data
    train_small --device cpu --ckpt cpu
    train_small --device cpu --ckpt moved --stop-after 2
    on_gpu --ckpt moved --stop-after 2 --precision fp32
    train_small --device cpu --ckpt moved
    near "$(curve moved)" "$(curve cpu)" 1e-4
}

@test "evaluate and sample agree with the CPU" {
    make_data
    train_small --device cpu --ckpt out --steps 200
    sentences 9 >text
    echo '{"query": "the cat", "choices": ["sat on", "dog the"], "gold": 0}' >items
    results() {
        silently evaluate -q --json --task loss --data text "$@" out | jq .loss
        silently evaluate -q --per-item --json --task choice --method nanogpt --data items "$@" out | jq '(.losses // [])[] / 7'
    }
    words() { silently sample -q --prompt "the cat s" --tokens 50 "$@" out; }
    near "$(results --device cuda --precision fp32 | jq -sc .)" "$(results --device cpu | jq -sc .)" 1e-4
    near "$(results --device cuda | jq -sc .)" "$(results --device cpu | jq -sc .)" 2e-2
    same "$(words --device cuda --precision fp32)" "$(words --device cpu)"
    same "$(words --device cuda --temperature 0 --tokens 6)" "$(words --device cpu --temperature 0 --tokens 6)"
}

@test "the micro-batch takes the fewest passes that fit, and a model that cannot fit is refused" {
    export LMPIPE_SIM=megabytes=81559 LMPIPE_CUDA_SIMPLE=1
    plan=(train -q --json --dry-run --preset gpt2)
    rows=$("${plan[@]}" | jq '.config["micro-batch"]')
    passes=$(((512 + rows - 1) / rows))
    "${plan[@]}" | jq -e '.memory_bytes < 81559 * 1048576'
    refused 0 "would be refused" "${plan[@]}" --micro-batch $(((512 + passes - 2) / (passes - 1)))
    make_data
    refused 1 "needs 1.3 TiB (weights 150.0 GiB, gradients" train_small --ckpt out --device cuda --layers 100 --width 8192
    [ ! -e out ]
}

@test "MFU is the step's FLOPs over the card's peak" {
    make_data
    LMPIPE_SIM=capability=80,kilohertz=1 refused 0 "tokens/s  MFU" train --shards data "${SMALL[@]}" --ckpt out --steps 1
    flops=$((6 * ($(ckpt-inspect --json out | jq .parameters) + 2 * 64 * 40)))
    near "$(head -n 1 out/metrics.jsonl | jq ".mfu * 132 * 2048 * 1000 / $flops / .tokens_per_s")" 1 1e-3

    # In a window of 4, the 40 tokens of a row see 154 keys, of which their own 40 count for half.
    LMPIPE_SIM=capability=80,kilohertz=1 train_small --ckpt windows --steps 1 --window 4 --head-size 16
    flops=$((6 * $(ckpt-inspect --json windows | jq .parameters) + 12 * 2 * 32 * 134 / 40))
    near "$(head -n 1 windows/metrics.jsonl | jq ".mfu * 132 * 2048 * 1000 / $flops / .tokens_per_s")" 1 1e-3
}

@test "a fast path that disagrees is turned off aloud, and the run is still right" {
    make_data
    toy folder model
    on_gpu --ckpt sound --precision fp32 --init model --width 8 --context 16 --batch-tokens 32
    LMPIPE_SIM=wrong-bias,self-test refused 0 "the self-test found cuBLASLt's epilogues off" \
        train -q --config sound/resolved.conf --ckpt out --device cuda
    near "$(curve out)" "$(curve sound)" 1e-4
}

@test "each reason for having no GPU has its message, and only auto falls back" {
    while IFS='|' read -r LMPIPE_SIM message; do
        export LMPIPE_SIM
        refused 1 "$message" train --dry-run --device cuda
        refused 0 "using the CPU" train --dry-run
    done <<END
driver=0|no NVIDIA driver
driver=11040|too old: it runs CUDA 11.4
devices=0|sees no GPU
capability=61,built-for=75|make CUDA_ARCH=61
no-cublas|add the folder that holds libcublasLt.so
END
}

@test "a card before sm_80 trains in fp32, and refuses bf16" {
    export LMPIPE_SIM=capability=75,self-test
    refused 0 "(sm_75, fp32)" train --dry-run
    refused 1 "bf16 needs sm_80" train --dry-run --precision bf16 --device cuda
    refused 1 "fp32 or bf16" train --dry-run --precision fp16 --device cpu
}

@test "packed scoring and batched sampling follow the CPU's" {
    make_data
    train_small --device cpu --ckpt out
    sentences 9 | jq -Rc '{query: ("So " + .), choices: ["the cat", "the dog sat", "a"], gold: 0}' >items.jsonl
    losses() { evaluate -q --task choice --data items.jsonl --per-item --json "$@" out | jq -sc 'map(.losses // empty)'; }
    greedy() { sentences 3 | sample -q --prompts - --temperature 0 --tokens 4 "$@" out; }
    near "$(losses --device cuda --precision fp32)" "$(losses --device cpu)" 1e-4
    near "$(losses --device cuda --precision bf16)" "$(losses --device cpu)" 0.1
    same "$(greedy --device cuda --precision fp32)" "$(greedy --device cpu)"
}

@test "pack-icl's encoder, dense search and filter follow the CPU's" {
    make_data
    train_small --device cpu --ckpt out
    sentences 12 | tokenize_bytes --lines >corpus
    packed() { pack-icl -q --json --presplit --mode icl --seq-len 40 --shots 1 --encoder out --filter out --threshold -9 "$@" corpus | jq -sc 'map([.demonstrations, .score] | select(first))'; }
    near "$(packed --device cuda)" "$(packed --device cpu)" 1e-4
}

@test "fast-tiny follows the CPU, on one GPU and sharded on two" {
    make_data
    train_small --device cpu --ckpt cpu --preset fast-tiny --steps 4
    on_gpu --ckpt bf16 --preset fast-tiny --steps 4
    LMPIPE_SIM=devices=2 on_gpu --ckpt fp32 --preset fast-tiny --steps 4 --precision fp32 --zero 2
    near "$(curve bf16)" "$(curve cpu)" 2e-2
    near "$(curve fp32)" "$(curve cpu)" 1e-4
}
