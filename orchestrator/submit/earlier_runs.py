"""Looks up a `model` that names a run."""

import os
from pathlib import PurePosixPath
from typing import Any

from orchestrator.base.errors import BadInput
from orchestrator.control.clients import Clients
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.market.accounts import Accounts
from orchestrator.model.earlier_run import PREFIX, EarlierRun
from orchestrator.model.lookup import Adapter, Model, Origin, find_replaced, look_up_again
from orchestrator.planning.examine import ExaminedJob, examine
from orchestrator.planning.memory.parameters import real_targets
from orchestrator.planning.placement.workload import Workload
from orchestrator.results.delivery import result_prefixes
from orchestrator.run.missing_files import removal_mistake
from orchestrator.run.run import Run
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.manifests import StoredFolder, is_complete
from orchestrator.store.run_store import RunStore


def examine_job(source: JobFile, *, needs_data: bool = True, cache: dict[str, Any] | None = None) -> ExaminedJob:
    """Examine a job, whose `model` may name a run."""
    return examine(source, needs_data=needs_data, cache=cache, model=find_earlier_result(source))


def find_earlier_result(source: JobFile) -> Model | None:
    """Give the result of the run that the job's `model` names, or None if it names a folder or a model on the Hub.

    Raises `BadInput` if that run has no result to start from.
    """
    run = find_named_run(source)
    if run is None:
        return None
    removal = removal_mistake(run)
    if removal:
        raise BadInput(source.mistake("model", removal.problem, removal.fix))
    if run.state != "succeeded":
        problem = f"run {run.id} has not succeeded" if run.at_rest else f"run {run.id} is still going"
        fix = f"wait for it or resume it, or name the folder of `orchestrate fetch {run.id} --to FOLDER`"
        raise BadInput(source.mistake("model", problem, fix))
    if run.workload.evaluates:
        fix = f"name the run that it has scored, which is {run.workload.evaluates}"
        raise BadInput(source.mistake("model", f"run {run.id} has trained nothing", fix))
    if run.job.command:
        fix = f"run `orchestrate fetch {run.id} --to FOLDER`, and name the model in that folder"
        raise BadInput(source.mistake("model", f"run {run.id} is of your own command, so its model is unknown", fix))
    store = Accounts().store(run.store_url)
    try:
        template = RunStore(store).task().chat_template
        prefixes = result_prefixes(run, store)
        is_stored = all(is_complete(StoredFolder(store, prefix, run.fingerprint)) for prefix in prefixes)
    except StoreUnavailable as error:
        fix = "log in to its store, or name a folder that holds its result"
        raise BadInput(source.mistake("model", f"run {run.id} can't be read: {error}", fix)) from None
    if not is_stored:
        fix = "name a folder that holds it, or train it again"
        raise BadInput(source.mistake("model", f"the result of run {run.id} is no longer in its store", fix))
    if run.job.output.merge and len(prefixes) == 1:
        fix = f"`orchestrate publish {run.id}` repeats it"
        raise BadInput(source.mistake("model", f"the merge of run {run.id} has failed", fix))
    model = result_of(run.id, run.workload.but(chat_template=template), has_base=run.has_model_in_bundle)
    replaced = None if run.has_model_in_bundle else find_replaced(model)
    if replaced:
        problem = f"{model.name} has changed since the adapter of run {run.id} was trained on it"
        raise BadInput(source.mistake("model", problem, f"train the adapter again, or {replaced.way_back(model.name)}"))
    # A run of format 1 knew only its base's config, and nothing of its towers.
    return look_up_again(model) if model.adapter and not model.model_type else model


def result_of(run_id: str, workload: Workload, *, has_base: bool) -> Model:
    """Describe the model that a run leaves, whether or not it has been trained yet.

    `has_base` is whether the run's bundle holds the model that it starts from.
    """
    job = workload.job
    base = workload.model
    assert base, "a command leaves no model that is known"
    template = workload.chat_template
    if job.chat_template == "auto":
        template = base.earlier_run.chat_template if base.earlier_run else None
    name = PREFIX + run_id
    earlier = EarlierRun(id=run_id, merged=job.output.merge, chat_template=template)
    if job.tuning == "full" or job.output.merge:
        tokenizer = base.tokenizer or Origin(name=base.name, revision=base.revision, source=base.source)
        origin = Origin(name=name, source="run", digest=run_id)
        return base.but(**dict(origin), adapter=None, tokenizer=tokenizer, earlier_run=earlier)
    lora = job.lora.but(alpha=float(job.lora.resolved_alpha), train_fully=job.lora.train_fully or ())
    adapter = Adapter(name=name, source="run", digest=run_id, lora=lora.but(targets=real_targets(job, base.shape)))
    return base.but(adapter=adapter, earlier_run=earlier.but(has_base=has_base))


def find_named_run(source: JobFile) -> Run | None:
    """Find the run that a job's `model` names, if it names one.

    A word without `run:` means a run only if it is no folder, no model such as gpt2, and no colleague's job.
    """
    typed = source.job.model or ""
    is_marked = typed.startswith(PREFIX)
    if not is_marked and (not typed or "/" in typed or os.path.isdir(resolve(typed, source.folder))):  # noqa: PTH112
        return None
    clients = Clients()
    if not (is_marked or any(client.has_database for client in clients.readable())):
        return None
    try:
        database = clients.view(refreshed=False)
        run = database.find(typed.removeprefix(PREFIX).strip(), for_a_result=True)
    except BadInput as bad:
        if is_marked:
            raise BadInput(source.mistake("model", mistake.problem, mistake.fix) for mistake in bad.mistakes) from None
        return None
    if is_marked or run.id == typed:
        return run
    is_only_a_start = run.id.startswith(typed.lower())
    model = run.workload.model
    is_named_after_its_model = model is not None and PurePosixPath((model.tokenizer or model).name).name == typed
    return run if database.is_own(run) and not (is_only_a_start or is_named_after_its_model) else None
