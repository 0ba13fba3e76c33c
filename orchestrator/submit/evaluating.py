"""Has a finished run scored, by a run that trains nothing. So it is placed, priced and limited like any other."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.wording import listed
from orchestrator.catalog.offer import LOCAL
from orchestrator.control.client import Needs
from orchestrator.control.clients import Clients
from orchestrator.control.requests import AddRun
from orchestrator.job.evaluations import ANSWERED_ROWS, is_task_file, task_name
from orchestrator.job.harness_tasks import size_tasks
from orchestrator.job.load import JobFile, override_job, refuse
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.paths import output_folder, resolve
from orchestrator.job.rewards import score_name, split_custom_reward
from orchestrator.job.spec import Job, Limits, Lora, Output, Resources, Sweeping
from orchestrator.job.user_code import UserCode, find_user_code
from orchestrator.market.accounts import Accounts
from orchestrator.model.folder import model_files
from orchestrator.planning.checks.scorers import check_scorers
from orchestrator.planning.placement.rank import Progress
from orchestrator.results.delivery import result_prefixes
from orchestrator.results.whole_model import require_trained_model, require_unchanged_base
from orchestrator.run.missing_files import require_unexpired
from orchestrator.run.run import Run
from orchestrator.run.scores import scores_of
from orchestrator.state import handover
from orchestrator.store.base import Store
from orchestrator.store.manifests import DamagedFolder, StoredFolder, copy_folder, upload_files
from orchestrator.store.opening import below
from orchestrator.store.records import utc_now
from orchestrator.store.run_store import (
    ADAPTER,
    CODE,
    EVALUATED,
    MODEL,
    TASK,
    USER_CODE,
    RunStore,
    split_key,
    write_record,
)
from orchestrator.submit.bundle import zip_files, zip_own_code
from orchestrator.submit.launching import Review
from orchestrator.submit.preflight import find_launch_mistakes
from orchestrator.submit.prepare import for_controller, new_id, plan_launch
from orchestrator.submit.pricing import trains_here, with_past_runs
from orchestrator.submit.store_choice import choose_store, likely_store

_MAY_CHANGE = ("evaluation", "resources", "limits", "checkpoint.store", "tuning", "secrets", "setup", "env", "image")


def start_evaluation(
    run: Run,
    scorers: Sequence[str],
    tasks: Sequence[str],
    overrides: Overrides,
    *,
    rent: bool,
    rehearsal: bool,
    review: Review | None,
) -> Run | None:
    """Start the run that scores `run`. Returns None if all that is asked for has been measured.

    Without `scorers` and `tasks`, those are the job's own.
    """
    require_trained_model(run)
    source = _make_job(run, scorers, tasks, overrides, rent=rent or rehearsal)
    job = source.job
    if not (job.evaluation.scorers or job.evaluation.tasks):
        return None
    code = find_user_code(source)
    accounts = Accounts()
    if job.evaluation.scorers:
        _try_scorers(source, run, accounts.store(run.store_url))
    client = Clients().choose(trains_here=trains_here(job, rehearsal=rehearsal))
    workload = run.workload.but(
        job=job,
        evaluates=run.id,
        total_steps=0,
        regression_rows=0,
        task_sizes=size_tasks(source),
        code_fingerprint=code.fingerprint,
        sent=code.summary,
        shortfalls=(),
    )
    refuse(find_launch_mistakes(source, workload, accounts.environment, client, rehearsal=rehearsal))
    store_choice = choose_store(source, accounts, client, rehearsal=rehearsal)
    priced_store_url = likely_store(source, accounts) if rehearsal else store_choice.store_url
    workload = with_past_runs(workload.but(store_url=priced_store_url), client)
    plan = plan_launch(workload, store_choice, accounts, client, Progress(), rehearsal=rehearsal)
    if review:
        review(plan)
    run_id = new_id()
    evaluation = Run(
        id=run_id,
        workload=workload,
        job_file=run.job_file,
        store_url=below(store_choice.store_url, run_id),
        output_dir=str(output_folder(job, source.folder)),
        fingerprint=run.fingerprint,
        providers=store_choice.providers,
        takes_renewals=True,
        rehearsal=rehearsal,
        held_back=True,
        created_at=utc_now(),
    )
    evaluation = for_controller(evaluation, client, accounts)
    client.greet()
    try:
        _write_bundle(evaluation, run, code, accounts)
    except DamagedFolder as damage:
        raise OrchestrateError(f"The result of run {run.id} can't be read: {damage}.") from None
    client.submit(AddRun(run=evaluation), Needs.of([evaluation]))
    return client.database.get(run_id)


def _make_job(run: Run, scorers: Sequence[str], tasks: Sequence[str], overrides: Overrides, *, rent: bool) -> JobFile:
    """Make the job that measures what is asked for. It is sized as the smallest training that holds the same model."""
    trained = run.job
    settings = list(as_texts(overrides))
    if scorers:
        settings.append(f"evaluation.scorers={json.dumps(list(map(_from_here, scorers)))}")
    if tasks:
        settings.append(f"evaluation.tasks={json.dumps(list(map(_from_here, tasks)))}")
    is_chosen = any(text.startswith(("evaluation.scorers", "evaluation.tasks")) for text in settings)
    measured = {name.partition("/")[0] for name in scores_of(run).after}
    is_repeated = any(text.startswith("evaluation.") for text in settings)
    wanted = trained.evaluation.but(every=None, patience=None, metric=None, regression=None, samples=0)
    if is_chosen:
        wanted = wanted.but(scorers=(), tasks=())
    elif not is_repeated:
        wanted = wanted.but(
            scorers=tuple(scorer for scorer in wanted.scorers if score_name(scorer) not in measured),
            tasks=tuple(task for task in wanted.tasks if task_name(task) not in measured),
        )
    if trained.method == "grpo":
        wanted = wanted.but(max_answer_tokens=trained.grpo.max_completion_length)
    renderer_args = ("chat_template_kwargs", "eos_token", "model_init_kwargs", "trust_remote_code")
    args = {name: value for name, value in trained.train.args.items() if name in renderer_args}
    job = trained.but(
        name=f"{run.name[:95]}-eval",
        method="sft",
        engine="trl",
        tuning="qlora" if trained.tuning == "qlora" else "lora",
        lora=Lora() if trained.tuning == "full" else trained.lora,
        train=trained.train.but(micro_batch="auto", activation_checkpointing=True, args=args),
        grpo=trained.grpo.but(vllm=False),
        evaluation=wanted,
        resources=_choose_resources(trained, rent=rent),
        limits=Limits(budget=trained.limits.budget, max_hourly=trained.limits.max_hourly),
        output=Output(),
        sweep=Sweeping(),
    )
    if rent and "://" not in (job.checkpoint.store or ""):
        job = job.changed("checkpoint.store", None)  # No rented machine reaches a folder of this computer.
    source = override_job(job, Path(run.job_file), settings)
    names = [".".join(map(str, key)) for key in source.overridden]
    fix = f"an evaluation may change {listed(_MAY_CHANGE, 'and')}"
    refuse(source.mistake(name, "belongs to the training", fix) for name in names if not name.startswith(_MAY_CHANGE))
    if source.job.tuning == "full" or source.job.resources.least_gpus > 1:
        raise BadInput(Mistake("an evaluation holds the model on one GPU", "to make it fit, set tuning=qlora", "--set"))
    return replace(source, job=source.job.changed("resources.gpu_count", 1))


def _try_scorers(source: JobFile, run: Run, store: Store) -> None:
    """Raise `BadInput` for a scorer that can't score the run's held-out rows, as a launch does."""
    fix = "score it on a task of your own, or see its answers with `orchestrate try RUN --file ROWS`"
    if not run.workload.eval_rows:
        raise BadInput(Mistake(f"run {run.id} has held no rows out", fix))
    require_unexpired(run, "the held-out rows", fix)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "eval.jsonl")
        if not store.get_file(split_key("eval"), path):
            raise OrchestrateError(f"The held-out rows of run {run.id} are missing from its store.")
        with path.open("rb") as lines:
            rows = list(map(json.loads, islice(lines, ANSWERED_ROWS)))
    refuse(finding.mistake for finding in check_scorers(source, rows).findings if finding.severity == "error")


def _choose_resources(trained: Job, *, rent: bool) -> Resources:
    """Keep what says where the data may go, and drop what sized the training."""
    if not rent:
        return Resources(providers=(LOCAL,))
    kept = trained.resources
    providers = tuple(name for name in kept.providers if name != LOCAL)
    return Resources(providers=providers, regions=kept.regions, community=kept.community, market=kept.market)


def _from_here(entry: str) -> str:
    """Make the file in a scorer or a task that was typed relative to this folder, and not to the job file."""
    own = split_custom_reward(entry)
    if own:
        return f"{resolve(own[0], Path.cwd())}:{own[1]}"
    return str(resolve(entry, Path.cwd())) if is_task_file(entry) else entry


def _write_bundle(evaluation: Run, run: Run, code: UserCode, accounts: Accounts) -> None:
    """Fill the evaluation's bundle from the run's store. A machine's token opens only its own."""
    theirs = accounts.store(run.store_url)
    store = accounts.store(evaluation.store_url)
    task = RunStore(theirs).task()
    store.create()
    store.put(CODE, zip_own_code())
    if code.files:
        store.put(USER_CODE, zip_files(code.files))
    if run.expired:
        # Only tasks are scored, which bring rows of their own.
        store.put(split_key("eval"), b"")
    else:
        store.copy_from(theirs, {split_key("eval"): split_key("eval")})
    folders = {EVALUATED: result_prefixes(run, theirs)[-1]}
    if task.adapter and task.adapter.in_bundle:
        folders[ADAPTER] = ADAPTER
    if task.model_in_bundle:
        folders[MODEL] = MODEL
    elif evaluation.has_model_in_bundle:
        require_unchanged_base(run, task)
        upload_files(store, MODEL, model_files(Path(task.model)), 0, run.fingerprint)
    for target, prefix in folders.items():
        copy_folder(StoredFolder(theirs, prefix, run.fingerprint), StoredFolder(store, target, run.fingerprint))
    task = task.but(
        run_id=evaluation.id,
        job=evaluation.job,
        total_steps=0,
        inherited_step=0,
        model_in_bundle=task.model_in_bundle or evaluation.has_model_in_bundle,
        has_user_code=bool(code.files),
        scorers=code.scorers,
        harness_tasks=code.tasks,
        evaluates=run.id,
        rehearsal=evaluation.rehearsal,
    )
    write_record(store, TASK, task)
    handover.remember(evaluation, store)
