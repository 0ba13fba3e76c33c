"""Finds the weights of one step in a run's store: in its result, as its best, or in a checkpoint."""

import json
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import listed
from orchestrator.run.missing_files import require_files, require_unexpired
from orchestrator.run.run import Run
from orchestrator.run.scores import summary_of
from orchestrator.store.base import Store
from orchestrator.store.manifests import MANIFEST, checkpoints
from orchestrator.store.run_store import best_prefix, result_prefix


class StoredStep(NamedTuple):
    """Where in the store the weights of a step are."""

    step: int
    prefix: str
    inside: str = ""
    """The subfolder that holds them."""
    is_best: bool = False


def find_step(run: Run, store: Store, step: int | None) -> StoredStep:
    """Find that step, or without one the best. Raises `BadInput` if the store does not have it."""
    require_files(run)
    stored = _stored_steps(run, store)
    found = next((kept for kept in stored if (kept.is_best if step is None else kept.step == step)), None)
    if found:
        return found
    steps = sorted({kept.step for kept in stored})
    fix = f"choose --step {listed(map(str, steps))}" if steps else "it has saved nothing yet"
    if step is not None:
        require_unexpired(run, "the checkpoints", fix)
        problem = f"run {run.id} has kept no weights of step {step}"
        raise BadInput(Mistake(problem, f"{fix}; checkpoint.keep says how many checkpoints stay", "--step"))
    problem = f"run {run.id} has not been evaluated along the way, so no step is known to be its best"
    raise BadInput(Mistake(problem, f"{fix}; evaluation.every has a run keep its best", "--best"))


def _stored_steps(run: Run, store: Store) -> list[StoredStep]:
    """List what the store has, with the smallest download of a step first."""
    stored = []
    summary = summary_of(run) if run.state == "succeeded" else None
    best_step = summary.best_step if summary else None
    if summary and run.latest:
        attempt = run.latest.number
        stored.append(StoredStep(summary.step, result_prefix(attempt), is_best=summary.step == best_step))
        if best_step and store.get(best_prefix(attempt) + MANIFEST):
            stored.append(StoredStep(best_step, best_prefix(attempt), is_best=True))
    for checkpoint in checkpoints(store):
        stored.append(StoredStep(checkpoint.step, checkpoint.prefix))
        step = None if run.job.command else _best_step_in(store, checkpoint.prefix)
        if step:
            best_step = best_step or step
            stored.append(StoredStep(step, checkpoint.prefix, "best", is_best=step == best_step))
    return stored


def _best_step_in(store: Store, prefix: str) -> int | None:
    try:
        return int(json.loads(store.get(f"{prefix}files/progress.json") or b"")["best"]["step"])
    except (ValueError, KeyError, TypeError):
        return None
