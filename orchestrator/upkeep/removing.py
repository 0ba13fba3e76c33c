"""`orchestrate rm`: takes runs' files out of their stores, and keeps their records."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted, listed
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.job.load import load_job, refuse
from orchestrator.market.accounts import Accounts, person
from orchestrator.results.copies import check_copies
from orchestrator.results.delivery import result_prefixes, run_id_in
from orchestrator.retention.contents import has_weights_only_in_checkpoints, keys_to_remove
from orchestrator.retention.deleting import Contents, completion_of, delete_files, read_own_contents
from orchestrator.retention.dependants import Dependant, dependants_of
from orchestrator.retention.requests import RemoveRuns
from orchestrator.retention.rules import find_obstacles, obstacle_of, taken_over
from orchestrator.run.run import Run, State
from orchestrator.run.status import standing_of
from orchestrator.state.database import Database
from orchestrator.store.base import Store
from orchestrator.store.records import utc_now
from orchestrator.submit.earlier_runs import find_named_run
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.pipelines.requests import CancelPipeline
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.sweeps.record import Sweep, Sweeps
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
    only_copy: Mistake | None
    """What is lost with its files, if that exists nowhere else."""

    @property
    def refusals(self) -> list[Mistake]:
        return [*self.obstacles, *filter(None, [self.only_copy])]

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
            overridden=tuple(refusal.problem for refusal in self.refusals),
        )


class _Named(NamedTuple):
    """The runs that a word means, and how to end the workflow that they are of, if that is still going."""

    runs: list[Run]
    cancel: CancelSweep | CancelPipeline | None = None
    sweep: Sweep | None = None

    @property
    def open_workflow(self) -> str | None:
        if self.cancel is None:
            return None
        return self.cancel.sweep if isinstance(self.cancel, CancelSweep) else self.cancel.pipeline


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
    open_workflows = {run.id: meant.open_workflow for meant in named if meant.cancel for run in meant.runs}
    targets = [
        _inspect(run, database, baselines, found.keys(), open_workflows.get(run.id), accounts) for run in found.values()
    ]
    for sweep in filter(None, (meant.sweep for meant in named)):
        targets = _with_one_refusal_for_the_unchosen(sweep, targets)
    if not force:
        refuse(dict.fromkeys(refusal for target in targets for refusal in target.refusals))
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
        is_open = trials and not sweep.ended_at
        return _Named(trials, CancelSweep(sweep=sweep.id, now=True) if is_open else None, sweep)
    pipeline = Pipelines(database).find(reference)
    if pipeline and pipeline.name != reference:
        stages = [run for run in Pipelines(database).runs(pipeline) if run.parent == pipeline.as_parent]
        is_going = stages and not pipeline.ended_at
        return _Named(stages, CancelPipeline(pipeline=pipeline.id, now=True) if is_going else None)
    if pipeline:
        raise BadInput(Mistake(f"{quoted(reference)} is the name of a pipeline", f"name it by its id: {pipeline.id}"))
    _, run = clients.find_to_change(reference, refreshed=False)
    if run.id == reference or run.name != reference:
        return _Named([run])
    # Elsewhere a name means its newest run, which is the one that is least likely to be meant here.
    namesakes = [other for other in database.named(run.name) if not other.removed]
    if len(namesakes) > 1:
        fix = f"name them by id: {listed([other.id for other in namesakes[-10:]], 'and')}"
        raise BadInput(Mistake(f"{quoted(reference)} is the name of {len(namesakes)} runs", fix))
    return _Named([other for other in namesakes if database.is_own(other)] or [run])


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
    run: Run,
    database: Database,
    baselines: list[tuple[str, Dependant]],
    going: Collection[str],
    open_workflow: str | None,
    accounts: Accounts,
) -> _Target:
    """Read what a run's store holds, and find all that speaks against removing it, or the workflow that was named."""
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
    if open_workflow and not run.removed:
        fix = f"run `orchestrate cancel {open_workflow}` first, or pass --force, which deletes its machines"
        obstacles = [Mistake(f"{open_workflow} is still going", fix)]
        obstacles += [obstacle_of(run, other) for other in dependants if other.name not in {*going, open_workflow}]
    else:
        obstacles = list(find_obstacles(run, dependants, going))
    copies = check_copies(run, accounts.environment) if has_a_result else []
    result_at = next((copy.place for copy in copies if not copy.fault), None)
    only_copy = None
    if copies and not result_at:
        faults = [f"{copy.place} {copy.fault}" for copy in copies]
        only_copy = _only_copy(run, faults) if contents.listed else _out_of_sight(run)
    elif copies and has_weights_only_in_checkpoints(run, contents.listed):
        only_copy = Mistake(f"run {run.id} has its weights only in its checkpoints", _fetch_the_checkpoint(run))
    return _Target(run, contents, result_at, obstacles, only_copy)


def _with_one_refusal_for_the_unchosen(sweep: Sweep, targets: list[_Target]) -> list[_Target]:
    """Give a sweep's undelivered results one refusal, however many they are. That of its best keeps its own."""
    trials = [target for target in targets if target.run.sweep == sweep.id]
    unchosen = {
        target.run.id
        for target in trials
        if target.only_copy and target.run.has_result and not target.run.delivered and target.run.id != sweep.best
    }
    if len(unchosen) < 2:
        return targets
    verb = "did not choose" if sweep.ended_at else "has not chosen"
    problem = f"the results of {counted(len(unchosen), 'trial')} that {sweep.id} {verb} exist only in the store"
    fix = "pass --force to lose them, after `orchestrate fetch RUN --to FOLDER` for any that you want"
    best_at = next((target.result_at for target in trials if target.run.id == sweep.best), None)
    if best_at:
        fix += f". The result of the best, {sweep.best}, stays in {best_at}"
    refusal = Mistake(problem, fix)
    return [target._replace(only_copy=refusal) if target.run.id in unchosen else target for target in targets]


def _has_a_result(run: Run, store: Store, contents: Contents) -> bool:
    """Tell whether the store may hold what a run has succeeded in making. Without a result, that is its checkpoints."""
    if run.workload.evaluates:
        return False
    if not contents.listed:
        # The folder at which a disk is mounted is empty while the disk is away.
        return run.state == "succeeded" and store.was_deleted()
    return bool(result_prefixes(run, store)) and any(
        key.startswith("attempts/") and "/files/" in key for key in contents.listed
    )


def _only_copy(run: Run, faults: list[str]) -> Mistake:
    if not run.has_result:
        problem = f"run {run.id} has left no result, so its checkpoints are all that it has made"
        return Mistake(problem, _fetch_the_checkpoint(run))
    folder = "" if run_id_in(Path(run.output_dir)) == run.id else f" --to {run.id}"
    problem = f"the result of run {run.id} exists only in the store: {', and '.join(faults)}"
    return Mistake(problem, f"get it with `orchestrate fetch {run.id}{folder}`, or pass --force to lose it")


def _fetch_the_checkpoint(run: Run) -> str:
    return f"get one with `orchestrate fetch {run.id} --step {run.saved_step}`, and then pass --force"


def _out_of_sight(run: Run) -> Mistake:
    problem = f"the result of run {run.id} is not in {run.output_dir}, and its folder in the store is missing"
    return Mistake(problem, "mount its disk, or pass --force if that folder was deleted")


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
