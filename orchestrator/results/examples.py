"""The rows that show how a run's model was asked. `try` and `chat` need a few, also once its data has expired."""

import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.run_store import EXAMPLES, split_key

EXAMPLE_ROWS = 200
"""What this many of the run's rows have in common, such as a system prompt, is given to a typed prompt too."""


def download_examples(run: Run, store: Store, path: Path) -> bool:
    """Download the run's rows, or those that were kept of them. Returns False if the store has neither."""
    return store.get_file(_rows_key(run), path) or store.get_file(EXAMPLES, path)


def store_examples(run: Run, store: Store) -> None:
    """Keep the fewest of a run's rows that have no more in common than all of them. It can be repeated."""
    if run.job.command or run.workload.evaluates:
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows")
        if not store.get_file(_rows_key(run), path):
            return
        with path.open("rb") as file:
            lines = list(islice(file, EXAMPLE_ROWS))
    traits = [_traits(json.loads(line)) for line in lines]
    kept = {0}
    for name, value in traits[0].items() if traits else ():
        kept.add(next((place for place, other in enumerate(traits) if other[name] != value), 0))
    store.put(EXAMPLES, b"".join(line for place, line in enumerate(lines) if place in kept))


def _rows_key(run: Run) -> str:
    return split_key("eval" if run.workload.eval_rows else "train")


def _traits(row: dict[str, Any]) -> dict[str, Any]:
    """Pick what a row may share with all others."""
    prompt = row.get("prompt")
    opening = prompt[:1] if isinstance(prompt, list) else None
    return {"opening": opening} | {name: row.get(name) for name in ("tools", "options", "verbatim")}
