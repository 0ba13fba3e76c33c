"""A merged result: the model at the top, where any server finds it, and the adapter in a folder below."""

import json
import shutil
import sys
from pathlib import Path

from orchestrator.results.card import ADAPTER_FOLDER, CARD, as_merged
from orchestrator.results.tensorboard import BOARD_FOLDER
from orchestrator.store.records import Task


def merge_command(task: Task, base: str, result: Path, merged: Path, python: str = sys.executable) -> list[str]:
    """Build the command that merges the adapter in `result` into `base`, and writes the model to `merged`."""
    options = json.dumps({"trust_remote_code": bool(task.job.is_on("trust_remote_code"))})
    module = "orchestrator_training.trainer.merge"
    return [python, "-P", "-u", "-m", module, base, task.revision or "", str(result), str(merged), options]


def add_adapter(result: Path, merged: Path) -> None:
    """Complete a merged model's folder with the adapter, the model card and the TensorBoard file of `result`."""
    shutil.copytree(result, merged / ADAPTER_FOLDER)
    (merged / CARD).write_text(as_merged((result / CARD).read_text("utf-8")), "utf-8")
    (merged / ADAPTER_FOLDER / BOARD_FOLDER).rename(merged / BOARD_FOLDER)
