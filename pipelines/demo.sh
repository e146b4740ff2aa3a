#!/bin/bash
# Usage: demo.sh FOLDER [CORPUS [TRAIN_OPTION...]]
# From text to samples. Without a corpus it learns from Debian's fortunes.
# Each run works in a new folder inside FOLDER.
# shellcheck source=pipelines/common.bash
source "$(dirname "$0")/common.bash"

mkdir -p "${1:?name the folder to work in}"
work=$(mktemp -d "$1/run.XXXX")

heading() { printf '\n== %s\n' "$1" >&2; }

heading "tokenize | shard"
if [[ -n ${2:-} ]]; then
    tokenize -- "$2"
else
    # The files with a dot are indexes and links. Drawings teach no English; zippy, in capitals, would be the
    # validation split, since it comes last. Backspaces underline.
    find /usr/share/games/fortunes -maxdepth 1 -type f ! -name '*.*' ! -name '*art' ! -name zippy -print0 |
        sort -z | xargs -0 sed 's/.\x08//g' | tokenize --separator $'\n%\n' --invalid replace
fi | shard -o "$work/data"

heading train
train --shards "$work/data" --ckpt "$work/model" --preset fast-tiny --steps 750 --val-every 150 --log-every 50 "${@:3}"

heading "validation loss"
sed -n 's/^{"step":\([0-9]*\),"val_loss":\([0-9]*\.[0-9]\{1,3\}\).*/step \1\t\2/p' "$work/model/metrics.jsonl"

heading sample
sample -q --prompt "The" --samples 4 --tokens 40 --top-k 40 "$work/model"
printf '\nFor more: %s --prompt "Once upon a time" %s\n' "$(command -v sample)" "$work/model" >&2
