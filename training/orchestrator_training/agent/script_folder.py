"""Decides when the files of a user's own script make a checkpoint, and copies them for the upload."""

import json
import os
import shutil
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.masking import Masker
from orchestrator.base.wording import listed, span
from orchestrator.store.run_store import CARRIED_OUTPUT
from orchestrator_training.agent import trainer_folders
from orchestrator_training.agent.mirror import Mirror, restore_links
from orchestrator_training.agent.processes import SHELL_SIGNAL_OFFSET
from orchestrator_training.agent.save_pattern import LEAST_PATIENCE_S, MOST_PATIENCE_S, QUIET_S
from orchestrator_training.agent.script_files import ARGUMENTS, Listing, ScriptFiles, View
from orchestrator_training.channel import AttemptSpec, Saved, link_files

SMALL_CHANGES_EVERY_S = 60.0
"""Every upload sends the whole folder, so a change to under a hundredth of a large one waits this long."""
LARGE_BYTES = 16 * 2**20
NOTHING_SAVED_S = 1800.0
USUAL_FILES = ".orchestrate-save.json"
"""In a checkpoint. It tells the next attempt which files make a save."""


class _Moment(NamedTuple):
    at: float
    listing: Listing
    busy: set[str]
    is_settled: bool


class CheckpointFolder:
    """The folder itself, and the output folder that is carried with it. It puts both in place after a restore."""

    def __init__(self, spec: AttemptSpec) -> None:
        self._spec, self._root, self._number = spec, spec.restored, spec.start_step
        restore_links(self._root)
        usual = json.loads(note.read_text()) if (note := self._root / USUAL_FILES).exists() else []
        note.unlink(missing_ok=True)
        if (carried := self._root / CARRIED_OUTPUT).exists():
            shutil.rmtree(spec.result, ignore_errors=True)
            carried.rename(spec.result)
        restored = trainer_folders.whole_folders(self._root, ScriptFiles(self._root, spec.result).listing())
        for folder in restored:
            trainer_folders.point_at_the_best(folder)
        self._taken_folders = set(restored)
        self._files = ScriptFiles(self._root, spec.result, usual)
        self._mirror = Mirror(self._files, spec.saves / "mirror", Masker(os.environ, spec.task.job.secrets))
        self._view = View(parts=self._files.listing())
        self._taken = self._view.parts
        self._staged: View | None = None
        """What the mirror holds, until the script writes another part."""
        self._signalled: _Moment | None = None
        self._is_within_a_save = False
        self._is_a_trainers = bool(restored)
        self._taken_at = self._written_at = self._logged_at = time.monotonic()
        self._unsaved_since: float | None = None

    def take(self, *, trainer_only: bool = False) -> Saved | None:
        """Look at the files, and copy them if they make a new and whole checkpoint."""
        began_at, staged = time.monotonic(), self._staged
        view = self._look(trainer_only=trainer_only)
        if self._is_a_trainers:
            return self._take_trainers(view, began_at)
        if staged and view.follows_a_whole_save and not trainer_folders.may_be_the_first(staged.parts):
            return self._release(staged, began_at)
        if view.busy:
            return None
        if self._staged is None and self._is_due(view) and self._stage(view):
            self._staged = view
        # A script whose names never come round must not wait without end for what follows them.
        is_whole = self._files.pattern.is_whole(time.time(), patience_s=0 if self._is_overdue else None)
        if self._staged and is_whole and not self._may_become_a_trainers(view):
            return self._release(self._staged, began_at)
        return None

    def note_the_signal(self) -> None:
        """Call it just before the script is told to stop, from any thread."""
        view, listing = self._view, self._files.listing()
        busy = set(_in_the_checkpoint_folder(self._files.opened().keys() & listing.keys())) - view.companions.keys()
        is_settled = not busy and set(_written(listing, view.parts)) <= {*view.companions, *view.busy_results}
        self._signalled = _Moment(time.time(), listing, busy, is_settled and not self._is_within_a_save)

    def take_the_last(self, status: int) -> Saved | None:
        """Once the script has ended, with that exit status."""
        began_at, staged, was_busy = time.monotonic(), self._staged, self._view.busy
        view = self._look(trainer_only=False)
        if self._is_a_trainers:
            return self._take_trainers(view, began_at)
        files = view.parts | view.companions
        if self._signalled:
            is_whole = self._has_stopped_between_saves(view, self._signalled, status)
            news = _written(view.parts if self._files.pattern.has_saved_twice_since(0) else files, self._taken)
        else:
            is_whole = status == 0 or (not was_busy and self._files.pattern.is_whole(time.time(), (), LEAST_PATIENCE_S))
            # The output folder is about to be stored by itself.
            news = _in_the_checkpoint_folder(_written(view.parts, self._taken))
        if is_whole and news and _in_the_checkpoint_folder(files):
            return self._release(view, began_at) if self._stage(view) else None
        return self._release(staged, began_at) if staged and view.follows_a_whole_save else None

    def _has_stopped_between_saves(self, view: View, signalled: _Moment, status: int) -> bool:
        pattern = self._files.pattern
        if not _written(view.parts, signalled.listing):
            return not signalled.busy and pattern.is_whole(signalled.at, patience_s=LEAST_PATIENCE_S)
        # A script without a handler also ends with 143, and may have been cut off within a file.
        has_answered = status == 0 or (status == SHELL_SIGNAL_OFFSET + signal.SIGTERM and signalled.is_settled)
        rewritten = signalled.busy & view.parts.keys() & self._taken.keys()
        is_cut_short = any(view.parts[name].size < self._taken[name].size for name in rewritten)
        return has_answered and not is_cut_short and (signalled.is_settled or not pattern.lacks_a_usual_file())

    @property
    def untaken(self) -> list[str]:
        """What the script has saved since the last checkpoint."""
        return _in_the_checkpoint_folder(_written(self._view.parts, self._taken))

    @property
    def has_more(self) -> bool:
        return not self._is_a_trainers and bool(self.untaken)

    @property
    def _is_overdue(self) -> bool:
        since = self._unsaved_since
        return since is not None and time.monotonic() - since >= 3 * self._files.pattern.patience_s

    @property
    def obstacle(self) -> str:
        """Why the script's work has not been taken for a long time, if that is so."""
        now, view, pattern = time.monotonic(), self._view, self._files.pattern
        if not self._is_overdue:
            has_saved = self._number or _in_the_checkpoint_folder(view.parts)
            if has_saved or now - self._taken_at < NOTHING_SAVED_S:
                return ""
            return f"the command has saved nothing in ORCHESTRATE_CHECKPOINT_DIR in its first {span(NOTHING_SAVED_S)}"
        if view.busy:
            return f"the command is still writing {_shown(view.busy)}"
        if awaited := pattern.awaited(time.time()):
            return f"the command's latest save lacks {_shown(awaited)}"
        is_about_to_pass = now - self._written_at < QUIET_S and self._staged
        return (
            ""
            if is_about_to_pass or self._may_become_a_trainers(view)
            else "the command leaves no pause between its saves"
        )

    def _look(self, *, trainer_only: bool) -> View:
        earlier, view = self._view, self._files.look()
        self._view = view
        if view.has_writes:
            self._staged, self._written_at = None, time.monotonic()
            self._is_within_a_save = self._files.pattern.lacks_a_usual_file()
        if self._staged and self._staged.parts.keys() & view.companions.keys():
            self._staged = None
        if view.companions != earlier.companions:
            # A line that follows a save closely, in a log that was quiet before it, belongs to that save.
            if time.monotonic() - self._written_at <= QUIET_S < self._written_at - self._logged_at:
                self._staged = None
            self._logged_at = time.monotonic()
        self._is_a_trainers |= trainer_only or bool(trainer_folders.whole_folders(self._root, view.parts))
        is_unsaved = not self._is_a_trainers and (view.busy or self._is_due(view))
        self._unsaved_since = (self._unsaved_since or time.monotonic()) if is_unsaved else None
        return view

    def _is_due(self, view: View) -> bool:
        files = view.parts | view.companions
        if not _in_the_checkpoint_folder(files):
            return False
        now, parts = time.monotonic(), _written(view.parts, self._taken)
        written = parts or _written(view.companions, self._taken)
        whole_bytes = sum(stamp.size for stamp in files.values())
        is_small = whole_bytes > max(LARGE_BYTES, 100 * sum(files[name].size for name in written))
        has_waited = now - self._taken_at >= SMALL_CHANGES_EVERY_S
        if parts:
            return has_waited or not is_small
        # For a script that does nothing but append its results, they are the checkpoint.
        is_all_it_saves = bool(written) and not is_small and not self._files.pattern.has_saved_twice_since(0)
        return is_all_it_saves and (has_waited or now - self._logged_at >= QUIET_S)

    def _may_become_a_trainers(self, view: View) -> bool:
        is_recent = time.monotonic() - self._written_at < MOST_PATIENCE_S
        return is_recent and trainer_folders.may_be_the_first(view.parts)

    def _stage(self, view: View) -> bool:
        if not self._mirror.update(view.parts, view.companions, view.opened, kept=view.busy_results):
            return False
        listing, unsteady = self._files.listing(), {*view.companions, *view.busy_results}
        return {name: stamp for name, stamp in listing.items() if name not in unsteady} == view.parts

    def _release(self, view: View, began_at: float, step: int = 0, folders: Path | None = None) -> Saved:
        self._number = max(step, self._number + 1)
        if folders:
            folders.rename(self._spec.checkpoint(self._number))
        self._mirror.link_into(self._spec.checkpoint(self._number))
        if len(usual := self._files.pattern.usual_files) > 1 and not self._is_a_trainers:
            (self._spec.checkpoint(self._number) / USUAL_FILES).write_text(json.dumps(usual))
        self._taken, self._taken_at = view.parts | view.companions, time.monotonic()
        self._staged = self._unsaved_since = None
        return Saved(step=self._number, seconds=self._taken_at - began_at)

    def _take_trainers(self, view: View, began_at: float) -> Saved | None:
        """The newest and the best folder of each Trainer, with the script's other files."""
        whole = trainer_folders.whole_folders(self._root, view.parts)
        folders = trainer_folders.resumable_folders(whole, self._spec.assignment.gpus)
        new = set(folders) - self._taken_folders
        if not new or any(self._files.path(name).is_relative_to(folder) for name in view.busy for folder in new):
            return None
        shutil.rmtree(staging := self._spec.saves / "staging", ignore_errors=True)
        # If the script deletes a file meanwhile, there is a newer checkpoint.
        with suppress(FileNotFoundError, shutil.Error):
            for folder in filter(Path.is_dir, {*folders, *map(trainer_folders.best_folder, folders)}):
                link_files(folder, copy := staging / folder.relative_to(self._root))
                (copy / ARGUMENTS).unlink(missing_ok=True)
            others = {name: stamp for name, stamp in view.parts.items() if not _is_the_trainers(name)}
            logs = {name: stamp for name, stamp in view.companions.items() if not _is_the_trainers(name)}
            if self._mirror.update(
                others, logs, view.opened, kept=view.busy + view.busy_results
            ) and not self._has_a_successor(new):
                self._taken_folders |= new
                return self._release(view, began_at, max(map(trainer_folders.step_of, new)), staging)
        return None

    def _has_a_successor(self, folders: set[Path]) -> bool:
        """The Trainer deletes a folder only once a later one is whole, so one without a successor has lost no file."""
        return any(
            later.parent == folder.parent and trainer_folders.step_of(later) > trainer_folders.step_of(folder)
            for later in trainer_folders.whole_folders(self._root, self._files.listing())
            for folder in folders
        )


def _written(listing: Listing, earlier: Listing) -> list[str]:
    """A deletion alone is no save: a script may clear the way for its next."""
    return [name for name, stamp in listing.items() if earlier.get(name) != stamp]


def _in_the_checkpoint_folder(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(CARRIED_OUTPUT)]


def _is_the_trainers(name: str) -> bool:
    return not name.startswith(CARRIED_OUTPUT) and trainer_folders.is_in_a_folder(name)


def _shown(names: list[str]) -> str:
    return listed(sorted(name.removeprefix(CARRIED_OUTPUT) for name in set(names))[:3])
