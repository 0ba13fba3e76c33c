"""The agent on every node but the first: it trains from the checkpoint that the first names, and saves nothing."""

import queue
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from orchestrator.base.masking import Masker
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.manifests import download_folder
from orchestrator.store.records import LEASE, Control, EndReason, NodeReport, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.exits import explain_exit
from orchestrator_training.agent.host import count_oom_kills
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.peers import as_a_node
from orchestrator_training.agent.preparation import PreparedMachine, prepare
from orchestrator_training.agent.processes import AttemptStopped, CommandRunner
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.script_process import ScriptProcess
from orchestrator_training.agent.traffic import MeteredStore
from orchestrator_training.agent.trainer_process import TRAINER, Trainer, TrainerProcess
from orchestrator_training.channel import AttemptSpec, Ended, Saved


class NodeReporter(Reporter):
    """It exchanges reports with the first node, and its log goes to the machine's console."""

    def __init__(
        self, store: MeteredStore, spec: AttemptSpec, control: Control, mask: Masker, notices: Notices
    ) -> None:
        self.first: NodeReport | None = None
        self.heard_at = time.monotonic()
        self._node, self._notices = spec.node, notices
        super().__init__(store, spec.assignment, control, mask)

    def log(self, line: str) -> None:
        self.last_lines.append(line := self.sanitize(line))
        print(line, flush=True)

    def flush(self, ended: Ended | None = None) -> None:
        own = NodeReport(at=utc_now(), notice=self._notices.notice)
        own = own.but(reason=ended.reason, evidence=self.sanitize(ended.evidence)) if ended else own
        self._run.write_node(self._attempt, self._node, own)
        self._listen()

    def _news(self) -> object:
        return self._notices.notice

    def _has_costly_news(self) -> bool:
        return False

    def _listen(self) -> None:
        with suppress(StoreUnavailable):
            if (first := self._run.node(self._attempt, 0)) != self.first:
                self.first, self.heard_at = first, time.monotonic()

    def finish(self, ended: Ended) -> None:
        self.close()
        with_retries(partial(self.flush, ended))


class Follower:
    def __init__(self, run: RunStore, spec: AttemptSpec, reporter: NodeReporter) -> None:
        self._run, self._spec, self._reporter = run, spec, reporter

    def run(self, command: Sequence[str] | None, *, rented: bool) -> Ended:
        reporter = self._reporter
        try:
            prepared = prepare(
                self._run.store, self._spec, reporter, CommandRunner(reporter.log, self._stop), rented=rented
            )
        except AttemptStopped as stopped:
            return stopped.ended
        while not ((first := reporter.first) and first.port):
            if stop := self._stop():
                return stop
            time.sleep(0.1)
        spec = prepared.spec.but(port=first.port)
        if ref := first.checkpoint:
            with_retries(partial(download_folder, self._run.store, ref.prefix, spec.restored, spec.task.fingerprint))
            spec = spec.but(start_step=ref.step)
        return self._train(prepared._replace(spec=spec), command)

    def _train(self, prepared: PreparedMachine, command: Sequence[str] | None) -> Ended:
        (spec, python, environment), reporter = prepared, self._reporter
        kills, said, stop, is_signalled = count_oom_kills(), None, None, False
        trainer: Trainer
        if is_own := bool(spec.task.job.command):
            trainer = ScriptProcess(spec, environment, reporter.log)
        else:
            trainer = TrainerProcess(command or (python or sys.executable, *TRAINER), spec, environment, reporter.log)
        try:
            while (status := trainer.exit_status()) is None:
                with suppress(queue.Empty):
                    if isinstance(event := trainer.events.get(timeout=0.1), Ended):
                        said = said or event
                    elif isinstance(event, Saved):
                        shutil.rmtree(spec.checkpoint(event.step), ignore_errors=True)
                if reporter.first and reporter.first.signalled and not is_signalled:
                    is_signalled = True
                    trainer.ask_to_stop()
                if stop := stop or self._stop():
                    trainer.kill()
        finally:
            trainer.kill()
        what, killed = "the command" if is_own else "the trainer", count_oom_kills() > kills
        ended = explain_exit(what, status, said=said, stop=stop, last_lines=reporter.tail(), oom_killed=killed)
        return as_a_node(ended, "\n".join(reporter.last_lines.copy()) * is_own)

    def _stop(self) -> Ended | None:
        """Its own notice is no reason: the first node is told, and all save together."""
        reporter = self._reporter
        is_wanted = reporter.control.expects(self._spec.assignment.attempt)
        is_heard = time.monotonic() - reporter.heard_at < LEASE.total_seconds()
        if is_wanted and is_heard and not (reporter.first and reporter.first.reason):
            return None
        return Ended(reason=EndReason.CANCELLED, evidence="the first node has ended")
