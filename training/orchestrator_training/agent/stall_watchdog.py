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

import psutil

from orchestrator.base.wording import span
from orchestrator.store.records import LAST_WORDS, LEASE, EndReason, utc_now
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.channel import AttemptSpec, Ended

BETWEEN_STEPS_S = 900.0
ELSEWHERE_S = 1800.0
UNKNOWN_PACE = 4
"""A CPU, or a command of the user's, gets this many times as long."""
SLOWEST_STEPS = 10
LOOK_EVERY_S = 10.0
BUSY_BYTES_PER_S = 100_000
"""Heartbeats stay far below this, and any download, upload or save that is worth waiting for is above it."""
DUMP_S = 2.0
FRAMES_SHOWN = 8


class StallWatchdog:
    """It works on a thread of its own, because the agent may be what hangs."""

    def __init__(
        self, spec: AttemptSpec, reporter: Reporter, give_up: Callable[[Ended], None], *, rented: bool
    ) -> None:
        self._spec, self._reporter, self._give_up, self._rented = spec, reporter, give_up, rented
        self._signs = 0
        self._slowest_step_s = 0.0
        self._verdict: Ended | None = None
        self._judging = threading.Lock()
        # A stack dump ends its process with SIGABRT, and a core file of a trainer could fill the disk.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        threading.Thread(target=self._watch, daemon=True).start()

    def progress(self, step_s: float = 0) -> None:
        self._signs += 1
        self._slowest_step_s = max(self._slowest_step_s, step_s)

    @property
    def verdict(self) -> Ended | None:
        with self._judging:
            return self._verdict

    def _limit_s(self) -> float:
        job = self._spec.task.job
        if job.limits.stall:
            return job.limits.stall.total_seconds()
        stepping = self._slowest_step_s and self._reporter.heartbeat.phase == "training"
        factor = UNKNOWN_PACE if job.command or self._spec.assignment.on_cpu else 1
        return max((BETWEEN_STEPS_S if stepping else ELSEWHERE_S) * factor, SLOWEST_STEPS * self._slowest_step_s)

    def _watch(self) -> None:
        last, since, moved = self._state(), time.monotonic(), _bytes_moved()
        while True:
            time.sleep(pause_s := min(LOOK_EVERY_S, self._limit_s() / 4))
            is_unheard = self._rented and self._reporter.unheard_s > LEASE.total_seconds()
            if self._is_overdue() or (is_unheard and not self._reporter.withdraw_heartbeat()):
                # Nothing that it does can be kept, and the controller counts on this to bound its cost.
                _signal(_children(), signal.SIGKILL)
                os._exit(0)
            before, moved = moved, _bytes_moved()
            is_busy = not self._is_computing() and abs(moved - before) > BUSY_BYTES_PER_S * pause_s
            is_held_up = self._reporter.heartbeat.phase == "uploading" and self._reporter.heartbeat.unsaved
            if (state := self._state()) != last or is_busy or is_held_up:
                last, since = state, time.monotonic()
            elif time.monotonic() - since > self._limit_s():
                self._judge()
                since = time.monotonic()

    def _is_overdue(self) -> bool:
        """While the allowance is a slice of the month's budget, the machine's own timer comes later."""
        ends_at = self._reporter.assignment.allowance.ends_at
        return bool(self._rented and ends_at and utc_now() > ends_at + LAST_WORDS)

    def _is_computing(self) -> bool:
        """Our trainer reports each batch, so there neither output nor an upload passes for progress."""
        return not self._spec.task.job.command and self._reporter.heartbeat.phase in {"training", "evaluating"}

    def _state(self) -> tuple[object, ...]:
        return self._reporter.heartbeat.phase, self._signs, self._is_computing() or self._reporter.lines_logged

    def _judge(self) -> None:
        said = f"there was no progress for {span(self._limit_s())} while {self._reporter.heartbeat.phase}"
        if not (children := _children()):
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            stack = "".join(reversed(traceback.format_stack(frame, FRAMES_SHOWN))).rstrip()
            self._give_up(self._verdict or Ended(reason=EndReason.HUNG, evidence=f"{said}\n{stack}"))
            return
        with self._judging:
            self._reporter.log(f"Dumping stacks: {said}.")
            # With PYTHONFAULTHANDLER, any Python prints its threads' stacks, the main one last.
            _signal([each for each in children if not _only_launches(each)], signal.SIGABRT, signal.SIGCONT)
            time.sleep(DUMP_S)
            lines = "\n".join(self._reporter.last_lines.copy()).rpartition("(most recent call first):")[2].splitlines()
            frames = [line for line in lines if 'File "' in line][:FRAMES_SHOWN]
            self._verdict = Ended(reason=EndReason.HUNG, evidence="\n".join((said, *frames)))
            _signal(children, signal.SIGKILL)


def _children() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [] if process.status() == psutil.STATUS_ZOMBIE else [process]
    return found


def _only_launches(process: psutil.Process) -> bool:
    """Once torchrun has started its processes, its own stack would only hide theirs."""
    with suppress(psutil.Error):
        names = {Path(word).name for word in process.cmdline()[:4]}
        return bool(names & {"torchrun", "torch.distributed.run"} and process.children())
    return False


def _signal(processes: list[psutil.Process], *numbers: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)


def _bytes_moved() -> int:
    """By the agent and all that it has started. macOS counts only for the whole computer."""
    if sys.platform != "linux":
        network = psutil.net_io_counters()
        return network.bytes_recv + network.bytes_sent if network else 0
    total = 0
    for process in (psutil.Process(), *_children()):
        with suppress(psutil.Error, OSError, ValueError):
            counters = process.io_counters()
            total += counters.read_chars + counters.write_chars + counters.read_bytes
    return total
