"""`orchestrate rm`: takes runs' files out of their stores, and keeps their records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.base.wording import listed
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.job.load import load_job, refuse
from orchestrator.market.accounts import Accounts, person
from orchestrator.results.copies import check_copies
from orchestrator.results.delivery import result_prefixes, run_id_in
from orchestrator.retention.contents import keys_to_remove
from orchestrator.retention.deleting import Contents, completion_of, delete_files, read_own_contents
from orchestrator.retention.dependants import Dependant, dependants_of
from orchestrator.retention.requests import RemoveRuns
from orchestrator.retention.rules import find_obstacles, taken_over
from orchestrator.run.run import Run, State
from orchestrator.run.status import standing_of
from orchestrator.state.database import Database
from orchestrator.store.base import Store
from orchestrator.store.records import utc_now
from orchestrator.submit.earlier_runs import find_named_run
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.pipelines.requests import CancelPipeline
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.sweeps.record import Sweeps
from orchestrator.workflows.sweeps.requests import CancelSweep

MACHINES_GO_WITHIN = timedelta(minutes=5)


class RunToRemove(Frozen):
    """A run whose files are about to go, as the user is asked about it."""

    id: str
    name: str
    state: State
    standing: str
    """As in a run's status."""
    bytes: int
    result_at: str | None
    """Where a whole copy of its result was found."""
    overridden: tuple[str, ...]
    """What would have kept it without `force`."""


class RemovedRun(Frozen):
    """What has come of removing one run."""

    id: str
    name: str
    freed_bytes: int = 0
    left_bytes: int = 0
    """Earlier versions and unfinished uploads that the store would not delete."""
    unknown: tuple[str, ...] = ()
    """The kinds of those that this login may not list."""
    problem: str | None = None
    """Why its files are not gone yet. It counts as removed all the same, and another `rm` finishes the work."""


class Removed(Frozen):
    """The answer of `orchestrate rm`."""

    runs: tuple[RemovedRun, ...]
    freed_bytes: int


class _Target(NamedTuple):
    run: Run
    contents: Contents
    result_at: str | None
    obstacles: list[Mistake]

    @property
    def shown(self) -> RunToRemove:
        run, sizes = self.run, self.contents.sizes
        return RunToRemove(
            id=run.id,
            name=run.name,
            state=run.state,
            standing=standing_of(run),
            bytes=sum(sizes[key] for key in keys_to_remove(run, sizes)),
            result_at=self.result_at,
            overridden=tuple(obstacle.problem for obstacle in self.obstacles),
        )


class _Named(NamedTuple):
    """The runs that a word means, and how to end the workflow that they are of, if that is still going."""

    runs: list[Run]
    cancel: CancelSweep | CancelPipeline | None = None


def rm(
    runs: str | Iterable[str], *, force: bool = False, review: Callable[[Sequence[RunToRemove]], object] | None = None
) -> Removed:
    """Remove the files of runs, sweeps or pipelines from their stores, for good. Their records and costs stay.

    Without `force`, nothing is removed if one is going, is needed by something that stays, or has the only copy of its
    result. With it, a run that is going loses its machine first. `review` is shown the runs, and may raise.
    """
    clients = Clients()
    accounts = Accounts()
    database = clients.view()
    named = [_find(clients, database, reference) for reference in ([runs] if isinstance(runs, str) else runs)]
    found = {run.id: run for meant in named for run in meant.runs}
    refuse(taken_over(run) for run in found.values() if run.cause == "adopted")
    baselines = list(_find_baselines(database))
    targets = [_inspect(run, database, baselines, found.keys(), accounts) for run in found.values()]
    if not force:
        refuse(obstacle for target in targets for obstacle in target.obstacles)
    unmarked = [target for target in targets if not target.run.removed]
    if review and unmarked:
        review([target.shown for target in unmarked])
    if not force:
        # Another run may have been delivered there while the user was thinking.
        refuse(_only_copy(target.run, ["it has just been replaced"]) for target in unmarked if _lost_its_copy(target))

    for remote in sorted({target.run.remote for target in unmarked}):
        request = RemoveRuns(
            runs={target.run.id: target.run.resumes for target in unmarked if target.run.remote == remote},
            cancels=tuple(meant.cancel for meant in named if meant.cancel and meant.runs[0].remote == remote),
            force=force,
            by=person() if remote else None,
        )
        clients.choose(remote).submit(request)
    give_up_at = utc_now() + MACHINES_GO_WITHIN
    removed = []
    for target in targets:
        client = clients.choose(target.run.remote)
        while not client.database.get(target.run.id).settled and utc_now() < give_up_at:
            client.pause()
        removed.append(_delete(target, client, accounts))
    return Removed(runs=tuple(removed), freed_bytes=sum(run.freed_bytes for run in removed))


def _find(clients: Clients, database: Database, reference: str) -> _Named:
    """Find what a word means. A workflow means its own runs, and not those that it has taken from an earlier one."""
    sweep = Sweeps(database).find(reference)
    if sweep:
        trials = [run for _, run in Sweeps(database).runs(sweep) if run.parent == sweep.as_parent]
        return _Named(trials, CancelSweep(sweep=sweep.id, now=True) if trials and not sweep.ended_at else None)
    pipeline = Pipelines(database).find(reference)
    if pipeline and pipeline.id == reference.lower():
        stages = [run for run in Pipelines(database).runs(pipeline) if run.parent == pipeline.as_parent]
        is_going = stages and not pipeline.ended_at
        return _Named(stages, CancelPipeline(pipeline=pipeline.id, now=True) if is_going else None)
    if pipeline:
        raise BadInput(Mistake(f"{quoted(reference)} is the name of a pipeline", f"name it by its id: {pipeline.id}"))
    _, run = clients.find_to_change(reference, refreshed=False)
    if run.id != reference:
        # Elsewhere a name means its newest run, which is the one that is least likely to be meant here.
        namesakes = [other.id for other in database.named(run.name)] if run.name == reference else []
        if len(namesakes) > 1:
            fix = f"name them by id: {listed(namesakes[-10:], 'and')}"
            raise BadInput(Mistake(f"{quoted(reference)} is the name of {len(namesakes)} runs", fix))
    return _Named([run])


def _find_baselines(database: Database) -> Iterator[tuple[str, Dependant]]:
    """Yield the run that each schedule's job names as its model, if its file can be read here."""
    for schedule in Schedules(database).all():
        try:
            run = find_named_run(load_job(schedule.job_file, schedule.overrides, needs_data=False))
        except BadInput:
            continue
        if run:
            yield run.id, Dependant("baseline", schedule.name)


def _inspect(
    run: Run, database: Database, baselines: list[tuple[str, Dependant]], going: Iterable[str], accounts: Accounts
) -> _Target:
    """Read what a run's store holds, and find all that speaks against removing it."""
    store = accounts.store(run.store_url)
    try:
        contents = read_own_contents(run, store)
        has_a_result = not run.removed and _has_a_result(run, store, contents)
    except BadInput:
        raise
    except OrchestrateError as error:
        raise OrchestrateError(
            f"Nothing was removed. Run {run.id}: {Masker(accounts.environment)(str(error))}"
        ) from None
    dependants = [*dependants_of(database, run), *(dependant for run_id, dependant in baselines if run_id == run.id)]
    obstacles = list(find_obstacles(run, dependants, set(going)))
    copies = check_copies(run, accounts.environment) if has_a_result else []
    result_at = next((copy.place for copy in copies if not copy.fault), None)
    if copies and not result_at:
        obstacles.append(_only_copy(run, [f"{copy.place} {copy.fault}" for copy in copies]))
    return _Target(run, contents, result_at, obstacles)


def _has_a_result(run: Run, store: Store, contents: Contents) -> bool:
    """Tell whether the store holds what a run has succeeded in making. Without a result, that is its checkpoints."""
    if run.workload.evaluates or not contents.listed or not result_prefixes(run, store):
        return False
    return any(key.startswith("attempts/") and "/files/" in key for key in contents.listed)


def _only_copy(run: Run, faults: list[str]) -> Mistake:
    if not run.has_result:
        fix = f"get one with `orchestrate fetch {run.id} --step {run.saved_step}`, and then pass --force"
        return Mistake(f"run {run.id} has left no result, so its checkpoints are all that it has made", fix)
    folder = "" if run_id_in(Path(run.output_dir)) == run.id else f" --to {run.id}"
    problem = f"the result of run {run.id} exists only in the store: {', and '.join(faults)}"
    return Mistake(problem, f"get it with `orchestrate fetch {run.id}{folder}`, or pass --force to lose it")


def _lost_its_copy(target: _Target) -> bool:
    folder = target.run.output_dir
    return target.result_at == folder and run_id_in(Path(folder)) != target.run.id


def _delete(target: _Target, client: ControllerClient, accounts: Accounts) -> RemovedRun:
    """Delete the files of a run that is marked, once no machine can write any more."""
    run = client.database.get(target.run.id)
    removed = RemovedRun(id=run.id, name=run.name)
    if not run.settled:
        problem = "its machine is not confirmed as deleted, and may still be billed. The controller keeps trying"
        return removed.but(problem=f"{problem}, and then deletes the files")
    try:
        if run.cause == "adopted":
            raise BadInput(taken_over(run))
        removed = removed.but(**delete_files(run, accounts.store(run.store_url), target.contents)._asdict())
        client.submit(completion_of(run))
    except OrchestrateError as error:
        return removed.but(problem=Masker(accounts.environment)(str(error)))
    return removed
