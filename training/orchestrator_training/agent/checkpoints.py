"""Restores the checkpoint to resume, and uploads new ones while training goes on."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic

from orchestrator.store.base import StoreUnavailable
from orchestrator.store.manifests import Damaged, checkpoints, download_folder, folder_gib, prune
from orchestrator.store.records import CheckpointRef
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.uploads import Uploader
from orchestrator_training.channel import AttemptSpec


class Checkpoints:
    def __init__(self, run: RunStore, spec: AttemptSpec, reporter: Reporter, uploader: Uploader) -> None:
        self.upload_s = 0.0
        self._run = run
        self._spec = spec
        self._reporter = reporter
        self._uploader = uploader
        self._wanted_step = 0
        self._held: int | None = None
        self._damaged: set[CheckpointRef] = set()
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._newest: tuple[int, Future[None]] | None = None

    def restore(self) -> CheckpointRef | None:
        """Download the newest checkpoint that is whole, if there is one."""
        spec = self._spec
        # If the provider restarted this machine, the attempt has checkpoints of its own.
        stored = with_retries(partial(checkpoints, self._run.store))
        for ref in (*(each for each in stored if each.attempt == spec.assignment.attempt), *spec.assignment.resume):
            shutil.rmtree(spec.restored, ignore_errors=True)
            try:
                with_retries(
                    partial(download_folder, self._run.store, ref.prefix, spec.restored, spec.task.fingerprint)
                )
            except Damaged as damage:
                self._damaged.add(ref)
                self._reporter.note(f"The checkpoint of step {ref.step} is damaged: {damage}.")
            else:
                self._reporter.update(checkpoint_gib=folder_gib(spec.restored))
                return ref
        shutil.rmtree(spec.restored, ignore_errors=True)
        return None

    def hold(self, step: int) -> None:
        """Keep a saved step on the disk, in place of the one that was held."""
        if self._held is not None and self._held != step:
            shutil.rmtree(self._spec.checkpoint(self._held))
        self._held = step
        self._reporter.update(checkpoint_gib=folder_gib(self._spec.checkpoint(step)))

    def upload(self) -> None:
        """Start uploading the step that is held. One that is still waiting is dropped, so the disk can't fill."""
        step, self._held = self._held, None
        if step is None:
            return
        if self._newest and self._newest[1].cancel():
            shutil.rmtree(self._spec.checkpoint(self._newest[0]))
        self._wanted_step = step
        self._newest = step, self._executor.submit(self._upload, step)

    def try_once_more(self) -> None:
        """From here on, a checkpoint that the store refuses is dropped."""
        self._wanted_step = 0

    @property
    def failed(self) -> bool:
        return bool(self._newest and self._newest[1].done() and self._newest[1].exception())

    def wait(self) -> None:
        """Return once the newest checkpoint is in the store, or raise what kept it out."""
        if self._newest:
            self._newest[1].result()

    def _upload(self, step: int) -> None:
        folder, started = self._spec.checkpoint(step), monotonic()
        ref = CheckpointRef(attempt=self._spec.assignment.attempt, step=step)
        try:
            if not self._uploader.send(ref.prefix, folder, step, is_outdated=lambda: self._wanted_step != step):
                return
        finally:
            shutil.rmtree(folder)
        self.upload_s = monotonic() - started
        self._reporter.update(saved_step=step)
        self._reporter.log(f"The checkpoint of step {step} is in the store.")
        # The next upload prunes again.
        with suppress(StoreUnavailable):
            prune(self._run, ref, self._damaged)
