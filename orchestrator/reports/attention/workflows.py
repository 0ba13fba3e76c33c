"""The sweeps, pipelines and schedules that need attention. Each is one item, which speaks for its runs."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import takewhile

from orchestrator.base.wording import counted
from orchestrator.reports.attention.items import (
    KEPT_FOR,
    Item,
    Launches,
    card_title,
    has_broken_off,
    run_card,
    shorten,
    tone_of,
    urgency_of,
)
from orchestrator.reports.page import Card, run_cell, schedule_cell, state_cell
from orchestrator.reports.wording import format_cause
from orchestrator.run.explanation import explain
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.state.recent import RecentRun
from orchestrator.store.records import EndReason
from orchestrator.workflows.pipelines.advice import explain_stage
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.schedules.digest import WORDS
from orchestrator.workflows.schedules.record import OPEN, Night, Schedule, Schedules
from orchestrator.workflows.sweeps.record import Sweep, Sweeps


def sweep_items(database: Database, recent: Sequence[RecentRun], now: datetime) -> Iterator[Item]:
    """Yield one item for a sweep, however many of its trials have failed."""
    # One without a folder belongs to a night, which speaks for it.
    sweeps = [sweep for sweep in Sweeps(database).since(now - KEPT_FOR) if sweep.output_dir and not sweep.cancelled]
    launches = Launches()
    for sweep in sweeps:
        launches.add(_job_of(sweep), sweep.rehearsal, sweep.created_at)
    # A trial that an earlier sweep has paid for still has that as its parent.
    runs = {run.id: run for run in recent if run.parent and not run.is_removed}
    for sweep in sweeps:
        if launches.has_one_after(_job_of(sweep), sweep.rehearsal, sweep.ended_at or now):
            continue
        trials = [runs[trial.run] for trial in sweep.trials if trial.run in runs]
        broken = [trial for trial in trials if _is_missing_from(sweep, trial)]
        at = sweep.ended_at or max((trial.ended_at or now for trial in broken), default=now)
        best = database.get(sweep.best) if sweep.best and sweep.message else None
        if best and not (best.delivered or best.removed):
            card = _sweep_card(sweep, "It is over, but its best result is not in its folder.", now)
            card = card._replace(evidence=shorten(sweep.message), command=f"orchestrate fetch {best.id}")
            yield Item(urgency_of(sweep.rehearsal), at, sweep.name, "not delivered", card)
        elif broken:
            ((cause, _),) = Counter(trial.cause for trial in broken).most_common(1)
            example = next(trial.id for trial in broken if trial.cause == cause)
            describe = partial(_broken_sweep_card, database, sweep, broken, example, now)
            yield Item(urgency_of(sweep.rehearsal), at, sweep.name, format_cause(cause), describe)
        elif sweep.message and trials and not sweep.best:
            card = _sweep_card(sweep, sweep.message, now)._replace(command=f"orchestrate status {sweep.id}")
            yield Item(urgency_of(sweep.rehearsal), at, sweep.name, "no score", card)


def _job_of(workflow: Sweep | Pipeline) -> tuple[str | None, ...]:
    """Two projects may use one name, but they deliver to different folders."""
    return workflow.name, workflow.launched_on, workflow.output_dir


def _is_missing_from(sweep: Sweep, trial: RecentRun) -> bool:
    """Whether a trial has left a gap in its sweep's answer."""
    if not has_broken_off(trial):
        return False
    if trial.cause == EndReason.DIVERGED:  # That is an answer, unless there is no other.
        return bool(sweep.ended_at and not sweep.best)
    return trial.state == "failed" or bool(sweep.ended_at)  # A stopped one may yet get another share of the budget.


def _sweep_card(sweep: Sweep, text: str, now: datetime) -> Card:
    name = run_cell(sweep.id)._replace(text=f"Sweep {sweep.name}")
    state = state_cell(sweep.state)
    return Card(card_title(name, state, sweep.ended_at, sweep.rehearsal, now), text, tone=tone_of(state))


def _broken_sweep_card(
    database: Database, sweep: Sweep, broken: Sequence[RecentRun], example: str, now: datetime
) -> Card:
    why = explain(database.get(example), now)
    tally = " and ".join(f"{count:,} {state}" for state, count in Counter(trial.state for trial in broken).items())
    card = _sweep_card(sweep, f"Of {counted(len(sweep.trials), 'trial')}, {tally}. {example}: {why.summary}", now)
    card = card._replace(evidence=shorten(why.evidence))
    if why.cause not in {EndReason.USER_ERROR, EndReason.DIVERGED}:
        advice = f"Running the sweep again pays for no saved step twice. For that trial alone: {why.advice}"
        return card._replace(advice=advice, command=why.command or "")
    mend = "Mend the job" if why.cause is EndReason.USER_ERROR else "Change the job or the values that are tried"
    advice = f"{mend}, and run the sweep again."
    if not sweep.command:
        return card._replace(advice=f"{advice} This has the whole error:", command=f"orchestrate logs {example}")
    advice += f" `orchestrate logs {example}` has the whole error."
    return card._replace(advice=advice, command=shlex.join(sweep.command))


def pipeline_items(database: Database, now: datetime) -> Iterator[Item]:
    store = Pipelines(database)
    pipelines = [pipeline for pipeline in store.since(now - KEPT_FOR) if pipeline.output_dir]
    launches = Launches()
    for pipeline in pipelines:
        launches.add(_job_of(pipeline), pipeline.rehearsal, pipeline.created_at)
    for pipeline in pipelines:
        at = pipeline.ended_at or now
        is_given_up = pipeline.cancelled or pipeline.state == "cancelled"
        if is_given_up or not pipeline.message or launches.has_one_after(_job_of(pipeline), pipeline.rehearsal, at):
            continue
        stage = database.get(pipeline.current)
        card = None if stage.removed else _pipeline_card(pipeline, stage, now)
        if card:
            cause = {"running": "waiting", "succeeded": "not delivered"}.get(pipeline.state, pipeline.state)
            if stage.state in {"failed", "stopped"}:
                cause = format_cause(stage.cause)
            yield Item(urgency_of(pipeline.rehearsal), at, pipeline.name, cause, card)


def _pipeline_card(pipeline: Pipeline, stage: Run, now: datetime) -> Card | None:
    """Describe a pipeline that has something to say, or return None if that has been mended."""
    name = run_cell(pipeline.id)._replace(text=f"Pipeline {pipeline.name}")
    state = state_cell(pipeline.state)
    title = card_title(name, state, pipeline.ended_at, pipeline.rehearsal, now)
    card = Card(title, shorten(pipeline.message), command=f"orchestrate status {pipeline.id}", tone=tone_of(state))
    if pipeline.state == "running":
        return card
    if pipeline.state == "succeeded":
        command = _what_delivers(stage, pipeline.hub_repo)
        return card._replace(command=command) if command else None
    if not stage.at_rest:
        return None
    was_resumed = bool(stage.ended_at and pipeline.ended_at and stage.ended_at > pipeline.ended_at)
    if stage.state not in {"failed", "stopped"}:
        text = f"Stage {stage.stage} has since {'succeeded' if stage.state == 'succeeded' else 'been cancelled'}."
        card = card._replace(text=text) if was_resumed else card
        return card._replace(advice="This goes on from there:", command=f"orchestrate resume {pipeline.id}")
    if was_resumed:  # It has an item of its own.
        return None
    why = explain_stage(pipeline, stage, now)
    mend = run_card(stage, now)
    return mend._replace(
        title=title, text=f"Stage {stage.stage}: {mend.text}", advice=why.advice, command=why.command or ""
    )


def _what_delivers(run: Run, hub_repo: str | None) -> str | None:
    """Give the command that brings a workflow's result to where it is still missing."""
    if not (run.delivered or run.remote):
        return f"orchestrate fetch {run.id}"
    if hub_repo and not run.rehearsal and not (run.publication and run.publication.url):
        return shlex.join(["orchestrate", "publish", run.id, "--repo", hub_repo])
    return None


def night_items(schedules: Schedules, now: datetime) -> Iterator[Item]:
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
            yield Item(urgency_of(schedule.rehearse), at, schedule.name, cause, card)


def _night_card(schedules: Schedules, schedule: Schedule, night: Night, now: datetime) -> Card | None:
    """Describe a night that has published nothing, or return None if someone has seen to it."""
    runs = schedules.runs(night)
    if runs and all(run.removed for run in runs):
        return None
    name = schedule_cell(schedule.name)._replace(text=f"Schedule {schedule.name}")
    state = state_cell(night.state, WORDS.get(night.state))
    title = card_title(name, state, night.ended_at, schedule.rehearse, now)
    dashes = ["--"] if schedule.name.startswith("-") else []
    again = shlex.join(["orchestrate", "schedule", "run", *dashes, schedule.name])
    due = f"The night of {schedule.local(night.due):%a %H:%M}"
    card = Card(title, f"{due}: {shorten(night.reason).rstrip('.')}.", command=again, tone=tone_of(state))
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
        return card._replace(text=f"{due}: {why.summary}", evidence=shorten(why.evidence), advice=advice)
    if runs and all(run.state == "cancelled" for run in runs) and schedule.overlap != "replace":
        return None
    return card._replace(advice="This runs a night now:")


def _was_resumed_after(night: Night, runs: Sequence[Run]) -> bool:
    """Whether one of a failed night's runs has since been brought to a good end."""
    ends = (run.ended_at for run in runs if run.state == "succeeded")
    return any(end and night.ended_at and end > night.ended_at for end in ends)
