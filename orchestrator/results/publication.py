"""Repeats a run's merge and push on this computer."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from orchestrator.base.errors import NEEDS_TRAIN_EXTRA, BadInput, Mistake, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.job.load import override_job
from orchestrator.model.folder import folder_digest
from orchestrator.model.provenance import provenance_of
from orchestrator.results.delivery import deliver, local_base_of, result_prefixes, run_id_in
from orchestrator.results.hub import PushRefused, check_access, files_with_secrets, push
from orchestrator.results.merging import add_adapter, merge_command
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.manifests import DamagedFolder, download_folder, upload_folder
from orchestrator.store.opening import open_store
from orchestrator.store.records import Publication, Task
from orchestrator.store.run_store import MODEL, RunStore, merged_prefix


def publish_run(
    run: Run, repo: str | None = None, *, public: bool = False, environment: Mapping[str, str] = os.environ
) -> Publication:
    """Push a run's result to `repo` or to its `output.hub_repo`, after a merge if that is wanted and missing."""
    overrides = {"output.hub_repo": repo} if repo else {}
    output = override_job(run.job, Path(run.job_file), overrides).job.output
    if run.state != "succeeded":
        raise BadInput(Mistake(f"run {run.id} has not succeeded", f"see `orchestrate status {run.id}`"))
    if not (output.hub_repo or output.merge):
        raise BadInput(Mistake(f"run {run.id} has no output.hub_repo", "name one with --repo NAMESPACE/NAME"))
    private = output.private and not public
    store = open_store(run.store_url, environment)
    url = None
    withheld: tuple[str, ...] = ()
    try:
        if output.hub_repo:
            check_access(output.hub_repo, environment, private=private)
        with tempfile.TemporaryDirectory(dir=home(), prefix="publishing-") as scratch:
            folder = _download_and_merge(run, store, Path(scratch))
            if output.hub_repo:
                withheld = _files_to_withhold(run, folder, environment)
                message = f"Run {run.id}"
                url = push(folder, output.hub_repo, environment, private=private, message=message, withheld=withheld)
    except (DamagedFolder, PushRefused, OSError) as error:
        raise OrchestrateError(f"Run {run.id} was not published: {error}.") from None
    return Publication(merged=output.merge, url=url, withheld=withheld)


def _files_to_withhold(run: Run, folder: Path, environment: Mapping[str, str]) -> tuple[str, ...]:
    names = set(files_with_secrets(folder, Masker(environment, run.job.secrets)))
    # The machine may have known secrets that this shell does not.
    heartbeat = run.latest.heartbeat if run.latest else None
    if heartbeat and heartbeat.publication:
        names.update(heartbeat.publication.withheld)
    return tuple(sorted(names))


def _download_and_merge(run: Run, store: Store, scratch: Path) -> Path:
    """Return a folder in `scratch` with the result. A merge that is done here is also stored and delivered."""
    prefix = result_prefixes(run, store)[0]
    prefix_of_merged = merged_prefix(run.served_attempts[-1].number)
    result = scratch / "result"
    manifest = download_folder(store, prefix, result, run.fingerprint)
    if not manifest.files:
        raise DamagedFolder("it has left no result")
    if prefix == prefix_of_merged or not run.job.output.merge:
        return result
    if not find_spec("peft"):
        raise BadInput(Mistake("merging on this machine needs the train extra", NEEDS_TRAIN_EXTRA.fix))
    task = RunStore(store).task()
    merged = scratch / "merged"
    command = merge_command(task, _get_base_model(run, task, store, scratch), result, merged)
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        last_line = Masker(os.environ, run.job.secrets)(process.stderr.strip().rpartition("\n")[2])
        raise OrchestrateError(f"The merge ended with status {process.returncode}: {last_line}")
    add_adapter(result, merged)
    upload_folder(store, prefix_of_merged, merged, manifest.step, run.fingerprint)
    if run_id_in(Path(run.output_dir)) == run.id:
        deliver(run, store, Path(run.output_dir))
    return merged


def _get_base_model(run: Run, task: Task, store: Store, scratch: Path) -> str:
    """Return the Hub id or folder of the model that the run was trained on. One in the bundle is downloaded."""
    if task.model_in_bundle:
        download_folder(store, MODEL, scratch / "base", run.fingerprint)
        return str(scratch / "base")
    trained_on = local_base_of(run)
    if trained_on:
        folder = Path(task.model)
        if not folder.is_dir() or trained_on.differs_from(folder_digest(folder), provenance_of(folder)):
            problem = f"{folder} has changed since run {run.id} was trained on it"
            raise BadInput(Mistake(problem, trained_on.way_back(task.model)))
    return task.model
