"""Ranks runs by a score and by their cost, and finds what tells them apart. No I/O."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import listed
from orchestrator.job.defaults import learning_rate
from orchestrator.job.spec import Section
from orchestrator.run.run import Run, State
from orchestrator.run.scores import default_metric, is_dpo_loss, paired_scores, scores_of, sign_of, yardstick
from orchestrator.run.status import standing_of
from orchestrator.workflows.sweeps.trials import SEED

_KEYS_NOT_COMPARED = ("name", "tags", "limits", "checkpoint", "output", "secrets", "sweep")


class ComparedRun(Frozen):
    """One row of a comparison."""

    rank: int | None
    """Null if it has not succeeded, or has no score that can be compared with the others."""
    id: str
    name: str
    state: State
    outcome: str
    """The state, or `queued` or `stopped early`."""
    standing: str
    """As in a run's status."""
    step: int
    score: float | None
    """For a run that has not succeeded, its latest."""
    interval: tuple[float, float] | None = None
    """That score's 95% interval."""
    base_score: float | None
    scores: dict[str, float]
    """All that it has, by name."""
    usd: float
    machine_s: float
    """The time of its attempts, without any wait for a machine."""
    best_value: bool
    """Whether every run that scores better has cost more."""
    rehearsal: bool
    settings: dict[str, str]
    """Those that differ between the runs."""


class Averaged(Frozen):
    """Runs that differ only in their seed."""

    settings: dict[str, str]
    runs: tuple[str, ...]
    mean: float
    deviation: float | None
    usd: float


class Comparison(Frozen):
    """Runs ranked by one score, with the settings in which they differ."""

    metric: str
    higher_is_better: bool
    differing: tuple[str, ...]
    runs: tuple[ComparedRun, ...]
    """Best first."""
    over_seeds: tuple[Averaged, ...]
    """Best first, after which come the settings that lack a seed. Empty if no setting was repeated."""
    best: str | None
    """The first run of the best setting."""
    notes: tuple[str, ...]


def compare_runs(
    runs: Sequence[Run], metric: str | None, now: datetime, never_best: Collection[str] = ()
) -> Comparison:
    """Rank runs by `metric`, or by the usual score of the first one's method."""
    if not metric:
        metric = default_metric(runs[0].job) if runs else "loss"
    sign = sign_of(metric)
    all_settings = [_settings_of(run) for run in runs]
    differing = _differing_keys(runs, all_settings)
    unranked = [
        _make_row(run, metric, {key: settings.get(key, "") for key in differing}, now)
        for run, settings in zip(runs, all_settings, strict=True)
    ]
    unlike = _with_another_kind_of_score(runs, metric)
    rows = _rank([row for row in unranked if row.id not in unlike], sign)
    rows += [row for row in unranked if row.id in unlike]
    ranked = {row.id: row for row in rows if row.rank}
    ranked_runs = [run for run in runs if run.id in ranked]
    averages = []
    if SEED in differing:
        averages = _average_over_seeds([ranked[run.id] for run in ranked_runs], sign)
    notes = list(_caveats(ranked_runs, metric, is_averaged=bool(averages)))
    if unlike:
        problem = f"DPO's loss measures something else than SFT's, so this leaves out {listed(unlike, 'and')}."
        notes.append(f"{problem} `orchestrate eval` gives runs of any method the same scores.")
    in_order = [run_id for average in averages for run_id in average.runs] or ranked
    return Comparison(
        metric=metric,
        higher_is_better=sign > 0,
        differing=tuple(differing),
        runs=tuple(rows),
        over_seeds=tuple(averages),
        best=next((run_id for run_id in in_order if run_id not in never_best), None),
        notes=tuple(notes),
    )


def _with_another_kind_of_score(runs: Sequence[Run], metric: str) -> list[str]:
    """List the runs whose score only shares its name with that of the first run that has one."""
    scored = [run for run in runs if metric in scores_of(run).after]
    return [run.id for run in scored if is_dpo_loss(run, metric) != is_dpo_loss(scored[0], metric)]


def _differing_keys(runs: Sequence[Run], all_settings: Sequence[dict[str, str]]) -> list[str]:
    """List the keys in which the runs differ, without those that only follow from others."""
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    differing = [key for key in keys if len({settings.get(key, "") for settings in all_settings}) > 1]
    # Other files, another seed or another holdout explain other rows.
    if any(key.startswith("data.") or key == SEED for key in differing):
        differing = [key for key in differing if key != "data"]
    # The default warm-up only follows the number of steps.
    if all("train.warmup" in run.workload.defaulted for run in runs):
        differing = [key for key in differing if key != "train.warmup"]
    return differing


def _rank(rows: Sequence[ComparedRun], sign: int) -> list[ComparedRun]:
    """Sort the rows, best first, and give a rank to those that have succeeded with a score."""

    def order(row: ComparedRun) -> tuple[bool, float, float]:
        badness = math.inf if row.score is None else -sign * row.score
        return not _can_be_ranked(row), badness, row.usd

    ranked = []
    cheapest_usd = math.inf
    for rank, row in enumerate(sorted(rows, key=order), start=1):
        if _can_be_ranked(row):
            ranked.append(row.but(rank=rank, best_value=row.usd < cheapest_usd))
            cheapest_usd = min(cheapest_usd, row.usd)
        else:
            ranked.append(row)
    return ranked


def _can_be_ranked(row: ComparedRun) -> bool:
    return row.state == "succeeded" and row.score is not None


def _make_row(run: Run, metric: str, settings: dict[str, str], now: datetime) -> ComparedRun:
    scored = scores_of(run)
    pair = paired_scores(run).get(metric)
    return ComparedRun(
        rank=None,
        id=run.id,
        name=run.name,
        state=run.state,
        outcome=_outcome(run),
        standing=standing_of(run),
        step=run.last_step,
        score=scored.after.get(metric),
        interval=pair.tuned_interval if pair else None,
        base_score=scored.before.get(metric),
        scores=scored.after,
        usd=run.usd(now),
        machine_s=sum(((attempt.ended_at or now) - attempt.started_at).total_seconds() for attempt in run.attempts),
        best_value=False,
        rehearsal=run.rehearsal,
        settings=settings,
    )


def _outcome(run: Run) -> str:
    if run.queued:
        return "queued"
    if run.stopped_early and run.state == "cancelled":
        return "stopped early"
    return run.state


def _settings_of(run: Run) -> dict[str, str]:
    """Give a run's job as dotted keys and texts, with short fingerprints of its model, data and code."""
    job = run.job.changed("train.learning_rate", learning_rate(run.job))
    for key, sources in (("data.train", job.data.sources), ("data.eval", job.data.eval_sources)):
        if isinstance(job.get(key), tuple):
            job = job.changed(key, {source.name: source.but(name=None) for source in sources})
    settings = dict(_flatten("", job))
    model = run.workload.model
    if model and model.revision:
        settings["model"] += f"@{model.revision[:7]}"
    return settings | {"data": run.workload.data_fingerprint[:8], "code": run.workload.code_fingerprint[:8]}


def _flatten(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, Section | dict):
        yield key, _as_text(value)
        return
    for name, inner in dict(value).items():
        if key or name not in _KEYS_NOT_COMPARED:
            yield from _flatten(f"{key}.{name}".lstrip("."), inner)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return json.dumps(value, default=str)


def _average_over_seeds(ranked: Sequence[ComparedRun], sign: int) -> list[Averaged]:
    """Average the runs that differ only in their seed, best first. Empty if no setting was repeated."""
    groups: dict[tuple[tuple[str, str], ...], list[ComparedRun]] = defaultdict(list)
    for row in ranked:
        without_seed = tuple((key, value) for key, value in row.settings.items() if key != SEED)
        groups[without_seed].append(row)
    if all(len(rows) == 1 for rows in groups.values()):
        return []
    averages = [_average(dict(settings), rows) for settings, rows in groups.items()]
    return sorted(averages, key=lambda average: (-len(average.runs), -sign * average.mean))


def _average(settings: dict[str, str], rows: Sequence[ComparedRun]) -> Averaged:
    scores = [row.score or 0 for row in rows]
    return Averaged(
        settings=settings,
        runs=tuple(row.id for row in rows),
        mean=statistics.fmean(scores),
        deviation=statistics.stdev(scores) if len(rows) > 1 else None,
        usd=sum(row.usd for row in rows),
    )


def _caveats(runs: Sequence[Run], metric: str, *, is_averaged: bool) -> Iterator[str]:
    seeds = len({run.job.train.seed for run in runs}) if is_averaged else 1
    if len(set(map(yardstick, runs))) > seeds:
        yield "These runs were not all scored on the same rows in the same way. data.eval fixes the rows."
    if metric.endswith("loss") and len({run.job.model for run in runs}) > 1:
        yield "A loss is per token, so it does not compare models with different tokenizers."
    if any(run.rehearsal for run in runs):
        yield "REHEARSAL: nothing was rented for those runs. Their dollars are this computer's time at cloud prices."


def read_metric(runs: Sequence[Run], typed: str) -> str:
    """Read a metric's name, and raise `BadInput` if the runs have measured only others."""
    metric = typed.removeprefix("eval_")
    known = {name for run in runs for name in scores_of(run).after}
    if known and metric not in known:
        fix = f"choose from {listed(sorted(known))}"
        raise BadInput(Mistake(f"none of these runs has measured {quoted(metric)}", fix, "--metric"))
    return metric
