# shellcheck shell=bash disable=SC2034,SC2154 # the tests use what is set here, and bats sets $status and $stderr
#
# A test, or a whole file, may carry these tags (see "Tagging tests" in bats(7)):
#   slow           It takes over two seconds or so. make check leaves it out, and make test runs it only once: under
#                  the sanitizers, unless it has one of the tags below. Other tests run both with and without them.
#   no-sanitizers  It cannot run under the sanitizers, or runs no C code that other tests miss.
#   no-tools       It runs none of the tools, so make test-broken-tools does not expect it to fail.
bats_require_minimum_version 1.8.0

ROOT=$BATS_TEST_DIRNAME/../..
PATH=${LMPIPE_BUILD:-$ROOT/build}/bin:$PATH
SMALL=(--layers 2 --heads 2 --width 16 --context 16 --batch-tokens 96 --steps 12 --lr 1e-2)
LATER_MUON=(--optimizer muon --polar-express --normuon --cautious-decay --weight-decay 0.5 --weight-decay-schedule cosine)

# Open MPI keeps memory to the end, which the leak checker would count.
MPIRUN=(env "ASAN_OPTIONS=${ASAN_OPTIONS:-}:detect_leaks=0" mpirun --allow-run-as-root --oversubscribe --stdin none
    --mca pml ob1 --mca btl "self,vader" --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1)

setup() {
    cd "$BATS_TEST_TMPDIR" || return
    export LMPIPE_DATA=$PWD/cache CUDA_VISIBLE_DEVICES=
    set -o pipefail
    watch_for_lost_failures
}

# A file that has a teardown of its own must call no_lost_failures too. tests/assertions.sh checks that.
teardown() { no_lost_failures; }

# The shell forgets the status of a $(...) or <(...) that is an argument, so two commands that both fail would compare
# as equal. Their subshells inherit the ERR trap, which notes the failure in a file. The assertions below and teardown
# then fail the test. Inside a substitution, follow a command that may fail with `|| true`.
# shellcheck disable=SC2120 # it sets its own arguments
watch_for_lost_failures() {
    LOST_FAILURES=$BATS_TEST_TMPDIR.failures
    eval "set -- $(trap -p ERR)" # $3 is now bats's own handler.
    # shellcheck disable=SC2064 # that handler is to be expanded now
    trap "$3; note_lost_failure \"\$BASH_COMMAND\"" ERR
}

# Only a subshell whose output is being read has a pipe for it; the test itself and its background jobs write to a file.
note_lost_failure() { [[ ! -p /dev/stdout ]] || echo "failed inside a substitution: $1" >>"$LOST_FAILURES"; }

no_lost_failures() { [[ ! -s ${LOST_FAILURES:-} ]] || fail "$(uniq "$LOST_FAILURES")"; }

fail() {
    printf '%s\n' "$@" >&2
    return 1
}

toy() { python3 "$ROOT/tests/cli/toy.py" "$@"; }

# Seeded sentences of few words, which a small model can learn: COUNT of them.
sentences() {
    awk -v count="$1" 'BEGIN {
        split("the cat,a dog,one bird", who, ","); split("sat on,ran to,ate by", what, ",")
        for (i = 0; i < count; i++) {
            x = (75 * x + 74) % 65537
            print who[x % 3 + 1], what[int(x / 3) % 3 + 1], who[int(x / 9) % 3 + 1] "."
        }
    }'
}

# repeat COUNT LINE
repeat() { head -n "$1" <(yes "$2" || true); }

# A tokenizer without merges keeps the model, and so the tests, small.
tokenize_bytes() { tokenize -q --merges <(echo '#version: 0.2') "$@"; }
make_data() { sentences "${2:-400}" | tokenize_bytes --lines | shard -q -o "${1:-data}"; }
train_small() { train -q --shards data "${SMALL[@]}" "$@"; }
digest() { ckpt-inspect --json "$1" | jq -r .weights_digest; }

# make_core_data FOLDER: each of CORE's files, with one item that all its scorers can read.
make_core_data() {
    local item='{"query": "q", "choices": ["a", "b"], "gold": 0, "context": "c", "context_options": ["a", "b"], "continuation": "d"}'
    mkdir -p "$1"
    sed -n 's,^data = core/,,p' "$ROOT"/pipelines/tasks/* | while read -r file; do echo "$item" >"$1/$file"; done
}

# refused STATUS TEXT COMMAND...: the command exits so, and says TEXT on standard error.
refused() {
    run --separate-stderr "${@:3}"
    [[ $status == "$1" && $stderr == *"$2"* ]] || fail "expected status $1 and: $2" "found status $status and: $stderr"
}

# Nothing, null and arrays of nothing are what a missing file or a mistyped key gives, so they prove nothing.
is_value() {
    local rest=${1//null/}
    [[ $rest == *[^][,[:space:]]* ]] || fail "'$1' is no value to compare; use prints_nothing, absent or jq -e to expect none"
}

# same FOUND EXPECTED
same() {
    no_lost_failures || return
    [[ $1 == "$2" ]] || fail "found    $1" "expected $2" || return
    is_value "$1"
}

# different A B: both are values, and not the same one.
different() {
    no_lost_failures || return
    is_value "$1" || return
    is_value "$2" || return
    [[ $1 != "$2" ]] || fail "both are $1"
}

# near FOUND EXPECTED TOLERANCE: two JSON numbers, or arrays of as many numbers, agree.
near() {
    no_lost_failures || return
    jq -en --argjson a "$1" --argjson b "$2" "[[\$a], [\$b]] | map(flatten) | transpose
        | length > 0 and all(all(type == \"number\") and (.[0] - .[1] | fabs <= $3))" >/dev/null ||
        fail "found    $1" "expected $2" "within   $3"
}

# prints_nothing COMMAND...: the command succeeds, and its standard output is empty.
prints_nothing() {
    local printed
    printed=$("$@") || return
    [[ ! $printed ]] || fail "expected nothing, but found $printed"
}

# without_option_warnings FILE: its lines, but for the warnings that come of overriding a test's usual options.
without_option_warnings() { sed -E '/: --[a-z-]+ (is given more than once|has no effect)/d' "$1"; }

# absent PATTERN: no file has a name that matches.
absent() { ! compgen -G "$1" || fail "expected no file like $1"; }

# The values of one key of a run's metrics, as a JSON array.
metric() { jq -sc "map(.$2 // empty)" "$1/metrics.jsonl"; }
without_rates() { jq -c 'del(.tokens_per_s)' "$1/metrics.jsonl"; }

flip_byte() { # FILE OFFSET
    python3 -c 'import sys
with open(sys.argv[1], "r+b") as f:
    f.seek(int(sys.argv[2])); byte = f.read(1)[0]; f.seek(-1, 1); f.write(bytes([byte ^ 1]))' "$@"
}

# Runs a command on a disk that takes no file over KIB.
with_full_disk() { (ulimit -f "$1" && "${@:2}"); }

# Names and checksums of everything in a folder.
contents() { (cd "$1" && find . -type f -exec cksum {} + | sort); }

# Tries a command until it succeeds, for half a minute or PATIENCE seconds. What fails on the way is no failure of
# the test.
wait_until() {
    local LOST_FAILURES=/dev/null tries
    for ((tries = 0; tries < 20 * ${PATIENCE:-30}; tries++)); do
        if "$@"; then return; fi
        sleep 0.05
    done
    fail "waited in vain for: $*"
}

curve() { jq -sc 'map(.loss // .val_loss // empty)' "$1/metrics.jsonl"; }
has_steps() { [[ -e $1/metrics.jsonl ]] && (($(wc -l <"$1/metrics.jsonl") >= $2)); }

# The processes of a tool that work in this test's folder; with RANK, the one that mpirun gave that rank.
processes() {
    for process in $(pgrep -x "$1" || true); do
        [[ /proc/$process/cwd -ef . ]] || continue
        [[ ! ${2:-} ]] || grep -qzx "OMPI_COMM_WORLD_RANK=$2" "/proc/$process/environ" || continue
        echo "$process"
    done
}
no_process() { [[ ! $(processes "$1") ]]; }

# ends_with STATUS PROCESS
ends_with() {
    local found=0
    wait "$2" || found=$?
    same "$found" "$1"
}

# A count in the simulator's log: FILE NAME
tally() { awk -F '\t' -v name="$2" '$2 == name { sum += $1 } END { print sum + 0 }' "$1"; }
