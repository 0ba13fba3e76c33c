"""Condenses any number of readings and steps into records of a bounded size. No I/O, and no clock of its own."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from orchestrator.store.readings import MOST_POINTS, Activity, History, MachineReading, Readings
from orchestrator.store.records import Phase
from orchestrator_training.channel import Stepped

FIRST_POINT_S = 10.0
LATEST_S = 30.0
ACTIVITY_S = 1200.0
SILENT_START_S = 1200.0
"""A command that reports neither steps nor checkpoints is taken to be starting up for this long."""
RATE_STEPS = 20
RATE_S = 30.0
"""Fast steps are timed for at least this long, since a command's events arrive in bunches."""
TIMED_CYCLES = 10
TOKEN_TOTALS = ("num_input_tokens_seen", "num_tokens")
"""The running totals that transformers and TRL log."""

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Point:
    """The readings of one stretch of time."""

    percent_sum: float = 0
    percent_count: int = 0
    gpu_gib: float | None = None
    host_gib: float | None = None

    def __add__(self, other: "_Point") -> "_Point":
        return _Point(
            self.percent_sum + other.percent_sum,
            self.percent_count + other.percent_count,
            _most((self.gpu_gib, other.gpu_gib)),
            _most((self.host_gib, other.host_gib)),
        )


@dataclass(frozen=True)
class _Totals:
    """The seconds that have gone into each kind of work so far."""

    training_s: float = 0
    saving_s: float = 0
    evaluating_s: float = 0
    between_steps_s: float = 0
    rewards_s: float = 0
    cpu_s: float = 0


class _Sample(NamedTuple):
    at_s: float
    reading: MachineReading
    totals: _Totals


class Recorder:
    """Keeps what is measured of one attempt. Times are seconds since `began_at`."""

    def __init__(self, began_at: datetime) -> None:
        self._began_at = began_at
        self._every_s = FIRST_POINT_S
        self._points: list[_Point] = []
        self._peak = MachineReading().fullest_gpu
        self._latest: deque[_Sample] = deque()
        self._window: deque[_Sample] = deque()
        """The latest samples of the training itself."""
        self._totals = _Totals()
        self._sampled_at_s = 0.0
        self._step: int | None = None
        self._unpaused_s = 0.0
        """The time of the latest step, less all saves and evaluations until then."""
        self._has_saved = False
        self._is_finished = False
        self._has_paused = False
        """Whether a save or an evaluation has followed the latest step."""
        self._activity: Activity | None = None

    def add_step(self, at_s: float, event: Stepped, *, is_last: bool) -> None:
        """Count a step. A command's callback reports one twice if it is logged."""
        if event.step == self._step:
            return
        totals = self._totals
        unpaused_s = at_s - totals.saving_s - totals.evaluating_s
        if self._step is None:
            self._window.clear()
        else:
            self._totals = replace(
                totals,
                between_steps_s=totals.between_steps_s + unpaused_s - self._unpaused_s - event.seconds,
                rewards_s=totals.rewards_s + event.rewards_s,
            )
        self._unpaused_s = unpaused_s
        self._step = event.step
        self._is_finished = is_last
        self._has_paused = False

    def add_checkpoint(self) -> None:
        self._has_saved = True

    def add(self, at_s: float, reading: MachineReading, phase: Phase, cpu_s: float = 0) -> Readings:
        """Take in a reading, with the CPU time since the last one, and return all that is known now."""
        elapsed_s = at_s - self._sampled_at_s
        self._sampled_at_s = at_s
        totals = self._totals
        self._totals = replace(
            totals,
            training_s=totals.training_s + elapsed_s * (phase == "training"),
            saving_s=totals.saving_s + elapsed_s * (phase == "saving"),
            evaluating_s=totals.evaluating_s + elapsed_s * (phase == "evaluating"),
            cpu_s=totals.cpu_s + cpu_s,
        )
        sample = _Sample(at_s, reading, self._totals)
        _keep(self._latest, sample, LATEST_S)
        if self._is_training(phase):
            _keep(self._window, sample, ACTIVITY_S)
        # Only the next step shows that a pause was part of the training. After an early stop, none comes.
        if not self._has_paused:
            self._activity = self._sum_up_window()
        self._has_paused |= self._step is not None and phase != "training"
        self._add_to_history(at_s, reading)
        self._peak = max(self._peak, reading.fullest_gpu, key=lambda gpu: -1 if gpu.used_gib is None else gpu.used_gib)
        return Readings(
            latest=self._smoothed(reading),
            history=self._history(),
            gpu_peak_gib=self._peak.used_gib,
            gpu_total_gib=self._peak.total_gib,
            activity=self._activity,
        )

    def _is_training(self, phase: Phase) -> bool:
        """Whether start-up is over, and the last step is still to come."""
        if self._is_finished or phase not in {"training", "saving", "evaluating"}:
            return False
        return self._step is not None or self._has_saved or self._totals.training_s > SILENT_START_S

    def _add_to_history(self, at_s: float, reading: MachineReading) -> None:
        while at_s >= MOST_POINTS * self._every_s:
            self._points = [sum(self._points[first : first + 2], _Point()) for first in range(0, len(self._points), 2)]
            self._every_s *= 2
        place = int(at_s // self._every_s)
        self._points += [_Point()] * (place + 1 - len(self._points))
        percent = reading.gpu_percent
        point = _Point(percent or 0, int(percent is not None), reading.fullest_gpu.used_gib, reading.host_gib)
        self._points[place] += point

    def _history(self) -> History:
        points = self._points
        percents = [round(point.percent_sum / point.percent_count) if point.percent_count else None for point in points]
        return History(
            began_at=self._began_at,
            every_s=self._every_s,
            gpu_percent=_unless_all_null(percents),
            gpu_gib=_unless_all_null([point.gpu_gib for point in points]),
            host_gib=_unless_all_null([point.host_gib for point in points]),
        )

    def _smoothed(self, reading: MachineReading) -> MachineReading:
        gpus = [
            gpu if gpu.percent is None else gpu.but(percent=round(fmean(_percents_of(place, self._latest)), 1))
            for place, gpu in enumerate(reading.gpus)
        ]
        return reading.but(gpus=tuple(gpus))

    def _sum_up_window(self) -> Activity | None:
        window = self._window
        if len(window) < 2 or not window[-1].reading.gpus:
            return None
        first, last = window[0].totals, window[-1].totals
        seconds = window[-1].at_s - window[0].at_s
        percents = [_percents_of(place, window) for place in range(len(window[-1].reading.gpus))]
        is_known = all(2 * len(of_gpu) > len(window) for of_gpu in percents)
        between_steps_s = max(last.between_steps_s - first.between_steps_s, 0)
        return Activity(
            seconds=round(seconds, 1),
            gpu_percents=tuple(round(fmean(of_gpu), 1) for of_gpu in percents) if is_known else (),
            gpu_gib=_most(sample.reading.fullest_gpu.used_gib for sample in window),
            saving_s=round(last.saving_s - first.saving_s, 1),
            evaluating_s=round(last.evaluating_s - first.evaluating_s, 1),
            between_steps_s=None if self._step is None else round(between_steps_s, 1),
            rewards_s=round(last.rewards_s - first.rewards_s, 1),
            busy_cores=round((last.cpu_s - first.cpu_s) / seconds, 2) if seconds else 0,
        )


class TokenRate:
    """Works out the tokens a second over the latest steps, with all that has happened between them."""

    def __init__(self, *, is_command: bool) -> None:
        self._is_command = is_command
        self._totals: deque[tuple[float, float]] = deque()

    def add(self, at_s: float, step_s: float, metrics: Mapping[str, float]) -> float | None:
        """Take in what a step has logged, and return the rate if it is known."""
        totals = self._totals
        if self._is_command:
            total = next((metrics[name] for name in TOKEN_TOTALS if metrics.get(name)), None)
            if total is not None and not (totals and total == totals[-1][1]):
                # Two events that arrive together were at least a step apart.
                totals.append((max(at_s, totals[-1][0] + step_s) if totals else at_s, total))
        elif "tokens" in metrics:
            if not totals:
                totals.append((at_s - step_s, 0))
            totals.append((at_s, totals[-1][1] + metrics["tokens"]))
        while len(totals) > RATE_STEPS + 1 and at_s - totals[1][0] >= RATE_S:
            totals.popleft()
        if not totals:
            return None
        (first_s, first_total), (last_s, last_total) = totals[0], totals[-1]
        if last_s <= first_s or last_total <= first_total:
            return None
        return round((last_total - first_total) / (last_s - first_s), 1)


def typical_step_s(step_times_s: Sequence[float], cycle_steps: int) -> float:
    """Give the median time of a step. GRPO generates once in a cycle of steps, so each cycle gives its mean."""
    newest_first = list(reversed(step_times_s))
    cycles = max(len(newest_first) // cycle_steps, 1)
    return median(fmean(newest_first[cycle * cycle_steps : (cycle + 1) * cycle_steps]) for cycle in range(cycles))


def _keep(samples: deque[_Sample], newest: _Sample, seconds: float) -> None:
    """Add a sample, and drop those that are more than so many seconds older."""
    samples.append(newest)
    while newest.at_s - samples[0].at_s > seconds:
        samples.popleft()


def _percents_of(place: int, samples: Iterable[_Sample]) -> list[float]:
    gpus = (sample.reading.gpus[place] for sample in samples if place < len(sample.reading.gpus))
    return [gpu.percent for gpu in gpus if gpu.percent is not None]


def _most(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _unless_all_null(values: Sequence[Value | None]) -> tuple[Value | None, ...]:
    return tuple(values) if any(value is not None for value in values) else ()
