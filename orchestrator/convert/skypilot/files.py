"""Jobs to SkyPilot's task files, and back."""

import io
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.origin import check_source_url, installed_from_path, installed_from_url
from orchestrator.base.wording import printable
from orchestrator.convert.skypilot.reading import TaskReader
from orchestrator.convert.skypilot.writing import SOURCE_VARIABLE, build_task, left_out
from orchestrator.job.document import PlainScalar, parse, with_yaml_types
from orchestrator.job.load import JobFile, cannot_train, load_job, read_text, refuse
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.paths import output_folder, paths_outside
from orchestrator.job.starter import SCHEMA_LINE, job_path, with_schema, write_files
from orchestrator.market.accounts import Accounts
from orchestrator.planning.examine import examine
from orchestrator.submit.store_choice import likely_store


class Converted(Frozen):
    """The files that a conversion wrote, what it left out, and what the user has to do next."""

    files: tuple[str, ...]
    left_out: tuple[str, ...]
    """What could not be carried over, each as `key: why`."""
    todo: tuple[str, ...]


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
    write_files({path: _as_yaml(task, "Written by `orchestrate export skypilot`.", not_carried)}, force=force)
    return Converted(files=(str(path),), left_out=not_carried, todo=tuple(_next_steps(loaded, task, path, store)))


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


def init_from(
    task: str | os.PathLike[str], path: str | os.PathLike[str] = "job.yaml", *, force: bool = False
) -> Converted:
    """Write a job that runs the command of a SkyPilot task."""
    task = Path(task)
    path = job_path(path)
    if path.resolve() == task.resolve():
        raise BadInput(Mistake("is the task itself", "name another file for the job", str(path)))
    document = parse(read_text(task, "give the path of a SkyPilot task"), str(task))
    refuse(document.mistakes)
    keys = document.data if isinstance(document.data, dict) else {}
    reader = TaskReader(keys, task, path.absolute().parent)
    files = write_files(with_schema({path: _as_yaml(reader.job, SCHEMA_LINE, reader.left_out)}), force=force)
    todo = (
        "Have the script save to $ORCHESTRATE_CHECKPOINT_DIR, so that it resumes, and put its result in "
        "$ORCHESTRATE_OUTPUT_DIR.",
        f"Add limits: {{budget: DOLLARS}}, and run: {shlex.join(['orchestrate', 'plan', str(path)])}",
    )
    return Converted(files=tuple(map(str, files)), left_out=tuple(reader.left_out), todo=todo)


class _Representer(RoundTripRepresenter):
    def represent_text(self, value: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", value, style="|" if "\n" in value else None)

    def represent_plain_scalar(self, value: PlainScalar) -> Any:
        """A number stays one only if it is written back as it was typed: 1.10 and 007 are not."""
        converted = with_yaml_types(value)
        return self.represent_data(converted if str(converted) == value else str(value))


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(PlainScalar, _Representer.represent_plain_scalar)


def _as_yaml(data: dict[str, Any], title: str, not_carried: Iterable[str]) -> str:
    yaml = YAML()
    yaml.Representer = _Representer
    # SkyPilot reads YAML 1.1, where a bare no or 1:30 is not text.
    yaml.version = (1, 1)
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(data, text)
    comments = [title, *(f"Left out: {' '.join(printable(line).split())}" for line in not_carried)]
    return "".join(f"# {comment}\n" for comment in comments) + text.getvalue().partition("---\n")[2]
