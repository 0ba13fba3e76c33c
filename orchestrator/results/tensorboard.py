"""Metrics as a TensorBoard event file."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from orchestrator.base.errors import BadInput, Mistake

BOARD_FOLDER = "tensorboard"


class Board:
    """Writes metrics to a new TensorBoard event file in a folder."""

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError:
            raise BadInput(Mistake("TensorBoard is not installed", "run pip install tensorboard")) from None
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard's own writer would put the host's name into the file's, which is published.
        self._records = RecordWriter((folder / "events.out.tfevents.orchestrate").open("wb"))
        self._add(file_version="brain.Event:2")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._records.close()

    def write(self, entries: Iterable[Mapping[str, Any]]) -> None:
        """Append entries of metrics, each of which has `step`."""
        for entry in entries:
            values = [
                {"tag": _tag(name), "simple_value": value}
                for name, value in entry.items()
                if name != "step" and isinstance(value, int | float)
            ]
            self._add(step=int(entry["step"]), summary={"value": values})
        self._records.flush()

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _tag(metric: str) -> str:
    """Name a metric as transformers does, such as train/loss and eval/loss."""
    if metric.startswith("eval_"):
        return f"eval/{metric.removeprefix('eval_')}"
    return f"train/{metric}"


def write_board(folder: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    """Write metrics to a folder that the user has named."""
    try:
        with Board(folder) as board:
            board.write(entries)
    except OSError as error:
        raise BadInput(Mistake(f"can't be written: {error.strerror}", "choose another folder", str(folder))) from None
