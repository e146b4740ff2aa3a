#!/bin/bash
# Trains a run for each point of a grid of options. It keeps no record of its own: train says how far each run has got.
# shellcheck source=pipelines/common.bash
source "$(dirname "$0")/common.bash"
# shellcheck source=pipelines/options.bash
source "$here/options.bash"

usage="Usage: sweep.sh [OPTION...] FOLDER NAME=VALUE[,VALUE...]... [-- TRAIN_OPTION...]
Trains a run in FOLDER for each combination of values, and prints the table of ckpt-inspect --compare.
Each NAME is an option of train's, and \\, is a comma within a value. The same command resumes.
  --jobs N          runs at a time (default: 1, or with --slurm no limit)
  --devices A,B,... a run at a time on each of these GPUs
  --slurm           submit a job array and wait for it, in place of GNU parallel
  --sbatch OPTION   an option for sbatch, such as --gpus=1; may be repeated
  --dry-run         check every run, and print the commands of those that are not finished
  --no-check        hand every run to train unchecked, as from a login node that lacks the GPU they need
  --json            print an object for each run in place of the table
Example: sweep.sh rates/ lr=1e-3,3e-3 seed=0,1 -- --shards data/ --steps 200"

jobs=
devices=
slurm=false
dry_run=false
check=true
sbatch_options=()
table_options=()
words=()
while (($#)) && [[ $1 != -- ]]; do
    case $1 in
    -h | --help) show_usage "$usage" ;;
    --jobs) take_value jobs "$@" && shift ;;
    --devices) take_value devices "$@" && shift ;;
    --sbatch)
        [[ ${2:-} == -* ]] || stop "--sbatch takes one of sbatch's options as a single word, such as --gpus=1" 2
        sbatch_options+=("$2")
        shift
        ;;
    --slurm) slurm=true ;;
    --dry-run) dry_run=true ;;
    --no-check) check=false ;;
    --json) table_options=(--json) ;;
    -*) stop "unknown option $1; those for train go after --" 2 ;;
    *) words+=("$1") ;;
    esac
    shift
done
train_options=("${@:2}")

((${#words[@]} >= 2)) || refuse_usage "$usage"
folder=${words[0]%/}
[[ ${words[0]} ]] || stop "the FOLDER's name is empty" 2
[[ ! -e $folder || -d $folder ]] || stop "$folder is there, and is not a folder"
[[ -d $folder || ! $folder =~ ^[a-z0-9-]+= ]] || stop "the FOLDER comes before $folder" 2
[[ ! $jobs || $jobs =~ ^[1-9][0-9]{0,5}$ ]] || stop "--jobs takes a number from 1 up, not '$jobs'" 2
[[ ! $devices || $devices =~ ^[[:alnum:]-]+(,[[:alnum:]-]+)*$ ]] || stop "--devices takes a list such as 0,1,2,3" 2
[[ ! $devices || ! $jobs ]] || stop "--devices sets the number of jobs, so leave --jobs out" 2
if $slurm && [[ $devices ]]; then stop "Slurm hands out the GPUs; in place of --devices, give --sbatch --gpus=1" 2; fi
if ! $slurm && ((${#sbatch_options[@]})); then stop "--sbatch goes with --slurm" 2; fi
if $dry_run && ((${#table_options[@]})); then say "warning: --json has no effect with --dry-run"; fi

need jq jq
if ! $dry_run; then
    if $slurm; then need sbatch slurm-client; else need parallel parallel; fi
fi

train_is_given() { # NAME
    local word
    for word in "${train_options[@]}"; do
        if [[ $word == "--$1" || $word == "--$1="* ]]; then return 0; fi
    done
    return 1
}

# A run's folder is named for its point, as in lr=1e-3,seed=0. Its options are kept as words quoted for the shell.
names=("")
points=("")

# As in a URL, a character that could mean something in a path, a pattern or the name is written as % and its code.
escaped() {
    local LC_ALL=C i character
    for ((i = 0; i < ${#1}; i++)); do
        character=${1:i:1}
        if [[ $character == [A-Za-z0-9._+-] ]]; then printf %s "$character"; else printf %%%02X "'$character"; fi
    done
}

add_axis() { # NAME=VALUE,...
    local option=${1%%=*} values value i new_names=() new_points=()
    [[ $1 =~ ^[a-z][a-z0-9-]*=. ]] || stop "expected NAME=VALUE,..., such as lr=1e-3,3e-3, but found '$1'" 2
    [[ $option != ckpt ]] || stop "the sweep chooses each run's --ckpt" 2
    [[ ,${names[0]} != *",$option="* ]] || stop "the grid has $option twice; list all its values at once" 2
    if train_is_given "$option"; then stop "$option is in the grid, so leave --$option out of train's options" 2; fi

    local -A spelled=()
    # shellcheck disable=SC2162 # a backslash is to protect a comma
    IFS=, read -d '' -a values < <(printf '%s,\0' "${1#*=}")
    for value in "${values[@]}"; do
        [[ $value ]] || stop "$1 has an empty value" 2
        [[ ! ${spelled[$value]:-} ]] || stop "$1 has $value twice" 2
        spelled[$value]=$(escaped "$value")
    done
    for i in "${!names[@]}"; do
        for value in "${values[@]}"; do
            new_names+=("${names[i]:+${names[i]},}$option=${spelled[$value]}")
            new_points+=("${points[i]}$(printf ' %q' "--$option=$value")")
        done
    done
    names=("${new_names[@]}")
    points=("${new_points[@]}")
}

if train_is_given ckpt; then stop "the sweep chooses each run's --ckpt" 2; fi
if train_is_given dry-run; then stop "--dry-run goes before the --" 2; fi
for axis in "${words[@]:1}"; do add_axis "$axis"; done

if [[ $devices ]]; then jobs=$(tr , '\n' <<<"$devices" | wc -l); fi
# Each train would otherwise start a thread for every core. Its results do not depend on their number.
if ! $slurm && ((${jobs:-1} > 1)) && ! train_is_given threads && [[ ,${names[0]} != *,threads=* ]]; then
    train_options+=(--threads $((($(nproc) + jobs - 1) / jobs)))
fi

command_for() { # INDEX
    printf '%q ' train "${train_options[@]}" --ckpt
    printf '%q%s\n' "$folder/${names[$1]}" "${points[$1]}"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A dry run checks the options, the data and what the folder holds. So a slip at the last point costs no training. Of
# some faults it only warns, and under Slurm those may be this machine's alone, such as too little memory.
check_run() { # INDEX
    local status=0
    eval "$(command_for "$1") --dry-run --json --quiet" >"$work/plan" 2>"$work/said" || status=$?
    if ((status == 0)); then
        grep -q 'this run would be refused' "$work/said" || return 0
        if $slurm; then
            say "warning: on this machine, for ${names[$1]}: $(grep 'this run would be refused' "$work/said")"
            return
        fi
        status=1
    fi
    cat "$work/said" >&2
    stop "train refuses ${names[$1]}, so nothing was started" $status
}

# After check_run. A run that has taken every step is not finished if its last validation or task was cut short.
is_finished() { # INDEX
    [[ $(jq '.first_step >= .steps' "$work/plan") == true ]] &&
        [[ $(ckpt-inspect --compare --json -- "$folder/${names[$1]}" 2>/dev/null | jq .finished) == true ]]
}

unfinished=()
for i in "${!names[@]}"; do
    if $check; then
        check_run "$i"
        if is_finished "$i"; then continue; fi
    fi
    unfinished+=("$i")
done
say "runs in the grid: ${#names[@]}; still to train: ${#unfinished[@]}"
if $dry_run; then
    for i in "${unfinished[@]}"; do command_for "$i"; done
    exit
fi

# Each of these two sets `status` to 0, to 75 if runs were only paused, or to 1 if one failed.

run_in_parallel() {
    local i process interrupted=false
    {
        # shellcheck disable=SC2016 # for the job's own shell
        [[ ! $devices ]] || printf 'devices=(%s)\nexport CUDA_VISIBLE_DEVICES=${devices[$2 - 1]}\n' "${devices//,/ }"
        # shellcheck disable=SC2016
        echo 'case $1 in'
        for i in "${unfinished[@]}"; do printf '%s) exec %s ;;\n' "${names[i]}" "$(command_for "$i")"; done
        echo 'esac'
    } >"$work/job"
    for i in "${unfinished[@]}"; do echo "${names[i]}"; done >"$work/names"

    # By default parallel kills its jobs half a second after a signal, which leaves train no time to save.
    # shellcheck disable=SC2016 # for the shell that parallel starts
    SWEEP_JOB=$work/job PARALLEL_SHELL=$BASH parallel --plain --jobs "${jobs:-1}" --tag --line-buffer \
        --termseq TERM,600000,KILL,25 --joblog "$work/log" 'exec bash "$SWEEP_JOB" {} {%}' <"$work/names" >&2 &
    process=$!
    trap 'interrupted=true; kill -TERM $process 2>/dev/null || true' INT TERM HUP
    while ! wait $process && kill -0 $process 2>/dev/null; do :; done
    trap - INT TERM HUP

    # The log's seventh and eighth columns are a job's status and the signal that ended it.
    status=$(awk -F '\t' -v expected=${#unfinished[@]} '
        NR > 1 { if ($7 == 75) paused = 1; else if ($7 || $8) failed = 1 }
        END { print failed || NR - 1 < expected ? 1 : paused ? 75 : 0 }' "$work/log")
    if $interrupted; then status=75; fi
}

# As in slurm.sh, Slurm signals train before the time limit, and the task then requeues itself.
slurm_job() {
    local i
    printf '%s\n' '#!/bin/bash' '#SBATCH --job-name=lmpipe-sweep' '#SBATCH --signal=TERM@300' '#SBATCH --requeue' \
        '#SBATCH --open-mode=append'
    printf 'export PATH=%q\n' "$PATH"
    # shellcheck disable=SC2016 # for the job's own shell
    local srun='srun --wait=120 --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}'
    # shellcheck disable=SC2016 # likewise
    echo 'case $SLURM_ARRAY_TASK_ID in'
    for i in "${unfinished[@]}"; do echo "$i) $srun $(command_for "$i") ;;"; done
    cat <<'END'
esac
status=$?
[ $status = 75 ] || exit $status
scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
END
}

run_in_slurm() {
    local tasks
    tasks=$(IFS=, && echo "${unfinished[*]}")
    slurm_job >"$work/job"
    say "waiting for Slurm; the jobs go on if this is interrupted, and log to $folder/slurm-*.out"
    sbatch --wait --array="$tasks${jobs:+%$jobs}" --output="${folder//%/%%}/slurm-%A_%a.out" "${sbatch_options[@]}" \
        "$work/job" >&2 || status=1
}

status=0
mkdir -p -- "$folder/"
if ((${#unfinished[@]})); then
    if $slurm; then run_in_slurm; else run_in_parallel; fi
fi

started=()
for name in "${names[@]}"; do
    if [[ -e $folder/$name/metrics.jsonl ]]; then started+=("$folder/$name"); else say "$name has not started"; fi
done
if ((${#started[@]})); then ckpt-inspect --compare "${table_options[@]}" -- "${started[@]}"; fi
case $status in
75) stop "paused; the same command resumes" 75 ;;
1) stop "not every run succeeded; the same command tries those again" ;;
esac
