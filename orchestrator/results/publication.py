"""Repeats a run's merge, conversion and push on this computer."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.job.gguf import GgufType
from orchestrator.job.load import override_job
from orchestrator.results.converting import GGUF_FOLDER
from orchestrator.results.delivery import deliver, download_gguf, result_prefixes, run_id_in, store_gguf
from orchestrator.results.exporting import convert_here
from orchestrator.results.hub import PushRefused, check_access, files_with_secrets, push
from orchestrator.results.merging import add_adapter
from orchestrator.results.whole_model import merge_here
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.manifests import DamagedFolder, download_folder, upload_folder
from orchestrator.store.opening import open_store
from orchestrator.store.records import Publication
from orchestrator.store.run_store import merged_prefix


def publish_run(
    run: Run, repo: str | None = None, *, public: bool = False, environment: Mapping[str, str] = os.environ
) -> Publication:
    """Push a run's result to `repo` or to its `output.hub_repo`, after a merge or a conversion that is missing."""
    require_files(run)
    overrides = {"output.hub_repo": repo} if repo else {}
    output = override_job(run.job, Path(run.job_file), overrides).job.output
    if run.state != "succeeded":
        raise BadInput(Mistake(f"run {run.id} has not succeeded", f"see `orchestrate status {run.id}`"))
    if not (output.hub_repo or output.merge or output.gguf):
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
            if output.gguf:
                _add_gguf(run, store, output.gguf, folder, Path(scratch, "converting"))
            if output.hub_repo:
                withheld = _files_to_withhold(run, folder, environment)
                message = f"Run {run.id}"
                url = push(folder, output.hub_repo, environment, private=private, message=message, withheld=withheld)
    except (DamagedFolder, PushRefused, OSError) as error:
        raise OrchestrateError(f"Run {run.id} was not published: {error}.") from None
    return Publication(merged=output.merge, gguf=bool(output.gguf), url=url, withheld=withheld)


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
    merged = merge_here(run, store, result, scratch)
    add_adapter(result, merged)
    upload_folder(store, prefix_of_merged, merged, manifest.step, run.fingerprint)
    _deliver_again(run, store)
    return merged


def _add_gguf(run: Run, store: Store, quantization: GgufType, folder: Path, scratch: Path) -> None:
    """Put the GGUF file into the result's `folder`. One that is made here is also stored and delivered."""
    if download_gguf(run, store, folder / GGUF_FOLDER):
        return
    made = convert_here(run, store, quantization, scratch, say=lambda _: None)
    store_gguf(run, store, made)
    made.rename(folder / GGUF_FOLDER)
    _deliver_again(run, store)


def _deliver_again(run: Run, store: Store) -> None:
    if run_id_in(Path(run.output_dir)) == run.id:
        deliver(run, store, Path(run.output_dir))
