"""Watches the files that a user's own script writes, and tells its saves from its logs."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from orchestrator.store.run_store import CARRIED_OUTPUT
from orchestrator_training.agent.save_pattern import SavePattern

TRAINING_ARGS = "training_args.bin"
SAMPLE_BYTES = 256
SMALL_BYTES = 2**16
MID_SCAN_CHANGES_OF_A_LOG = 5
"""A small file that has changed during this many scans is rewritten all the time, and counts as a log."""
APPENDS_OF_A_LOG = 2
"""A file that gains lines this many times, without a save between them, is a log."""

_UNFINISHED = re.compile(r".*\.(tmp|partial)")
# A resume reads none of these, and the arguments may hold a Hub token in clear text.
_NO_CHECKPOINT = re.compile(rf".*\.(tmp|partial|log)|.*tfevents.*|wandb|{TRAINING_ARGS}")
_NAME_OF_A_LOG = re.compile(r"(?i)\b(logs?|metrics?|history|loss(es)?|progress|stdout|stderr|out|err)\b")


class Stamp(NamedTuple):
    """What shows that a file has changed."""

    size: int
    mtime_ns: int


Listing = dict[str, Stamp]
"""By a file's name in a checkpoint, where those of the output folder lie under `CARRIED_OUTPUT`."""


class _Sample(NamedTuple):
    size: int
    head: bytes
    tail: bytes


@dataclass
class Scan:
    """A script's files at one moment, sorted by what they are."""

    save_files: Listing = field(default_factory=dict)
    """The closed files that saves are made of."""
    logs: Listing = field(default_factory=dict)
    """Logs and the like, such as a database. They go along with a save, and never hold one up."""
    busy: list[str] = field(default_factory=list)
    """The save files that are being written."""
    busy_output: list[str] = field(default_factory=list)
    """The same in the output folder, where they hold nothing up."""
    open_files: set[str] = field(default_factory=set)
    has_writes: bool = False
    """Whether a save file has been written since the last scan."""
    follows_a_whole_save: bool = False
    """Whether those writes show that the last scan had found a whole save."""

    @property
    def files(self) -> Listing:
        """All that would go into a checkpoint."""
        return self.save_files | self.logs

    @property
    def unsteady(self) -> set[str]:
        """The files that may change without spoiling a checkpoint."""
        return {*self.logs, *self.busy_output}


class ScriptFiles:
    """Scans a script's checkpoint folder and output folder, and teaches `pattern` what was written when."""

    def __init__(self, checkpoint_folder: Path, output_folder: Path, usual: Iterable[str] = ()) -> None:
        self._checkpoint_folder = checkpoint_folder
        self._output_folder = output_folder
        self._scanned_at = time.time()
        self._known = self.listing()
        self._samples = {name: _sample(self.path(name), stamp.size) for name, stamp in self._known.items()}
        self._times_finished: Counter[str] = Counter()
        self._appends_in_a_row: Counter[str] = Counter()
        self._mid_scan_changes: Counter[str] = Counter()
        self._logs: set[str] = set()
        self._open_files: dict[str, bool] = {}
        self._open_since: dict[str, float] = {}
        self._was_busy = False
        self.pattern = SavePattern(self._scanned_at, self._known, usual)

    def path(self, name: str) -> Path:
        """Where a file of a listing is on the disk."""
        if is_output(name):
            return self._output_folder / name.removeprefix(CARRIED_OUTPUT)
        return self._checkpoint_folder / name

    def listing(self) -> Listing:
        """List the files of both folders that could belong in a checkpoint."""
        output = list_files(self._output_folder, _UNFINISHED)
        carried = {CARRIED_OUTPUT + name: stamp for name, stamp in output.items()}
        return list_files(self._checkpoint_folder, _NO_CHECKPOINT) | carried

    def find_open_files(self) -> dict[str, bool]:
        """Find the files that are open for writing, and for each whether that is for appending."""
        prefixes = {f"{self._checkpoint_folder.resolve()}/": "", f"{self._output_folder.resolve()}/": CARRIED_OUTPUT}
        return {
            prefix + path.removeprefix(folder): is_appending
            for path, is_appending in _find_open_for_writing(tuple(prefixes)).items()
            for folder, prefix in prefixes.items()
            if path.startswith(folder)
        }

    def scan(self) -> Scan:
        """Sort the files as they are now, and record what has been written since the last scan."""
        first_listing = listing = self.listing()
        # The search for open files is slow, and is needed only when a save file may have been opened or closed.
        if self._was_busy or self._has_new_writes(listing):
            self._open_files = self.find_open_files()
            # A file that is closed between a listing and the search would pass for whole at half its size.
            listing = self.listing()
        now = time.time()
        self._open_since = {name: self._open_since.get(name, self._scanned_at) for name in self._open_files}
        scan = Scan(open_files=set(self._open_files))
        written_at: dict[str, float] = {}
        for name, stamp in listing.items():
            is_busy = name in self._open_files or first_listing.get(name) != stamp
            if self._is_log(name, stamp, is_busy=is_busy):
                scan.logs[name] = stamp
                self.pattern.forget(name)
            elif is_busy and is_output(name):
                scan.busy_output.append(name)
            elif is_busy:
                scan.busy.append(name)
            else:
                scan.save_files[name] = stamp
                if stamp != self._known.get(name):
                    # A file that is renamed keeps its time.
                    written_at[name] = min(max(stamp.mtime_ns / 1e9, self._scanned_at), now)
        self._known |= scan.save_files
        self._times_finished.update(written_at.keys())
        self._scanned_at = now
        self._was_busy = bool(scan.busy or scan.busy_output)
        if written_at:
            scan.has_writes = True
            output = [name for name in written_at if is_output(name)]
            was_whole = self.pattern.record(written_at, incidental=output)
            is_more_than_appends = bool(written_at.keys() - self._appends_in_a_row.keys())
            if is_more_than_appends:
                scan.follows_a_whole_save = was_whole
                self._appends_in_a_row.clear()
        return scan

    def _has_new_writes(self, listing: Listing) -> bool:
        return any(stamp != self._known.get(name) for name, stamp in listing.items() if name not in self._logs)

    def _is_log(self, name: str, stamp: Stamp, *, is_busy: bool) -> bool:
        """Whether a file is a log or the like. This also counts the changes by which one is recognized."""
        is_open = name in self._open_files
        if is_open and self._is_held_open(name, stamp):
            return True
        if name not in self._logs and (is_busy or stamp != self._known.get(name)):
            if is_busy and not is_open and stamp.size <= SMALL_BYTES:
                self._mid_scan_changes[name] += 1
            never_rests = self._mid_scan_changes[name] >= MID_SCAN_CHANGES_OF_A_LOG and self.pattern.has_saved_twice()
            if not is_busy and self._has_gained_lines(name, stamp):
                self._appends_in_a_row[name] += 1
            # A table that gains a line with each save is part of it, since the script may resume by that.
            if never_rests or self._appends_in_a_row[name] >= APPENDS_OF_A_LOG:
                self._logs.add(name)
        return name in self._logs

    def _is_held_open(self, name: str, stamp: Stamp) -> bool:
        """Whether an open file stays open while the script works, as a log or a database does."""
        open_since = self._open_since[name]
        was_never_rewritten = self._times_finished[name] <= 1
        if was_never_rewritten and self.pattern.has_saved_twice(open_since):
            return True
        if "tfevents" in name or "/wandb/" in name:
            return True
        is_appending = self._open_files[name]
        is_named_as_log = bool(_NAME_OF_A_LOG.search(Path(name).name.replace("_", " ")))
        may_be_text = stamp.size > 0 or name.endswith((".csv", ".jsonl", ".tsv", ".txt"))
        has_stayed_open = may_be_text and was_never_rewritten and time.time() - open_since > self.pattern.settle_s
        return (is_appending or is_named_as_log or has_stayed_open) and is_text(self.path(name))

    def _has_gained_lines(self, name: str, stamp: Stamp) -> bool:
        """Whether a file is what it was at the last scan, with lines added."""
        path = self.path(name)
        earlier = self._samples.get(name)
        self._samples[name] = _sample(path, stamp.size)
        if not earlier or stamp.size <= earlier.size or not earlier.tail.endswith(b"\n"):
            return False
        return _sample(path, earlier.size) == earlier and is_text(path)


def is_output(name: str) -> bool:
    """Whether a file of a listing is in the output folder, and not in the checkpoint folder."""
    return name.startswith(CARRIED_OUTPUT)


def list_files(root: Path, left_out: re.Pattern[str]) -> Listing:
    """List each file and each link under `root`, without the files and folders whose names match `left_out`."""
    files = {}
    for folder, folder_names, file_names in os.walk(root):
        folder_names[:] = [name for name in folder_names if not left_out.fullmatch(name)]
        links = [name for name in folder_names if Path(folder, name).is_symlink()]
        for name in (*file_names, *links):
            if left_out.fullmatch(name):
                continue
            path = Path(folder, name)
            with suppress(FileNotFoundError):
                files[str(path.relative_to(root))] = read_stamp(path)
    return files


def read_stamp(path: Path) -> Stamp:
    status = path.lstat()
    return Stamp(status.st_size, status.st_mtime_ns)


def is_text(path: Path) -> bool:
    """Whether it is a file without a zero byte near its start."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return b"\0" not in file.read(SMALL_BYTES)
    return False


def _find_open_for_writing(folders: tuple[str, ...]) -> dict[str, bool]:
    """Find the paths in those folders that any process is writing, and whether it appends. Only Linux tells."""
    is_appending = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as links:
            for link in links:
                with suppress(OSError, IndexError):
                    target = os.readlink(link)  # noqa: PTH115
                    if not target.startswith(folders):
                        continue
                    details = (process / "fdinfo" / link.name).read_text()
                    flags = int(details.partition("flags:")[2].split()[0], 8)
                    if flags & (os.O_WRONLY | os.O_RDWR):
                        is_appending[target] = bool(flags & os.O_APPEND)
    return is_appending


def _sample(path: Path, size: int) -> _Sample | None:
    """Read the two ends of a file's first `size` bytes."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(min(size, SAMPLE_BYTES))
                file.seek(max(size - SAMPLE_BYTES, 0))
                tail = file.read(min(size, SAMPLE_BYTES))
                return _Sample(size, head, tail)
    return None
