"""A first job file, and the JSON Schema that gives editors their hints."""

import json
import os
import re
from pathlib import Path
from typing import Any

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.job.descriptions import descriptions
from orchestrator.job.spec import Job
from orchestrator.job.values import option, pick

SCHEMA_FILE = "job.schema.json"
SCHEMA_LINE = f"yaml-language-server: $schema={SCHEMA_FILE}"
_BOUNDS = {"ge": "minimum", "le": "maximum", "lt": "exclusiveMaximum"}

_OWN_JOB = """\
# {schema}
model: {model}
data:
  train: {data}
  holdout: 0.1          # kept out of training, to measure the loss on
limits:
  budget: 5             # dollars for the whole run
"""


def job_schema() -> dict[str, Any]:
    """The JSON Schema of job.yaml."""
    needs_data = {"required": ["model", "data"], "properties": {"data": {"required": ["train"]}}}
    schema = Job.model_json_schema()
    for name, section in {"Job": schema, **schema["$defs"]}.items():
        for key, text in descriptions()[name].items():
            section["properties"][key] = dict(sorted({**section["properties"][key], "description": text}.items()))
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **_with_standard_bounds(schema),
        "anyOf": [needs_data, {"required": ["command"]}, {"required": ["model", "stages"]}],
    }


def _with_standard_bounds(node: Any) -> Any:
    """Give bounds JSON Schema's names. Behind a validator of ours pydantic leaves its own, which no editor knows."""
    if isinstance(node, dict):
        return {_BOUNDS.get(key, key): _with_standard_bounds(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_standard_bounds(child) for child in node]
    return node


def init(
    path: str | os.PathLike[str] = "job.yaml",
    *,
    model: str | None = None,
    data: str | os.PathLike[str] | None = None,
    force: bool = False,
    task: str | None = None,
) -> list[Path]:
    """Write a job file with its schema, and sample data unless `data` names yours. Returns what it wrote.

    `task` names the ready job to start from.
    """
    path = job_path(path)
    text = _read_task_file(f"{_pick_task(task or 'quickstart')}.yaml")
    if model is not None:
        if os.path.isdir(model):  # noqa: PTH112
            model = _relative_to(path.parent, model)
        model = _as_yaml(model)
    if data is not None:
        data = _as_yaml(_relative_to(path.parent, data))
    if data and task is None:
        text = _OWN_JOB.format(schema=SCHEMA_LINE, model=_value_of("model", text), data=data)
    for flag, key, value in (("--model", "model", model), ("--data", "  train", data)):
        if not value:
            continue
        if not _value_of(key, text):
            raise BadInput(Mistake(f"the task {task} runs a script, which chooses that itself", "leave it out", flag))
        text = _with_value(key, value, text)
    if data:
        files = {path: re.sub(r"(?m)^  eval: .*\n", "", text)}
    else:
        files = {path: text}
        sample = _value_of("  train", text) or f"{_value_of('workdir', text)}/train.py"
        if "://" not in sample:
            files[path.parent / sample] = _read_task_file(sample)
    for sample in re.findall(r"(?m)^    data: \{train: ([\w.]+)", text):  # Of a later stage.
        files[path.parent / sample] = _read_task_file(sample)
    return write_files(with_schema(files), force=force)


def job_path(typed: str | os.PathLike[str]) -> Path:
    """Return the path of a YAML file as it is, and take any other as the folder of a job.yaml."""
    path = Path(typed)
    return path if path.suffix.lower() in {".yaml", ".yml"} else path / "job.yaml"


def with_schema(files: dict[Path, str]) -> dict[Path, str]:
    """Add the JSON Schema to the files, beside the first of them."""
    return files | {next(iter(files)).with_name(SCHEMA_FILE): json.dumps(job_schema(), indent=2) + "\n"}


def write_files(files: dict[Path, str], *, force: bool) -> list[Path]:
    """Write the files, and return their paths. Without `force`, none is written if one would replace the user's."""
    try:
        taken = [file for file, text in files.items() if file.exists() and file.read_bytes() != text.encode()]
        # An earlier release's schema is ours to replace.
        taken = [file for file in taken if file.name != SCHEMA_FILE or b"A fine-tuning job." not in file.read_bytes()]
        if taken and not force:
            fix = "choose another path, or pass --force to replace it"
            raise BadInput(Mistake("exists already", fix, str(file)) for file in taken)
        for file, text in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
    except OSError as error:
        problem = f"can't be written: {error.strerror}"
        raise BadInput(Mistake(problem, "choose another path", str(next(iter(files))))) from None
    return list(files)


def task_names() -> list[str]:
    """List the ready jobs that `init --task` can start from."""
    return sorted(path.stem for path in _tasks_folder().glob("*.yaml"))


def _pick_task(task: str) -> str:
    return option("--task", lambda name: pick(name, task_names()), task.removesuffix(".yaml"))


def _tasks_folder() -> Path:
    """A wheel carries the tasks inside the package. A checkout has them at its root."""
    packaged = Path(__file__).parent / "tasks"
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "tasks"


def _read_task_file(name: str) -> str:
    return (_tasks_folder() / name).read_text("utf-8")


def _value_of(key: str, text: str) -> str:
    found = re.search(rf"(?m)^{key}: (\S+)", text)
    return found[1] if found else ""


def _with_value(key: str, value: str, text: str) -> str:
    return re.sub(rf"(?m)^{key}: .*", lambda _: f"{key}: {value}", text)


def _relative_to(folder: Path, typed: str | os.PathLike[str]) -> str:
    return str(typed) if Path(typed).is_absolute() else os.path.relpath(typed, folder)


def _as_yaml(text: str) -> str:
    if re.fullmatch(r"[\w./][\w./-]*", text):
        return text
    return json.dumps(text, ensure_ascii=False)
