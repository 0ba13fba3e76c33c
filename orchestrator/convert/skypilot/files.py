"""Writes a job as a SkyPilot task file."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.origin import check_source_url, installed_from_path, installed_from_url
from orchestrator.convert.converted import Converted, as_yaml
from orchestrator.convert.skypilot.writing import SOURCE_VARIABLE, build_task, left_out
from orchestrator.job.load import JobFile, cannot_train, load_job, refuse
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.paths import output_folder, paths_outside
from orchestrator.job.starter import write_files
from orchestrator.market.accounts import Accounts
from orchestrator.planning.examine import examine
from orchestrator.submit.store_choice import likely_store


def export_skypilot(
    job: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    to: str | os.PathLike[str] | None = None,
    source: str | None = None,
    force: bool = False,
) -> Converted:
    """Write a SkyPilot task that asks for the GPUs on which the job fits. By default it is JOB.sky.yaml.

    `source` is the address from which pip installs orchestrate. By default it is where this copy came from.
    """
    origin: str | Path | None = check_source_url(source) if source else installed_from_url()
    if origin is None:
        origin = installed_from_path()
    override_texts = as_texts(overrides)
    loaded, workload, *_ = examine(load_job(job, override_texts), needs_data=False)
    refuse(cannot_train(loaded))
    path = Path(os.path.expanduser(to)) if to else loaded.path.with_suffix(".sky.yaml")  # noqa: PTH111
    if path.resolve() == loaded.path.resolve():
        raise BadInput(Mistake("is the job file itself", "choose another with --to", str(path)))
    store = None
    if loaded.job.resources.nodes > 1 and not loaded.job.command:
        store = _shared_store(loaded)
    task = build_task(loaded, workload, override_texts, origin, store)
    not_carried = tuple(left_out(loaded.job))
    write_files({path: as_yaml(task, "Written by `orchestrate export skypilot`.", not_carried)}, force=force)
    return Converted(files=(str(path),), not_carried=not_carried, todo=tuple(_next_steps(loaded, task, path, store)))


def _next_steps(source: JobFile, task: dict[str, Any], path: Path, store: str | None) -> Iterator[str]:
    """Say how to start the task at `path`, and what to know before doing so."""
    command = ["sky", "launch", str(path)]
    for name in task.get("secrets", ()):
        command += ["--secret", name]
    if task.get("envs", {}).get(SOURCE_VARIABLE, "") is None:
        command += ["--env", f"{SOURCE_VARIABLE}=git+https://HOST/OWNER/REPOSITORY@TAG"]
    yield f"Start it with: {shlex.join(command)}"
    if source.job.command:
        result = Path("~", "output")
    else:
        result = Path("~", "sky_workdir", output_folder(source.job, Path()))
        for outside in paths_outside(source.job, source.folder, source.folder):
            yield f"The machine will not have {outside}. Put it in the job file's folder, and name it relative to that."
    if store:
        yield f"The nodes meet in {store.partition('?')[0]}, which each must be able to write."
    for mounted in task.get("file_mounts", {}).values():
        yield f"It sends {mounted} along, to install orchestrate from."
    yield f"The result is left in {result} there. The cluster is billed until you run `sky down`."


def _shared_store(source: JobFile) -> str:
    """Choose a store that all nodes reach. A folder counts only by its absolute path, as on a cluster's shared disk."""
    named = source.job.checkpoint.store or ""
    if named.startswith("/"):
        return Path(named).as_uri()
    url = likely_store(source, Accounts())
    if url:
        return url
    fix = "set it to s3://BUCKET/PATH, hf://buckets/NAMESPACE/NAME, or the absolute path of a folder that they share"
    raise BadInput(source.mistake("checkpoint.store", "the nodes need a store that all of them can reach", fix))
