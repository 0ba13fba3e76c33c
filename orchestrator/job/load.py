"""Reads a job file, and reports all of its mistakes at once."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.base.decoding import decode
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.masking import Masker, has_a_url_password
from orchestrator.catalog.registry import provider_names
from orchestrator.job.conflicts import find_conflicts
from orchestrator.job.document import Key, dotted, parse
from orchestrator.job.explain import KeyMistake, explain
from orchestrator.job.overrides import Overrides, apply_overrides
from orchestrator.job.paths import missing_files
from orchestrator.job.spec import Job, Resources, job_keys

MAX_BYTES = 2**20

JobPath = str | os.PathLike[str]


@dataclass(frozen=True)
class JobFile:
    """A job, and where each of its keys was written."""

    job: Job
    path: Path
    lines: dict[Key, int] = field(default_factory=dict)
    overridden: tuple[Key, ...] = ()

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def mistake(self, key: Key | str, problem: str, fix: str) -> Mistake:
        path = tuple(key.split(".")) if isinstance(key, str) else key
        if any(
            _keys_overlap(path, each) and (path[: len(each)] == each or path not in self.lines)
            for each in self.overridden
        ):
            return Mistake(problem, fix, "--set", key=dotted(path))
        line = next((self.lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self.lines), 1)
        return Mistake(problem, fix, str(self.path), line, dotted(path))


def load_job(path: str | os.PathLike[str], overrides: Overrides = (), *, needs_data: bool = True) -> JobFile:
    """Raises `BadInput` with every mistake that can be found without opening the model or the data."""
    path = Path(path)
    document = parse(read_text(path, "give the path of a job file, or write one with `orchestrate init`"), str(path))
    if not isinstance(document.data, dict):
        problem = "the file is empty" if document.data is None else "a job is made of key: value lines"
        fix = "start with model: NAME and data: {train: FILE}, or run `orchestrate init`"
        raise BadInput(Mistake(problem, fix, str(path), document.lines.get((), 1)))
    loaded, mistakes = _validate(document.data, overrides, JobFile(Job(), path, document.lines))
    mistakes += _find_secrets(loaded)
    if needs_data:
        mistakes += [loaded.mistake(*finding) for finding in missing_files(loaded.job, loaded.folder)]
    refuse([*document.mistakes, *mistakes])
    # Many files are called job.yaml, so their folder tells them apart.
    name = loaded.job.name or (path.stem == "job" and loaded.folder.resolve().name) or path.stem
    return replace(loaded, job=loaded.job.but(name=name[:100]))


def override_job(job: Job, path: Path, overrides: Overrides) -> JobFile:
    """A job that was loaded earlier from `path`, with some keys changed."""
    loaded, mistakes = _validate(job.model_dump(mode="json"), overrides, JobFile(job, path))
    refuse(mistakes)
    return loaded


def read_resources(typed: dict[str, str]) -> Resources:
    """Filters that were given as options, read as they would be under `resources`."""
    try:
        return Resources.model_validate(typed, context={"providers": provider_names()})
    except ValidationError as error:
        raise BadInput(Mistake(each.problem, each.fix, key=dotted(each.key)) for each in explain(error)) from None


def refuse(mistakes: Iterable[Mistake]) -> None:
    """Raise `BadInput` if there are any, in the order of their lines."""
    if ordered := sorted(mistakes, key=lambda mistake: (mistake.line is None, mistake.file or "", mistake.line or 0)):
        raise BadInput(ordered)


def read_text(path: Path, if_unreadable: str) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(Mistake(f"can't be read: {error.strerror}", if_unreadable, str(path))) from None
    if len(raw) > MAX_BYTES:
        fix = "keep data in a file of its own, and name it under data.train"
        raise BadInput(Mistake("is over 1 MiB, too large for a job file", fix, str(path)))
    return decode(raw, str(path))


def _validate(data: dict[str, Any], overrides: Overrides, source: JobFile) -> tuple[JobFile, list[Mistake]]:
    """The job without its wrong keys, so that the checks between keys can still run, and all mistakes."""
    overridden, mistakes = apply_overrides(data, overrides)
    _drop_blanks(data)
    findings: list[KeyMistake] = []
    context = {"providers": provider_names()}
    try:
        job = Job.model_validate(data, context=context)
    except ValidationError as error:
        findings += explain(error)
        for finding in findings:
            _remove(data, finding.key)
        job = Job.model_validate(data, context=context)
    wrong = [finding.key for finding in findings]
    for conflict, rests_on in find_conflicts(job):
        keys = [conflict.key, *(tuple(key.split(".")) for key in rests_on)]
        if not any(_keys_overlap(key, other) for key in keys for other in wrong):
            findings.append(conflict)
    loaded = replace(source, job=job, overridden=tuple(overridden))
    return loaded, mistakes + [loaded.mistake(*finding) for finding in findings]


def _find_secrets(source: JobFile) -> Iterator[Mistake]:
    """A job is printed, and stored in the database and the store. No message repeats the value."""
    job, masker = source.job, Masker(os.environ, source.job.secrets)
    texts: dict[Key, Any] = {("command",): job.command, ("setup",): job.setup}
    for section in ("env", "tags", "train.args"):
        texts |= {(*section.split("."), name): value for name, value in job.get(section).items()}
    for key, value in texts.items():
        if masker.finds_a_secret(str(value)) or has_a_url_password(str(value)):
            fix = "export it in your shell, list the variable's name under secrets, and use that variable"
            yield source.mistake(key, "holds a secret or a password, which would be stored with the run", fix)


def _keys_overlap(one: Key, other: Key) -> bool:
    return one[: len(other)] == other[: len(one)]


def _drop_blanks(data: dict[str, Any]) -> None:
    """A known key with nothing after it means its default."""
    for key in job_keys():
        section, _, name = key.rpartition(".")
        holder = data.get(section) if section else data
        if isinstance(holder, dict) and holder.get(name, "") is None:
            del holder[name]


def _remove(data: dict[str, Any], key: Key) -> None:
    holder = data.get(str(key[0]))
    if len(key) > 1 and isinstance(holder, dict):
        holder.pop(key[1], None)
    else:
        data.pop(str(key[0]), None)


def cannot_train(source: JobFile) -> Iterator[Mistake]:
    if source.job.method == "grpo" and not source.job.grpo.rewards:
        fix = "add grpo: {rewards: [math_answer]}, or your own as file.py:function"
        yield source.mistake("grpo.rewards", "GRPO needs a reward to learn from", fix)
