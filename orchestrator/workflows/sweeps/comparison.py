"""Ranks runs by a score and by their cost, and finds what tells them apart. No I/O."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import listed
from orchestrator.job.defaults import learning_rate
from orchestrator.job.spec import Section
from orchestrator.run.run import Run, State
from orchestrator.run.scores import default_metric, scores_of, sign_of, yardstick
from orchestrator.workflows.sweeps.trials import SEED

_BESIDE_THE_POINT = ("name", "tags", "limits", "checkpoint", "output", "secrets", "sweep")


class ComparedRun(Frozen):
    rank: int | None
    """Null if it has not succeeded, or has no score."""
    id: str
    name: str
    state: State
    outcome: str
    """The state, or `queued` or `stopped early`."""
    step: int
    score: float | None
    """For a run that has not succeeded, its latest."""
    base_score: float | None
    usd: float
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


def compare_runs(runs: Sequence[Run], metric: str | None, now: datetime) -> Comparison:
    metric = metric or (default_metric(runs[0].job) if runs else "loss")
    sign, facts = sign_of(metric), [_facts(run) for run in runs]
    keys = dict.fromkeys(key for each in facts for key in each)
    differing = [key for key in keys if len({each.get(key) for each in facts}) > 1]
    # Other files, another seed or another holdout explain other rows.
    if any(key.startswith("data.") or key == SEED for key in differing):
        differing = [key for key in differing if key != "data"]
    # The default warm-up only follows the number of steps.
    if all("train.warmup" in run.workload.defaulted for run in runs):
        differing = [key for key in differing if key != "train.warmup"]
    rows = [
        _row(run, metric, {key: each.get(key, "") for key in differing}, now)
        for run, each in zip(runs, facts, strict=True)
    ]
    rows.sort(key=lambda row: (not _counts(row), math.inf if row.score is None else -sign * row.score, row.usd))
    cheapest = math.inf
    for number, row in enumerate(filter(_counts, rows.copy())):
        rows[number], cheapest = row.but(rank=number + 1, best_value=row.usd < cheapest), min(cheapest, row.usd)
    ranked = {row.id: row for row in rows if row.rank}
    averaged = _over_seeds([ranked[run.id] for run in runs if run.id in ranked], sign) if SEED in differing else []
    return Comparison(
        metric=metric,
        higher_is_better=sign > 0,
        differing=tuple(differing),
        runs=tuple(rows),
        over_seeds=tuple(averaged),
        best=averaged[0].runs[0] if averaged else next(iter(ranked), None),
        notes=tuple(_caveats([run for run in runs if run.id in ranked], metric, bool(averaged))),
    )


def _counts(row: ComparedRun) -> bool:
    return row.state == "succeeded" and row.score is not None


def _row(run: Run, metric: str, settings: dict[str, str], now: datetime) -> ComparedRun:
    scored = scores_of(run)
    is_cut = run.stopped_early and run.state == "cancelled"
    return ComparedRun(
        rank=None,
        id=run.id,
        name=run.name,
        state=run.state,
        outcome="queued" if run.queued else "stopped early" if is_cut else run.state,
        step=run.latest.last_step if run.latest else 0,
        score=scored.after.get(metric),
        base_score=scored.before.get(metric),
        usd=run.usd(now),
        best_value=False,
        rehearsal=run.rehearsal,
        settings=settings,
    )


def _facts(run: Run) -> dict[str, str]:
    facts = dict(_leaves("", run.job.changed("train.learning_rate", learning_rate(run.job))))
    revision = run.workload.model and run.workload.model.revision
    facts["model"] += f"@{revision[:7]}" if revision else ""
    return facts | {"data": run.workload.data_fingerprint[:8], "code": run.workload.code_fingerprint[:8]}


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Section | dict):
        for name, inner in dict(value).items():
            if key or name not in _BESIDE_THE_POINT:
                yield from _leaves(f"{key}.{name}".lstrip("."), inner)
    elif isinstance(value, tuple):
        yield key, ",".join(map(str, value))
    elif isinstance(value, float):
        yield key, f"{value:.12g}"
    else:
        yield key, "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


def _over_seeds(ranked: Sequence[ComparedRun], sign: int) -> list[Averaged]:
    groups: dict[tuple[tuple[str, str], ...], list[ComparedRun]] = defaultdict(list)
    for row in ranked:
        groups[tuple(item for item in row.settings.items() if item[0] != SEED)].append(row)
    averaged = [
        Averaged(
            settings=dict(settings),
            runs=tuple(row.id for row in rows),
            mean=statistics.fmean(scores := [row.score or 0 for row in rows]),
            deviation=statistics.stdev(scores) if len(rows) > 1 else None,
            usd=sum(row.usd for row in rows),
        )
        for settings, rows in groups.items()
    ]
    averaged.sort(key=lambda each: (-len(each.runs), -sign * each.mean))
    return averaged if averaged and len(averaged[0].runs) > 1 else []


def _caveats(runs: Sequence[Run], metric: str, is_averaged: bool) -> Iterator[str]:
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
