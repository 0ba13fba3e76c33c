"""A copy of a script's files that holds still for the upload, and that is brought up to date file by file."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from orchestrator.base.masking import Masker
from orchestrator.store.run_store import CARRIED_OUTPUT
from orchestrator_training.agent.script_files import ARGUMENTS, Listing, ScriptFiles, Stamp, is_text, stamp_of
from orchestrator_training.channel import link_files

LINKS = ".orchestrate-links.json"
TRIES = 3
LONGEST_LINE_BYTES = 2**20


class Mirror:
    """Files are copied and not linked, because a script may write its next save into the same ones."""

    def __init__(self, files: ScriptFiles, folder: Path, mask: Masker) -> None:
        self._files, self._folder, self._mask = files, folder, mask
        self._copied: Listing = {}
        self._links: dict[str, str] = {}

    def update(self, parts: Listing, companions: Listing, opened: Collection[str], kept: Collection[str] = ()) -> bool:
        """False if a part has changed meanwhile. Of the files in `kept`, an earlier copy stays."""
        for name in self._copied.keys() - parts.keys() - companions.keys() - set(kept):
            self._remove(name)
        # Companions go first, so that they are no further on than the save.
        for name, stamp in companions.items():
            if self._copied.get(name) != stamp and not self._copy_companion(name, is_open=name in opened):
                return False
        return all(self._copied.get(name) == stamp or self._copy(name, stamp) for name, stamp in parts.items())

    def link_into(self, target: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        link_files(self._folder, target)
        if self._links:
            (target / LINKS).write_text(json.dumps(self._links))

    def _copy_companion(self, name: str, *, is_open: bool) -> bool:
        path, copy = self._files.path(name), self._folder / name
        for _ in range(TRIES):
            with suppress(FileNotFoundError):
                stamp = stamp_of(path)
                is_still = self._copy(name, stamp)
                has_only_grown = is_text(copy) and 0 < stamp.size < stamp_of(path).size
                if is_still or has_only_grown:
                    if (is_open or not is_still) and is_text(copy):
                        _drop_the_unfinished_line(copy)
                        # Once it is closed, that line counts.
                        self._copied[name] = Stamp(-1, -1)
                    return True
        return False

    def _copy(self, name: str, stamp: Stamp) -> bool:
        path, copy = self._files.path(name), self._folder / name
        self._remove(name)
        self._copied[name] = Stamp(-1, -1)
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            root = self._files.path(CARRIED_OUTPUT if name.startswith(CARRIED_OUTPUT) else "")
            if path.is_symlink() and path.resolve().is_relative_to(root.resolve()):
                self._links[name] = os.path.relpath(path.resolve(), path.parent.resolve())
            elif path.is_dir():
                shutil.copytree(path, copy)
            elif path.is_file() and not (path.name == ARGUMENTS and self._mask.finds_a_secret_in(path)):
                shutil.copyfile(path, copy)
            if stamp_of(path) != stamp:
                return False
        except (FileNotFoundError, shutil.Error):
            return False
        self._copied[name] = stamp
        return True

    def _remove(self, name: str) -> None:
        """A copy is never written again, since an upload may hold a link to it."""
        self._copied.pop(name, None)
        self._links.pop(name, None)
        if (copy := self._folder / name).is_dir():
            shutil.rmtree(copy)
        copy.unlink(missing_ok=True)


def restore_links(root: Path) -> None:
    if (links := root / LINKS).exists():
        for name, target in json.loads(links.read_text()).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).symlink_to(target)
        links.unlink()


def _drop_the_unfinished_line(path: Path) -> None:
    with path.open("r+b") as file:
        start = file.seek(max(path.stat().st_size - LONGEST_LINE_BYTES, 0))
        if (end := file.read().rfind(b"\n")) >= 0 or not start:
            file.truncate(start + end + 1)
