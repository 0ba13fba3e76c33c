"""Starting, following and ending sweeps, and comparing runs."""

from collections.abc import Callable, Iterable, Iterator

from orchestrator.control.client import ControllerClient
from orchestrator.job.load import JobPath, load_job
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from orchestrator.workflows.sweeps.comparison import Comparison, compare_runs, read_metric
from orchestrator.workflows.sweeps.draft import SweepDraft, SweepPlan, draft_sweep, start_sweep
from orchestrator.workflows.sweeps.record import Sweeps, find_runs
from orchestrator.workflows.sweeps.trials import GridOption, read_grid_option
from orchestrator.workflows.sweeps.workflow import SweepStatus, SweepWorkflow

RUNS_COMPARED = 20
WATCH_EVERY_S = 0.5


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
    client = ControllerClient()
    draft = _draft(job, overrides, grid, client.refreshed(), rehearse)
    if review:
        review(draft.plan)
    return sweep_status(start_sweep(client, draft))


def sweep_plan(job: JobPath, overrides: Overrides = (), *, grid: GridOption = (), rehearse: bool = False) -> SweepPlan:
    """Show what `sweep` would run, and its cost. Nothing is stored or rented."""
    return _draft(job, overrides, grid, ControllerClient().database, rehearse).plan


def sweep_status(sweep: str) -> SweepStatus:
    """Describe a sweep as it is now, with its trials ranked."""
    return _workflow(ControllerClient().refreshed(), sweep).status(utc_now())


def sweep_watch(sweep: str) -> Iterator[SweepStatus]:
    """Yield a sweep's status a few times a second, until it has ended."""
    client = ControllerClient()
    status = _workflow(client.refreshed(), sweep).status(utc_now())
    while not status.ended_at:
        yield status
        client.pause(WATCH_EVERY_S)
        status = _workflow(client.database, sweep).status(utc_now())
    yield status


def sweep_cancel(sweep: str, *, now: bool = False) -> SweepStatus:
    """Have its trials save and stop, or with `now` delete their machines. This does not wait for either."""
    _workflow(ControllerClient().database, sweep).cancel(now=now)
    return sweep_status(sweep)


def compare(runs: Iterable[str] = (), *, metric: str | None = None) -> Comparison:
    """Rank runs by a score and by their cost.

    Each of `runs` is a run, a sweep, or a job name for all its runs. Without any, the newest are compared.
    """
    references = [runs] if isinstance(runs, str) else list(runs)
    sweeps = Sweeps(ControllerClient().refreshed())
    found = find_runs(sweeps, references) if references else sweeps.database.newest(RUNS_COMPARED)
    if metric is None:
        metric = next((sweep.metric for sweep in map(sweeps.find, references) if sweep), None)
    else:
        metric = read_metric(found, metric)
    return compare_runs(found, metric, utc_now())


def is_a_sweep(reference: str) -> bool:
    return Sweeps(ControllerClient().database).find(reference) is not None


def _draft(job: JobPath, overrides: Overrides, grid: GridOption, database: Database, rehearse: bool) -> SweepDraft:
    texts = as_texts(overrides)
    return draft_sweep(load_job(job, texts), texts, read_grid_option(grid), database, rehearsal=rehearse)


def _workflow(database: Database, reference: str) -> SweepWorkflow:
    return SweepWorkflow(database, Sweeps(database).require(reference))
