"""Repeats a run's merge and push on this computer."""

import os
import subprocess
import tempfile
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
from orchestrator.state.database import Database
from orchestrator.store.base import Store
from orchestrator.store.manifests import Damaged, download_folder, upload_folder
from orchestrator.store.opening import open_store
from orchestrator.store.records import Publication
from orchestrator.store.run_store import MODEL, RunStore, merged_prefix


def publish_run(database: Database, found: Run, repo: str | None = None, *, public: bool = False) -> Publication:
    output = override_job(found.job, Path(found.job_file), {"output.hub_repo": repo} if repo else ()).job.output
    if found.state != "succeeded":
        raise BadInput(Mistake(f"run {found.id} has not succeeded", f"see `orchestrate status {found.id}`"))
    if not (output.hub_repo or output.merge):
        raise BadInput(Mistake(f"run {found.id} has no output.hub_repo", "name one with --repo NAMESPACE/NAME"))
    private, store, url = output.private and not public, open_store(found.store_url), None
    withheld: tuple[str, ...] = ()
    try:
        if output.hub_repo:
            check_access(output.hub_repo, os.environ, private=private)
        with tempfile.TemporaryDirectory(dir=home(), prefix="publishing-") as scratch:
            folder = _result(found, store, Path(scratch))
            if output.hub_repo:
                # The machine may have known secrets that this shell does not.
                beat = found.latest and found.latest.heartbeat
                known = beat.publication.withheld if beat and beat.publication else ()
                withheld = tuple(sorted({*known, *files_with_secrets(folder, Masker(os.environ, found.job.secrets))}))
                message = f"Run {found.id}"
                url = push(folder, output.hub_repo, os.environ, private=private, message=message, withheld=withheld)
    except (Damaged, PushRefused, OSError) as error:
        raise OrchestrateError(f"Run {found.id} was not published: {error}.") from None
    publication = Publication(merged=output.merge, url=url, withheld=withheld)
    database.update(
        found.id, lambda stored: stored.but(publication=publication, verdict="" if stored.delivered else stored.verdict)
    )
    return publication


def _result(run: Run, store: Store, scratch: Path) -> Path:
    prefix, merged = result_prefixes(run, store)[0], merged_prefix(run.served_attempts[-1].number)
    manifest = download_folder(store, prefix, scratch / "result", run.fingerprint)
    if not manifest.files:
        raise Damaged("it has left no result")
    if prefix == merged or not run.job.output.merge:
        return scratch / "result"
    if not find_spec("peft"):
        raise BadInput(Mistake("merging on this machine needs the train extra", NEEDS_TRAIN_EXTRA.fix))
    task = RunStore(store).task()
    if task.model_in_bundle:
        download_folder(store, MODEL, scratch / "base", run.fingerprint)
    elif trained_on := local_base_of(run):
        folder = Path(task.model)
        if not folder.is_dir() or trained_on.differs_from(folder_digest(folder), provenance_of(folder)):
            problem = f"{folder} has changed since run {run.id} was trained on it"
            raise BadInput(Mistake(problem, trained_on.way_back(task.model)))
    base = str(scratch / "base") if task.model_in_bundle else task.model
    command = merge_command(task, base, scratch / "result", scratch / "merged")
    if (done := subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)).returncode:
        said = Masker(os.environ, run.job.secrets)(done.stderr.strip().rpartition("\n")[2])
        raise OrchestrateError(f"The merge ended with status {done.returncode}: {said}")
    add_adapter(scratch / "result", scratch / "merged")
    upload_folder(store, merged, scratch / "merged", manifest.step, run.fingerprint)
    if run_id_in(Path(run.output_dir)) == run.id:
        deliver(run, store, Path(run.output_dir))
    return scratch / "merged"
