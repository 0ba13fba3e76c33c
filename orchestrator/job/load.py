"""Reads a job file, and reports all of its mistakes at once."""

import os
import shlex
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
from orchestrator.job.other_trainers import trainer_of
from orchestrator.job.overrides import Overrides, apply_overrides, as_texts
from orchestrator.job.paths import missing_files, output_name
from orchestrator.job.spec import Job, Resources, job_keys
from orchestrator.job.stages import (
    SHARED_KEYS,
    SortedOverrides,
    find_stage_mistakes,
    sort_overrides,
    stage_data,
    stage_lines,
    stage_names,
)

MAX_BYTES = 2**20

JobPath = str | os.PathLike[str]


@dataclass(frozen=True)
class JobFile:
    """A job, and where each of its keys was written."""

    job: Job
    path: Path
    lines: dict[Key, int] = field(default_factory=dict)
    overridden: tuple[Key, ...] = ()
    stages: tuple["JobFile", ...] = ()
    """Of a pipeline, each stage as a job."""
    stage: str | None = None
    """The name of the stage that this job is."""
    lines_in_stage: dict[Key, int] = field(default_factory=dict)

    def with_job(self, job: Job) -> "JobFile":
        return replace(self, job=job)

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def mistake(self, key: Key | str, problem: str, fix: str) -> Mistake:
        """Make a `Mistake` that points to where the key was written: a line of the file, or `--set`."""
        parts = tuple(key.split(".")) if isinstance(key, str) else key
        if self._is_overridden(parts):
            return Mistake(problem, fix, "--set", key=dotted(parts))
        is_inherited = parts in self.lines and parts not in self.lines_in_stage
        if self.stage and not is_inherited and dotted(parts) not in SHARED_KEYS:
            line = _line_of(parts, self.lines_in_stage, self.lines_in_stage.get((), 1))
            return Mistake(problem, fix, str(self.path), line, dotted(("stages", self.stage, *parts)))
        return Mistake(problem, fix, str(self.path), _line_of(parts, self.lines, 1), dotted(parts))

    def _is_overridden(self, key: Key) -> bool:
        """Whether `--set` gave the key, a section that holds it, or a part of it when the file does not have it."""
        if key in self.lines or key in self.lines_in_stage:
            return any(key[: len(override)] == override for override in self.overridden)
        return any(_keys_overlap(key, override) for override in self.overridden)


def _line_of(key: Key, lines: dict[Key, int], otherwise: int) -> int:
    """Return the key's line, or else that of the nearest section that holds it."""
    for end in range(len(key), 0, -1):
        if key[:end] in lines:
            return lines[key[:end]]
    return otherwise


def load_job(path: str | os.PathLike[str], overrides: Overrides = (), *, needs_data: bool = True) -> JobFile:
    """Read a job file, and apply the overrides. With the override `stage=NAME`, the job is that stage alone.

    Raises `BadInput` with every mistake that can be found without opening the model or the data.
    """
    path = Path(path)
    document = parse(read_text(path, "give the path of a job file, or write one with `orchestrate init`"), str(path))
    if not isinstance(document.data, dict):
        problem = "the file is empty" if document.data is None else "a job is made of key: value lines"
        fix = "start with model: NAME and data: {train: FILE}, or run `orchestrate init`"
        raise BadInput(Mistake(problem, fix, str(path), document.lines.get((), 1)))
    trainer = trainer_of(document.data)
    if trainer:
        fix = f"make a job of it with `{shlex.join(['orchestrate', 'init', '--from', str(path)])}`"
        raise BadInput(Mistake(f"is a config for {trainer}, and no job file", fix, str(path)))
    sorted_overrides = sort_overrides(as_texts(overrides))
    loaded, mistakes = _validate(document.data, sorted_overrides.for_all, JobFile(Job(), path, document.lines))
    name = loaded.job.name or _default_name(loaded)
    loaded = loaded.with_job(loaded.job.but(name=name[:100]))
    mistakes += sorted_overrides.find_mistakes(stage_names(loaded.job.stages))
    if loaded.job.stages:
        stages, in_stages = _load_stages(loaded, document.data, sorted_overrides)
        loaded = replace(loaded, stages=stages)
        mistakes += in_stages
    elif loaded.job.gate.metrics and "stages" not in {mistake.key for mistake in mistakes}:
        fix = "remove it; a schedule's gate is set with `orchestrate schedule add --metric`"
        mistakes.append(loaded.mistake("gate", "is set, and the job has no stages", fix))
    for source in loaded.stages or [loaded]:
        mistakes += _find_secrets(source)
        if needs_data:
            mistakes += [source.mistake(*missing) for missing in missing_files(source.job, source.folder)]
    refuse(dict.fromkeys([*document.mistakes, *mistakes]))
    return next((stage for stage in loaded.stages if stage.stage == sorted_overrides.chosen), loaded)


def has_stages(path: JobPath, overrides: Overrides = ()) -> bool:
    """Tell whether a job is a pipeline. One with mistakes is none, and they are left to `load_job`."""
    try:
        return bool(load_job(path, overrides, needs_data=False).stages)
    except BadInput:
        return False


def _load_stages(
    whole: JobFile, data: dict[str, Any], overrides: SortedOverrides
) -> tuple[tuple[JobFile, ...], list[Mistake]]:
    """Return each stage of a pipeline as a job, and the mistakes of all."""
    written = whole.job.stages
    mistakes = [whole.mistake(*wrong) for wrong in find_stage_mistakes(written)]
    stages = []
    for index, name in enumerate(stage_names(written)):
        is_last = index == len(written) - 1
        blank = JobFile(Job(), whole.path, whole.lines, stage=name, lines_in_stage=stage_lines(whole.lines, index))
        own_data = stage_data(data, written[index], is_last=is_last)
        stage, own_mistakes = _validate(own_data, overrides.of_stage(name), blank)
        job = stage.job.but(name=f"{whole.job.name}-{name}"[-100:])
        if is_last and not job.output.dir:
            job = job.changed("output.dir", output_name(whole.job))
        stages.append(stage.with_job(job))
        mistakes += own_mistakes
    return tuple(stages), mistakes


def _default_name(source: JobFile) -> str:
    # Many files are called job.yaml, so their folder tells them apart.
    if source.path.stem == "job":
        return source.folder.resolve().name or "job"
    return source.path.stem


def override_job(job: Job, path: Path, overrides: Overrides) -> JobFile:
    """Change some keys of a job that was loaded earlier from `path`, and check it again."""
    loaded, mistakes = _validate(job.model_dump(mode="json"), overrides, JobFile(job, path))
    refuse(mistakes)
    return loaded


def read_resources(typed: dict[str, str]) -> Resources:
    """Read filters that were given as options, as they would be read under `resources`."""
    try:
        return Resources.model_validate(typed, context={"providers": provider_names()})
    except ValidationError as error:
        raise BadInput(Mistake(problem, fix, key=dotted(key)) for key, problem, fix in explain(error)) from None


def refuse(mistakes: Iterable[Mistake]) -> None:
    """Raise `BadInput` with the mistakes in the order of their lines, if there are any."""
    ordered = sorted(mistakes, key=lambda mistake: (mistake.line is None, mistake.file or "", mistake.line or 0))
    if ordered:
        raise BadInput(ordered)


def read_text(path: Path, if_unreadable: str) -> str:
    """Read a text file of at most 1 MiB. `if_unreadable` is the fix for one that can't be opened."""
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
    """Return the job and all its mistakes. Bad keys are left out, so that the checks between keys can still run."""
    overridden, mistakes = apply_overrides(data, overrides)
    _drop_blanks(data)
    wrong_values: list[KeyMistake] = []
    context = {"providers": provider_names()}
    try:
        job = Job.model_validate(data, context=context)
    except ValidationError as error:
        wrong_values += explain(error)
        for wrong in wrong_values:
            _remove(data, wrong.key)
        job = Job.model_validate(data, context=context)
    loaded = replace(source, job=job, overridden=tuple(overridden))
    mistakes += [loaded.mistake(*wrong) for wrong in wrong_values]
    for conflict in find_conflicts(job):
        keys = [conflict.key, *(tuple(key.split(".")) for key in conflict.rests_on)]
        if not any(_keys_overlap(key, wrong.key) for key in keys for wrong in wrong_values):
            mistakes.append(loaded.mistake(conflict.key, conflict.problem, conflict.fix))
    return loaded, mistakes


def _find_secrets(source: JobFile) -> Iterator[Mistake]:
    """Find secrets that were typed into the job, which is printed and stored. No message repeats the value."""
    job = source.job
    masker = Masker(os.environ, job.secrets)
    texts: dict[Key, Any] = {("command",): job.command, ("setup",): job.setup}
    for section in ("env", "tags", "train.args"):
        texts |= {(*section.split("."), name): value for name, value in job.get(section).items()}
    for key, value in texts.items():
        if masker.finds_a_secret(str(value)) or has_a_url_password(str(value)):
            fix = "export it in your shell, list the variable's name under secrets, and use that variable"
            yield source.mistake(key, "holds a secret or a password, which would be stored with the run", fix)


def _keys_overlap(one: Key, other: Key) -> bool:
    """Whether the keys are the same, or one is a section that holds the other."""
    return one[: len(other)] == other[: len(one)]


def _drop_blanks(data: dict[str, Any]) -> None:
    """Remove the known keys that have nothing after them, since that means the default."""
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
    """Yield the mistakes with which a job can be planned, but not trained."""
    if source.job.method == "grpo" and not source.job.grpo.rewards:
        fix = "add grpo: {rewards: [math_answer]}, or your own as file.py:function"
        yield source.mistake("grpo.rewards", "GRPO needs a reward to learn from", fix)
