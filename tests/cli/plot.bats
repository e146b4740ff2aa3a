#!/usr/bin/env bats
# plot.sh and follow.py, which show a run's metrics.
load common

@test "plot.sh draws every panel, and takes a run's name as text" {
    # shellcheck disable=SC2016 # a name that a shell or gnuplot would run
    name='a`touch ran`"b'\''@c_d'
    make_data
    echo '{"text": "to be"}' >items.jsonl
    train_small --ckpt "$name" --eval lambada=items.jsonl --eval-every 6
    train_small --ckpt plain
    printf '{"step": 12, "lo' >>plain/metrics.jsonl
    "$ROOT/pipelines/plot.sh" -o out.svg "$name" plain/
    for text in ">loss<" "validation loss" "learning rate" "gradient norm" tokens/s "lambada acc (harness)" ">GPT-2<" "touch ran" ">plain<"; do grep -qF "$text" out.svg; done
    [[ ! -e ran ]]
    refused 1 "--force replaces it" "$ROOT/pipelines/plot.sh" -o out.svg plain
    "$ROOT/pipelines/plot.sh" -o out.png plain
    same "$(head -c 4 out.png | tail -c 3)" PNG
    "$ROOT/pipelines/plot.sh" plain | grep -c "learning rate"
    refused 1 "there is no data/metrics.jsonl" "$ROOT/pipelines/plot.sh" data
}

# places PANEL ARGUMENT... prints where on the x axis plot.sh tells gnuplot to put the first run's points in a panel.
places() {
    mkdir -p bin
    printf '#!/bin/bash\ncp ./* %q && exec %q "$@"\n' "$PWD/drawn" "$(command -v gnuplot)" >bin/gnuplot
    chmod +x bin/gnuplot
    rm -rf drawn
    mkdir drawn
    PATH=$PWD/bin:$PATH "$ROOT/pipelines/plot.sh" --force -o out.svg "${@:2}"
    cut -f 1 "drawn/$(grep -lx "$1" drawn/title-* | cut -d - -f 2)-0" | jq -sc .
}

# bats test_tags=no-tools
@test "plot.sh draws against tokens or time, and puts a validation at its step's place" {
    cat >metrics.jsonl <<'END'
{"step": 0, "loss": 5, "tokens": 2000000, "tokens_per_s": 1000}
{"step": 1, "loss": 4, "tokens": 4000000, "tokens_per_s": 4000}
{"step": 1, "val_loss": 4.5}
{"step": 2, "loss": 3, "tokens": 6000000, "tokens_per_s": 400}
END
    same "$(places loss .) $(places "validation loss" .)" "[0,1,2] [1]"
    same "$(places loss --x tokens .) $(places "validation loss" --x tokens .)" "[2000000,4000000,6000000] [4000000]"
    grep -q ">millions of tokens<" out.svg
    same "$(places loss --x time .) $(places "validation loss" --x time metrics.jsonl)" "[2000,2500,7500] [2500]"
    grep -q ">hours in training steps<" out.svg
    refused 1 ". has no resolved.conf" "$ROOT/pipelines/plot.sh" --x flops .
    refused 2 "--x takes steps, tokens, time or flops" "$ROOT/pipelines/plot.sh" --x epochs .
}

@test "plot.sh starts a branch, and a branch of that, where each left its parent" {
    make_data
    train_small --ckpt parent --val-every 4 --ckpt-at 5
    train -q --branch-from parent/step_5.bin --ckpt child --lr 0.02 --ckpt-at 8
    train -q --branch-from child/step_8.bin --ckpt grandchild --lr 0.03
    same "$(places loss child parent) $(places "validation loss" child parent)" "[5,6,7,8,9,10,11] [3,7,11]"
    same "$(places loss --x tokens grandchild)" "[864,960,1056,1152]"
    seconds=$(jq -s 'map(select(.loss) | 96 / .tokens_per_s) | .[:6] + .[12:15] | add' parent/metrics.jsonl child/metrics.jsonl)
    near "$(places loss --x time grandchild | jq first)" "$seconds" 1e-9
    near "$(places loss --x time grandchild | jq last)" "$(ckpt-inspect --compare --json grandchild | jq .seconds)" 1e-9
}

@test "plot.sh draws against FLOPs, and labels runs by what differs" {
    make_data
    train_small --ckpt deep --steps 2
    train_small --ckpt shallow --steps 2 --layers 1
    step=$((96 * 6 * (2 * 3280 + 4400 + 2 * 16 * 16))) # compare.bats explains this.
    near "$(places loss --x flops deep shallow)" "[$step, $((2 * step))]" 0
    for text in ">FLOPs<" ">layers=2<" ">layers=1<"; do grep -qF "$text" out.svg; done
    "$ROOT/pipelines/plot.sh" --names -o names.svg deep shallow/
    for text in ">deep<" ">shallow<"; do grep -qF "$text" names.svg; done

    rm shallow/step_1.bin
    refused 1 "shallow has no checkpoint yet" "$ROOT/pipelines/plot.sh" --x flops deep shallow
    echo 'warp-drive = true' >>shallow/resolved.conf
    refused 0 "labelled by their folders" "$ROOT/pipelines/plot.sh" deep shallow
    train_small --ckpt padded --steps 2 --pad-documents
    refused 0 "its times are too long" "$ROOT/pipelines/plot.sh" --x time padded
}

# bats test_tags=no-tools
@test "an SVG is valid XML that holds the names of runs and tasks unchanged" {
    names=('a&b<c>]]>&amp;&#x0;' 'q"u\\n\b'\' 'é日本_x^2{a}@b' '\U+221E' 'a--b<!--' $'bad\xff\xef\xbf\xbe\nz')
    for name in "${names[@]}"; do
        mkdir "$name"
        jq -nc --arg name "$name" '{step: 1, loss: 2}, {step: 2, eval: {task: $name, method: "m", acc: 0.5}}' >"$name/metrics.jsonl"
    done
    "$ROOT/pipelines/plot.sh" -o out.svg "${names[@]}"
    python3 -c 'import sys, xml.etree.ElementTree as xml
texts = {"".join(element.itertext()).strip() for element in xml.parse("out.svg").iter()}
for name in sys.argv[1:-1] + ["bad\ufffd??z"]:
    assert name in texts and name + " acc (m)" in texts, name' "${names[@]}"
}

# bats test_tags=no-tools
@test "the scripts name an option that is repeated or cannot act" {
    echo '{"step": 1, "loss": 2}' >metrics.jsonl
    refused 0 "-o is given more than once" "$ROOT/pipelines/plot.sh" -o first.svg -o second.svg .
    same "$(echo ./*.svg)" ./second.svg
    refused 0 "--force has no effect" "$ROOT/pipelines/plot.sh" --force .
    refused 1 "--to is given more than once" "$ROOT/pipelines/follow.py" absent --once --to wandb --to tensorboard
    refused 1 "--project has no effect" "$ROOT/pipelines/follow.py" absent --once --to tensorboard --project x
    refused 1 "--count is given more than once" "$ROOT/pipelines/neighbours.py" absent out --count 1 --count 2
    refused 1 "--probes has no effect" "$ROOT/pipelines/neighbours.py" absent out --probes 4
}

# bats test_tags=no-tools
@test "follow.py stops, and writes nothing there, when another run takes its folder's place" {
    mkdir run other tensorboard
    echo 'steps = 9' | tee run/resolved.conf >other/resolved.conf
    echo '{"step": 1, "loss": 2}' | tee run/metrics.jsonl >other/metrics.jsonl
    cat >tensorboard/summary.py <<'END'
import os
class Writer:
    def __init__(self, folder): pass
    def add_scalar(self, *values): print(*values)
    def flush(self): os.system("mv run moved && mv other run")
    def close(self): pass
END
    touch tensorboard/__init__.py
    PYTHONPATH=. refused 1 "run was moved, removed or replaced" timeout 60 "$ROOT/pipelines/follow.py" run --to tensorboard
    same "$output" "loss 2 1"
    absent 'run/sent-*'
}
