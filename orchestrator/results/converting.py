"""A result as a GGUF file: its names, and the command that writes it, on a machine or on this computer."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from orchestrator.base.frozen import Frozen
from orchestrator.job.gguf import GgufType
from orchestrator.job.spec import Job, StoredJob
from orchestrator.store.records import Task, utc_now

GGUF_FOLDER = "gguf"
"""Where `output.gguf` puts its files, below the result."""
MODELFILE = "Modelfile"


class GgufOrder(Frozen):
    """What is converted, and how the training prompted it."""

    model: Path
    """The whole model: a merge, or the result of full tuning."""
    folder: Path
    quantization: GgufType
    tools: Path
    """Where llama.cpp is kept."""
    base: str
    revision: str | None = None
    job: StoredJob
    launched_at: datetime


def gguf_name(quantization: str) -> str:
    return f"model-{quantization}.gguf"


def template_options(job: Job) -> dict[str, Any]:
    """Give the variables that the chat template had in training, such as `enable_thinking`."""
    options = job.train.args.get("chat_template_kwargs")
    return dict(options) if isinstance(options, dict) else {}


def gguf_command(
    task: Task, base: str, model: Path, folder: Path, quantization: GgufType, tools: Path, python: str = sys.executable
) -> list[str]:
    """Build the command that converts `model`, which was trained from `base`, and writes two files to `folder`."""
    order = GgufOrder(
        model=model.absolute(),
        folder=folder.absolute(),
        quantization=quantization,
        tools=tools.absolute(),
        base=base,
        revision=task.revision,
        job=task.job,
        launched_at=task.launched_at or utc_now(),
    )
    return [python, "-P", "-u", "-m", "orchestrator_training.export.convert", order.model_dump_json()]
