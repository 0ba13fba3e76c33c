"""Restores the checkpoint to resume, and uploads new ones while training goes on."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from orchestrator.store.base import StoreUnavailable
from orchestrator.store.manifests import DamagedFolder, checkpoints, download_folder, folder_gib, prune
from orchestrator.store.records import CheckpointRef
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.uploads import Uploader
from orchestrator_training.channel import AttemptSpec


class _Upload(NamedTuple):
    step: int
    future: Future[None]


class Checkpoints:
    """Moves one attempt's checkpoints between the disk and the store. Uploads run on a thread, one at a time."""

    def __init__(self, run: RunStore, spec: AttemptSpec, reporter: Reporter, uploader: Uploader) -> None:
        self.upload_s = 0.0
        """How long the last upload took."""
        self._run = run
        self._spec = spec
        self._reporter = reporter
        self._uploader = uploader
        self._step_to_retry = 0
        self._held_step: int | None = None
        self._damaged: set[CheckpointRef] = set()
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._newest: _Upload | None = None

    def restore(self) -> CheckpointRef | None:
        """Download the newest checkpoint that is whole, if there is one."""
        spec = self._spec
        store = self._run.store
        stored = with_retries(partial(checkpoints, store))
        # If the provider restarted this machine, the attempt has checkpoints of its own.
        own = [checkpoint for checkpoint in stored if checkpoint.attempt == spec.assignment.attempt]
        for checkpoint in (*own, *spec.assignment.resume):
            shutil.rmtree(spec.restored, ignore_errors=True)
            try:
                with_retries(partial(download_folder, store, checkpoint.prefix, spec.restored, spec.task.fingerprint))
            except DamagedFolder as damage:
                self._damaged.add(checkpoint)
                self._reporter.note(f"The checkpoint of step {checkpoint.step} is damaged: {damage}.")
            else:
                self._reporter.update(checkpoint_gib=folder_gib(spec.restored))
                return checkpoint
        shutil.rmtree(spec.restored, ignore_errors=True)
        return None

    def hold(self, step: int) -> None:
        """Keep a saved step on the disk, in place of the one that was held."""
        if self._held_step is not None and self._held_step != step:
            shutil.rmtree(self._spec.checkpoint(self._held_step))
        self._held_step = step
        self._reporter.update(checkpoint_gib=folder_gib(self._spec.checkpoint(step)))

    def upload(self) -> None:
        """Start uploading the step that is held. One that is still waiting is dropped, so the disk can't fill."""
        step = self._held_step
        if step is None:
            return
        self._held_step = None
        if self._newest and self._newest.future.cancel():
            shutil.rmtree(self._spec.checkpoint(self._newest.step))
        self._step_to_retry = step
        self._newest = _Upload(step, self._executor.submit(self._upload, step))

    def stop_retrying(self) -> None:
        """From here on, drop a checkpoint that the store refuses."""
        self._step_to_retry = 0

    @property
    def has_failed(self) -> bool:
        """Whether the newest upload has ended with an error."""
        return bool(self._newest and self._newest.future.done() and self._newest.future.exception())

    def wait(self) -> None:
        """Return once the newest checkpoint is in the store, or raise what kept it out."""
        if self._newest:
            self._newest.future.result()

    def _upload(self, step: int) -> None:
        began_at = monotonic()
        folder = self._spec.checkpoint(step)
        checkpoint = CheckpointRef(attempt=self._spec.assignment.attempt, step=step)
        try:
            is_stored = self._uploader.upload(checkpoint.prefix, folder, step, lambda: self._step_to_retry != step)
        finally:
            shutil.rmtree(folder)
        if not is_stored:
            return
        self.upload_s = monotonic() - began_at
        self._reporter.update(saved_step=step)
        self._reporter.log(f"The checkpoint of step {step} is in the store.")
        # The next upload prunes again.
        with suppress(StoreUnavailable):
            prune(self._run, checkpoint, self._damaged)
