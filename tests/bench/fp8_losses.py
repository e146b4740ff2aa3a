"""What FP8's rounding costs in validation loss over a whole small run, by the CPU's emulation of it.

Usage: fp8_losses.py BIN_FOLDER GPT2_FOLDER
The data and the runs are those of tokens.py.
"""

import sys
import tempfile
from pathlib import Path

from tokens import LONG_TOKENS, make_shards, train

PRESET = "--preset=tiny --batch-tokens=2048 --lr=4e-3"


def main() -> None:
    tools = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        shards = make_shards(tools, Path(sys.argv[2]), Path(scratch))
        bf16 = train(tools, shards, LONG_TOKENS, f"{PRESET} --precision=bf16").loss
        fp8 = train(tools, shards, LONG_TOKENS, f"{PRESET} --precision=fp8").loss
    print(f"The last validation loss in fp8 differs from that in bf16 by {fp8 / bf16 - 1:+.2%}")


if __name__ == "__main__":
    main()
