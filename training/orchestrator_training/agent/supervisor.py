"""The agent: it finds out whether its attempt is still wanted, runs it, and writes the outcome whatever happens."""

import errno
import os
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from orchestrator.base.masking import Masker
from orchestrator.store.base import Store
from orchestrator.store.records import RECLAIMED_WITHIN, Control, EndReason
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.follower import Follower, NodeReporter
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.runner import AttemptRunner
from orchestrator_training.agent.stall_watchdog import StallWatchdog
from orchestrator_training.agent.traffic import MeteredStore
from orchestrator_training.channel import AttemptSpec, Ended

ANNOUNCED_WITHIN_S = 120
FREE_IF_RECLAIMED_WITHIN = timedelta(hours=1)


class Agent:
    def __init__(
        self,
        store: Store,
        attempt: int,
        folder: Path,
        notices: Notices,
        trainer: Sequence[str] | None = None,
        *,
        rented: bool = False,
    ) -> None:
        self._meter = MeteredStore(store)
        self._run = RunStore(self._meter)
        self._attempt = attempt
        self._folder = folder
        self._notices = notices
        self._trainer = trainer
        self._rented = rented

    def run(self, node: int = 0, first_node: str = "127.0.0.1") -> None:
        run, attempt = self._run, self._attempt
        control = self._control()
        if not (control and (assignment := control.expects(attempt))):
            return
        # Some providers start a container again when it ends.
        if with_retries(partial(run.outcome, attempt)):
            return
        task = with_retries(run.task)
        spec = AttemptSpec(task=task, assignment=assignment, folder=self._folder, node=node, first_node=first_node)
        mask = Masker(os.environ, task.job.secrets)
        reporter = (
            NodeReporter(self._meter, spec, control, mask, self._notices)
            if node
            else Reporter(self._meter, assignment, control, mask)
        )
        if note := os.environ.get("ORCHESTRATE_BOOT_NOTE"):
            reporter.note(note.strip())
        try:
            ended = self._work(spec, reporter)
        except Exception as error:
            for line in traceback.format_exc().splitlines():
                reporter.log(line)
            full = errno.ENOSPC in {getattr(cause, "errno", None) for cause in (error, error.__cause__)}
            ended = Ended(
                reason=EndReason.DISK_FULL if full else EndReason.HOST_FAULT,
                evidence=f"the agent failed: {error}",
            )
        self._leave_it_to_aws(spec, reporter)
        reporter.finish(ended)

    def _leave_it_to_aws(self, spec: AttemptSpec, reporter: Reporter) -> None:
        """An instance's first hour is free if AWS ends it. The file has the boot script wait for that."""
        noticed_at, started_at = self._notices.aws_noticed_at, spec.assignment.started_at
        if noticed_at and started_at and noticed_at - started_at < FREE_IF_RECLAIMED_WITHIN:
            reporter.update(reclaimed_by=noticed_at + RECLAIMED_WITHIN)
            with suppress(OSError):
                (self._folder.parent / "reclaimed").touch()

    def _work(self, spec: AttemptSpec, reporter: Reporter) -> Ended:
        if isinstance(reporter, NodeReporter):
            return Follower(self._run, spec, reporter).run(self._trainer, rented=self._rented)
        stall = StallWatchdog(spec, reporter, partial(_give_up, reporter), rented=self._rented)
        return AttemptRunner(self._run, spec, reporter, self._notices, stall).run(self._trainer, rented=self._rented)

    def _control(self) -> Control | None:
        """A tentative launch is announced only once it is accepted, so its machine can be up before the word is."""
        give_up_at = time.monotonic() + ANNOUNCED_WITHIN_S
        while True:
            control = with_retries(self._run.control)
            is_early = control and control.current and control.current.attempt < self._attempt
            if not (control and is_early) or control.expects(self._attempt) or time.monotonic() > give_up_at:
                return control
            time.sleep(self._run.store.poll_s)


def _give_up(reporter: Reporter, ended: Ended) -> None:
    """From another thread, while the main one is stuck."""
    try:
        reporter.finish(ended)
    finally:
        os._exit(0)
