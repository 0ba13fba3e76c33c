"""The agent on every node but the first: it trains from the checkpoint that the first names, and saves nothing."""

import queue
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from orchestrator.base.masking import Masker
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.manifests import download_folder
from orchestrator.store.records import LEASE, Control, EndReason, NodeReport, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.exits import explain_exit, last_words
from orchestrator_training.agent.host import count_oom_kills
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.peers import reclassify_lost_contact
from orchestrator_training.agent.preparation import PreparedMachine, prepare
from orchestrator_training.agent.processes import AttemptStopped, CommandRunner, ShareEnvironment
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.script_process import ScriptProcess
from orchestrator_training.agent.traffic import TrafficMeter
from orchestrator_training.agent.trainer_process import TRAINER, Trainer, TrainerProcess
from orchestrator_training.channel import AttemptSpec, Ended, Saved


class FollowerReporter(Reporter):
    """Exchanges reports with the first node, in place of heartbeats. Its log goes to the machine's console."""

    def __init__(
        self, store: Store, traffic: TrafficMeter, spec: AttemptSpec, control: Control, mask: Masker, notices: Notices
    ) -> None:
        self.first_node_report: NodeReport | None = None
        self.first_node_heard_at = time.monotonic()
        self._node = spec.node
        self._notices = notices
        super().__init__(store, traffic, spec.assignment, control, mask)

    def log(self, line: str) -> None:
        line = self.sanitize(line)
        self._last_lines.append(line)
        print(line, flush=True)

    def flush(self, ended: Ended | None = None) -> None:
        """Write this node's report, and read the first node's."""
        readings = self.heartbeat.readings
        report = NodeReport(at=utc_now(), notice=self._notices.notice, reading=readings.latest if readings else None)
        if ended:
            report = report.but(
                reason=ended.reason,
                evidence=self.sanitize(ended.evidence),
                lost_contact=ended.lost_contact,
                had_nothing_to_learn=ended.had_nothing_to_learn,
            )
        self._run.write_node(self._attempt, self._node, report)
        self._poll()

    def finish(self, ended: Ended) -> None:
        self.close()
        with_retries(partial(self.flush, ended))

    def _urgent_state(self) -> object:
        return self._notices.notice

    def _has_unreported_cost(self) -> bool:
        return False

    def _poll(self) -> None:
        with suppress(StoreUnavailable):
            report = self._run.node(self._attempt, 0)
            if report != self.first_node_report:
                self.first_node_report = report
                self.first_node_heard_at = time.monotonic()


class Follower:
    """Runs this node's share of an attempt, from when the first node starts until it ends."""

    def __init__(
        self, run: RunStore, spec: AttemptSpec, reporter: FollowerReporter, share_environment: ShareEnvironment
    ) -> None:
        self._run = run
        self._share_environment = share_environment
        self._spec = spec
        self._reporter = reporter

    def run(self, trainer_command: Sequence[str] | None, *, rented: bool) -> Ended:
        """Train, and return how this node ended. `trainer_command` replaces the command of our trainer."""
        store = self._run.store
        commands = CommandRunner(self._reporter.log, self._reason_to_stop, self._share_environment)
        try:
            prepared = prepare(store, self._spec, self._reporter, commands, rented=rented)
            start = self._wait_for_start()
        except AttemptStopped as stop:
            return stop.ended
        spec = prepared.spec.but(port=start.port)
        if start.checkpoint:
            with_retries(partial(download_folder, store, start.checkpoint.prefix, spec.restored, spec.task.fingerprint))
            spec = spec.but(start_step=start.checkpoint.step)
        return self._train(prepared._replace(spec=spec), trainer_command)

    def _wait_for_start(self) -> NodeReport:
        """Wait for the report in which the first node names its port and the checkpoint."""
        while True:
            report = self._reporter.first_node_report
            if report and report.port:
                return report
            stop = self._reason_to_stop()
            if stop:
                raise AttemptStopped(stop)
            time.sleep(0.1)

    def _train(self, prepared: PreparedMachine, trainer_command: Sequence[str] | None) -> Ended:
        spec = prepared.spec
        reporter = self._reporter
        oom_kills_before = count_oom_kills()
        trainer: Trainer
        if spec.task.job.command:
            trainer = ScriptProcess(spec, prepared.environment, reporter.log)
        else:
            command = trainer_command or (prepared.python, *TRAINER)
            trainer = TrainerProcess(command, spec, prepared.environment, reporter.log)
        reported_end: Ended | None = None
        stop: Ended | None = None
        was_asked_to_stop = False
        try:
            while (status := trainer.exit_status()) is None:
                with suppress(queue.Empty):
                    event = trainer.events.get(timeout=0.1)
                    if isinstance(event, Ended):
                        reported_end = reported_end or event
                    elif isinstance(event, Saved):
                        shutil.rmtree(spec.checkpoint(event.step), ignore_errors=True)
                first = reporter.first_node_report
                if first and first.signalled and not was_asked_to_stop:
                    was_asked_to_stop = True
                    trainer.ask_to_stop()
                stop = stop or self._reason_to_stop()
                if stop:
                    trainer.kill()
        finally:
            trainer.kill()
        ended = explain_exit(
            "the command" if spec.task.job.command else "the trainer",
            status,
            said=reported_end,
            stop=stop,
            last_lines=last_words(reporter.recent_output(), reporter.tail()),
            oom_killed=count_oom_kills() > oom_kills_before,
        )
        script_output = reporter.recent_output() if spec.task.job.command else ""
        return reclassify_lost_contact(ended, script_output)

    def _reason_to_stop(self) -> Ended | None:
        """Say why this node must stop. Its own notice is no reason: the first node is told, and all save together."""
        reporter = self._reporter
        first = reporter.first_node_report
        is_wanted = reporter.control.assignment_for(self._spec.assignment.attempt)
        is_first_heard = time.monotonic() - reporter.first_node_heard_at < LEASE.total_seconds()
        has_first_ended = first is not None and first.reason is not None
        if is_wanted and is_first_heard and not has_first_ended:
            return None
        return Ended(reason=EndReason.CANCELLED, evidence="the first node has ended")
