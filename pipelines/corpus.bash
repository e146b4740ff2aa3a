# shellcheck shell=bash
# What the corpus scripts share. Each sets REPOSITORY and PATTERN, and sources this, which reads its command line:
#     SCRIPT [--fetch] FOLDER SHARDS [SHARD_OPTION...]
# and leaves FOLDER in $folder, and the arguments for shard in ${to_shards[@]}.
# shellcheck source=pipelines/common.bash
source "$(dirname "$0")/common.bash"

# Sets $files to those under $folder whose names match any of the patterns, in a fixed order.
find_files() {
    local tests=(-false) name
    for name; do tests+=(-o -name "$name"); done
    mapfile -d '' files < <(find -L "$folder" -mindepth 1 -name '.*' -prune -o -type f \( "${tests[@]}" \) -print0 | LC_ALL=C sort -zV)
    ((${#files[@]}))
}

# Runs a command that writes JSON Lines. Those have no end marker, so if it fails this adds a line that tokenize refuses,
# and the failure reaches shard.
or_spoil() { "$@" || { printf '\n%s failed\n' "$1" && return 1; }; }

# Runs a query, in which FILES stands for the rows of $files, and writes JSON Lines.
query_files() {
    command -v duckdb >/dev/null || stop "Parquet needs duckdb; pip install duckdb-cli"
    local list
    printf -v list "'%s'," "${files[@]//\'/\'\'}"
    or_spoil duckdb -bail <<<"COPY (${1/FILES/"read_parquet([${list%,}])"}) TO '/dev/stdout' (FORMAT json);"
}

usage="Usage: $(basename "$0") [--fetch] FOLDER SHARDS [SHARD_OPTION...]
Makes SHARDS from the copy of $REPOSITORY in FOLDER; --fetch first downloads it there, or what is missing of it."
fetch=false
case ${1:-} in
-h | --help) echo "$usage" && exit ;;
--fetch) fetch=true && shift ;;
esac
[[ $# -ge 2 && $1 != -* && $2 != -* ]] || stop "$usage" 2
folder=$1
# shellcheck disable=SC2034 # for the script
to_shards=(-o "${@:2}")

if $fetch; then
    command -v hf >/dev/null || stop "--fetch needs Hugging Face's client; pip install huggingface_hub"
    hf download "$REPOSITORY" --repo-type dataset --include "$PATTERN" --local-dir "$folder" >&2
fi
[[ -d $folder ]] || stop "there is no folder $folder; --fetch downloads the corpus into it"
