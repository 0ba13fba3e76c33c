"""Runs one attempt on the first node: prepares the machine, supervises the trainer, and stops it when it must."""

import math
import os
import queue
import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.base.wording import span
from orchestrator.job.batching import Batching
from orchestrator.job.times import Interval
from orchestrator.store.records import STANDBY_LIMIT, Allowance, Answer, Assignment, Drill, EndReason, Scores, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.checkpoints import Checkpoints
from orchestrator_training.agent.exits import explain_exit, last_words
from orchestrator_training.agent.host import count_oom_kills
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.peers import Peers
from orchestrator_training.agent.preparation import PreparedMachine, prepare
from orchestrator_training.agent.processes import STOP_GRACE_S, AttemptStopped, CommandRunner, ShareEnvironment
from orchestrator_training.agent.recorder import TIMED_CYCLES, typical_step_s
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.results import ResultPublisher
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.sampler import Sampler
from orchestrator_training.agent.script_process import ScriptProcess
from orchestrator_training.agent.stall_watchdog import StallWatchdog
from orchestrator_training.agent.store_token import EXPIRED, StoreToken
from orchestrator_training.agent.tracebacks import find_failing_line
from orchestrator_training.agent.traffic import TrafficMeter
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
"""How long a trainer that has ended may take to exit. A thread of the user's, or NCCL, can keep it for ever."""
PEER_GRACE_S = 10.0
"""How long a trainer gets to end by itself once another node has failed."""
MIN_RESERVE_S = 3.0
"""The part of an allowance that is kept for saving, before any save has been timed."""


class AttemptRunner:
    """Takes one attempt from a bare machine to its result, within its allowance."""

    def __init__(
        self,
        run: RunStore,
        spec: AttemptSpec,
        reporter: Reporter,
        traffic: TrafficMeter,
        notices: Notices,
        watchdog: StallWatchdog,
        token: StoreToken,
        share_environment: ShareEnvironment,
        sampler: Sampler,
    ) -> None:
        self._run = run
        self._spec = spec
        self._reporter = reporter
        self._traffic = traffic
        self._notices = notices
        self._watchdog = watchdog
        self._token = token
        self._uploader = Uploader(run.store, spec.task.fingerprint, reporter, self._reason_to_give_up)
        self._checkpoints = Checkpoints(run, spec, reporter, self._uploader)
        self._peers = Peers(run, spec)
        self._sampler = sampler
        sampler.other_nodes = self._peers.readings
        self._commands = CommandRunner(reporter.log, self._reason_to_stop, share_environment)
        self._script: ScriptProcess | None = None
        self._drill: Drill | None = None
        self._began_at = time.monotonic()
        self._cycle_steps = Batching.of(spec.task.job).cycle_steps
        self._step_times_s: deque[float] = deque(maxlen=TIMED_CYCLES * self._cycle_steps)
        self._save_s: float | None = None
        self._saved_at: float | None = None
        """None before training, and while a save that is due has not come."""
        self._has_saved_for_risk = False
        self._requested_stop: Ended | None = None
        """Why the trainer was asked to stop."""
        self._reported_end: Ended | None = None
        """How the trainer itself says that it has ended."""
        self._kill_at = math.inf
        self._is_script_running = False
        self._is_publishing = False

    def run(self, trainer_command: Sequence[str] | None, *, rented: bool) -> Ended:
        """Run the attempt, and return how it ended. `trainer_command` replaces the command of our trainer."""
        try:
            prepared = prepare(self._run.store, self._spec, self._reporter, self._commands, rented=rented)
            prepared = self._wait_to_take_over(prepared)
            publisher = ResultPublisher(
                self._run, prepared, self._reporter, self._traffic, self._commands, self._uploader, rented=rented
            )
            ended = self._train(prepared, trainer_command)
            self._is_publishing = True
            if ended.reason is EndReason.SUCCEEDED:
                publisher.publish()
            elif self._script and not self._continues_elsewhere(ended):
                unsaved_files = [] if self._requested_stop else self._script.unsaved_files
                publisher.store_unfinished(unsaved_files)
        except AttemptStopped as stop:
            return stop.ended
        finally:
            self._peers.dismiss()
        return ended

    def _continues_elsewhere(self, ended: Ended) -> bool:
        return ended.reason in {EndReason.PREEMPTED, EndReason.TOKEN_EXPIRED} or self._reporter.control.moving

    def _wait_to_take_over(self, prepared: PreparedMachine) -> PreparedMachine:
        """Wait until this is the current attempt. Only then is a standby told which checkpoint to resume."""
        while True:
            assignment = self._reporter.control.current_assignment(self._spec.assignment.attempt)
            if assignment is not None:
                break
            stop = self._reason_to_stop()
            if stop:
                raise AttemptStopped(stop)
            self._reporter.update(phase="waiting")
            self._watchdog.record_progress()
            time.sleep(0.1)
        self._reporter.update(phase="restoring")
        self._spec = self._spec.but(assignment=assignment)
        self._checkpoints = Checkpoints(self._run, self._spec, self._reporter, self._uploader)
        return prepared._replace(spec=prepared.spec.but(assignment=assignment))

    def _train(self, prepared: PreparedMachine, trainer_command: Sequence[str] | None) -> Ended:
        restored = self._checkpoints.restore()
        step = restored.step if restored else 0
        self._reporter.update(resumed_from=step, step=step, saved_step=step)
        self._drill = next_drill(self._spec.assignment, step)
        stop = self._reason_to_stop()
        if stop:
            return stop
        port = self._peers.start(restored)
        pause_at = self._drill.step if self._drill else None
        spec = prepared.spec.but(start_step=step, pause_at=pause_at, port=port)
        oom_kills_before = count_oom_kills()
        trainer = self._start_trainer(prepared._replace(spec=spec), trainer_command)
        status = self._supervise(trainer)
        ended = self._explain_end(status, oom_kills_before)
        if ended.reason is EndReason.USER_ERROR:
            self._reporter.update(failed_at=find_failing_line(self._reporter.recent_output(), spec.user_code))
        self._peers.dismiss()
        self._reporter.update(phase="uploading")
        # The result needs no checkpoint, and a store that has no room for both should get the result.
        if ended.reason is EndReason.SUCCEEDED:
            self._checkpoints.stop_retrying()
        else:
            self._checkpoints.upload()
        self._checkpoints.wait()
        return ended

    def _start_trainer(self, prepared: PreparedMachine, trainer_command: Sequence[str] | None) -> Trainer:
        if prepared.spec.task.job.command:
            self._reporter.update(phase="training")
            self._script = ScriptProcess(prepared.spec, prepared.environment, self._reporter.log)
            self._is_script_running = True
            return self._script
        self._reporter.update(phase="loading")
        command = trainer_command or (prepared.python, *TRAINER)
        return TrainerProcess(command, prepared.spec, prepared.environment, self._reporter.log)

    def _supervise(self, trainer: Trainer) -> int:
        """Handle the trainer's events until it exits, and return its status."""
        try:
            while True:
                status = trainer.exit_status()
                if status is not None:
                    return status
                with suppress(queue.Empty):
                    self._handle(trainer.events.get(timeout=0.1), trainer)
                self._steer(trainer)
        finally:
            self._is_script_running = False
            trainer.kill()

    def _explain_end(self, status: int, oom_kills_before: int) -> Ended:
        ended = explain_exit(
            "the command" if self._script else "the trainer",
            status,
            said=self._reported_end,
            stop=self._watchdog.hang or self._requested_stop or self._preemption(),
            last_lines=last_words(self._reporter.recent_output(), self._reporter.tail()),
            oom_killed=count_oom_kills() > oom_kills_before,
        )
        script_output = self._reporter.recent_output() if self._script else ""
        return self._peers.find_root_cause(ended, script_output)

    def _handle(self, event: Event, trainer: Trainer) -> None:
        self._sampler.observe(event)
        if isinstance(event, Stepped):
            self._watchdog.record_progress(event.seconds)
        elif not isinstance(event, Unsaved):
            self._watchdog.record_progress()
        match event:
            case Entered(phase=phase):
                self._reporter.update(phase=phase)
                if phase == "training" and not self._step_times_s:
                    self._saved_at = time.monotonic()
            case Stepped():
                self._on_step(event)
                if self._drill and self._drill.step == event.step:
                    self._run_drill(self._drill, trainer)
            case Evaluated():
                self._on_evaluation(event)
            case Resumed(receipt=receipt):
                self._reporter.update(receipt=receipt)
                self._reporter.log(str(receipt))
            case Finished(summary=summary, scores=scores, peak_gib=peak_gib):
                loss = (scores or {}).get("loss")
                summary = summary.but(answers=tuple(map(self._without_secrets, summary.answers)))
                self._reporter.update(summary=summary, scores_after=scores, eval_loss_after=loss, peak_gib=peak_gib)
            case Saved():
                self._on_save(event, trainer)
            case Unsaved(obstacle=obstacle):
                self._reporter.report_unsaved("command", obstacle)
            case Noted(text=text):
                self._reporter.note(text)
            case Ended():
                # The first one counts, since one process's failure makes the others fail too.
                self._reported_end = self._reported_end or event
                self._kill_within(EXIT_GRACE_S)

    def _without_secrets(self, answer: Answer) -> Answer:
        return answer.but(**{name: self._reporter.sanitize(text) for name, text in answer if text})

    def _on_step(self, event: Stepped) -> None:
        reporter = self._reporter
        metrics = event.metrics
        self._step_times_s.append(event.seconds)
        reporter.update(
            phase="training",
            step=event.step,
            total_steps=event.total_steps,
            seconds_per_step=typical_step_s(self._step_times_s, self._cycle_steps),
            peak_gib=event.peak_gib,
        )
        if metrics:
            reporter.record_metrics(event.step, {"step_s": event.seconds, **metrics})
        if "tokens" in metrics and not self._script:
            reporter.update(tokens=(reporter.heartbeat.tokens or 0) + round(metrics["tokens"]))
        if "loss" in metrics:
            reporter.update(loss=metrics["loss"], reward=metrics.get("reward", reporter.heartbeat.reward))
            shown = _format_scores({name: metrics[name] for name in ("loss", "reward") if name in metrics})
            total_steps = event.total_steps or self._spec.task.total_steps
            reporter.log(f"step {event.step}/{total_steps}  {shown}  {event.seconds:.2f} s")

    def _on_evaluation(self, event: Evaluated) -> None:
        scores = event.scores
        if event.step == 0:
            self._reporter.update(scores_before=scores, eval_loss_before=scores.get("loss"))
        if not event.again:
            self._reporter.record_metrics(event.step, {f"eval_{name}": score for name, score in scores.items()})
            self._reporter.log(f"step {event.step}/{self._spec.task.total_steps}  held-out {_format_scores(scores)}")

    def _on_save(self, event: Saved, trainer: Trainer) -> None:
        step = event.step
        self._save_s = event.seconds
        self._saved_at = time.monotonic()
        self._checkpoints.hold(step)
        stop = self._requested_stop
        if self._can_pay_for_upload() or (stop and stop.reason is not EndReason.BUDGET):
            self._checkpoints.upload()
        elif not stop:
            self._reporter.log(f"Step {step} stays on the machine: the budget has room for only one more upload.")
        if self._spec.assignment.every == Interval() and not self._script:
            due_in = span(self._save_interval_s())
            self._reporter.log(f"Saved step {step} in {event.seconds:.1f} s. The next is due in about {due_in}.")
        # A script without the callback shows its steps by its checkpoints alone.
        if self._script and not self._step_times_s:
            self._reporter.update(step=step)
            if self._drill and self._drill.step <= step:
                self._run_drill(self._drill, trainer)

    def _run_drill(self, drill: Drill, trainer: Trainer) -> None:
        """Lose the machine on purpose, with a notice or without one."""
        self._drill = None
        self._reporter.update(drill=drill)
        if drill.notice:
            os.kill(os.getpid(), signal.SIGTERM)
            while not self._notices.notice:
                time.sleep(0.01)
            self._steer(trainer)
        else:
            # Earlier checkpoints and the heartbeat go out first, so that the drill always ends the same way.
            self._checkpoints.wait()
            with_retries(self._reporter.flush)
            trainer.kill()
            os.kill(os.getpid(), signal.SIGKILL)

    def _steer(self, trainer: Trainer) -> None:
        """Ask the trainer to save or to stop if that is due, and kill it once its time is up."""
        if self._checkpoints.has_failed:
            self._checkpoints.wait()  # This raises the upload's error.
        if self._requested_stop is None:
            stop = self._reason_to_stop()
            if stop:
                self._request_stop(stop, trainer)
        if self._peers.failure:
            self._kill_within(PEER_GRACE_S)
        if self._notices.at_risk and not self._has_saved_for_risk:
            self._has_saved_for_risk = True
            self._reporter.log("Saving now: AWS says that this machine is at risk.")
            trainer.ask_to_save()
        if self._saved_at is not None and time.monotonic() - self._saved_at >= self._save_interval_s():
            self._saved_at = None
            trainer.ask_to_save()
        if _seconds_left(self._time_allowance()) <= 0 or time.monotonic() > self._kill_at:
            trainer.kill()

    def _request_stop(self, stop: Ended, trainer: Trainer) -> None:
        self._requested_stop = stop
        self._kill_within(STOP_GRACE_S)
        self._reporter.log(f"Saving and stopping: {stop.evidence}.")
        trainer.ask_to_stop()
        if self._script and self._script.was_signalled:
            self._peers.forward_stop_signal()

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _save_interval_s(self) -> float:
        assignment = self._spec.assignment
        # The trainer itself keeps to an interval in steps, so that its saves fall on exactly those.
        if assignment.every.steps:
            return math.inf
        if assignment.every.seconds:
            return assignment.every.seconds
        size_gib = self._reporter.heartbeat.checkpoint_gib
        return assignment.terms.interval_s(self._save_s, self._checkpoints.upload_s, size_gib)

    def _reason_to_stop(self) -> Ended | None:
        """Say why the attempt must save and stop now, if it must."""
        control = self._reporter.control
        end = self._watchdog.hang or self._reason_to_give_up()
        if end:
            return end
        assignment = self._spec.assignment
        if not control.current_assignment(assignment.attempt):
            if assignment.started_at and utc_now() - assignment.started_at > STANDBY_LIMIT:
                return Ended(reason=EndReason.CANCELLED, evidence="it was never told to take over")
        elif control.moving:
            return Ended(reason=EndReason.CANCELLED, evidence="the run is moving to another machine")
        elif control.cancel:
            return Ended(reason=EndReason.CANCELLED, evidence="the run was cancelled")
        reserve_s = self._reserve_s()
        reserve_usd = 0 if self._is_publishing else assignment.reserve_usd(self._reporter.heartbeat)
        allowance = self._allowance_after(reserve_usd)
        if _seconds_left(allowance) <= reserve_s:
            return Ended(reason=allowance.reason, evidence=allowance.evidence)
        if self._token.left_s <= reserve_s:
            return EXPIRED
        return self._preemption() or self._peers.failure

    def _reason_to_give_up(self) -> Ended | None:
        """Say why the attempt can't even wait for the store any longer, if that is so."""
        if not self._reporter.control.assignment_for(self._spec.assignment.attempt):
            return Ended(reason=EndReason.CANCELLED, evidence="the controller has given this attempt up")
        allowance = self._time_allowance()
        if _seconds_left(allowance) <= 0:
            return Ended(reason=allowance.reason, evidence=allowance.evidence)
        return EXPIRED if self._token.left_s <= 0 else None

    def _preemption(self) -> Ended | None:
        """The notice that this node or another has been given, if any."""
        notice = self._notices.notice
        if notice:
            return Ended(reason=EndReason.PREEMPTED, evidence=notice)
        return self._peers.preemption

    def _reserve_s(self) -> float:
        """The time that is kept back for a last step, its save and its upload."""
        step_and_save_s = max(self._step_times_s, default=0) + (self._save_s or 0) + self._checkpoints.upload_s
        reserve_s = MIN_RESERVE_S + 4 * self._run.store.poll_s + 2 * step_and_save_s
        if self._is_script_running:
            # How long a user's own command takes to save is unknown. A short allowance gives up a third for it.
            total_s = _seconds_left(self._time_allowance()) + time.monotonic() - self._began_at
            reserve_s += min(STOP_GRACE_S, total_s / 3)
        return reserve_s

    def _can_pay_for_upload(self) -> bool:
        """Whether uploading a checkpoint would leave the reserve untouched."""
        assignment = self._spec.assignment
        heartbeat = self._reporter.heartbeat
        save_usd = assignment.save_usd(heartbeat)
        if not save_usd:
            return True
        allowance = self._allowance_after(save_usd + assignment.reserve_usd(heartbeat))
        return _seconds_left(allowance) > 0

    def _allowance_after(self, further_traffic_usd: float) -> Allowance:
        """The allowance that would be left after the traffic so far, and that much more."""
        assignment = self._reporter.assignment
        return assignment.allowance_after(self._traffic.total_usd(assignment) + further_traffic_usd)

    def _time_allowance(self) -> Allowance:
        """The allowance by time alone. Traffic makes the attempt stop sooner, and never cuts the last save short."""
        return self._reporter.assignment.allowance


def next_drill(assignment: Assignment, start_step: int) -> Drill | None:
    """Find the first drill after `start_step`.

    Of two at one step the kill goes first, because a notice saves that step and it never comes again.
    """
    ahead = (drill for drill in assignment.drills if drill.step > start_step)
    return min(ahead, key=lambda drill: (drill.step, drill.notice), default=None)


def _seconds_left(allowance: Allowance) -> float:
    if allowance.ends_at is None:
        return math.inf
    return (allowance.ends_at - utc_now()).total_seconds()


def _format_scores(scores: Scores) -> str:
    return "  ".join(f"{name} {score:.4f}" for name, score in scores.items())
