#!/bin/sh
# Usage: setup.sh [--check] GROUP...
# Installs the Debian or Ubuntu packages that this machine lacks for build, demo, test, network, cluster, prose, lint,
# python or package. It does so as root or through sudo, and otherwise, or with --check, names them and fails.
set -eu

missing=
check_only=false

# Each probe takes a package and what is needed of it. It looks for the latter, so any other way of having that counts.
needs_program() { command -v "$2" >/dev/null || missing="$missing $1"; }
needs_file() { [ -e "$2" ] || missing="$missing $1"; }
needs_library() { # PACKAGE HEADER LINKER_OPTION
    output=$(mktemp)
    # shellcheck disable=SC2086 # CC may hold options
    printf '#include <%s>\nint main(void) { return 0; }\n' "$2" | ${CC:-cc} -x c - -o "$output" "$3" 2>/dev/null ||
        missing="$missing $1"
    rm -f "$output"
}

for group; do
    case $group in
    --check) check_only=true ;;
    build)
        needs_library "gcc libc6-dev" stdio.h -lm
        needs_library libarchive-dev archive.h -larchive
        needs_library libzstd-dev zstd.h -lzstd
        needs_library zlib1g-dev zlib.h -lz
        needs_library liblzma-dev lzma.h -llzma
        needs_library libbz2-dev bzlib.h -lbz2
        needs_library libjson-c-dev json-c/json.h -ljson-c
        needs_library libpcre2-dev pcre2posix.h -lpcre2-8
        needs_library libutf8proc-dev utf8proc.h -lutf8proc
        needs_library libxxhash-dev xxhash.h -lxxhash
        needs_library libedit-dev histedit.h -ledit
        ;;
    demo) needs_file fortunes /usr/share/games/fortunes/wisdom ;;
    test)
        needs_library libcmocka-dev setjmp.h -lcmocka
        needs_program g++ "${CXX:-g++}"
        needs_program clang clang
        needs_file libclang-rt-dev "$(clang -print-file-name="libclang_rt.fuzzer-$(uname -m).a" 2>/dev/null)"
        needs_program bats bats
        needs_program libopenmpi-dev mpicc
        needs_program openmpi-bin mpirun
        needs_program procps pgrep
        needs_program jq jq
        needs_program gnuplot-nox gnuplot
        needs_program zstd zstd
        needs_program xz-utils xz
        needs_program bzip2 bzip2
        needs_program zip zip
        needs_program curl curl
        needs_program parallel parallel
        needs_program python3 python3
        needs_program bsdutils script
        ;;
    network) needs_program iproute2 ip ;;
    cluster)
        needs_program slurmctld slurmctld
        needs_program slurmd slurmd
        needs_program slurm-client sbatch
        ;;
    package) needs_program dpkg-dev dpkg-shlibdeps ;;
    prose)
        needs_file dict-gcide /usr/share/dictd/gcide.dict.dz
        needs_file dict-foldoc /usr/share/dictd/foldoc.dict.dz
        needs_file dict-devil /usr/share/dictd/devil.dict.dz
        needs_file python3-doc /usr/share/doc/python3/html/_sources
        needs_file perl-doc /usr/share/perl/*/pod/perlfunc.pod
        needs_file manpages-ja /usr/share/man/ja/man1/ls.1.gz
        needs_file manpages-ru /usr/share/man/ru/man1/ls.1.gz
        needs_file manpages-zh /usr/share/man/zh_CN/man1/ls.1.gz
        needs_file iso-codes /usr/share/locale/hi/LC_MESSAGES/iso_3166-1.mo
        ;;
    lint)
        needs_program clang-format clang-format
        needs_program clang-tidy clang-tidy
        needs_program clang-tools clang-query
        needs_program shellcheck shellcheck
        needs_program shfmt shfmt
        needs_program jq jq
        needs_program mandoc mandoc
        ;;
    python)
        python3 -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
        needs_program curl curl
        ;;
    *)
        echo "setup.sh: there is no group '$group'" >&2
        exit 2
        ;;
    esac
done
[ -n "$missing" ] || exit 0

as_root=
[ "$(id -u)" = 0 ] || as_root=sudo
if $check_only || ! command -v apt-get >/dev/null || ! command -v "${as_root:-true}" >/dev/null; then
    echo "Some packages are missing. By their Debian and Ubuntu names, install them with:" >&2
    echo "    sudo apt-get install$missing" >&2
    exit 1
fi
echo "Installing$missing" >&2
$as_root apt-get update -qq
# shellcheck disable=SC2086 # a list of names
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends ca-certificates $missing
