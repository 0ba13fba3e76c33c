"""What a user's own command has written outside its output folder, which would be lost with the machine."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.masking import Masker, is_named_as_credentials
from orchestrator_training.agent.script_files import list_files

MAX_BYTES = 20 * 2**30
MAX_FILES = 10_000
MAX_SEARCHED_BYTES = 2**24
"""A larger file is taken for weights or data, and is not searched for secrets."""

_CLUTTER = re.compile(r"\..*|__pycache__|site-packages|node_modules|wandb|.*\.egg-info|.*\.(tmp|partial|lock)")


class MovedFiles(NamedTuple):
    """The names of the files that were moved, and of those for which there was no room."""

    moved: list[str]
    left_out: list[str]


class StrayFiles:
    """The files of one folder that are new or changed since this was made."""

    def __init__(self, folder: Path, secrets: tuple[str, ...]) -> None:
        self._folder = folder
        self._mask = Masker(os.environ, secrets)
        self._before = list_files(folder, _CLUTTER)

    def move_into(self, target: Path, only: Collection[str] | None = None) -> MovedFiles:
        """Move as many of the files as fit into `target`. The newest go first, as a model is written last."""
        listing = list_files(self._folder, _CLUTTER)
        names = [name for name, stamp in listing.items() if self._before.get(name) != stamp]
        if only is not None:
            names = [name for name in names if name in only]
        names = [name for name in names if self._may_be_stored(name)]
        files = MovedFiles(moved=[], left_out=[])
        room_bytes = MAX_BYTES
        for name in sorted(names, key=lambda name: listing[name].mtime_ns, reverse=True):
            if listing[name].size > room_bytes or len(files.moved) == MAX_FILES:
                files.left_out.append(name)
                continue
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._folder / name, target / name)
            # Whoever looks into a held machine expects it where the command has put it.
            with suppress(OSError):
                os.link(target / name, self._folder / name)
            files.moved.append(name)
            room_bytes -= listing[name].size
        return files

    def _may_be_stored(self, name: str) -> bool:
        """Whether it is a plain file that holds no secret, and is no part of a virtual environment."""
        path = self._folder / name
        if path.is_symlink() or not path.is_file() or is_named_as_credentials(Path(name)):
            return False
        if any((self._folder / folder / "pyvenv.cfg").exists() for folder in Path(name).parents[:-1]):
            return False
        return path.stat().st_size > MAX_SEARCHED_BYTES or not self._mask.finds_a_secret_in(path)
