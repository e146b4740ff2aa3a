#!/bin/bash
# Goes from text to samples with the tools in turn.
# shellcheck source=pipelines/common.bash
source "$(dirname "$0")/common.bash"

usage="Usage: demo.sh FOLDER [CORPUS [TRAIN_OPTION...]]
Trains a small model in a new folder inside FOLDER, and samples from it. The default CORPUS is Debian's fortunes."
case ${1:-} in
-h | --help)
    echo "$usage"
    exit
    ;;
'' | -*) stop "$usage" ;;
esac

mkdir -p "$1"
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
train --shards "$work/data" --ckpt "$work/model" --preset speedrun-tiny --steps 375 --val-every 75 --log-every 25 "${@:3}"

heading "validation loss"
sed -n 's/^{"step":\([0-9]*\),"val_loss":\([0-9]*\.[0-9]\{1,3\}\).*/step \1\t\2/p' "$work/model/metrics.jsonl"

heading sample
sample -q --prompt "The" --samples 4 --tokens 40 --top-k 40 "$work/model"
printf '\nFor more: %q --prompt "Once upon a time" %q\n' "$(command -v sample)" "$work/model" >&2
