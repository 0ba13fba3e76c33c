"""The `checkpoint-N` folders that transformers' Trainer writes for a user's own script."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

STATE = "trainer_state.json"

_FOLDER = re.compile(r"checkpoint-(\d+)")


def find_whole(root: Path, names: Iterable[str]) -> list[Path]:
    """Find the finished checkpoint folders among the files of those names, newest first.

    The Trainer writes its state last. A script's own file of that name does not count.
    """
    paths = (root / name for name in names if name.endswith(STATE))
    folders = (path.parent for path in paths if path.name == STATE and _FOLDER.fullmatch(path.parent.name))
    return sorted(filter(_read_state, folders), key=step_of, reverse=True)


def newest_resumable(folders: list[Path], processes: int) -> list[Path]:
    """Pick each Trainer's newest folder that can be resumed, from `folders` that come newest first."""
    newest: dict[Path, Path] = {}
    for folder in folders:
        state = _read_state(folder)
        others_are_writing = 0 < len(list(folder.glob("rng_state_*"))) < processes
        # A Trainer that resumed from its very last step would take one more.
        if state and state["global_step"] < state["max_steps"] and not others_are_writing:
            newest.setdefault(folder.parent, folder)
    return list(newest.values())


def best_folder(folder: Path) -> Path:
    """Return the folder that this one's state names as the best, or else this one."""
    best = _read_state(folder).get("best_model_checkpoint") or folder
    return folder.with_name(Path(best).name)


def repoint_best_checkpoint(folder: Path) -> None:
    """Give a restored state the best checkpoint's path on this machine, in place of that on the one that saved it."""
    state = _read_state(folder)
    if state.get("best_model_checkpoint"):
        state["best_model_checkpoint"] = str(best_folder(folder))
        (folder / STATE).write_text(json.dumps(state))


def is_inside_one(name: str) -> bool:
    """Whether the file of that name lies in a Trainer's folder, finished or not."""
    return any(_FOLDER.fullmatch(part.removeprefix("tmp-")) for part in Path(name).parts[:-1])


def may_begin_first_checkpoint(names: Iterable[str]) -> bool:
    """Whether the files look as a Trainer's first checkpoint begins: a model's config in the only such folder."""
    paths = [path for path in map(Path, names) if _FOLDER.fullmatch(path.parent.name)]
    has_config = any(path.name in {"config.json", "adapter_config.json", "README.md"} for path in paths)
    return has_config and len({path.parent for path in paths}) == 1


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def _read_state(folder: Path) -> dict[str, Any]:
    """Read a folder's state. It is empty if the file is missing, unfinished, or not a Trainer's."""
    try:
        state = dict(json.loads((folder / STATE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return state if state.keys() >= {"global_step", "max_steps", "log_history", "total_flos"} else {}
