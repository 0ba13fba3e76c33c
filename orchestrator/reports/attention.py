"""What needs someone's attention, with its cause and the command that mends it.

The dashboard can dismiss nothing, so whether a thing has been dealt with is told from the records.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from enum import IntEnum, auto
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from orchestrator.base.wording import counted, rate
from orchestrator.control.client import Doubt
from orchestrator.reports.page import Card, Cell, Tone, run_cell, schedule_cell, state_cell
from orchestrator.reports.wording import format_age
from orchestrator.run.explanation import explain
from orchestrator.run.run import Run
from orchestrator.run.status import hold_of, standing_of, status_of, warnings_of_machines
from orchestrator.state.database import Database
from orchestrator.state.recent import RecentRun
from orchestrator.store.records import EndReason
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.schedules.advice import why_none_fires
from orchestrator.workflows.schedules.digest import WORDS
from orchestrator.workflows.schedules.record import OPEN, Night, Schedule, Schedules
from orchestrator.workflows.sweeps.record import Sweep, Sweeps

KEPT_FOR = timedelta(days=7)
"""After this, only a machine that may still be billed needs attention."""
LONGEST_LINE = 400


class Urgency(IntEnum):
    """The order of the list."""

    UNDELETED = auto()
    UNWATCHED = auto()
    HELD = auto()
    ENDED = auto()
    GOING = auto()
    REHEARSED = auto()


class Item(NamedTuple):
    """One thing that needs attention."""

    urgency: Urgency
    at: datetime
    name: str
    cause: str
    """In a word or two."""
    describe: Callable[[], Card]
    """It opens records, so it is called only for what is shown."""


def find_attention(
    database: Database, recent: Sequence[RecentRun], doubts: Sequence[Doubt], now: datetime
) -> list[Item]:
    """List what needs attention: the most urgent first, and among equals the newest."""
    unsettled = database.unsettled()
    on_hold = [run for run in unsettled if hold_of(run, now)]
    held_ids = {run.id for run in on_hold}
    items = [
        *_undeleted_machines(unsettled, now),
        *(_doubt(doubt, now) for doubt in (*doubts, *_unfired_schedules(database))),
        *(_held_machine(run, now) for run in on_hold),
        *_single_runs(database, [run for run in recent if run.id not in held_ids], now),
        *_sweeps(database, recent, now),
        *_pipelines(database, now),
        *_nights(Schedules(database), now),
        *_going_runs(unsettled, now),
    ]
    return sorted(items, key=lambda item: (item.urgency, now - item.at))


def _unfired_schedules(database: Database) -> Iterator[Doubt]:
    if any(not (schedule.paused or schedule.remote) for schedule in Schedules(database).all()):
        problem = why_none_fires()
        if problem:
            yield Doubt("Schedules may not fire", problem, "orchestrate controller install", hides_machines=False)


def _doubt(doubt: Doubt, now: datetime) -> Item:
    card = Card([Cell(doubt.title, "warning")], doubt.text, command=doubt.command, tone="warning")
    return Item(Urgency.UNWATCHED if doubt.hides_machines else Urgency.GOING, now, "", "", lambda: card)


def _undeleted_machines(unsettled: Sequence[Run], now: datetime) -> Iterator[Item]:
    """Yield one item for them all, since one command mends them all."""
    runs = [run for run in unsettled if run.undeleted(now)]
    if not runs:
        return
    first, *more = warnings_of_machines(runs, now)
    title = [Cell(f"{counted(1 + len(more), 'machine')} not deleted", "bad"), run_cell(runs[0].id)]
    text = f"{first} So may {len(more):,} more." if more else first
    why = explain(runs[0], now)
    card = Card(title, text, advice=why.advice, command=why.command or "", tone="bad")
    yield Item(Urgency.UNDELETED, now, "", "", lambda: card)


def _held_machine(run: Run, now: datetime) -> Item:
    card = _run_card(run, now)
    hold = hold_of(run, now)
    assert hold, "its machine is held"
    price = "" if run.rehearsal else f", and bills {rate(hold.usd_per_hour)}"
    advice = (
        f"Its machine is held until {hold.until.astimezone():%H:%M}{price}. "
        f"`orchestrate cancel {run.id}` ends that, and `orchestrate why {run.id}` says what mends the run."
    )
    card = card._replace(advice=advice, command=f"orchestrate exec {run.id} -- nvidia-smi")
    return Item(Urgency.HELD, run.ended_at or now, run.name, _words(run.cause), lambda: card)


def _single_runs(database: Database, recent: Sequence[RecentRun], now: datetime) -> Iterator[Item]:
    """Yield the runs that belong to no workflow. Those of one job that went the same way are one item."""
    own = [run for run in recent if run.parent is None]
    launches = _Launches()
    for run in own:
        if run.state != "cancelled":
            launches.add(_job_of(run), run.rehearsal, run.created_at)
    alike: dict[object, list[RecentRun]] = defaultdict(list)
    for run in own:
        if not run.ended_at or run.is_removed or launches.has_one_after(_job_of(run), run.rehearsal, run.ended_at):
            continue
        if _has_broken_off(run) or (run.state == "succeeded" and run.has_loose_ends and _is_stranded(database, run)):
            alike[_job_of(run), run.rehearsal, run.cause].append(run)
    for runs in alike.values():
        last = max(runs, key=lambda run: run.ended_at or now)
        cause = "not delivered" if last.state == "succeeded" else _words(last.cause)
        describe = partial(_alike_runs_card, database, last.id, len(runs) - 1, now)
        yield Item(_urgency(last.rehearsal), last.ended_at or now, last.name, cause, describe)


class _Launches:
    """When each job was last launched. A launch after a failure is the answer to it, and one beside it is not."""

    def __init__(self) -> None:
        self._last: dict[tuple[object, bool], datetime] = {}

    def add(self, job: object, rehearsal: bool, at: datetime) -> None:
        self._last[job, rehearsal] = max(at, self._last.get((job, rehearsal), at))

    def has_one_after(self, job: object, rehearsal: bool, moment: datetime) -> bool:
        """A rehearsal is no answer to a real failure."""
        return any(self._last.get((job, kind), moment) > moment for kind in (False, rehearsal))


def _job_of(run: RecentRun) -> object:
    return run.name, run.launched_by, run.evaluates


def _has_broken_off(run: RecentRun) -> bool:
    """Whether it has ended without a result, and nobody has asked for that."""
    return run.state in {"failed", "stopped"} and run.cause not in {"adopted", EndReason.CANCELLED}


def _is_stranded(database: Database, recent: RecentRun) -> bool:
    """Whether a result has failed to reach its folder or the Hub."""
    run = database.get(recent.id)
    return not (run.replaced_by or run.workload.evaluates) and bool(run.verdict or not run.delivered)


def _alike_runs_card(database: Database, run_id: str, others: int, now: datetime) -> Card:
    card = _run_card(database.get(run_id), now)
    return card._replace(text=f"{card.text} So did {others:,} more of this name." if others else card.text)


def _run_card(run: Run, now: datetime) -> Card:
    why = explain(run, now)
    state = state_cell(standing_of(run))
    text = why.summary
    if run.state == "succeeded":
        text = "It is trained, but its result has not got to where it belongs."
    if why.file:
        text += f" It was raised at {why.file}:{why.line}."
    title = _title(run_cell(run.id)._replace(text=run.name), state, run.ended_at, run.rehearsal, now)
    return Card(title, text, _shorten(why.evidence), why.advice, why.command or "", _tone_of(state))


def _sweeps(database: Database, recent: Sequence[RecentRun], now: datetime) -> Iterator[Item]:
    """Yield one item for a sweep, however many of its trials have failed."""
    # One without a folder belongs to a night, which speaks for it.
    sweeps = [sweep for sweep in Sweeps(database).since(now - KEPT_FOR) if sweep.output_dir and not sweep.cancelled]
    launches = _Launches()
    for sweep in sweeps:
        launches.add((sweep.name, sweep.launched_on), sweep.rehearsal, sweep.created_at)
    trials_by_sweep: dict[str | None, list[RecentRun]] = defaultdict(list)
    for run in recent:
        if not run.is_removed:
            trials_by_sweep[run.parent].append(run)
    for sweep in sweeps:
        if launches.has_one_after((sweep.name, sweep.launched_on), sweep.rehearsal, sweep.ended_at or now):
            continue
        trials = trials_by_sweep[sweep.id]
        broken = [trial for trial in trials if _is_missing_from(sweep, trial)]
        at = sweep.ended_at or max((trial.ended_at or now for trial in broken), default=now)
        best = database.get(sweep.best) if sweep.best and sweep.message else None
        if best and not (best.delivered or best.removed):
            card = _sweep_card(sweep, "It is over, but its best result is not in its folder.", now)
            card = card._replace(evidence=_shorten(sweep.message), command=f"orchestrate fetch {best.id}")
            yield Item(_urgency(sweep.rehearsal), at, sweep.name, "not delivered", partial(_as_it_is, card))
        elif broken:
            ((cause, _),) = Counter(trial.cause for trial in broken).most_common(1)
            example = next(trial.id for trial in broken if trial.cause == cause)
            describe = partial(_broken_sweep_card, database, sweep, broken, example, now)
            yield Item(_urgency(sweep.rehearsal), at, sweep.name, _words(cause), describe)
        elif sweep.message and trials and not sweep.best:
            card = _sweep_card(sweep, sweep.message, now)._replace(command=f"orchestrate status {sweep.id}")
            yield Item(_urgency(sweep.rehearsal), at, sweep.name, "no score", partial(_as_it_is, card))


def _is_missing_from(sweep: Sweep, trial: RecentRun) -> bool:
    """Whether a trial has left a gap in its sweep's answer."""
    if not _has_broken_off(trial):
        return False
    if trial.cause == EndReason.DIVERGED:  # That is an answer, unless there is no other.
        return bool(sweep.ended_at and not sweep.best)
    return trial.state == "failed" or bool(sweep.ended_at)  # A stopped one may yet get another share of the budget.


def _sweep_card(sweep: Sweep, text: str, now: datetime) -> Card:
    name = run_cell(sweep.id)._replace(text=f"Sweep {sweep.name}")
    state = state_cell(sweep.state)
    return Card(_title(name, state, sweep.ended_at, sweep.rehearsal, now), text, tone=_tone_of(state))


def _broken_sweep_card(
    database: Database, sweep: Sweep, broken: Sequence[RecentRun], example: str, now: datetime
) -> Card:
    why = explain(database.get(example), now)
    tally = " and ".join(f"{count:,} {state}" for state, count in Counter(trial.state for trial in broken).items())
    card = _sweep_card(sweep, f"Of {counted(len(sweep.trials), 'trial')}, {tally}. {example}: {why.summary}", now)
    advice = f"Running the sweep again pays for no saved step twice. For that trial alone: {why.advice}"
    return card._replace(evidence=_shorten(why.evidence), advice=advice, command=why.command or "")


def _pipelines(database: Database, now: datetime) -> Iterator[Item]:
    store = Pipelines(database)
    pipelines = [pipeline for pipeline in store.since(now - KEPT_FOR) if pipeline.output_dir and not pipeline.cancelled]
    launches = _Launches()
    for pipeline in pipelines:
        launches.add((pipeline.name, pipeline.launched_on), pipeline.rehearsal, pipeline.created_at)
    for pipeline in pipelines:
        at = pipeline.ended_at or now
        job = pipeline.name, pipeline.launched_on
        if not pipeline.message or launches.has_one_after(job, pipeline.rehearsal, at):
            continue
        stage = database.get(pipeline.current)
        card = None if stage.removed else _pipeline_card(pipeline, stage, now)
        if card:
            cause = {"running": "waiting", "succeeded": "not delivered"}.get(pipeline.state, pipeline.state)
            if stage.state in {"failed", "stopped"}:
                cause = _words(stage.cause)
            yield Item(_urgency(pipeline.rehearsal), at, pipeline.name, cause, partial(_as_it_is, card))


def _pipeline_card(pipeline: Pipeline, stage: Run, now: datetime) -> Card | None:
    """Describe a pipeline that has something to say, or return None if that has been mended."""
    name = run_cell(pipeline.id)._replace(text=f"Pipeline {pipeline.name}")
    state = state_cell(pipeline.state)
    title = _title(name, state, pipeline.ended_at, pipeline.rehearsal, now)
    card = Card(title, _shorten(pipeline.message), command=f"orchestrate status {pipeline.id}", tone=_tone_of(state))
    if pipeline.state == "running":
        return card
    if pipeline.state == "succeeded":
        command = _what_delivers(stage, pipeline.hub_repo)
        return card._replace(command=command) if command else None
    if not stage.at_rest:
        return None
    if stage.state not in {"failed", "stopped"}:
        return card._replace(advice=f"`orchestrate resume {pipeline.id}` goes on from there.")
    mend = _run_card(stage, now)
    return mend._replace(title=title, text=f"Stage {stage.stage}: {mend.text}")


def _what_delivers(run: Run, hub_repo: str | None) -> str | None:
    """Give the command that brings a workflow's result to where it is still missing."""
    if not (run.delivered or run.remote):
        return f"orchestrate fetch {run.id}"
    if hub_repo and not run.rehearsal and not (run.publication and run.publication.url):
        return shlex.join(["orchestrate", "publish", run.id, "--repo", hub_repo])
    return None


def _nights(schedules: Schedules, now: datetime) -> Iterator[Item]:
    """Yield an item for each schedule whose last night has gone wrong. Pausing it puts that aside."""
    for schedule in schedules.all():
        nights = () if schedule.paused else schedules.nights(schedule.name, now - KEPT_FOR)
        concluded = [night for night in nights if night.state not in (*OPEN, "skipped")]
        streak = list(takewhile(lambda night: not night.published, concluded))
        card = _night_card(schedules, schedule, streak[0], now) if streak else None
        if card:
            last = streak[0]
            if len(streak) > 1:
                card = card._replace(text=f"{card.text} Nothing was published for {len(streak):,} nights in a row.")
            cause = "not published" if last.state == "passed" else WORDS.get(last.state, last.state)
            at = last.ended_at or last.due
            yield Item(_urgency(schedule.rehearse), at, schedule.name, cause, partial(_as_it_is, card))


def _night_card(schedules: Schedules, schedule: Schedule, night: Night, now: datetime) -> Card | None:
    """Describe a night that has published nothing, or return None if someone has seen to it."""
    runs = schedules.runs(night)
    if runs and all(run.removed for run in runs):
        return None
    name = schedule_cell(schedule.name)._replace(text=f"Schedule {schedule.name}")
    state = state_cell(night.state, WORDS.get(night.state))
    title = _title(name, state, night.ended_at, schedule.rehearse, now)
    dashes = ["--"] if schedule.name.startswith("-") else []
    again = shlex.join(["orchestrate", "schedule", "run", *dashes, schedule.name])
    due = f"The night of {schedule.local(night.due):%a %H:%M}"
    card = Card(title, f"{due}: {_shorten(night.reason).rstrip('.')}.", command=again, tone=_tone_of(state))
    if night.result:
        result = schedules.database.get(night.result)
        if night.state == "passed":
            command = _what_delivers(result, result.job.output.hub_repo)
            return card._replace(command=command) if command else None
        if result.delivered or result.publication:
            return None
        advice = "The last good result stays in place. To look at this one:"
        return card._replace(advice=advice, command=f"orchestrate fetch {result.id} --to {result.id}")
    if any(not run.at_rest for run in runs) or _was_resumed_after(night, runs):
        return None
    broken = next((run for run in runs if run.state in {"failed", "stopped"} and not run.removed), None)
    if broken:
        why = explain(broken, now)
        advice = f"`orchestrate why {broken.id}` says what mends it. Then:"
        return card._replace(text=f"{due}: {why.summary}", evidence=_shorten(why.evidence), advice=advice)
    if runs and all(run.state == "cancelled" for run in runs) and schedule.overlap != "replace":
        return None
    return card._replace(advice="This runs a night now:")


def _was_resumed_after(night: Night, runs: Sequence[Run]) -> bool:
    """Whether one of a failed night's runs has since been brought to a good end."""
    ends = (run.ended_at for run in runs if run.state == "succeeded")
    return any(end and night.ended_at and end > night.ended_at for end in ends)


def _going_runs(unsettled: Sequence[Run], now: datetime) -> Iterator[Item]:
    """Yield the runs that are held up by more than a wait for spot, or waste their GPU. Like ones are one item."""
    alike: dict[tuple[str, object], list[Run]] = defaultdict(list)
    for run in unsettled:
        if run.at_rest:
            continue
        if run.waiting and run.waiting.kind != "spot_capacity":
            alike["held up", (run.waiting.kind, run.waiting.subjects)].append(run)
        elif run.current and run.current.heartbeat and run.current.heartbeat.unsaved:
            alike["not saving", run.name].append(run)
        elif run.current and status_of(run, now).idle_gpu:
            alike["idle GPU", run.name].append(run)
    for (cause, _), (run, *others) in alike.items():
        describe = partial(_going_card, run, cause, len(others), now)
        yield Item(Urgency.GOING, run.waiting_since or run.created_at, run.name, cause, describe)


def _going_card(run: Run, cause: str, others: int, now: datetime) -> Card:
    card = _run_card(run, now)
    idle = status_of(run, now).idle_gpu
    if idle and cause == "idle GPU":
        card = card._replace(text=idle.text, advice="", command=f"orchestrate status {run.id}")
    return card._replace(text=f"{card.text} The same goes for {counted(others, 'more run')}." if others else card.text)


def _title(name: Cell, state: Cell, at: datetime | None, rehearsal: bool, now: datetime) -> list[Cell]:
    remarks = (format_age(at, now) if at else "", "a rehearsal" if rehearsal else "")
    return [name, state, Cell(", ".join(filter(None, remarks)), "dim")]


def _urgency(rehearsal: bool) -> Urgency:
    return Urgency.REHEARSED if rehearsal else Urgency.ENDED


def _tone_of(state: Cell) -> Tone:
    return "bad" if state.tone == "bad" else "warning"


def _words(cause: str | None) -> str:
    return (cause or "").replace("_", " ")


def _shorten(text: str) -> str:
    """Keep the first line, which says what happened, and the last, where a traceback names its error."""
    first, *others = [line.strip() for line in text.strip().split("\n")]
    kept = [first, *(line for line in others[-1:] if line not in first)]
    return "\n".join(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}…" for line in kept)


def _as_it_is(card: Card) -> Card:
    return card
