"""Finds what depends on a run: other runs, and sweeps, pipelines and schedules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.submit.bundle import starting_models
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.sweeps.record import Sweeps

Tie = Literal["starts_from", "evaluates", "machine", "sweep", "pipeline", "night", "champion", "baseline"]

_TEXTS: dict[Tie, str] = {
    "starts_from": "run {} starts from it",
    "evaluates": "run {} has yet to score it",
    "machine": "run {} is taking over its machine",
    "sweep": "{} has yet to choose among its trials",
    "pipeline": "{} is still going, and has it as a stage",
    "night": "a night of the schedule {} has yet to judge or publish it",
    "champion": "it is the last good run of the schedule {}",
    "baseline": "the schedule {} starts each night from it",
}


class Dependant(NamedTuple):
    """A run or a workflow that depends on a run."""

    tie: Tie
    name: str
    is_unfinished: bool = True
    """Whether it is going or can be resumed. Otherwise it needs only the run's result."""

    def __str__(self) -> str:
        return _TEXTS[self.tie].format(self.name)


def find_dependants(database: Database, others: Iterable[Run]) -> dict[str, list[Dependant]]:
    """List, by a run's id, those of `others` and all the workflows that depend on it."""
    ties = [tie for other in others for tie in _needs_of_run(other)]
    dependants: dict[str, list[Dependant]] = defaultdict(list)
    for run_id, dependant in dict.fromkeys((*ties, *_needs_of_workflows(database))):
        dependants[run_id].append(dependant)
    return dependants


def dependants_of(database: Database, run: Run) -> list[Dependant]:
    return find_dependants(database, database.mentioning(run.id))[run.id]


def _needs_of_run(run: Run) -> Iterator[tuple[str, Dependant]]:
    if run.removed or run.cause == "adopted":
        return
    is_unfinished = not (run.state == "succeeded" and run.settled)
    if run.workload.evaluates:
        if is_unfinished:
            yield run.workload.evaluates, Dependant("evaluates", run.id)
    else:
        # A folder that a run has filled may be filled anew, and then only that run's store has the model.
        delivered_by = [model.provenance.run for model in starting_models(run.workload) if model.provenance]
        for earlier in filter(None, (run.starts_from, *delivered_by)):
            yield earlier, Dependant("starts_from", run.id, is_unfinished)
    if run.offered:
        yield run.offered.run, Dependant("machine", run.id)
    # The order that tells the machine of its new run lies in the store of its last.
    attempt = run.current
    if attempt and attempt.rental.inherited and not attempt.heartbeat:
        yield attempt.rental.inherited.run, Dependant("machine", run.id)


def _needs_of_workflows(database: Database) -> Iterator[tuple[str, Dependant]]:
    for sweep in Sweeps(database).open():
        yield from ((trial.run, Dependant("sweep", sweep.id)) for trial in sweep.trials)
    for pipeline in Pipelines(database).open():
        yield from ((stage.run, Dependant("pipeline", pipeline.id)) for stage in pipeline.stages)
    schedules = Schedules(database)
    for schedule in schedules.all():
        for night in schedules.open(schedule.name):
            yield from ((run_id, Dependant("night", schedule.name)) for run_id in night.runs)
        for night in schedules.nights(schedule.name):
            if night.state == "passed" and night.result and database.get(night.result).rehearsal == schedule.rehearse:
                yield night.result, Dependant("champion", schedule.name, is_unfinished=False)
                break
