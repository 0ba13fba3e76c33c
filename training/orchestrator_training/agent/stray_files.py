"""What a user's own command has written outside its output folder, which would be lost with the machine."""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from orchestrator.base.masking import Masker, is_named_as_credentials
from orchestrator_training.agent.script_files import list_files

MOST_BYTES = 20 * 2**30
MOST_FILES = 10_000
SEARCHED_BYTES = 2**24
"""A larger file is taken for weights or data, and is not searched for secrets."""

_CLUTTER = re.compile(r"\..*|__pycache__|site-packages|node_modules|wandb|.*\.egg-info|.*\.(tmp|partial|lock)")


class StrayFiles:
    """The files of one folder that are new or changed since this was made."""

    def __init__(self, folder: Path, secrets: tuple[str, ...]) -> None:
        self._folder, self._mask = folder, Masker(os.environ, secrets)
        self._before = list_files(folder, _CLUTTER)

    def move_into(self, target: Path, only: Collection[str] | None = None) -> tuple[list[str], list[str]]:
        """Returns the files that were moved, and those that had no room. The newest go first, as a model comes last."""
        listing = list_files(self._folder, _CLUTTER)
        changed = (name for name, stamp in listing.items() if self._before.get(name) != stamp)
        new = [name for name in changed if (only is None or name in only) and self._may_leave(name)]
        moved: list[str] = []
        left, room = [], MOST_BYTES
        for name in sorted(new, key=lambda name: listing[name].mtime_ns, reverse=True):
            if listing[name].size > room or len(moved) == MOST_FILES:
                left.append(name)
                continue
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._folder / name, target / name)
            moved.append(name)
            room -= listing[name].size
        return moved, left

    def _may_leave(self, name: str) -> bool:
        path = self._folder / name
        if path.is_symlink() or not path.is_file() or is_named_as_credentials(Path(name)):
            return False
        if any((self._folder / folder / "pyvenv.cfg").exists() for folder in Path(name).parents[:-1]):
            return False
        return path.stat().st_size > SEARCHED_BYTES or not self._mask.finds_a_secret_in(path)
