"""python -m orchestrator_training.trainer SPEC_FILE SOCKET_FD"""

import atexit
import gc
import os
import sys
import threading
import traceback
from pathlib import Path

from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer.connection import AgentConnection
from orchestrator_training.trainer.errors import explain_error


def main(spec_file: str, socket_fd: str) -> None:
    agent = AgentConnection(int(socket_fd))
    is_done = threading.Event()

    def skip_teardown() -> None:
        if is_done.is_set():
            os._exit(0)

    # A thread of torch's process group that frees a tensor while Python is being torn down aborts the process.
    # Handlers run last to first, so those of the libraries, such as a tracker's final upload, come before this one.
    atexit.register(skip_teardown)
    try:
        spec = AttemptSpec.model_validate_json(Path(spec_file).read_bytes())
        # The libraries' imports leave millions of objects and no garbage. Looking for some takes a third of the start.
        gc.disable()
        if spec.assignment.engine == "unsloth":
            _import_unsloth(spec)
        from orchestrator_training.trainer.training import train

        gc.freeze()
        gc.enable()
        agent.send(train(spec, agent))
        is_done.set()
    except Exception as error:
        traceback.print_exc()
        agent.send(explain_error(error))
        # At exit, torch would wait for the other processes, which are waiting for this one.
        os._exit(1)


def _import_unsloth(spec: AttemptSpec) -> None:
    """Import Unsloth if it can run here. It patches transformers and TRL, so it comes before them."""
    import torch

    if spec.assignment.on_cpu or torch.cuda.is_available():
        import unsloth  # noqa: F401


if __name__ == "__main__":
    main(*sys.argv[1:])
