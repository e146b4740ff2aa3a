# shellcheck shell=bash
# What the scripts here share: their folder in $here, the tools on PATH, and a way to fail.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")

# Those on PATH already come first; then a checkout's, or an installation's.
if [[ -d $here/../build/bin ]]; then PATH=$PATH:$here/../build/bin; else PATH=$PATH:$here/../../../bin; fi

# stop MESSAGE [STATUS]. The message may hold a file's name, so its control characters are not passed on.
stop() {
    printf '%s: %s\n' "${0##*/}" "$1" | LC_ALL=C sed 's/[[:cntrl:]]\|\xc2[\x80-\x9f]/?/g' >&2
    exit "${2:-1}"
}
