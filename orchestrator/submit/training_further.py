"""Trains a finished run further, as a new run that resumes the finished one's last checkpoint."""

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.wording import counted
from orchestrator.control.client import ControllerClient, Needs
from orchestrator.control.requests import AddRun
from orchestrator.job.batching import Batching
from orchestrator.job.defaults import with_steps
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.paths import output_folder
from orchestrator.market.accounts import Accounts
from orchestrator.model.earlier_run import PREFIX
from orchestrator.planning.placement.rank import Progress
from orchestrator.planning.placement.workload import ROWS_VERSION, Workload
from orchestrator.run.missing_files import require_unexpired
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.store.base import Store
from orchestrator.store.manifests import DamagedFolder, StoredFolder, checkpoints, copy_folder
from orchestrator.store.opening import beside
from orchestrator.store.records import CheckpointRef, utc_now
from orchestrator.store.run_store import ADAPTER, CODE, MODEL, OPTIMIZER, TASK, RunStore, write_record
from orchestrator.submit.adoption import find_unreachable_store
from orchestrator.submit.bundle import fingerprint, zip_own_code
from orchestrator.submit.launching import Review
from orchestrator.submit.preflight import LENGTH_KEYS, find_fixed_keys, find_launch_mistakes
from orchestrator.submit.prepare import for_controller, new_id, plan_launch
from orchestrator.submit.pricing import with_past_runs
from orchestrator.submit.store_choice import choose_store


def asks_for_more_steps(run: Run, source: JobFile) -> bool:
    """Tell whether a resume is of a run that has succeeded, and sets another length for it."""
    keys = {".".join(map(str, key)) for key in source.overridden}
    return run.state == "succeeded" and not run.job.command and not keys.isdisjoint(LENGTH_KEYS)


def train_further(
    finished: Run,
    source: JobFile,
    overrides: tuple[str, ...],
    accounts: Accounts,
    client: ControllerClient,
    review: Review | None,
) -> Run:
    """Launch a run with the job of `source`, on the finished run's rows and from its weights and optimizer state."""
    refuse(find_fixed_keys(finished, source, also_free=(*LENGTH_KEYS, "name", "tags", "output")))
    refuse(find_unreachable_store(finished, client))
    is_a_colleagues = finished.remote and not client.database.is_own(finished)
    if (finished.held_back or is_a_colleagues) and ("output", "hub_repo") not in source.overridden:
        # That repository is for what the run's workflow or its owner has chosen.
        source = source.with_job(source.job.changed("output.hub_repo", None))
    finished_store = accounts.store(finished.store_url)
    checkpoint = _last_checkpoint(finished, finished_store)
    workload = with_past_runs(_lengthened(finished, source), client)
    source = source.with_job(workload.job)
    rehearsal = finished.rehearsal
    refuse(find_launch_mistakes(source, workload, accounts.environment, client, rehearsal=rehearsal))

    run_id = new_id()
    store_url = beside(finished.store_url, run_id)
    store_choice = choose_store(source, accounts, client, rehearsal=rehearsal, pinned_url=store_url)
    plan = plan_launch(workload, store_choice, accounts, client, Progress(checkpoint.step), rehearsal=rehearsal)
    if review:
        more = counted(workload.total_steps - checkpoint.step, "step")
        note = f"This is a new run. It trains run {finished.id} for {more} more, with its optimizer state."
        review(plan.but(notes=(*plan.notes, note)))
    run = Run(
        id=run_id,
        workload=workload,
        job_file=finished.job_file,
        overrides=_all_overrides(finished, overrides),
        store_url=store_url,
        output_dir=str(output_folder(workload.job, source.folder)),
        fingerprint=fingerprint(workload),
        providers=store_choice.providers,
        takes_renewals=True,
        rehearsal=rehearsal,
        starts_from=finished.id,
        created_at=utc_now(),
    )
    run = for_controller(run, client, accounts)
    client.greet()
    store = accounts.store(store_url)
    try:
        _copy_run(finished, finished_store, checkpoint, run, store)
    except (DamagedFolder, BadInput) as error:
        # No run would know of this copy, so nothing would ever delete it.
        store.delete_many(store.list(""))
        if isinstance(error, BadInput):
            raise
        raise OrchestrateError(f"Run {finished.id} can't be trained further: {error}.") from None
    client.submit(AddRun(run=run), Needs.of([run]))
    return client.database.get(run.id)


def _all_overrides(finished: Run, more: tuple[str, ...]) -> tuple[str, ...] | None:
    """List what makes the new run's job of the job file, if that can be said."""
    if finished.overrides is None or finished.held_back:
        return None
    # A share of the steps would now be another number of them.
    warmup = () if "train.warmup" in finished.workload.defaulted else (f"train.warmup={finished.job.train.warmup}",)
    return (*finished.overrides, *warmup, *more)


def _start_from_weights(run: Run) -> str:
    return f"start from its weights alone, with model: {PREFIX}{run.id}"


def _require_kept(run: Run) -> None:
    require_unexpired(run, "the checkpoints and rows", _start_from_weights(run))


def _last_checkpoint(run: Run, store: Store) -> CheckpointRef:
    """Find the checkpoint of a run's last step. Raises `BadInput` unless training can go on from it."""
    _require_kept(run)
    fix = _start_from_weights(run)
    steps = run.workload.total_steps
    checkpoint = next((checkpoint for checkpoint in checkpoints(store) if checkpoint.step == steps), None)
    if run.last_step < steps:
        raise BadInput(Mistake(f"run {run.id} has stopped early, since more steps brought no gain", fix))
    has_optimizer = checkpoint and f"{checkpoint.prefix}files/{OPTIMIZER}" in store.list(checkpoint.prefix)
    if run.workload.rows_version != ROWS_VERSION:
        raise BadInput(Mistake(f"run {run.id} is of a release that made other tokens of the same rows", fix))
    if not (checkpoint and has_optimizer):
        if not run.job.keeps_optimizer:
            fix += "; checkpoint.keep_optimizer: true keeps that of a later run"
        raise BadInput(Mistake(f"the optimizer state of run {run.id} is not in its store", fix))
    if steps % Batching.of(run.job).cycle_steps:
        raise BadInput(Mistake(f"run {run.id} has ended amid completions that no checkpoint holds", fix))
    return checkpoint


def _lengthened(run: Run, source: JobFile) -> Workload:
    job, steps = with_steps(source.job, run.workload.examples)
    done = run.workload.total_steps
    if steps <= done:
        key = "train.steps" if job.train.steps else "train.epochs"
        problem = f"makes {counted(steps, 'step')} in all, and run {run.id} has done {done:,}"
        raise BadInput(source.mistake(key, problem, "give more: it counts those that are done"))
    return run.workload.but(job=job, total_steps=steps)


def _copy_run(finished: Run, finished_store: Store, checkpoint: CheckpointRef, run: Run, store: Store) -> None:
    """Write the new run's bundle. The checkpoint becomes that of an attempt 0, which placement finds like any other."""
    task = RunStore(finished_store).task()
    prefixes = {checkpoint.prefix: checkpoint.but(attempt=0).prefix}
    if task.model_in_bundle:
        prefixes[MODEL] = MODEL
    if task.adapter and task.adapter.in_bundle:
        prefixes[ADAPTER] = ADAPTER
    store.create()
    for source, target in prefixes.items():
        copy_folder(
            StoredFolder(finished_store, source, finished.fingerprint), StoredFolder(store, target, run.fingerprint)
        )
    keys = [key for key in finished_store.list("bundle/") if not key.startswith((MODEL, ADAPTER, TASK, CODE))]
    store.copy_from(finished_store, {key: key for key in keys})
    # The store's record is marked before the first file goes, so without a mark the listing was whole.
    _require_kept(handover.stored_run(finished_store) or finished)
    store.put(CODE, zip_own_code())
    task = task.but(run_id=run.id, job=run.job, total_steps=run.workload.total_steps, fingerprint=run.fingerprint)
    write_record(store, TASK, task.but(inherited_step=checkpoint.step))
    handover.remember(run, store)
