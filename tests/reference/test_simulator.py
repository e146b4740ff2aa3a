"""The simulator and our kernels could share a misunderstanding of the tensor cores. NVIDIA's CuTe does not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CUDA = os.environ.get("CUDA_INCLUDE")


@pytest.mark.skipif(not CUDA, reason="CuTe needs CUDA's headers")
def test_fragment_layouts_are_cutes(tmp_path):
    # Only its headers are used, so it is not among the requirements, which would bring all that it depends on.
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "nvidia-cutlass==4.2.0.0"]
    subprocess.run([*install, "--target", tmp_path], check=True)
    here = Path(__file__).parent
    folders = [here.parents[1], tmp_path / "cutlass_library/source/include", CUDA, f"{CUDA}/cccl"]
    command = ["c++", "-std=c++17", "-w", *(f"-I{folder}" for folder in folders), here / "fragments.cpp"]
    subprocess.run([*command, "-o", tmp_path / "fragments"], check=True)
    # On the host, CuTe complains that it cannot fill in a descriptor's address, which is not compared.
    assert subprocess.check_output(tmp_path / "fragments", text=True).splitlines()[-1] == "38920 of 38920"
