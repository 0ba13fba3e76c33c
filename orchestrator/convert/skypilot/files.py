"""Jobs to SkyPilot's task files, and back."""

import io
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.origin import checked_address, installed_from_path, own_address
from orchestrator.base.wording import printable
from orchestrator.convert.skypilot.reading import TaskReader
from orchestrator.convert.skypilot.writing import SOURCE_VARIABLE, build_task, left_out
from orchestrator.job.document import PlainScalar, parse, with_yaml_types
from orchestrator.job.load import JobFile, cannot_train, load_job, read_text, refuse
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.paths import output_folder, strays
from orchestrator.job.starter import SCHEMA_LINE, job_path, with_schema, write_files
from orchestrator.market.accounts import Accounts
from orchestrator.planning.examine import examine
from orchestrator.submit.store_choice import likely_store


class Converted(Frozen):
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
    origin = checked_address(source) if source else own_address() or installed_from_path()
    loaded, workload, *_ = examine(load_job(job, texts := as_texts(overrides)), needs_data=False)
    refuse(cannot_train(loaded))
    path = Path(os.path.expanduser(to)) if to else loaded.path.with_suffix(".sky.yaml")  # noqa: PTH111
    if path.resolve() == loaded.path.resolve():
        raise BadInput(Mistake("is the job file itself", "choose another with --to", str(path)))
    store = _shared_store(loaded) if loaded.job.resources.nodes > 1 and not loaded.job.command else None
    task, lost = build_task(loaded, workload, texts, origin, store), tuple(left_out(loaded.job))
    write_files({path: _as_yaml(task, "Written by `orchestrate export skypilot`.", lost)}, force=force)
    flags = [word for name in task.get("secrets", ()) for word in ("--secret", name)]
    if task.get("envs", {}).get(SOURCE_VARIABLE, "") is None:
        flags += ["--env", f"{SOURCE_VARIABLE}=git+https://HOST/OWNER/REPOSITORY@TAG"]
    result = "output" if loaded.job.command else Path("sky_workdir", output_folder(loaded.job, Path()))
    todo = (
        f"Start it with: {shlex.join(['sky', 'launch', str(path), *flags])}",
        *(
            f"The machine will not have {each}. Put it in the job file's folder, and name it relative to that."
            for each in strays(loaded.job, loaded.folder, loaded.folder)
            if not loaded.job.command
        ),
        *([f"The nodes meet in {store.partition('?')[0]}, which each must be able to write."] if store else []),
        *(f"It sends {each} along, to install orchestrate from." for each in task.get("file_mounts", {}).values()),
        f"The result is left in {Path('~', result)} there. The cluster is billed until you run `sky down`.",
    )
    return Converted(files=(str(path),), left_out=lost, todo=todo)


def _shared_store(source: JobFile) -> str:
    """A folder counts only by its absolute path, as on a cluster's shared disk."""
    own = source.job.checkpoint.store or ""
    if url := Path(own).as_uri() if own.startswith("/") else likely_store(source, Accounts()):
        return url
    fix = "set it to s3://BUCKET/PATH, hf://buckets/NAMESPACE/NAME, or the absolute path of a folder that they share"
    raise BadInput(source.mistake("checkpoint.store", "the nodes need a store that all of them can reach", fix))


def init_from(
    task: str | os.PathLike[str], path: str | os.PathLike[str] = "job.yaml", *, force: bool = False
) -> Converted:
    """Write a job that runs the command of a SkyPilot task."""
    task, path = Path(task), job_path(path)
    if path.resolve() == task.resolve():
        raise BadInput(Mistake("is the task itself", "name another file for the job", str(path)))
    document = parse(read_text(task, "give the path of a SkyPilot task"), str(task))
    refuse(document.mistakes)
    read = TaskReader(document.data if isinstance(document.data, dict) else {}, task, path.absolute().parent)
    files = write_files(with_schema({path: _as_yaml(read.job, SCHEMA_LINE, read.left_out)}), force=force)
    todo = (
        "Have the script save to $ORCHESTRATE_CHECKPOINT_DIR, so that it resumes, and put its result in "
        "$ORCHESTRATE_OUTPUT_DIR.",
        f"Add limits: {{budget: DOLLARS}}, and run: {shlex.join(['orchestrate', 'plan', str(path)])}",
    )
    return Converted(files=tuple(map(str, files)), left_out=tuple(read.left_out), todo=todo)


class _Representer(RoundTripRepresenter):
    def text(self, value: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", value, style="|" if "\n" in value else None)

    def bare(self, value: PlainScalar) -> Any:
        """A number stays one only if it is written back as it was typed: 1.10 and 007 are not."""
        return self.represent_data(with_yaml_types(value) if str(with_yaml_types(value)) == value else str(value))


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(PlainScalar, _Representer.bare)


def _as_yaml(data: dict[str, Any], title: str, lost: Iterable[str]) -> str:
    yaml, text = YAML(), io.StringIO()
    # SkyPilot reads YAML 1.1, where a bare no or 1:30 is not text.
    yaml.Representer, yaml.version, yaml.width = _Representer, (1, 1), 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(data, text)
    comments = [title, *(f"Left out: {' '.join(printable(each).split())}" for each in lost)]
    return "".join(f"# {each}\n" for each in comments) + text.getvalue().partition("---\n")[2]
