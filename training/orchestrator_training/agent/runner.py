"""One attempt: it prepares the machine, runs the trainer, and stops it when it must."""

import math
import os
import queue
import signal
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.base.wording import span
from orchestrator.job.times import Interval
from orchestrator.store.records import STANDBY_LIMIT, Allowance, Assignment, Drill, EndReason, Scores, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.checkpoints import Checkpoints
from orchestrator_training.agent.exits import explain_exit
from orchestrator_training.agent.host import count_oom_kills
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.peers import Peers
from orchestrator_training.agent.preparation import PreparedMachine, prepare
from orchestrator_training.agent.processes import STOP_GRACE_S, AttemptStopped, CommandRunner
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.results import ResultPublisher
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.script_process import ScriptProcess
from orchestrator_training.agent.stall_watchdog import StallWatchdog
from orchestrator_training.agent.trainer_process import TRAINER, Trainer, TrainerProcess
from orchestrator_training.agent.uploads import Uploader
from orchestrator_training.channel import (
    AttemptSpec,
    Ended,
    Entered,
    Evaluated,
    Event,
    Finished,
    Noted,
    Resumed,
    Saved,
    Stepped,
    Unsaved,
)

EXIT_GRACE_S = 60.0
"""How long a trainer that has ended may take to leave. A thread of the user's, or NCCL, can keep it for ever."""
PEER_GRACE_S = 10.0
"""How long a trainer gets to end by itself once another node has failed."""
LEAST_RESERVE_S = 3.0
"""The part of an allowance that is kept for saving, before any save has been timed."""


class AttemptRunner:
    def __init__(
        self, run: RunStore, spec: AttemptSpec, reporter: Reporter, notices: Notices, stall: StallWatchdog
    ) -> None:
        self._watchdog = stall
        self._notices = notices
        self._saved_for_risk = False
        self._run = run
        self._spec = spec
        self._reporter = reporter
        self._uploader = Uploader(run.store, spec.task.fingerprint, reporter, self._the_end)
        self._checkpoints = Checkpoints(run, spec, reporter, self._uploader)
        self._peers = Peers(run, spec)
        self._commands = CommandRunner(reporter.log, self._reason_to_stop)
        self._drill: Drill | None = None
        self._step_times: deque[float] = deque(maxlen=10)
        self._save_s: float | None = None
        self._saved_at: float | None = None
        """Null before training, and while a save that is due has not come."""
        self._stop: Ended | None = None
        self._kill_at = math.inf
        self._ended: Ended | None = None
        self._began_at = time.monotonic()
        self._is_running_a_command = self._is_finishing = False
        self._script: ScriptProcess | None = None

    def run(self, command: Sequence[str] | None, *, rented: bool) -> Ended:
        """`command` replaces our trainer's."""
        try:
            prepared = prepare(self._run.store, self._spec, self._reporter, self._commands, rented=rented)
            prepared = self._in_its_turn(prepared)
            publisher = ResultPublisher(self._run, prepared, self._reporter, self._commands, self._uploader)
            ended = self._train(prepared, command)
            self._is_finishing = True
            if ended.reason is EndReason.SUCCEEDED:
                publisher.finish()
            elif self._script and not self._goes_on_elsewhere(ended):
                publisher.keep_the_unfinished([] if self._stop else self._script.untaken)
        except AttemptStopped as stop:
            return stop.ended
        finally:
            self._peers.dismiss()
        return ended

    def _goes_on_elsewhere(self, ended: Ended) -> bool:
        return ended.reason is EndReason.PREEMPTED or self._reporter.control.moving

    def _in_its_turn(self, prepared: PreparedMachine) -> PreparedMachine:
        """A standby waits for the attempt before it to save, and is then told which checkpoint that is."""
        while (assignment := self._reporter.control.names(self._spec.assignment.attempt)) is None:
            if stop := self._reason_to_stop():
                raise AttemptStopped(stop)
            self._reporter.update(phase="waiting")
            self._watchdog.progress()
            time.sleep(0.1)
        self._reporter.update(phase="restoring")
        self._spec = self._spec.but(assignment=assignment)
        self._checkpoints = Checkpoints(self._run, self._spec, self._reporter, self._uploader)
        return prepared._replace(spec=prepared.spec.but(assignment=assignment))

    def _train(self, prepared: PreparedMachine, command: Sequence[str] | None) -> Ended:
        step = restored.step if (restored := self._checkpoints.restore()) else 0
        self._reporter.update(resumed_from=step, step=step, saved_step=step)
        self._drill = next_drill(self._spec.assignment, step)
        spec = prepared.spec.but(start_step=step, pause_at=self._drill and self._drill.step)
        if stop := self._reason_to_stop():
            return stop
        spec, kills = spec.but(port=self._peers.start(restored)), count_oom_kills()
        trainer: Trainer
        if spec.task.job.command:
            self._reporter.update(phase="training")
            trainer = self._script = ScriptProcess(spec, prepared.environment, self._reporter.log)
            self._is_running_a_command = True
        else:
            self._reporter.update(phase="loading")
            command = command or (prepared.python or sys.executable, *TRAINER)
            trainer = TrainerProcess(command, spec, prepared.environment, self._reporter.log)
        try:
            while (status := trainer.exit_status()) is None:
                with suppress(queue.Empty):
                    self._handle(trainer.events.get(timeout=0.1), trainer)
                self._enforce(trainer)
        finally:
            self._is_running_a_command = False
            trainer.kill()
        ended = explain_exit(
            "the command" if spec.task.job.command else "the trainer",
            status,
            said=self._ended,
            stop=self._watchdog.verdict or self._stop or self._notice(),
            last_lines=self._reporter.tail(),
            oom_killed=count_oom_kills() > kills,
        )
        output = "\n".join(self._reporter.last_lines.copy()) if spec.task.job.command else ""
        ended = self._peers.cause_of(ended, output)
        self._peers.dismiss()
        self._reporter.update(phase="uploading")
        # The result needs no checkpoint, and a store that has no room for both should get the result.
        if ended.reason is EndReason.SUCCEEDED:
            self._checkpoints.try_once_more()
        else:
            self._checkpoints.upload()
        self._checkpoints.wait()
        return ended

    def _handle(self, event: Event, trainer: Trainer) -> None:
        reporter = self._reporter
        if not isinstance(event, Unsaved):
            self._watchdog.progress(event.seconds if isinstance(event, Stepped) else 0)
        match event:
            case Entered(phase=phase):
                reporter.update(phase=phase)
                if phase == "training" and not self._step_times:
                    self._saved_at = time.monotonic()
            case Stepped():
                self._stepped(event)
                if self._drill and self._drill.step == event.step:
                    self._set_off(self._drill, trainer)
            case Evaluated(step=step, scores=scores, again=again):
                if step == 0:
                    reporter.update(scores_before=scores, eval_loss_before=scores.get("loss"))
                if not again:
                    reporter.measure(step, {f"eval_{name}": score for name, score in scores.items()})
                    reporter.log(f"step {step}/{self._spec.task.total_steps}  held-out {_shown(scores)}")
            case Resumed(receipt=receipt):
                reporter.update(receipt=receipt)
                reporter.log(str(receipt))
            case Finished(summary=summary, scores=after):
                reporter.update(summary=summary, scores_after=after, eval_loss_after=(after or {}).get("loss"))
                reporter.update(peak_gib=event.peak_gib)
            case Saved(step=step, seconds=seconds):
                self._save_s, self._saved_at = seconds, time.monotonic()
                self._checkpoints.hold(step)
                if self._can_pay_for_a_save() or (self._stop and self._stop.reason is not EndReason.BUDGET):
                    self._checkpoints.upload()
                elif not self._stop:
                    reporter.log(f"Step {step} stays on the machine: the budget has room for only one more upload.")
                if self._spec.assignment.every == Interval() and not self._spec.task.job.command:
                    reporter.log(
                        f"Saved step {step} in {seconds:.1f} s. The next is due in about {span(self._interval_s())}."
                    )
                # A script without the callback shows its steps by its checkpoints alone.
                if self._spec.task.job.command and not self._step_times:
                    reporter.update(step=step)
                    if self._drill and self._drill.step <= step:
                        self._set_off(self._drill, trainer)
            case Unsaved(obstacle=obstacle):
                reporter.report_unsaved("command", obstacle)
            case Noted(text=text):
                reporter.note(text)
            case Ended():
                # One process's failure makes the others fail too.
                self._ended = self._ended or event
                self._kill_at = min(self._kill_at, time.monotonic() + EXIT_GRACE_S)

    def _stepped(self, event: Stepped) -> None:
        reporter, metrics = self._reporter, event.metrics
        self._step_times.append(event.seconds)
        typical_s = statistics.median(self._step_times)
        reporter.update(phase="training", step=event.step, total_steps=event.total_steps, seconds_per_step=typical_s)
        reporter.update(peak_gib=event.peak_gib)
        if metrics:
            reporter.measure(event.step, metrics)
        if "loss" in metrics:
            reporter.update(loss=metrics["loss"], reward=metrics.get("reward", reporter.heartbeat.reward))
            shown = _shown({name: metrics[name] for name in ("loss", "reward") if name in metrics})
            total_steps = event.total_steps or self._spec.task.total_steps
            reporter.log(f"step {event.step}/{total_steps}  {shown}  {event.seconds:.2f} s")

    def _set_off(self, drill: Drill, trainer: Trainer) -> None:
        self._drill = None
        self._reporter.update(drill=drill)
        if drill.notice:
            os.kill(os.getpid(), signal.SIGTERM)
            while not self._notices.notice:
                time.sleep(0.01)
            self._enforce(trainer)
            trainer.unpause()
        else:
            # Earlier checkpoints and the heartbeat go out first, so that the drill always ends the same way.
            self._checkpoints.wait()
            with_retries(self._reporter.flush)
            trainer.kill()
            os.kill(os.getpid(), signal.SIGKILL)

    def _enforce(self, trainer: Trainer) -> None:
        if self._checkpoints.failed:
            self._checkpoints.wait()
        if self._stop is None and (stop := self._reason_to_stop()):
            self._stop, self._kill_at = stop, min(self._kill_at, time.monotonic() + STOP_GRACE_S)
            self._reporter.log(f"Saving and stopping: {stop.evidence}.")
            trainer.ask_to_stop()
            if isinstance(trainer, ScriptProcess) and trainer.signalled:
                self._peers.pass_on_the_signal()
        if self._peers.failure:
            self._kill_at = min(self._kill_at, time.monotonic() + PEER_GRACE_S)
        if self._notices.at_risk and not self._saved_for_risk:
            self._saved_for_risk = True
            self._reporter.log("Saving now: AWS says that this machine is at risk.")
            trainer.ask_to_save()
        if self._saved_at is not None and time.monotonic() - self._saved_at >= self._interval_s():
            self._saved_at = None
            trainer.ask_to_save()
        if self._seconds_left() <= 0 or time.monotonic() > self._kill_at:
            trainer.kill()

    def _interval_s(self) -> float:
        """The trainer itself keeps to an interval in steps, so that its saves fall on exactly those."""
        every, terms = self._spec.assignment.every, self._spec.assignment.terms
        if every.steps:
            return math.inf
        size_gib = self._reporter.heartbeat.checkpoint_gib
        return every.seconds or terms.interval_s(self._save_s, self._checkpoints.upload_s, size_gib)

    def _reason_to_stop(self) -> Ended | None:
        control = self._reporter.control
        if end := self._watchdog.verdict or self._the_end():
            return end
        assignment = self._spec.assignment
        if not control.names(assignment.attempt):
            if assignment.started_at and utc_now() - assignment.started_at > STANDBY_LIMIT:
                return Ended(reason=EndReason.CANCELLED, evidence="it was never told to take over")
        elif control.moving:
            return Ended(reason=EndReason.CANCELLED, evidence="the run is moving to another machine")
        elif control.cancel:
            return Ended(reason=EndReason.CANCELLED, evidence="the run was cancelled")
        step_and_save_s = max(self._step_times, default=0) + (self._save_s or 0) + self._checkpoints.upload_s
        reserve_s = LEAST_RESERVE_S + 4 * self._run.store.poll_s + 2 * step_and_save_s + self._commands_reserve_s()
        allowance = self._allowance_after(0 if self._is_finishing else assignment.reserve_usd(self._reporter.heartbeat))
        if _seconds_in(allowance) <= reserve_s:
            return Ended(reason=allowance.reason, evidence=allowance.evidence)
        return self._notice() or self._peers.failure

    def _can_pay_for_a_save(self) -> bool:
        """Whether uploading one would leave the reserve untouched."""
        assignment, heartbeat = self._spec.assignment, self._reporter.heartbeat
        save_usd = assignment.save_usd(heartbeat)
        return not save_usd or _seconds_in(self._allowance_after(save_usd + assignment.reserve_usd(heartbeat))) > 0

    def _allowance_after(self, usd: float) -> Allowance:
        """What would be left after that much further traffic."""
        return self._reporter.assignment.allowance_after(self._reporter.traffic_usd + usd)

    def _the_end(self) -> Ended | None:
        """Why it can't even wait for the store any longer."""
        if not self._reporter.control.expects(self._spec.assignment.attempt):
            return Ended(reason=EndReason.CANCELLED, evidence="the controller has given this attempt up")
        if self._seconds_left() <= 0:
            return Ended(reason=self._allowance().reason, evidence=self._allowance().evidence)
        return None

    def _commands_reserve_s(self) -> float:
        """How long a user's own command takes to save is unknown. A short allowance gives up a third for it."""
        if not self._is_running_a_command:
            return 0
        whole_s = self._seconds_left() + time.monotonic() - self._began_at
        return min(STOP_GRACE_S, whole_s / 3)

    def _notice(self) -> Ended | None:
        notice = self._notices.notice
        return Ended(reason=EndReason.PREEMPTED, evidence=notice) if notice else self._peers.notice

    def _allowance(self) -> Allowance:
        """By time alone. Traffic makes it stop sooner, and never cuts the last save short."""
        return self._reporter.assignment.allowance

    def _seconds_left(self) -> float:
        return _seconds_in(self._allowance())


def _seconds_in(allowance: Allowance) -> float:
    return (allowance.ends_at - utc_now()).total_seconds() if allowance.ends_at else math.inf


def _shown(scores: Scores) -> str:
    return "  ".join(f"{name} {score:.4f}" for name, score in scores.items())


def next_drill(assignment: Assignment, start_step: int) -> Drill | None:
    """At one step a kill goes first, because a notice saves that step and it never comes again."""
    ahead = (drill for drill in assignment.drills if drill.step > start_step)
    return min(ahead, key=lambda drill: (drill.step, drill.notice), default=None)
