"""The agent: it finds out whether its attempt is still wanted, runs it, and writes the outcome whatever happens."""

import errno
import os
import time
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from orchestrator.base.masking import Masker
from orchestrator.store.base import Store
from orchestrator.store.orders import MachineKey, Order
from orchestrator.store.records import KEEP_LIMIT, RECLAIMED_WITHIN, Control, EndReason, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.executor import Executor
from orchestrator_training.agent.follower import Follower, FollowerReporter
from orchestrator_training.agent.hold import choose_hold, hold_of_the_first_node, wait_out
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.reuse import is_worth_keeping, wait_for_order
from orchestrator_training.agent.runner import AttemptRunner
from orchestrator_training.agent.sampler import Sampler
from orchestrator_training.agent.stall_watchdog import StallWatchdog
from orchestrator_training.agent.store_token import StoreToken
from orchestrator_training.agent.traffic import MeteredStore, TrafficMeter
from orchestrator_training.channel import AttemptSpec, Ended

ANNOUNCED_WITHIN_S = 120
FREE_IF_RECLAIMED_WITHIN = timedelta(hours=1)


class Agent:
    """Serves one attempt on one machine. `trainer_command` replaces the command of our trainer."""

    def __init__(
        self,
        store: Store,
        attempt: int,
        folder: Path,
        notices: Notices,
        trainer_command: Sequence[str] | None = None,
        *,
        rented: bool = False,
    ) -> None:
        self._token = StoreToken(folder)
        self._store = MeteredStore(store)
        self._run = RunStore(self._store)
        self._attempt = attempt
        self._folder = folder
        self._notices = notices
        self._trainer_command = trainer_command
        self._rented = rented
        self._watchdog: StallWatchdog | None = None

    def run(self, node: int = 0, first_node: str = "127.0.0.1") -> Order | None:
        """Run the attempt as that node of its cluster, unless it is no longer wanted or has ended before.

        Returns the trial that the machine is to run next, if it is given one.
        """
        control = self._wait_for_announcement()
        if control is None:
            return None
        assignment = control.assignment_for(self._attempt)
        if assignment is None:
            return None
        # Some providers start a container again when it ends.
        if with_retries(partial(self._run.outcome, self._attempt)):
            return None
        self._token.keep_fresh(self._run, self._attempt)
        task = with_retries(self._run.task)
        spec = AttemptSpec(task=task, assignment=assignment, folder=self._folder, node=node, first_node=first_node)
        mask = Masker(os.environ, task.job.secrets)
        traffic = TrafficMeter(self._store, self._attempt)
        if node == 0:
            reporter = Reporter(self._store, traffic, assignment, control, mask)
        else:
            reporter = FollowerReporter(self._store, traffic, spec, control, mask, self._notices)
        boot_note = os.environ.get("ORCHESTRATE_BOOT_NOTE")
        if boot_note:
            reporter.note(boot_note.strip())
        with closing(Executor(self._store, spec, reporter, mask)) as executor:
            try:
                ended = self._run_attempt(spec, reporter, traffic, executor)
            except Exception as error:
                for line in traceback.format_exc().splitlines():
                    reporter.log(line)
                ended = _explain_crash(error)
            self._let_aws_reclaim(spec, reporter)
            key = self._finish(ended, spec, reporter)
            hold = hold_of_the_first_node(self._run, reporter, self._notices) if node else reporter.heartbeat.hold
            if hold:
                wait_out(hold, self._run, reporter, self._notices, traffic)
        if key is None:
            return None
        left_s = (reporter.heartbeat.at + KEEP_LIMIT - utc_now()).total_seconds()
        return wait_for_order(self._run, self._attempt, key, self._notices, left_s)

    def _finish(self, ended: Ended, spec: AttemptSpec, reporter: Reporter) -> MachineKey | None:
        """Write the outcome, which says whether the machine is held. Returns its key if it waits for a next trial."""
        reporter.close()
        hold = None
        if spec.node == 0 and not self._notices.notice:
            job = spec.task.job
            hold = choose_hold(
                ended.reason, self._attempt, job, reporter.control, reporter.heartbeat, self._token.left_s, utc_now()
            )
        key = MachineKey() if not hold and is_worth_keeping(ended, reporter, self._notices) else None
        reporter.update(hold=hold, machine_key=key.public if key else "")
        reporter.finish(ended)
        if self._watchdog:
            self._watchdog.stop()
        return key

    def _wait_for_announcement(self) -> Control | None:
        """Read the control record, and wait a while if it has not come to this attempt yet.

        A tentative launch is announced only once it is accepted, so its machine can be up before the record is.
        """
        give_up_at = time.monotonic() + ANNOUNCED_WITHIN_S
        while True:
            control = with_retries(self._run.control)
            if control is None or control.current is None:
                return control
            is_early = control.current.attempt < self._attempt and not control.assignment_for(self._attempt)
            if not is_early or time.monotonic() > give_up_at:
                return control
            time.sleep(self._store.poll_s)

    def _run_attempt(self, spec: AttemptSpec, reporter: Reporter, traffic: TrafficMeter, executor: Executor) -> Ended:
        share = executor.use_environment
        with Sampler(spec, reporter) as sampler:
            if isinstance(reporter, FollowerReporter):
                return Follower(self._run, spec, reporter, share).run(self._trainer_command, rented=self._rented)
            give_up = partial(_finish_and_exit, reporter)
            self._watchdog = StallWatchdog(spec, reporter, sampler, give_up, rented=self._rented)
            runner = AttemptRunner(
                self._run, spec, reporter, traffic, self._notices, self._watchdog, self._token, share, sampler
            )
            return runner.run(self._trainer_command, rented=self._rented)

    def _let_aws_reclaim(self, spec: AttemptSpec, reporter: Reporter) -> None:
        """After a notice in an instance's first hour, leave its end to AWS, because that hour is then free."""
        noticed_at = self._notices.aws_noticed_at
        started_at = spec.assignment.rented_at or spec.assignment.started_at
        if noticed_at and started_at and noticed_at - started_at < FREE_IF_RECLAIMED_WITHIN:
            reporter.update(reclaimed_by=noticed_at + RECLAIMED_WITHIN)
            # This file has the boot script wait.
            with suppress(OSError):
                (self._folder.parent / "reclaimed").touch()


def _explain_crash(error: Exception) -> Ended:
    error_numbers = {getattr(cause, "errno", None) for cause in (error, error.__cause__)}
    reason = EndReason.DISK_FULL if errno.ENOSPC in error_numbers else EndReason.HOST_FAULT
    return Ended(reason=reason, evidence=f"the agent failed: {error}")


def _finish_and_exit(reporter: Reporter, ended: Ended) -> None:
    """Write the outcome and end the process. Another thread calls this while the main one is stuck."""
    try:
        reporter.finish(ended)
    finally:
        os._exit(0)
