"""python -m orchestrator_training.trainer ORDER_FILE SOCKET_FD"""

import atexit
import gc
import os
import sys
import threading
import traceback
from pathlib import Path

from orchestrator.store.records import EndReason
from orchestrator_training.channel import AttemptSpec, Ended, classify_error
from orchestrator_training.trainer.connection import AgentConnection, BadHost, Diverged


def main(spec_file: str, socket_fd: str) -> None:
    agent, is_done = AgentConnection(int(socket_fd)), threading.Event()
    # A thread of torch's process group that frees a tensor while Python is being torn down aborts the process.
    # Handlers run last to first, so those of the libraries, such as a tracker's final upload, come before this one.
    atexit.register(lambda: os._exit(0) if is_done.is_set() else None)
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
        agent.send(Ended(reason=reason_for(error), evidence="".join(traceback.format_exception_only(error)).strip()))
        # At exit, torch would wait for the other processes, which are waiting for this one.
        os._exit(1)


def _import_unsloth(spec: AttemptSpec) -> None:
    """It patches transformers and TRL, so it comes before them."""
    import torch

    if spec.assignment.on_cpu or torch.cuda.is_available():
        import unsloth  # noqa: F401


def reason_for(error: Exception) -> EndReason:
    if isinstance(error, Diverged):
        return EndReason.DIVERGED
    if isinstance(error, BadHost):
        return EndReason.HOST_FAULT
    return classify_error(f"\n{type(error).__name__}: {error} {error.__context__}")


if __name__ == "__main__":
    main(*sys.argv[1:])
