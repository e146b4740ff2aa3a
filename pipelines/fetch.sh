#!/bin/sh
# Downloads the files that sources.txt lists. A file gets its name only once its checksum holds.
set -eu

sources=$(dirname "$0")/sources.txt
folder=${LMPIPE_DATA:-${XDG_CACHE_HOME:-$HOME/.cache}/lmpipe}
names=$(awk '!/^#/ && !seen[$1]++ { printf " %s", $1 }' "$sources")

usage() {
    echo "Usage: fetch.sh NAME..."
    echo "Downloads into $folder; LMPIPE_DATA names another folder. The names are:$names"
}

stop() {
    echo "fetch.sh: $1" >&2
    exit "${2:-1}"
}

matches() { # FILE CHECKSUM
    [ -f "$1" ] || return 1
    case $2 in
    sha256:*) found=sha256:$(sha256sum <"$1") ;;
    git:*) found=git:$({ printf 'blob %d\0' "$(wc -c <"$1")" && cat "$1"; } | sha1sum) ;;
    esac
    [ "${found%% *}" = "$2" ]
}

fetch() { # FILE CHECKSUM URL
    matches "$1" "$2" && return
    [ ! -e "$1" ] || stop "$1 is there, but is not the expected file; move it away and run this again"
    mkdir -p "$(dirname "$1")"
    partial=$1.partial.$$
    trap 'rm -f "$partial"' EXIT
    trap 'exit 1' INT TERM
    echo "fetch.sh: fetching $3" >&2
    if [ -t 2 ]; then progress=--progress-bar; else progress=--no-progress-meter; fi
    curl --fail --location --retry 3 "$progress" --output "$partial" "$3" || stop "cannot download $3"
    matches "$partial" "$2" || stop "what came from $3 fails its checksum, so it was not kept"
    mv "$partial" "$1"
}

# OLMo's files hold a request for each choice, and each request repeats its item.
extract_items() { # ARCHIVE FILE
    [ ! -e "$2" ] || return 0
    command -v jq >/dev/null || stop "unpacking $1 needs jq"
    partial=$2.partial.$$
    trap 'rm -f "$partial" "$partial.all"' EXIT
    gzip -dc "$1" | jq -c '.doc // error("a request without its doc")' >"$partial.all" || stop "cannot unpack $1"
    uniq "$partial.all" >"$partial"
    rm "$partial.all"
    mv "$partial" "$2"
}

case ${1:-} in
-h | --help) usage && exit ;;
'') usage >&2 && exit 2 ;;
esac
for name; do
    case "$names " in *" $name "*) ;; *) stop "there is no '$name'; the names are:$names" 2 ;; esac
done
for wanted; do
    while read -r name file checksum url; do
        [ "$name" = "$wanted" ] || continue
        fetch "$folder/$file" "$checksum" "$url"
        case $file in *.requests.gz) extract_items "$folder/$file" "$folder/${file%.requests.gz}.jsonl" ;; esac
    done <"$sources"
    echo "fetch.sh: $wanted is in $folder" >&2
done
