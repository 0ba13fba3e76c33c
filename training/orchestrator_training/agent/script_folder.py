"""Decides when the files of a user's own script make a checkpoint, and copies them for the upload.

A script that uses transformers' Trainer says so by its `checkpoint-N` folders. For any other, the save pattern decides.
Its files are first staged, which copies them to the mirror, and become a checkpoint once the save proves to be whole.
"""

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
from orchestrator_training.agent.save_pattern import MAX_SETTLE_S, MIN_SETTLE_S, QUIET_S
from orchestrator_training.agent.script_files import TRAINING_ARGS, Listing, Scan, ScriptFiles, is_output
from orchestrator_training.channel import AttemptSpec, Saved, link_files

SMALL_CHANGES_EVERY_S = 60.0
"""Every upload sends the whole folder, so a change to under a hundredth of a large one waits this long."""
LARGE_BYTES = 16 * 2**20
NOTHING_SAVED_S = 1800.0
USUAL_FILES = ".orchestrate-save.json"
"""A file in a checkpoint that tells the next attempt which files make a save."""


class _StateAtSignal(NamedTuple):
    """The script's files at the moment when it was told to stop."""

    at: float
    listing: Listing
    busy: set[str]
    is_between_saves: bool


class CheckpointFolder:
    """Makes checkpoints of a script's checkpoint folder, and of the output folder that is carried with it.

    When it is made, it puts both in place from the checkpoint that was restored.
    """

    def __init__(self, spec: AttemptSpec) -> None:
        self._spec = spec
        self._root = spec.restored
        self._step = spec.start_step
        """That of the last checkpoint. Without a Trainer, checkpoints are simply counted."""
        restore_links(self._root)
        usual_files = _pop_usual_files(self._root)
        carried_output = self._root / CARRIED_OUTPUT
        if carried_output.exists():
            shutil.rmtree(spec.result, ignore_errors=True)
            carried_output.rename(spec.result)
        restored_folders = trainer_folders.find_whole(self._root, ScriptFiles(self._root, spec.result).listing())
        for folder in restored_folders:
            trainer_folders.repoint_best_checkpoint(folder)
        self._taken_folders = set(restored_folders)
        self._uses_trainer = bool(restored_folders)
        self._files = ScriptFiles(self._root, spec.result, usual_files)
        self._pattern = self._files.pattern
        self._mirror = Mirror(self._files, spec.saves / "mirror", Masker(os.environ, spec.task.job.secrets))
        self._last_scan = Scan(save_files=self._files.listing())
        self._taken = self._last_scan.save_files
        """The files of the last checkpoint."""
        self._staged: Scan | None = None
        """What the mirror holds, until the script writes another save file."""
        self._at_signal: _StateAtSignal | None = None
        self._is_within_a_save = False
        self._taken_at = self._written_at = self._logged_at = time.monotonic()
        self._unsaved_since: float | None = None

    def take(self, *, trainer_only: bool = False) -> Saved | None:
        """Scan the files, and copy them if they make a new and whole checkpoint.

        With `trainer_only`, the script is known to use a Trainer, though that may have saved nothing yet.
        """
        began_at = time.monotonic()
        staged_before = self._staged
        scan = self._scan(trainer_only=trainer_only)
        if self._uses_trainer:
            return self._take_trainer_folders(scan, began_at)
        if (
            staged_before
            and scan.follows_a_whole_save
            and not trainer_folders.may_begin_first_checkpoint(staged_before.save_files)
        ):
            return self._make_checkpoint(staged_before, began_at)
        if scan.busy:
            return None
        if self._staged is None and self._is_due(scan) and self._stage(scan):
            self._staged = scan
        # A script that never repeats a file's name must not wait without end for what follows it.
        settle_s = 0 if self._is_overdue else None
        is_whole = self._pattern.is_whole(time.time(), settle_s=settle_s)
        if self._staged and is_whole and not self._may_use_trainer(scan):
            return self._make_checkpoint(self._staged, began_at)
        return None

    def record_stop_signal(self) -> None:
        """Remember the state of the files. Call it just before the script is told to stop, from any thread."""
        scan = self._last_scan
        listing = self._files.listing()
        open_files = self._files.find_open_files().keys() & listing.keys()
        busy = set(_without_output(open_files)) - scan.logs.keys()
        changed = set(_changed(listing, scan.save_files)) - scan.unsteady
        is_between_saves = not (busy or changed or self._is_within_a_save)
        self._at_signal = _StateAtSignal(time.time(), listing, busy, is_between_saves)

    def take_last(self, status: int) -> Saved | None:
        """Take a last checkpoint, if the script has left a whole save when it exited with `status`."""
        began_at = time.monotonic()
        staged_before = self._staged
        was_busy = bool(self._last_scan.busy)
        scan = self._scan(trainer_only=False)
        if self._uses_trainer:
            return self._take_trainer_folders(scan, began_at)
        if self._at_signal:
            is_whole = self._has_stopped_between_saves(scan, self._at_signal, status)
            # For a script that does not save over and over, its logs may be all that it resumes from.
            files_that_count = scan.save_files if self._pattern.has_saved_twice() else scan.files
            changed = _changed(files_that_count, self._taken)
        else:
            is_whole = status == 0 or (not was_busy and self._pattern.is_whole(time.time(), settle_s=MIN_SETTLE_S))
            # The output folder is about to be stored by itself.
            changed = _without_output(_changed(scan.save_files, self._taken))
        if is_whole and changed and _without_output(scan.files):
            if not self._stage(scan):
                return None
            return self._make_checkpoint(scan, began_at)
        if staged_before and scan.follows_a_whole_save:
            return self._make_checkpoint(staged_before, began_at)
        return None

    @property
    def unsaved_files(self) -> list[str]:
        """The files of the checkpoint folder that are newer than any checkpoint."""
        return _without_output(_changed(self._last_scan.save_files, self._taken))

    @property
    def has_unproven_save(self) -> bool:
        """Whether a script without a Trainer has saved files that no checkpoint holds."""
        return not self._uses_trainer and bool(self.unsaved_files)

    @property
    def obstacle(self) -> str:
        """Why the script's work has gone long without a checkpoint, for the user. It is empty if all is well."""
        now = time.monotonic()
        scan = self._last_scan
        if not self._is_overdue:
            has_saved = self._step or _without_output(scan.save_files)
            if has_saved or now - self._taken_at < NOTHING_SAVED_S:
                return ""
            return f"the command has saved nothing in ORCHESTRATE_CHECKPOINT_DIR in its first {span(NOTHING_SAVED_S)}"
        if scan.busy:
            return f"the command is still writing {_format_names(scan.busy)}"
        missing = self._pattern.missing_files(time.time())
        if missing:
            return f"the command's latest save lacks {_format_names(missing)}"
        is_about_to_be_taken = self._staged is not None and now - self._written_at < QUIET_S
        if is_about_to_be_taken or self._may_use_trainer(scan):
            return ""
        return "the command leaves no pause between its saves"

    @property
    def _is_overdue(self) -> bool:
        if self._unsaved_since is None:
            return False
        return time.monotonic() - self._unsaved_since >= 3 * self._pattern.settle_s

    def _has_stopped_between_saves(self, scan: Scan, at_signal: _StateAtSignal, status: int) -> bool:
        if not _changed(scan.save_files, at_signal.listing):
            return not at_signal.busy and self._pattern.is_whole(at_signal.at, settle_s=MIN_SETTLE_S)
        # A script without a handler also ends with 143, and may have been cut off within a file.
        has_answered = status == 0 or (status == SHELL_SIGNAL_OFFSET + signal.SIGTERM and at_signal.is_between_saves)
        rewritten = at_signal.busy & scan.save_files.keys() & self._taken.keys()
        is_cut_short = any(scan.save_files[name].size < self._taken[name].size for name in rewritten)
        has_all_files = at_signal.is_between_saves or not self._pattern.lacks_a_usual_file()
        return has_answered and has_all_files and not is_cut_short

    def _scan(self, *, trainer_only: bool) -> Scan:
        """Scan the files, and drop what is staged if that is no longer the newest save."""
        earlier = self._last_scan
        scan = self._last_scan = self._files.scan()
        now = time.monotonic()
        if scan.has_writes:
            self._staged = None
            self._written_at = now
            self._is_within_a_save = self._pattern.lacks_a_usual_file()
        if self._staged and self._staged.save_files.keys() & scan.logs.keys():
            self._staged = None
        if scan.logs != earlier.logs:
            # A line that follows a save closely, in a log that was quiet before it, belongs to that save.
            follows_the_save = now - self._written_at <= QUIET_S
            was_quiet = self._written_at - self._logged_at > QUIET_S
            if follows_the_save and was_quiet:
                self._staged = None
            self._logged_at = now
        if trainer_only or trainer_folders.find_whole(self._root, scan.save_files):
            self._uses_trainer = True
        is_unsaved = not self._uses_trainer and (scan.busy or self._is_due(scan))
        if not is_unsaved:
            self._unsaved_since = None
        elif self._unsaved_since is None:
            self._unsaved_since = now
        return scan

    def _is_due(self, scan: Scan) -> bool:
        """Whether enough has changed since the last checkpoint to be worth an upload."""
        files = scan.files
        if not _without_output(files):
            return False
        now = time.monotonic()
        changed_save_files = _changed(scan.save_files, self._taken)
        changed = changed_save_files or _changed(scan.logs, self._taken)
        total_bytes = sum(stamp.size for stamp in files.values())
        changed_bytes = sum(files[name].size for name in changed)
        is_small_change = total_bytes > max(LARGE_BYTES, 100 * changed_bytes)
        has_waited = now - self._taken_at >= SMALL_CHANGES_EVERY_S
        if changed_save_files:
            return has_waited or not is_small_change
        # For a script that does nothing but append its results, they are the checkpoint.
        saves_only_logs = bool(changed) and not is_small_change and not self._pattern.has_saved_twice()
        return saves_only_logs and (has_waited or now - self._logged_at >= QUIET_S)

    def _may_use_trainer(self, scan: Scan) -> bool:
        """Whether the script may be in the middle of a Trainer's first checkpoint."""
        is_recent = time.monotonic() - self._written_at < MAX_SETTLE_S
        return is_recent and trainer_folders.may_begin_first_checkpoint(scan.save_files)

    def _stage(self, scan: Scan) -> bool:
        """Copy the scanned files to the mirror. Returns False if the save files have changed meanwhile."""
        if not self._mirror.update(scan.save_files, scan.logs, scan.open_files, kept=scan.busy_output):
            return False
        unsteady = scan.unsteady
        save_files_now = {name: stamp for name, stamp in self._files.listing().items() if name not in unsteady}
        return save_files_now == scan.save_files

    def _make_checkpoint(self, scan: Scan, began_at: float, step: int = 0, staging: Path | None = None) -> Saved:
        """Make the next checkpoint of what the mirror holds, and of the Trainer's folders in `staging`."""
        self._step = max(step, self._step + 1)
        checkpoint = self._spec.checkpoint(self._step)
        if staging:
            staging.rename(checkpoint)
        self._mirror.link_into(checkpoint)
        usual_files = self._pattern.usual_files
        if len(usual_files) > 1 and not self._uses_trainer:
            (checkpoint / USUAL_FILES).write_text(json.dumps(usual_files))
        self._taken = scan.files
        self._taken_at = time.monotonic()
        self._staged = None
        self._unsaved_since = None
        return Saved(step=self._step, seconds=self._taken_at - began_at)

    def _take_trainer_folders(self, scan: Scan, began_at: float) -> Saved | None:
        """Make a checkpoint of the newest and the best folder of each Trainer, with the script's other files."""
        whole = trainer_folders.find_whole(self._root, scan.save_files)
        newest = trainer_folders.newest_resumable(whole, self._spec.assignment.gpus)
        new = set(newest) - self._taken_folders
        if not new or any(self._files.path(name).is_relative_to(folder) for name in scan.busy for folder in new):
            return None
        staging = self._spec.saves / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        # If the script deletes a file meanwhile, there is a newer checkpoint.
        with suppress(FileNotFoundError, shutil.Error):
            best = [trainer_folders.best_folder(folder) for folder in newest]
            for folder in filter(Path.is_dir, {*newest, *best}):
                copy = staging / folder.relative_to(self._root)
                link_files(folder, copy)
                (copy / TRAINING_ARGS).unlink(missing_ok=True)
            save_files = _without_trainer_files(scan.save_files)
            logs = _without_trainer_files(scan.logs)
            is_copied = self._mirror.update(save_files, logs, scan.open_files, kept=scan.busy + scan.busy_output)
            if is_copied and not self._has_a_successor(new):
                self._taken_folders |= new
                step = max(map(trainer_folders.step_of, new))
                return self._make_checkpoint(scan, began_at, step, staging)
        return None

    def _has_a_successor(self, folders: set[Path]) -> bool:
        """Whether a later folder is whole by now. Until then, the Trainer has deleted no file of these."""
        return any(
            later.parent == folder.parent and trainer_folders.step_of(later) > trainer_folders.step_of(folder)
            for later in trainer_folders.find_whole(self._root, self._files.listing())
            for folder in folders
        )


def _pop_usual_files(root: Path) -> list[str]:
    path = root / USUAL_FILES
    usual_files: list[str] = json.loads(path.read_text()) if path.exists() else []
    path.unlink(missing_ok=True)
    return usual_files


def _changed(listing: Listing, earlier: Listing) -> list[str]:
    """List the files that are new or changed. A deletion alone is no save: a script may clear the way for its next."""
    return [name for name, stamp in listing.items() if earlier.get(name) != stamp]


def _without_output(names: Iterable[str]) -> list[str]:
    return [name for name in names if not is_output(name)]


def _without_trainer_files(listing: Listing) -> Listing:
    return {
        name: stamp for name, stamp in listing.items() if is_output(name) or not trainer_folders.is_inside_one(name)
    }


def _format_names(names: list[str]) -> str:
    shown = sorted(name.removeprefix(CARRIED_OUTPUT) for name in set(names))
    return listed(shown[:3])
