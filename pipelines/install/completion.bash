# shellcheck shell=bash
# Bash completion for every tool. It reads the tool's --help, which is printed from its table of options.

# Prints a line for each option: its short form or a dash, its long form, and what stands for its value.
_lmpipe_options() {
    "$1" --help | sed -nE 's/^  (-., )?(--[a-z0-9-]+)( [^ ]+)?.*/\1\2\3/p' | sed -E 's/^--/- --/; s/,//'
}

_lmpipe() {
    local tool=${1/#\~/$HOME} word=$2 before=$3 short long value='' words=''
    [[ $word != = ]] || word=''
    [[ $before != = ]] || before=${COMP_WORDS[COMP_CWORD - 2]}
    while read -r short long value; do
        [[ $before != "$long" && ($before != "$short" || $short == -) ]] || break
    done < <(_lmpipe_options "$tool")

    COMPREPLY=()
    case $before:$value in
    --preset:* | --task:*) words=$("$tool" "$before" list | awk '/^[a-z]/ { print $1 }') ;;
    *:*[A-Z]\|* | *:FILE | *:PATH | *:MODEL | *:OTHER | *:STREAM | *:DIR*) return 0 ;; # the shell offers files
    *:*\|*) words=${value//|/ } ;;
    *:?*) compopt +o default 2>/dev/null || true ;;
    *) [[ $word != -* ]] || words=$(_lmpipe_options "$tool" | cut -d ' ' -f 2) ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _lmpipe tokenize shard pack-icl train evaluate sample ckpt-inspect ckpt-convert
