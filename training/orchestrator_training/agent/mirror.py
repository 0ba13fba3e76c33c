"""A copy of a script's files that holds still for the upload, and that is brought up to date file by file."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from orchestrator.base.masking import Masker
from orchestrator.store.run_store import CARRIED_OUTPUT
from orchestrator_training.agent.script_files import (
    TRAINING_ARGS,
    Listing,
    ScriptFiles,
    Stamp,
    is_output,
    is_text,
    read_stamp,
)
from orchestrator_training.channel import link_files

LINKS = ".orchestrate-links.json"
"""A file in a checkpoint that lists the script's symbolic links, which a store can't hold."""
LOG_COPY_TRIES = 3
MAX_LINE_BYTES = 2**20

_STALE = Stamp(-1, -1)
"""It matches no file, so a copy with this stamp is made again."""


class Mirror:
    """A folder with copies of a script's files.

    They are copied and not linked, because a script may write its next save into the same ones.
    """

    def __init__(self, files: ScriptFiles, folder: Path, mask: Masker) -> None:
        self._files = files
        self._folder = folder
        self._mask = mask
        self._copied: Listing = {}
        self._links: dict[str, str] = {}

    def update(self, save_files: Listing, logs: Listing, open_files: Collection[str], kept: Collection[str]) -> bool:
        """Have the mirror hold these files. Returns False if one has changed meanwhile.

        Of the files in `kept`, an earlier copy stays.
        """
        for name in self._copied.keys() - save_files.keys() - logs.keys() - set(kept):
            self._remove(name)
        # Logs go first, so that they are no further on than the save.
        for name, stamp in logs.items():
            if self._copied.get(name) != stamp and not self._copy_log(name, is_open=name in open_files):
                return False
        return all(self._copied.get(name) == stamp or self._copy(name, stamp) for name, stamp in save_files.items())

    def link_into(self, target: Path) -> None:
        """Put what the mirror holds into a checkpoint's folder, as hard links."""
        self._folder.mkdir(parents=True, exist_ok=True)
        link_files(self._folder, target)
        if self._links:
            (target / LINKS).write_text(json.dumps(self._links))

    def _copy_log(self, name: str, *, is_open: bool) -> bool:
        """Copy a file that may grow meanwhile. Returns False if it keeps changing in other ways."""
        path = self._files.path(name)
        copy = self._folder / name
        for _ in range(LOG_COPY_TRIES):
            with suppress(FileNotFoundError):
                stamp = read_stamp(path)
                is_unchanged = self._copy(name, stamp)
                has_only_grown = is_text(copy) and 0 < stamp.size < read_stamp(path).size
                if is_unchanged or has_only_grown:
                    if (is_open or not is_unchanged) and is_text(copy):
                        _drop_unfinished_line(copy)
                        # Once it is closed, that line counts.
                        self._copied[name] = _STALE
                    return True
        return False

    def _copy(self, name: str, stamp: Stamp) -> bool:
        """Copy a file. Returns False if it no longer has that stamp afterwards."""
        path = self._files.path(name)
        copy = self._folder / name
        root = self._files.path(CARRIED_OUTPUT if is_output(name) else "")
        self._remove(name)
        self._copied[name] = _STALE
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.is_symlink() and path.resolve().is_relative_to(root.resolve()):
                self._links[name] = os.path.relpath(path.resolve(), path.parent.resolve())
            elif path.is_dir():
                shutil.copytree(path, copy)
            elif path.is_file() and not (path.name == TRAINING_ARGS and self._mask.finds_a_secret_in(path)):
                shutil.copyfile(path, copy)
            if read_stamp(path) != stamp:
                return False
        except (FileNotFoundError, shutil.Error):
            return False
        self._copied[name] = stamp
        return True

    def _remove(self, name: str) -> None:
        """Delete a copy. None is ever overwritten, since an upload may hold a link to it."""
        self._copied.pop(name, None)
        self._links.pop(name, None)
        copy = self._folder / name
        if copy.is_dir():
            shutil.rmtree(copy)
        copy.unlink(missing_ok=True)


def restore_links(root: Path) -> None:
    """Make the symbolic links that a restored checkpoint lists."""
    links_file = root / LINKS
    if not links_file.exists():
        return
    for name, target in json.loads(links_file.read_text()).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(target)
    links_file.unlink()


def _drop_unfinished_line(path: Path) -> None:
    with path.open("r+b") as file:
        start = file.seek(max(path.stat().st_size - MAX_LINE_BYTES, 0))
        last_newline = file.read().rfind(b"\n")
        if last_newline >= 0 or start == 0:
            file.truncate(start + last_newline + 1)
