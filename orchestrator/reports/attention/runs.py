"""The machines and the single runs that need attention."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from pathlib import PurePath

from orchestrator.base.wording import counted, rate
from orchestrator.reports.attention.items import (
    Item,
    Launches,
    Urgency,
    has_broken_off,
    run_card,
    urgency_of,
)
from orchestrator.reports.page import Card, Cell, run_cell
from orchestrator.reports.wording import format_cause
from orchestrator.run.explanation import explain
from orchestrator.run.run import Run
from orchestrator.run.status import hold_of, status_of, warnings_of_machines
from orchestrator.state.database import Database
from orchestrator.state.recent import RecentRun


def undeleted_machines(unsettled: Sequence[Run], now: datetime) -> Iterator[Item]:
    """Yield one item for them all, since one command mends them all."""
    runs = [run for run in unsettled if run.undeleted(now)]
    if not runs:
        return
    first, *more = warnings_of_machines(runs, now)
    title = [Cell(f"{counted(1 + len(more), 'machine')} not deleted", "bad"), run_cell(runs[0].id)]
    text = f"{first} So may {len(more):,} more." if more else first
    why = explain(runs[0], now)
    card = Card(title, text, advice=why.advice, command=why.command or "", tone="bad")
    yield Item(Urgency.UNDELETED, now, "", "", card)


def held_machine(run: Run, now: datetime) -> Item:
    card = run_card(run, now)
    hold = hold_of(run, now)
    assert hold, "its machine is held"
    price = "" if run.rehearsal else f", and bills {rate(hold.usd_per_hour)}"
    advice = (
        f"Its machine is held until {hold.until.astimezone():%H:%M}{price}. "
        f"`orchestrate cancel {run.id}` ends that, and `orchestrate why {run.id}` says what mends the run."
    )
    card = card._replace(advice=advice, command=f"orchestrate exec {run.id} -- nvidia-smi")
    return Item(Urgency.HELD, run.ended_at or now, run.name, format_cause(run.cause), card)


def single_runs(database: Database, recent: Sequence[RecentRun], now: datetime) -> Iterator[Item]:
    """Yield the runs that belong to no workflow. Those of one job that went the same way are one item."""
    own = [run for run in recent if run.parent is None]
    launches = Launches()
    for run in recent:
        if run.state != "cancelled":
            launches.add((_job_of(run), run.parent_kind), run.rehearsal, run.created_at)
    alike: dict[object, list[RecentRun]] = defaultdict(list)
    for run in own:
        if not run.ended_at or run.is_removed:
            continue
        # One that has outlived its workflow is also answered by the next such workflow.
        if any(
            launches.has_one_after((_job_of(run), kind), run.rehearsal, run.ended_at)
            for kind in (None, run.parent_kind)
        ):
            continue
        if has_broken_off(run) or (run.state == "succeeded" and run.has_loose_ends and _is_stranded(database, run)):
            alike[_job_of(run), run.rehearsal, run.cause].append(run)
    for runs in alike.values():
        last = max(runs, key=lambda run: run.ended_at or now)
        cause = "not delivered" if last.state == "succeeded" else format_cause(last.cause)
        describe = partial(_alike_runs_card, database, last.id, len(runs) - 1, now)
        yield Item(urgency_of(last.rehearsal), last.ended_at or now, last.name, cause, describe)


def _job_of(run: RecentRun) -> object:
    """Jobs of different projects often share a name, such as `sft`."""
    return run.name, PurePath(run.job_file).parent, run.launched_by, run.evaluates


def _is_stranded(database: Database, recent: RecentRun) -> bool:
    """Whether a result has failed to reach its folder or the Hub."""
    run = database.get(recent.id)
    return not (run.replaced_by or run.workload.evaluates) and bool(run.verdict or not run.delivered)


def _alike_runs_card(database: Database, run_id: str, others: int, now: datetime) -> Card:
    card = run_card(database.get(run_id), now)
    return card._replace(text=f"{card.text} So did {others:,} more of this name." if others else card.text)


def going_runs(unsettled: Sequence[Run], now: datetime) -> Iterator[Item]:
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
    card = run_card(run, now)
    idle = status_of(run, now).idle_gpu
    if idle and cause == "idle GPU":
        card = card._replace(text=idle.text, advice="", command=f"orchestrate status {run.id}")
    return card._replace(text=f"{card.text} The same goes for {counted(others, 'more run')}." if others else card.text)
