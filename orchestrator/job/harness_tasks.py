"""What is known of a job's lm-evaluation-harness tasks without the harness: their names, their size and their files."""

import gzip
import json
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.wording import closest
from orchestrator.job.evaluations import is_task_file
from orchestrator.job.load import JobFile, read_text, refuse
from orchestrator.job.paths import matching_files, resolve

KEY = "evaluation.tasks"
TABLE = Path(__file__).with_name("harness_tasks.json.gz")
"""The names that the pinned harness knows. `make constraints` writes it."""

_FIX = "correct the path; it is relative to the job file"
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")
_FUNCTION = re.compile(r"!function\s+['\"]?([\w.]+)\.\w+")
_FILE_NAME = re.compile(r"""(?m)(?:[:\[,]|^\s*-)\s*['"]?([^\s'",\[\]{}#:][^\n'",\[\]{}#:]*)""")


class TaskSize(NamedTuple):
    """How many single tasks a name stands for, of each kind."""

    answered: int
    """The model writes an answer to each question."""
    ranked: int
    """The likelihoods of given answers are compared."""


def size_tasks(source: JobFile) -> tuple[TaskSize, ...]:
    """Size each of the job's tasks. Raises `BadInput` for one that does not exist, or that can't be run."""
    sizes = []
    mistakes = []
    for task in source.job.evaluation.tasks:
        if is_task_file(task):
            configs = [path for path in files_of_task(source, resolve(task, source.folder)) if is_task_file(path.name)]
            is_ranked = any(re.search(r"output_type:\W*(multiple|loglike)", read_text(path, _FIX)) for path in configs)
            sizes.append(TaskSize(answered=int(not is_ranked), ranked=int(is_ranked)))
        elif task not in _known_tasks():
            guess = closest(task, _known_tasks())
            fix = f"did you mean {guess}?" if guess else "use one of the harness's names, or a .yaml file of your own"
            mistakes.append(source.mistake(KEY, f"{quoted(task)} is no task of lm-evaluation-harness", fix))
        elif _known_tasks()[task]:
            sizes.append(TaskSize(*_known_tasks()[task]))
        else:
            problem = f"{task} needs images or sound, or runs the code that the model writes beside your keys"
            mistakes.append(source.mistake(KEY, problem, "run it with the harness itself, on the fetched result"))
    refuse(mistakes)
    return tuple(sizes)


def files_of_task(source: JobFile, task_file: Path) -> set[Path]:
    """Find a task's file and those that it names: its data, its functions, and the files that it includes."""
    if not os.path.isfile(task_file):  # noqa: PTH113 - Path.is_file raises on long names
        raise BadInput(source.mistake(KEY, f"there is no file {task_file}", _FIX))
    top_keys = re.findall(r"""(?m)^['"]?(\w+)['"]?\s*:""", read_text(task_file, _FIX))
    if "group" in top_keys:
        raise BadInput(
            source.mistake(KEY, f"{task_file.name} is a group", "give each of its tasks a file, and list those")
        )
    if "task" not in top_keys:
        raise BadInput(source.mistake(KEY, f"{task_file.name} names no task", f"add task: {task_file.stem}"))
    found = {task_file}
    waiting = [task_file]
    while waiting:
        config = waiting.pop()
        text = read_text(config, _FIX)
        found |= _find_data(source, config, text, task_file.parent)
        names = [f"{module.replace('.', '/')}.py" for module in _FUNCTION.findall(text)]
        # Only a name with an ending is taken for a pattern, since a lone * is common in a task's regular expressions.
        names += [name.strip() for name in _FILE_NAME.findall(text) if re.fullmatch(r"[^*]*|.*\.\w+\s*", name)]
        relative = [name for name in names if not name.startswith(("/", "~", "\\"))]
        new = {path for name in relative for path in matching_files(name, config.parent)} - found
        waiting += [path for path in new if is_task_file(path.name)]
        found |= new
    return found


def _find_data(source: JobFile, config: Path, text: str, folder: Path) -> set[Path]:
    """Find the data that a task reads from `folder`, where it is run. Raises `BadInput` if a machine would lack it."""
    yaml = YAML(typ="base", pure=True)
    yaml.allow_duplicate_keys = True  # The harness does.
    try:
        keys = yaml.load(text)
    except YAMLError as error:
        raise BadInput(Mistake(f"is not YAML: {getattr(error, 'problem', error)}", "mend it", str(config))) from None
    # With any other dataset_path, the files are those of a repository on the Hub.
    if not isinstance(keys, dict) or keys.get("dataset_path") not in _FILE_FORMATS:
        return set()
    options = keys.get("dataset_kwargs")
    may_be_there = source.job.setup or source.job.image
    if not isinstance(options, dict) or "data_dir" in options or may_be_there:
        return set()
    found: set[Path] = set()
    for name in _texts_in(options.get("data_files", ())):
        if "://" in name:
            continue
        paths = matching_files(name, folder)
        if name.startswith(("/", "~")):
            problem = f"{config.name} names {name}, which a rented machine does not have"
            raise BadInput(source.mistake(KEY, problem, "name it relative to the task's file, and it is sent along"))
        if not paths:
            problem = f"{config.name} names {name}, which is not in {folder}"
            raise BadInput(source.mistake(KEY, problem, "correct the path; it is relative to the task's file"))
        found.update(paths)
    return found


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        return
    for inner in value.values() if isinstance(value, dict) else value:
        yield from _texts_in(inner)


@cache
def _known_tasks() -> dict[str, list[int]]:
    """For each name, the two counts of its `TaskSize`, or none if it can't be run."""
    return dict(json.loads(gzip.decompress(TABLE.read_bytes()))["tasks"])
