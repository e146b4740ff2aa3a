#!/bin/sh
# Usage: kit.sh BUILD_FOLDER MODULE ARCHIVE
# Packs what check.py needs on a machine that has a GPU, its driver, cuBLASLt and Python, and nothing else.
set -eu
tests=$(dirname "$0")/..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
kit=$scratch/gpu-kit

mkdir -p "$kit/lib/lmpipe" "$kit/tests/gpu" "$kit/tests/bench"
cp -R "$1/bin" "$kit"
cp "$1/tests/ops-driver" "$kit/tests"
cp "$2" "$kit/lib/lmpipe/cuda.so"
cp "$tests/gpu/check.py" "$kit/tests/gpu"
cp "$tests"/bench/*.py "$kit/tests/bench"

# The C and C++ runtimes stay those of the machine, since its driver was built for them.
ldd "$kit"/bin/* "$kit/tests/ops-driver" "$kit/lib/lmpipe/cuda.so" |
    awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so/ { print $3 }' | sort -u |
    xargs -I{} cp {} "$kit/lib"

cat >"$kit/check" <<'END'
#!/bin/sh
kit=$(dirname "$0")
exec python3 -B "$kit/tests/gpu/check.py" "$kit" "$@"
END
chmod +x "$kit/check"

tar -czf "$3" -C "$scratch" gpu-kit
echo "$3 ($(du -h "$3" | cut -f1)): on the GPU machine, run tar -xf $(basename "$3") && gpu-kit/check"
