"""Starting, following and ending sweeps, and comparing runs."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from orchestrator.base.wording import counted
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.job.load import JobPath, load_job
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.market.accounts import owner
from orchestrator.planning.examine import refuse_stages
from orchestrator.results.delivery import collect_result
from orchestrator.store.records import utc_now
from orchestrator.submit.pricing import trains_here
from orchestrator.workflows.sweeps.comparison import Comparison, compare_runs, read_metric
from orchestrator.workflows.sweeps.draft import SweepDraft, SweepPlan, draft_sweep, start_sweep
from orchestrator.workflows.sweeps.record import Sweep, Sweeps, find_runs, metric_of
from orchestrator.workflows.sweeps.requests import CancelSweep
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
    remote: bool | None = None,
    review: Callable[[SweepPlan], None] | None = None,
) -> SweepStatus:
    """Start the trials that no earlier sweep has finished, and return without waiting for them.

    `review` is shown the plan before anything is stored or rented, and stops the sweep by raising.
    """
    client, draft = _draft(job, overrides, grid, rehearse=rehearse, remote=remote, refreshed=True)
    if review:
        review(draft.plan)
    return sweep_status(start_sweep(client, draft))


def sweep_plan(
    job: JobPath,
    overrides: Overrides = (),
    *,
    grid: GridOption = (),
    rehearse: bool = False,
    remote: bool | None = None,
) -> SweepPlan:
    """Show what `sweep` would run, and its cost. Nothing is stored or rented."""
    return _draft(job, overrides, grid, rehearse=rehearse, remote=remote, refreshed=False)[1].plan


def sweep_status(sweep: str) -> SweepStatus:
    """Describe a sweep, with its trials ranked. `sweep` is its id, the start of that, or its job's name."""
    client, found = _find(sweep, refreshed=True)
    return SweepWorkflow(client.database, found).status(utc_now())


def sweep_watch(sweep: str) -> Iterator[SweepStatus]:
    """Yield a sweep's status a few times a second, until it has ended.

    The best result of a remote controller's sweep is then fetched, if this computer has started it.
    """
    client, found = _find(sweep, refreshed=True)
    while not found.ended_at:
        yield SweepWorkflow(client.database, found).status(utc_now())
        client.pause(WATCH_EVERY_S)
        found = Sweeps(client.database).get(found.id)
    if found.remote and found.launched_on == owner() and found.best and found.output_dir and not found.cancelled:
        best = client.database.get(found.best)
        if not (best.delivered and best.output_dir == found.output_dir):
            best = collect_result(client.database, best, Path(found.output_dir), may_step_aside=best.rehearsal)
            found = found.but(message=best.verdict)
    yield SweepWorkflow(client.database, found).status(utc_now())


def sweep_cancel(sweep: str, *, now: bool = False) -> SweepStatus:
    """Have its trials save and stop, or with `now` delete their machines. This does not wait, and takes no name."""
    client, found = _find(sweep, refreshed=False, by_name=False)
    client.submit(CancelSweep(sweep=found.id, now=now))
    return sweep_status(found.id)


def compare(runs: Iterable[str] = (), *, metric: str | None = None) -> Comparison:
    """Rank runs by a score and by their cost.

    Each of `runs` is a run, a sweep, or a job name for all its runs. Without any, the newest are compared.
    """
    references = [runs] if isinstance(runs, str) else list(runs)
    database = Clients().view()
    if references:
        sweeps = Sweeps(database)
        found = find_runs(sweeps, references)
        return compare_runs(found, read_metric(found, metric) if metric else metric_of(sweeps, references), utc_now())
    found = [run for run in database.newest(RUNS_COMPARED) if not run.workload.evaluates]
    comparison = compare_runs(found, metric and read_metric(found, metric), utc_now())
    older = database.count() - RUNS_COMPARED
    if older <= 0:
        return comparison
    note = f"This leaves out {counted(older, 'older run')}. Name runs, sweeps or jobs to compare those."
    return comparison.but(notes=(*comparison.notes, note))


def is_a_sweep(reference: str) -> bool:
    return Sweeps(Clients().view(refreshed=False)).find(reference) is not None


def _draft(
    job: JobPath, overrides: Overrides, grid: GridOption, *, rehearse: bool, remote: bool | None, refreshed: bool
) -> tuple[ControllerClient, SweepDraft]:
    texts = as_texts(overrides)
    source = load_job(job, texts)
    refuse_stages(source)
    client = Clients().choose(remote, trains_here=trains_here(source.job, rehearsal=rehearse))
    if refreshed:
        client.refreshed()
    return client, draft_sweep(source, texts, read_grid_option(grid), client, rehearsal=rehearse)


def _find(reference: str, *, refreshed: bool, by_name: bool = True) -> tuple[ControllerClient, Sweep]:
    clients = Clients()
    found = Sweeps(clients.view(refreshed=refreshed)).require(reference, by_name=by_name)
    return clients.choose(found.remote), found
