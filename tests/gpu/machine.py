"""What the checks run on: the tools, the module, the card and its libraries, and the sizes that suit them."""

import os
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Sizes:
    small_model: dict[str, object]  # train's options for the correctness checks
    cudnn_rows: dict[str, object]  # rows that cuDNN's attention takes
    timed_model: dict[str, object]  # what the timed checks change in a preset
    learning_steps: int  # of the run that learns the text
    timed_steps: int
    scored_tokens: int
    sampled_tokens: int
    operations: str  # a pattern for the names of the operations' tests


CARD = Sizes(
    small_model={"layers": 2, "heads": 2, "width": 128, "context": 200, "batch_tokens": 1000, "steps": 20},
    cudnn_rows={"context": 1024, "batch_tokens": 5120},
    timed_model={},
    learning_steps=400,
    timed_steps=6,
    scored_tokens=4000,
    sampled_tokens=40,
    operations="*",
)
SIMULATOR = Sizes(
    small_model={"layers": 1, "heads": 1, "width": 32, "context": 24, "batch_tokens": 72, "steps": 4},
    cudnn_rows={"context": 128, "batch_tokens": 128},
    timed_model={"layers": 1, "heads": 1, "width": 32, "context": 24, "batch_tokens": 48},
    learning_steps=12,
    timed_steps=1,
    scored_tokens=60,
    sampled_tokens=3,
    operations="embedding*",
)


@dataclass
class Machine:
    build: Path  # holds bin/ and tests/ops-driver
    module: Path
    simulated: bool
    text: list[Path]
    scratch: Path
    precisions: list[str]  # those to compare
    default_precision: str = "bf16"
    is_hopper: bool = False
    broken_paths: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by precision

    @property
    def sizes(self) -> Sizes:
        return SIMULATOR if self.simulated else CARD

    def tool(self, name: str) -> Path:
        return self.build / ("tests" if name == "ops-driver" else "bin") / name

    def tool_environment(self, precision: str | None, also_off: list[str]) -> dict[str, str]:
        """The kit's libraries are for our tools alone. Python's or PyTorch's own may be newer."""
        broken = self.broken_paths[precision or self.default_precision]
        off = [os.environ.get("LMPIPE_CUDA_OFF", ""), *broken, *also_off]
        runs_hopper = self.is_hopper and (precision or self.default_precision) in ("bf16", "fp8", "auto")
        return {
            "LMPIPE_CUDA_ON": "hopper" if runs_hopper else "",
            "LMPIPE_CUDA_MODULE": str(self.module),
            "LMPIPE_CUDA_OFF": ",".join(word for word in off if word),
            "LD_LIBRARY_PATH": f"{self.build / 'lib'}:{library_path()}".rstrip(":"),
        }

    def simulating(self, *settings: str) -> dict[str, str]:
        """The environment that gives the simulator these settings beside the user's."""
        if not self.simulated:
            return {}
        return {"LMPIPE_SIM": ",".join([os.environ.get("LMPIPE_SIM", ""), *settings])}


def library_path() -> str:
    """The user's folders, then NVIDIA's libraries in this machine's toolkit and in pip's wheels."""
    folders: list[object] = [os.environ.get("LD_LIBRARY_PATH")]
    nvcc = shutil.which("nvcc")
    if nvcc:
        folders += sorted(Path(nvcc).resolve().parents[1].glob("lib*"))
    for packages in sys.path:
        folders += sorted(Path(packages).glob("nvidia/*/lib"))
    return ":".join(str(folder) for folder in folders if folder)


def ask_nvidia_smi(fields: str) -> list[str]:
    """A line for each card, or none where nvidia-smi is absent or fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def memory_mib(kind: str) -> list[int]:
    """Each card's `used` or `free` memory. A card that shares the host's memory gives no number."""
    amounts = [line.removesuffix(" MiB") for line in ask_nvidia_smi(f"memory.{kind}")]
    return [int(amount) for amount in amounts if amount.isdigit()]
