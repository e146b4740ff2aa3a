#!/bin/bash
# Draws the metrics of runs with gnuplot. Names reach it only as data, never in its script.
# shellcheck source=pipelines/common.bash
source "$(dirname "$0")/common.bash"

usage="Usage: plot.sh [-o FILE.svg|FILE.png] [--force] RUN...
Draws loss, validation loss, learning rate, gradient norm, throughput and task scores; without -o, on the terminal.
Dashed lines are the scores of OpenAI's GPT-2 124M."

output='' force=false runs=()
while (($#)); do
    case $1 in
    -h | --help) echo "$usage" && exit ;;
    -o) output=${2:-} && { shift || true; } && { [[ $output ]] || stop "$usage" 2; } ;;
    --force) force=true ;;
    -*) stop "$usage" 2 ;;
    *) runs+=("$1") ;;
    esac
    shift
done
((${#runs[@]})) || stop "$usage" 2
[[ ! $output || ${output,,} == *.svg || ${output,,} == *.png ]] || stop "the picture's name must end in .svg or .png" 2
[[ ! -e $output ]] || $force || stop "$output is there; --force replaces it"
for program in gnuplot jq; do command -v $program >/dev/null || stop "this needs gnuplot and jq; apt-get install gnuplot-nox jq"; done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Lines of: panel, run, step, value. A line that is still being written is passed over.
for index in "${!runs[@]}"; do
    metrics=${runs[index]}
    [[ ! -d $metrics ]] || metrics=${metrics%/}/metrics.jsonl
    [[ -f $metrics ]] || stop "there is no $metrics; name a run folder of train's"
    jq -rR --argjson run "$index" 'fromjson? | objects | .step as $step | select($step | type == "number")
        | ({loss, "validation loss": .val_loss, "learning rate": .lr, "gradient norm": .grad_norm, "tokens/s": .tokens_per_s} | to_entries[]),
          (.eval | objects | . as $task | first(("acc_norm", "acc", "perplexity") | select($task[.]))
            | {key: "\($task.task) \(.) (\($task.method))", value: $task[.]})
        | select(.value | type == "number") | [(.key | gsub("[^\\w ()/.-]"; "?")), $run, $step, .value] | @tsv' <"$metrics"
done >"$work/points"
mapfile -t panels < <(awk -F '\t' '!seen[$1]++ { print $1 }' "$work/points")
((${#panels[@]})) || stop "the runs have no metrics yet"

reference() {
    case $1 in
    "validation loss") echo "3.292 title 'GPT-2 on FineWeb-Edu'" ;;
    "hellaswag acc_norm (nanogpt)") echo "0.2955 title 'GPT-2'" ;;
    "hellaswag acc_norm (harness)") echo "0.3114 title 'GPT-2'" ;;
    "lambada acc (harness)") echo "0.3256 title 'GPT-2'" ;;
    "piqa acc_norm (harness)") echo "0.6251 title 'GPT-2'" ;;
    "arc-easy acc_norm (harness)") echo "0.3948 title 'GPT-2'" ;;
    "wikitext perplexity (transformers)") echo "29.94 title 'GPT-2'" ;;
    esac
}

draw_panel() { # NUMBER
    local curves='' index name
    printf '%s\n' "${panels[$1]}" >"$work/title-$1"
    for index in "${!runs[@]}"; do
        name=$(printf %s "${runs[index]%/}" | LC_ALL=C sed 's/\xc2[\x80-\x9f]/?/g')
        printf 'step\t%s\n' "${name//[[:cntrl:]\"\\]/?}" >"$work/$1-$index"
        awk -F '\t' -v panel="${panels[$1]}" -v run="$index" '$1 == panel && $2 == run { print $3 "\t" $4 }' "$work/points" >>"$work/$1-$index"
        local points=$(($(wc -l <"$work/$1-$index") - 1)) style=lines
        ((points > 40)) || style="linespoints pointtype $((index + 1))"
        ((!points)) || curves+="'$1-$index' using 1:2 title columnhead(2) with $style linecolor $((index + 1)), "
    done
    [[ ! $(reference "${panels[$1]}") ]] || curves+="$(reference "${panels[$1]}") with lines dashtype 2 linecolor 'gray40', "
    echo "stats 'title-$1' using (heading = strcol(1), 0) nooutput; set title heading"
    [[ ${panels[$1]} =~ ^gradient|perplexity ]] && echo "set logscale y"
    [[ ${panels[$1]} =~ ^learning|^tokens ]] && echo "set yrange [0:]"
    echo "plot ${curves%, }; unset logscale y; set autoscale y"
}

rows=$(((${#panels[@]} + 1) / 2))
{
    case ${output,,} in
    *.svg) echo "set terminal svg noenhanced size 1200,$((320 * rows)) background 'white'" ;;
    *.png) echo "set terminal pngcairo noenhanced size 1200,$((320 * rows)) font ',10'" ;;
    *) echo "set terminal dumb noenhanced nofeed size ${COLUMNS:-100},22" ;;
    esac
    echo "set datafile separator tab; set xlabel 'step'; set offsets 0, 0, graph 0.05, graph 0.05"
    [[ ! $output ]] || echo "set grid; set key below; set multiplot layout $rows,2"
    for panel in "${!panels[@]}"; do draw_panel "$panel"; done
} >"$work/script"
(cd "$work" && gnuplot script >picture 2>said) || stop "gnuplot failed: $(cat "$work/said")"
if [[ $output ]]; then cp -- "$work/picture" "$output"; else cat "$work/picture"; fi
