#!/bin/bash
# Draws the metrics of runs with gnuplot.
# shellcheck source=pipelines/common.bash
source "$(dirname "$0")/common.bash"
# shellcheck source=pipelines/options.bash
source "$here/options.bash"
# shellcheck source=pipelines/drawing.bash
source "$here/drawing.bash"

usage="Usage: plot.sh [-o FILE.svg|FILE.png] [--force] [--x steps|tokens|time|flops] [--names] RUN...
Draws loss, validation loss, learning rate, gradient norm, throughput and task scores; without -o, on the terminal.
  --x AXIS   what to draw them against (default: steps)
  --names    label the runs by their folders, and not by the options in which they differ
A branch starts where it left its parent. Dashed lines are the published scores of OpenAI's GPT-2 124M."

axis=
by_name=false
runs=()
while (($#)); do
    case $1 in
    -h | --help) show_usage "$usage" ;;
    -o) take_value output "$@" && shift ;;
    --x) take_value axis "$@" && shift ;;
    --force) force=true ;;
    --names) by_name=true ;;
    -*) refuse_usage "$usage" ;;
    *) runs+=("$1") ;;
    esac
    shift
done
((${#runs[@]})) || refuse_usage "$usage"
axis=${axis:-steps}
axis=${axis,,}
[[ $axis =~ ^(steps|tokens|time|flops)$ ]] || stop "--x takes steps, tokens, time or flops, not '$axis'" 2
start_drawing

metrics=()
lacks_options=
for run in "${runs[@]}"; do
    if [[ -d $run ]]; then metrics+=("${run%/}/metrics.jsonl"); else metrics+=("$run"); fi
    [[ -f ${metrics[-1]} ]] || stop "there is no ${metrics[-1]}; name a run folder of train's"
    [[ -e $run/resolved.conf ]] || lacks_options=$run
done

# Line N of this file is what ckpt-inspect knows of run N. Metrics alone are enough for all but labels and FLOPs.
: >"$work/runs"
if [[ $lacks_options ]]; then
    [[ $axis != flops ]] || stop "FLOPs need a whole run folder, but $lacks_options has no resolved.conf"
elif ! ckpt-inspect --compare --json -- "${runs[@]}" >"$work/runs"; then
    [[ $axis != flops ]] || stop "without the runs' options, their FLOPs are unknown"
    say "warning: without their options, the runs are labelled by their folders"
fi
about() { jq -rs --argjson run "$1" ".[\$run].$2 // empty" "$work/runs"; } # INDEX KEY

# For each number in a line of metrics, this prints its panel, the run, its place on the axis, the value and the step,
# with tabs between them. A validation or a task has the place of the training step before it. A line that is still being
# written is skipped.
# shellcheck disable=SC2016 # these are jq's variables
POINTS='
    def curves: {loss, "validation loss": .val_loss, "learning rate": .lr, "gradient norm": .grad_norm,
                 "tokens/s": .tokens_per_s} | to_entries[];
    def task_score: .eval | objects | . as $task
        | first(("acc_norm", "acc", "perplexity", "centred", "exact_match", "rouge_l") | select($task[.]))
        | {key: "\($task.task) \(.) (\($task.method))", value: $task[.]};
    def seconds: if .tokens_per_s > 0 then .tokens / (.step + 1) / .tokens_per_s else 0 end;
    def advance($line):
        if $axis == "steps" then $line.step
        elif ($line.tokens | type) != "number" then .
        elif $axis == "time" then . + ($line | seconds)
        elif $axis == "flops" then $line.tokens * $flops_per_token
        else $line.tokens
        end;
    foreach (inputs | fromjson? | objects | select(.step | type == "number")) as $line (null; advance($line);
        numbers as $x | $line | curves, task_score
        | select(.value | type == "number")
        | "\(.key | printable)\t\($run)\t\($x)\t\(.value)\t\($line.step)")'

# Of the points before step FIRST, which are a branch's parent's, this keeps only the last of each panel. The branch's
# curve begins there.
from_parents_last_points() { # FIRST
    awk -F '\t' -v first="$1" '
        $5 < first { last[$1] = $0; next }
        $1 in last { print last[$1]; delete last[$1] }
        { print }'
}

for index in "${!runs[@]}"; do
    run=${runs[index]}
    flops_per_token=$(about "$index" flops_per_token)
    [[ $axis != flops || $flops_per_token ]] || stop "$run has no checkpoint yet, so its FLOPs are unknown"
    if [[ $axis == time && $(about "$index" seconds_is_upper_bound) ]]; then
        say "warning: the rows of $run have padding, which tokens_per_s does not count, so its times are too long"
    fi
    history=$run/parent_metrics.jsonl
    [[ -f $history ]] || history=/dev/null
    first_step=$(jq -nR '[inputs | fromjson? | objects | .step | numbers + 1] | max // 0' <"$history")
    cat -- "$history" "${metrics[index]}" |
        jq -nrR --argjson run "$index" --arg axis "$axis" --argjson flops_per_token "${flops_per_token:-null}" \
            "$PRINTABLE; $POINTS" | from_parents_last_points "$first_step" >"$work/new-points"
    [[ -s $work/new-points ]] || say "warning: ${metrics[index]} has nothing to draw against $axis"
    cat "$work/new-points"

    label=$(about "$index" label)
    if $by_name || [[ ! $label ]]; then label=${run%/}; fi
    printf %s "$label" | jq -rRs "$PRINTABLE; printable" >"$work/name-$index"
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

# Prints gnuplot's commands for one panel, and writes the files that they read.
draw_panel() { # NUMBER
    local title=${panels[$1]} curves='' index style points published
    printf '%s\n' "$title" >"$work/title-$1"
    for index in "${!runs[@]}"; do
        TITLE=$title awk -F '\t' -v run="$index" '$1 == ENVIRON["TITLE"] && $2 == run { print $3 "\t" $4 }' \
            <"$work/points" >"$work/$1-$index"
        points=$(wc -l <"$work/$1-$index")
        ((points)) || continue
        style=lines
        ((points > 40)) || style="linespoints pointtype $((index + 1))"
        # gnuplot has eight colours, so later runs are dotted too.
        ((index < 8)) || style+=" dashtype $((3 + (index / 8 - 1) % 3))"
        curves+="'$1-$index' using (\$1 / unit):2 title system('cat name-$index') with $style linecolor $((index + 1)), "
    done
    published=$(reference "$title")
    [[ ! $published ]] || curves+="$published with lines dashtype 2 linecolor 'gray40', "

    echo "set title system('cat title-$1')"
    case $title in
    "gradient norm" | *" perplexity ("*) echo "set logscale y" ;;
    "learning rate" | tokens/s) echo "set yrange [0:]" ;;
    esac
    echo "plot ${curves%, }; unset logscale y; set autoscale y"
}

# Runs of different sizes differ in FLOPs by powers of ten, so that axis is logarithmic.
set_axis() {
    local most
    case $axis in
    steps) echo "unit = 1; set xlabel 'step'" ;;
    time) echo "unit = 1; set xlabel 'seconds in training steps'" ;;
    tokens) echo "unit = 1; set xlabel 'tokens'" ;;
    flops) echo "unit = 1; set xlabel 'FLOPs'; set logscale x; set format x '%g'" ;;
    esac
    most=$(awk -F '\t' '$3 > most { most = $3 } END { printf "%.0f", most }' "$work/points")
    if [[ $axis == time ]] && ((most >= 7200)); then echo "unit = 3600; set xlabel 'hours in training steps'"; fi
    if [[ $axis == tokens ]] && ((most >= 10 ** 9)); then
        echo "unit = 1e9; set xlabel 'billions of tokens'"
    elif [[ $axis == tokens ]] && ((most >= 10 ** 6)); then
        echo "unit = 1e6; set xlabel 'millions of tokens'"
    fi
}

# Under each panel is its key, which may take a line for each run.
rows=$(((${#panels[@]} + 1) / 2))
{
    set_terminal 1200 $((rows * (305 + 15 * ${#runs[@]})))
    set_axis
    echo "set offsets 0, 0, graph 0.05, graph 0.05"
    [[ ! $output ]] || echo "set grid; set key below; set multiplot layout $rows,2"
    for panel in "${!panels[@]}"; do draw_panel "$panel"; done
} >"$work/script"
draw
