"""Starting, following and ending sweeps, and comparing runs."""

import time
from collections.abc import Callable, Iterable, Iterator

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.wording import dollars, listed
from orchestrator.control.client import POLL_S, controller_is_listening, fresh_database, ring, wake_controller
from orchestrator.job.load import JobPath, load_job
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.run.scores import scores_of
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from orchestrator.workflows.sweeps.comparison import Comparison, compare_runs
from orchestrator.workflows.sweeps.draft import SweepDraft, SweepPlan, draft_sweep
from orchestrator.workflows.sweeps.record import Sweep, Sweeps, runs_named
from orchestrator.workflows.sweeps.status import SweepStatus, sweep_status_of
from orchestrator.workflows.sweeps.trials import GridOption, read_grid_option

RUNS_COMPARED = 20


def sweep(
    job: JobPath,
    overrides: Overrides = (),
    *,
    grid: GridOption = (),
    rehearse: bool = False,
    review: Callable[[SweepPlan], None] | None = None,
) -> SweepStatus:
    """Start the trials that no earlier sweep has finished, and return without waiting for them.

    `review` is shown the plan before anything is stored or rented, and stops the sweep by raising.
    """
    database = fresh_database()
    draft = _draft(job, overrides, grid, database, rehearse)
    if review:
        review(draft.plan)
    if same := _going_already(Sweeps(database), draft.sweep):
        return sweep_status(same.id)
    draft.store()
    ring(launched=draft.own_runs)
    draft.add(database)
    wake_controller(launched=draft.own_runs)
    return sweep_status(draft.sweep.id)


def sweep_plan(job: JobPath, overrides: Overrides = (), *, grid: GridOption = (), rehearse: bool = False) -> SweepPlan:
    """What `sweep` would run, and its cost. Nothing is stored or rented."""
    return _draft(job, overrides, grid, Database(), rehearse).plan


def sweep_status(sweep: str) -> SweepStatus:
    return _status(sweeps := Sweeps(fresh_database()), _find(sweeps, sweep))


def sweep_watch(sweep: str) -> Iterator[SweepStatus]:
    """Its status a few times a second, until it has ended."""
    sweeps = Sweeps(fresh_database())
    while not (status := _status(sweeps, _find(sweeps, sweep))).ended_at:
        yield status
        time.sleep(2 * POLL_S)
        if not controller_is_listening():
            fresh_database()
    yield status


def sweep_cancel(sweep: str, *, now: bool = False) -> SweepStatus:
    """Have its trials save and stop, or with `now` delete their machines. This does not wait for either."""
    sweeps = Sweeps(Database())
    sweeps.cancel(_find(sweeps, sweep).id, now=now)
    return sweep_status(sweep)


def compare(runs: Iterable[str] = (), *, metric: str | None = None) -> Comparison:
    """Each of `runs` is a run, a sweep, or a job name for all its runs. Without any, the newest are compared."""
    references, sweeps = [runs] if isinstance(runs, str) else list(runs), Sweeps(fresh_database())
    found = runs_named(sweeps, references) if references else sweeps.database.newest(RUNS_COMPARED)
    if metric is None:
        metric = next((each.metric for each in map(sweeps.find, references) if each), None)
    else:
        known, metric = {name for run in found for name in scores_of(run).after}, metric.removeprefix("eval_")
        if known and metric not in known:
            fix = f"choose from {listed(sorted(known))}"
            raise BadInput(Mistake(f"none of these runs has measured {quoted(metric)}", fix, "--metric"))
    return compare_runs(found, metric, utc_now())


def is_a_sweep(reference: str) -> bool:
    return Sweeps(Database()).find(reference) is not None


def _draft(job: JobPath, overrides: Overrides, grid: GridOption, database: Database, rehearse: bool) -> SweepDraft:
    texts = as_texts(overrides)
    return draft_sweep(load_job(job, texts), texts, read_grid_option(grid), database, rehearsal=rehearse)


def _going_already(sweeps: Sweeps, wanted: Sweep) -> Sweep | None:
    """Raises `BadInput` if joining it would not give what was asked for."""
    runs = {trial.run for trial in wanted.trials}
    same = next((each for each in sweeps.open() if {trial.run for trial in each.trials} == runs), None)
    if same and same.cancelled:
        raise BadInput(
            Mistake(f"{same.id} has these trials, and is being cancelled", "run this again once it has ended")
        )
    if same and wanted.budget not in {None, same.budget}:
        budget = f"a budget of {dollars(same.budget)}" if same.budget else "no budget"
        fix = f"`orchestrate cancel {same.id}` saves them, and this command then goes on with the new budget"
        raise BadInput(Mistake(f"{same.id} is running these trials with {budget}", fix))
    return same


def _find(sweeps: Sweeps, reference: str) -> Sweep:
    if found := sweeps.find(reference):
        return found
    ids = [each.id for each in sweeps.newest(5)]
    fix = f"the newest are {listed(ids, 'and')}" if ids else "`orchestrate sweep` starts one"
    raise BadInput(Mistake(f"no sweep has the id {quoted(reference)}", fix))


def _status(sweeps: Sweeps, sweep: Sweep) -> SweepStatus:
    return sweep_status_of(sweep, sweeps.runs(sweep), utc_now())
