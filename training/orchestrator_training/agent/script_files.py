"""Watches the files that a user's own script writes, and tells its saves from its logs."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from orchestrator.store.run_store import CARRIED_OUTPUT
from orchestrator_training.agent.save_pattern import SavePattern

ARGUMENTS = "training_args.bin"
SAMPLE_BYTES = 256
SMALL_BYTES = 2**16
RESTLESS_AFTER_LOOKS = 5
APPENDS_OF_A_LOG = 2
"""Without a save between them."""

_UNFINISHED = re.compile(r".*\.(tmp|partial)")
# A resume reads none of these, and the arguments may hold a Hub token in clear text.
_NO_CHECKPOINT = re.compile(rf".*\.(tmp|partial|log)|.*tfevents.*|wandb|{ARGUMENTS}")
_NAME_OF_A_LOG = re.compile(r"(?i)\b(logs?|metrics?|history|loss(es)?|progress|stdout|stderr|out|err)\b")


class Stamp(NamedTuple):
    size: int
    mtime_ns: int


Listing = dict[str, Stamp]
"""By a file's name in a checkpoint, where those of the output folder lie under `CARRIED_OUTPUT`."""


class _Sample(NamedTuple):
    size: int
    head: bytes
    tail: bytes


@dataclass
class View:
    """What one look has found."""

    parts: Listing = field(default_factory=dict)
    """The closed files that saves are made of."""
    companions: Listing = field(default_factory=dict)
    """Logs and the like. They go along with a save, and never hold one up."""
    busy: list[str] = field(default_factory=list)
    """The parts that are being written."""
    busy_results: list[str] = field(default_factory=list)
    """The same in the output folder, where they hold nothing up."""
    opened: set[str] = field(default_factory=set)
    has_writes: bool = False
    """Whether a part has been written since the last look."""
    follows_a_whole_save: bool = False
    """Whether those writes show that the last look had found a whole save."""


class ScriptFiles:
    def __init__(self, checkpoint_folder: Path, output_folder: Path, usual: Iterable[str] = ()) -> None:
        self._checkpoint_folder, self._output_folder = checkpoint_folder, output_folder
        self._looked_at = time.time()
        self._known = self.listing()
        self._samples = {name: _sample(self.path(name), stamp.size) for name, stamp in self._known.items()}
        self._times_finished: Counter[str] = Counter()
        self._appends_in_a_row: Counter[str] = Counter()
        self._companions: set[str] = set()
        self._opened: dict[str, bool] = {}
        self._is_busy = False
        self._open_since: dict[str, float] = {}
        self._times_busy: Counter[str] = Counter()
        self.pattern = SavePattern(self._looked_at, self._known, usual)

    def path(self, name: str) -> Path:
        if name.startswith(CARRIED_OUTPUT):
            return self._output_folder / name.removeprefix(CARRIED_OUTPUT)
        return self._checkpoint_folder / name

    def listing(self) -> Listing:
        output = list_files(self._output_folder, _UNFINISHED)
        carried = {CARRIED_OUTPUT + name: stamp for name, stamp in output.items()}
        return list_files(self._checkpoint_folder, _NO_CHECKPOINT) | carried

    def look(self) -> View:
        before = listing = self.listing()
        # The search for open files is slow, and is needed only when a part may have been opened or closed.
        if self._is_busy or any(
            stamp != self._known.get(name) for name, stamp in listing.items() if name not in self._companions
        ):
            # A file that is closed between a listing and the search would pass for whole at half its size.
            self._opened, listing = self.opened(), self.listing()
        opened, now = self._opened, time.time()
        self._open_since = {name: self._open_since.get(name, self._looked_at) for name in opened}
        view, written = View(opened=set(opened)), {}
        for name, stamp in listing.items():
            is_busy = name in opened or before.get(name) != stamp
            if self._is_companion(name, stamp, opened, is_busy=is_busy):
                view.companions[name] = stamp
                self.pattern.forget(name)
            elif is_busy:
                (view.busy_results if name.startswith(CARRIED_OUTPUT) else view.busy).append(name)
            else:
                view.parts[name] = stamp
                if stamp != self._known.get(name):
                    # A file that is renamed keeps its time.
                    written[name] = min(max(stamp.mtime_ns / 1e9, self._looked_at), now)
        self._known |= view.parts
        self._times_finished.update(written.keys())
        self._looked_at, self._is_busy = now, bool(view.busy or view.busy_results)
        if written:
            view.has_writes = True
            results = [name for name in written if name.startswith(CARRIED_OUTPUT)]
            was_whole = self.pattern.record(written, incidental=results)
            if written.keys() - self._appends_in_a_row.keys():
                view.follows_a_whole_save = was_whole
                self._appends_in_a_row.clear()
        return view

    def _is_companion(self, name: str, stamp: Stamp, opened: Mapping[str, bool], *, is_busy: bool) -> bool:
        if name in opened and self._is_held_open(name, stamp, for_appending=opened[name]):
            return True
        if name not in self._companions and (is_busy or stamp != self._known.get(name)):
            self._times_busy[name] += is_busy and name not in opened and stamp.size <= SMALL_BYTES
            is_restless = self._times_busy[name] >= RESTLESS_AFTER_LOOKS and self.pattern.has_saved_twice_since(0)
            if not is_busy and self._has_gained_lines(name, stamp):
                self._appends_in_a_row[name] += 1
            # A table that gains a line with each save is part of it, since the script may resume by that.
            if is_restless or self._appends_in_a_row[name] >= APPENDS_OF_A_LOG:
                self._companions.add(name)
        return name in self._companions

    def _is_held_open(self, name: str, stamp: Stamp, *, for_appending: bool) -> bool:
        """Whether it stays open while the script works, as a log or a database does."""
        since = self._open_since[name]
        if self._times_finished[name] <= 1 and self.pattern.has_saved_twice_since(since):
            return True
        if "tfevents" in name or "/wandb/" in name:
            return True
        is_named_so = _NAME_OF_A_LOG.search(Path(name).name.replace("_", " "))
        may_be_text = stamp.size or name.endswith((".csv", ".jsonl", ".tsv", ".txt"))
        has_stayed = may_be_text and time.time() - since > self.pattern.patience_s and self._times_finished[name] <= 1
        return bool(for_appending or is_named_so or has_stayed) and is_text(self.path(name))

    def _has_gained_lines(self, name: str, stamp: Stamp) -> bool:
        """Whether it is what it was at the last look, with lines added."""
        path, earlier = self.path(name), self._samples.get(name)
        self._samples[name] = _sample(path, stamp.size)
        if not earlier or stamp.size <= earlier.size or not earlier.tail.endswith(b"\n"):
            return False
        return _sample(path, earlier.size) == earlier and is_text(path)

    def opened(self) -> dict[str, bool]:
        """The files that are open for writing, and whether that is for appending."""
        folders = {f"{self._checkpoint_folder.resolve()}/": "", f"{self._output_folder.resolve()}/": CARRIED_OUTPUT}
        return {
            prefix + path.removeprefix(folder): appends
            for path, appends in _open_for_writing(tuple(folders)).items()
            for folder, prefix in folders.items()
            if path.startswith(folder)
        }


def list_files(root: Path, left_out: re.Pattern[str]) -> Listing:
    """Each file and each link, without the files and folders whose names match."""
    files = {}
    for folder, names, file_names in os.walk(root):
        names[:] = [name for name in names if not left_out.fullmatch(name)]
        links = [name for name in names if Path(folder, name).is_symlink()]
        for path in (Path(folder, name) for name in (*file_names, *links) if not left_out.fullmatch(name)):
            with suppress(FileNotFoundError):
                files[str(path.relative_to(root))] = stamp_of(path)
    return files


def stamp_of(path: Path) -> Stamp:
    found = path.lstat()
    return Stamp(found.st_size, found.st_mtime_ns)


def is_text(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return b"\0" not in file.read(SMALL_BYTES)
    return False


def _open_for_writing(folders: tuple[str, ...]) -> dict[str, bool]:
    """Only Linux tells."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as links:
            for link in links:
                with suppress(OSError, IndexError):
                    if (target := os.readlink(link)).startswith(folders):  # noqa: PTH115
                        details = (process / "fdinfo" / link.name).read_text()
                        flags = int(details.partition("flags:")[2].split()[0], 8)
                        if flags & (os.O_WRONLY | os.O_RDWR):
                            found[target] = bool(flags & os.O_APPEND)
    return found


def _sample(path: Path, size: int) -> _Sample | None:
    """The two ends of a file's first `size` bytes."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(min(size, SAMPLE_BYTES))
                file.seek(max(size - SAMPLE_BYTES, 0))
                return _Sample(size, head, file.read(min(size, SAMPLE_BYTES)))
    return None
