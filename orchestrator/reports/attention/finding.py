"""Gathers all that needs attention.

The dashboard can dismiss nothing, so whether a thing has been dealt with is told from the records.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime

from orchestrator.control.client import Doubt
from orchestrator.reports.attention.items import KEPT_FOR, Item, Urgency
from orchestrator.reports.attention.runs import going_runs, held_machine, single_runs, undeleted_machines
from orchestrator.reports.attention.workflows import night_items, pipeline_items, sweep_items
from orchestrator.reports.page import Card, Cell
from orchestrator.run.status import hold_of
from orchestrator.state.database import Database
from orchestrator.state.recent import RecentRun, recent_runs
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.schedules.advice import why_none_fires
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.sweeps.record import Sweep, Sweeps


def list_recent_runs(database: Database, now: datetime) -> list[RecentRun]:
    """List the runs that may need attention. One that was resumed after its workflow's end has no parent here."""
    since = now - KEPT_FOR
    workflows: list[Sweep | Pipeline] = [*Sweeps(database).since(since), *Pipelines(database).since(since)]
    ends = {workflow.id: workflow.ended_at or now for workflow in workflows}

    def has_outlived_its_parent(run: RecentRun) -> bool:
        if run.parent_kind == "night":
            return bool(run.attempts_before_resume)
        return bool(run.parent and run.ended_at and run.ended_at > ends.get(run.parent, since))

    return [run._replace(parent=None) if has_outlived_its_parent(run) else run for run in recent_runs(database, since)]


def find_attention(
    database: Database, recent: Sequence[RecentRun], doubts: Sequence[Doubt], now: datetime
) -> list[Item]:
    """List what needs attention: the most urgent first, and among equals the newest."""
    unsettled = database.unsettled()
    on_hold = [run for run in unsettled if hold_of(run, now)]
    held_ids = {run.id for run in on_hold}
    items = [
        *undeleted_machines(unsettled, now),
        *(_doubt(doubt, now) for doubt in (*doubts, *_unfired_schedules(database))),
        *(held_machine(run, now) for run in on_hold),
        *single_runs(database, [run for run in recent if run.id not in held_ids], now),
        *sweep_items(database, recent, now),
        *pipeline_items(database, now),
        *night_items(Schedules(database), now),
        *going_runs(unsettled, now),
    ]
    return sorted(items, key=lambda item: (item.urgency, now - item.at))


def _unfired_schedules(database: Database) -> Iterator[Doubt]:
    if any(not (schedule.paused or schedule.remote) for schedule in Schedules(database).all()):
        problem = why_none_fires()
        if problem:
            yield Doubt("Schedules may not fire", problem, "orchestrate controller install", hides_machines=False)


def _doubt(doubt: Doubt, now: datetime) -> Item:
    card = Card([Cell(doubt.title, "warning")], doubt.text, command=doubt.command, tone="warning")
    return Item(Urgency.UNWATCHED if doubt.hides_machines else Urgency.GOING, now, "", "", card)
