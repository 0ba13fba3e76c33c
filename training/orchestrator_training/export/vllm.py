"""python -m orchestrator_training.export.vllm TOOLS ARGUMENTS...

Becomes the pinned vLLM, in an environment that uv makes once. vLLM pins versions that our own packages have outgrown.
"""

import os
import sys
from pathlib import Path

from orchestrator_training.boot import PYTHON, find_uv

PINS = Path(__file__).parents[1] / "requirements" / "trl-vllm.txt"


def main(tools: str, *arguments: str) -> None:
    uv = find_uv(Path(tools))
    os.execv(uv, [uv, "tool", "run", "--python", PYTHON, "--constraints", PINS.as_uri(), "vllm", *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
