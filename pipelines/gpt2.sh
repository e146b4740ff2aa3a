#!/bin/bash
# Trains GPT-2 124M on 10B tokens of FineWeb-Edu with eight GPUs, as build-nanogpt does, and scores it.
# The same command resumes. The result to beat is that of OpenAI's model: a loss of 3.292, and 0.2955 on HellaSwag.
# shellcheck source=pipelines/common.bash
source "$(dirname "$0")/common.bash"

usage="Usage: gpt2.sh FOLDER [TRAIN_OPTION...]
FOLDER gets the corpus (about 30 GB), its shards (20 GB) and the run."
case ${1:--} in
-h | --help) echo "$usage" && exit ;;
-*) echo "$usage" >&2 && exit 2 ;;
esac
folder=$1
shift

"$here/fetch.sh" hellaswag
shard -q --info "$folder/shards" >/dev/null 2>&1 || "$here/fineweb-edu.sh" --fetch "$folder/fineweb-edu" "$folder/shards" --val-tokens 100M
train --preset gpt2 --gpus 8 --zero 1 --shards "$folder/shards" --ckpt "$folder/run" --eval hellaswag "$@"
evaluate --task loss,hellaswag --precision fp32 --limit 10485760 "$folder/run"
