"""Tells a hang from slow work, and ends an attempt that is cut off from the store."""

import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from orchestrator.base.wording import span
from orchestrator.store.records import LEASE, OUTCOME_GRACE, EndReason, Phase, utc_now
from orchestrator_training.agent.exec_process import ExecProcess
from orchestrator_training.agent.own_io import OWN_IO, count_io_bytes
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.sampler import Sampler
from orchestrator_training.channel import AttemptSpec, Ended

STEP_LIMIT_S = 900.0
"""How long training may show no progress, once it has taken a step."""
OTHER_LIMIT_S = 1800.0
"""The same for any other phase."""
UNKNOWN_PACE_FACTOR = 4
"""A CPU, or a command of the user's, gets this many times as long."""
SLOWEST_STEP_FACTOR = 10
"""The limit is at least this many times the slowest step so far."""
CHECK_EVERY_S = 10.0
BUSY_BYTES_PER_S = 100_000
"""Heartbeats stay far below this, and any download, upload or save that is worth waiting for is above it."""
STACK_DUMP_S = 2.0
FRAMES_SHOWN = 8


class _Activity(NamedTuple):
    """What is compared between two checks. Any change is progress."""

    phase: Phase
    events: int
    lines_logged: int


class StallWatchdog:
    """Ends an attempt that hangs, and a rented machine that has outlasted its lease or its allowance.

    It works on a thread of its own, because the agent may be what hangs. In that case it calls `give_up`.
    """

    def __init__(
        self, spec: AttemptSpec, reporter: Reporter, sampler: Sampler, give_up: Callable[[Ended], None], *, rented: bool
    ) -> None:
        self._spec = spec
        self._reporter = reporter
        self._sampler = sampler
        self._give_up = give_up
        self._rented = rented
        self._events = 0
        self._slowest_step_s = 0.0
        self._hang: Ended | None = None
        self._hang_lock = threading.Lock()
        self._stopped = threading.Event()
        # A stack dump ends its process with SIGABRT, and a core file of a trainer could fill the disk.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (0, hard_limit))
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        """Stop watching, once the outcome is written."""
        self._stopped.set()

    def record_progress(self, step_s: float = 0) -> None:
        """Count a sign of progress. If it is a step, `step_s` is how long that took."""
        self._events += 1
        self._slowest_step_s = max(self._slowest_step_s, step_s)

    @property
    def hang(self) -> Ended | None:
        """The hang that was found, if any. While stacks are being dumped, this waits for them."""
        with self._hang_lock:
            return self._hang

    def _limit_s(self) -> float:
        job = self._spec.task.job
        if job.limits.stall:
            return job.limits.stall.total_seconds()
        is_stepping = self._slowest_step_s > 0 and self._reporter.heartbeat.phase == "training"
        limit_s = STEP_LIMIT_S if is_stepping else OTHER_LIMIT_S
        if job.command or self._spec.assignment.on_cpu:
            limit_s *= UNKNOWN_PACE_FACTOR
        return max(limit_s, SLOWEST_STEP_FACTOR * self._slowest_step_s)

    def _watch(self) -> None:
        last_activity = self._activity()
        progressed_at = time.monotonic()
        bytes_before = _bytes_moved(self._sampler)
        while True:
            pause_s = min(CHECK_EVERY_S, self._limit_s() / 4)
            if self._stopped.wait(pause_s):
                return
            if self._rented and (self._is_past_allowance() or self._is_cut_off()):
                # Nothing that it does can be kept, and the controller counts on this to bound its cost.
                _send_signals(_living_children(self._sampler), signal.SIGKILL)
                os._exit(0)
            bytes_now = _bytes_moved(self._sampler)
            is_transferring = not self._is_computing() and abs(bytes_now - bytes_before) > BUSY_BYTES_PER_S * pause_s
            bytes_before = bytes_now
            activity = self._activity()
            if activity != last_activity or is_transferring or self._is_waiting_for_store():
                last_activity = activity
                progressed_at = time.monotonic()
            elif time.monotonic() - progressed_at > self._limit_s():
                self._end_hang()
                progressed_at = time.monotonic()

    def _is_past_allowance(self) -> bool:
        # While the allowance is a slice of the month's budget, the machine's own timer comes later.
        ends_at = self._reporter.assignment.allowance.ends_at
        return ends_at is not None and utc_now() > ends_at + OUTCOME_GRACE

    def _is_cut_off(self) -> bool:
        """Whether the lease has run out, and the store is not merely full."""
        if self._reporter.seconds_since_heartbeat <= LEASE.total_seconds():
            return False
        return not self._reporter.withdraw_heartbeat()

    def _is_waiting_for_store(self) -> bool:
        heartbeat = self._reporter.heartbeat
        return heartbeat.phase == "uploading" and bool(heartbeat.unsaved)

    def _is_computing(self) -> bool:
        """Whether our trainer is at work. It reports each batch, so neither output nor an upload counts as progress."""
        return not self._spec.task.job.command and self._reporter.heartbeat.phase in {"training", "evaluating"}

    def _activity(self) -> _Activity:
        lines_logged = 0 if self._is_computing() else self._reporter.lines_logged
        return _Activity(self._reporter.heartbeat.phase, self._events, lines_logged)

    def _end_hang(self) -> None:
        """Find out where the work is stuck, and end it."""
        problem = f"there was no progress for {span(self._limit_s())} while {self._reporter.heartbeat.phase}"
        children = _living_children(self._sampler)
        if not children:
            own_hang = Ended(reason=EndReason.HUNG, evidence=f"{problem}\n{_main_thread_stack()}")
            self._give_up(self._hang or own_hang)
            return
        with self._hang_lock:
            self._reporter.log(f"Dumping stacks: {problem}.")
            workers = [child for child in children if not _is_launcher(child)]
            # With PYTHONFAULTHANDLER, any Python prints its threads' stacks, the main one last.
            _send_signals(workers, signal.SIGABRT, signal.SIGCONT)
            time.sleep(STACK_DUMP_S)
            _, _, last_stack = self._reporter.recent_output().rpartition("(most recent call first):")
            frames = [line for line in last_stack.splitlines() if 'File "' in line]
            self._hang = Ended(reason=EndReason.HUNG, evidence="\n".join((problem, *frames[:FRAMES_SHOWN])))
            _send_signals(children, signal.SIGKILL)


def _main_thread_stack() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(reversed(traceback.format_stack(frame, FRAMES_SHOWN))).rstrip()


def _living_children(sampler: Sampler) -> list[psutil.Process]:
    """List the processes of the attempt's work. A reading or an `exec` is neither its progress nor its hang."""
    living = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_aside = sampler.has_started(process) or ExecProcess.owns(process)
            if process.status() != psutil.STATUS_ZOMBIE and not is_aside:
                living.append(process)
    return living


def _is_launcher(process: psutil.Process) -> bool:
    """Whether it is a torchrun that has started its processes. Its own stack would only hide theirs."""
    with suppress(psutil.Error):
        names = {Path(word).name for word in process.cmdline()[:4]}
        return bool(names & {"torchrun", "torch.distributed.run"} and process.children())
    return False


def _send_signals(processes: list[psutil.Process], *numbers: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)


def _bytes_moved(sampler: Sampler) -> int:
    """Count the I/O of the agent and all that it has started. macOS counts only for the whole computer."""
    if sys.platform != "linux":
        network = psutil.net_io_counters()
        return network.bytes_recv + network.bytes_sent if network else 0
    return OWN_IO.count_bytes() + sum(map(count_io_bytes, _living_children(sampler)))
