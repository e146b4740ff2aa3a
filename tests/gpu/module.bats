#!/usr/bin/env bats
# What the real module shows without a GPU.
# shellcheck disable=SC2154 # bats sets $stderr
load ../cli/common

BUILD=${LMPIPE_BUILD:-$ROOT/build}
export LMPIPE_CUDA_MODULE=$BUILD/tests/cuda.so

@test "with no GPU in sight, the real module loads and says why it cannot work" {
    refused 1 "--device cuda: " train --dry-run --device cuda
    [[ $stderr == *"no NVIDIA driver is installed" || $stderr == *"sees no GPU"* ]]
    refused 0 "using the CPU" train --dry-run
}

@test "neither the tools nor the module need an NVIDIA library in order to load" {
    run -0 ldd "$BUILD"/bin/* "$LMPIPE_CUDA_MODULE"
    [[ $output != *libcu* ]]
}
