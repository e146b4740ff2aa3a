#!/bin/sh
# Usage: venv.sh NAME COMMAND [ARGUMENT...]
# Runs a command of the Python environment that requirements-NAME.txt describes, kept in the user's cache folder.
set -eu
requirements=$(dirname "$0")/requirements-$1.txt
venv=${XDG_CACHE_HOME:-$HOME/.cache}/lmpipe/venv-$1
command=$2
shift 2

if ! cmp -s "$requirements" "$venv/installed.txt"; then
    echo "Installing $requirements into $venv" >&2
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --requirement "$requirements"
    cp "$requirements" "$venv/installed.txt"
fi
export PYTHONDONTWRITEBYTECODE=1
exec "$venv/bin/$command" "$@"
