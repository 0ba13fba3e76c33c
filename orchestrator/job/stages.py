"""Turns the keys of a job with `stages` into those of each stage. No I/O."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from orchestrator.base.errors import Mistake, quoted
from orchestrator.base.wording import listed
from orchestrator.job.document import Key
from orchestrator.job.explain import KeyMistake
from orchestrator.job.overrides import ALTERNATIVES
from orchestrator.job.spec import job_keys

SHARED_KEYS = ("model", "command", "stages", "sweep", "version", "defaults", "limits.deadline", "checkpoint.store")
"""They are the same for all stages."""

_OF_THE_LAST_STAGE = ("output.dir", "output.hub_repo", "output.private")
_SET_FOR_THE_WHOLE = ("name", "stages", "output", "limits.budget")
_MERGED_BY_NAME = ("env", "tags", "train.args")
_NAME = re.compile(r"\w[\w-]{0,29}")


class SortedOverrides(NamedTuple):
    """What `--set` gave, by whom it is for."""

    for_all: list[str]
    by_stage: dict[str, list[str]]
    """Those that were written as `stages.NAME.KEY=VALUE`, without the first two words."""
    chosen: str | None
    """The stage that `stage=NAME` asks for as a job of its own."""

    def of_stage(self, name: str) -> list[str]:
        """List those that go before the stage's own keys. A budget or an output is the whole pipeline's."""
        for_each = [text for text in self.for_all if not _is_within(_key_of(text), _SET_FOR_THE_WHOLE)]
        return [*for_each, *self.by_stage.get(name, ())]

    def find_mistakes(self, names: Sequence[str]) -> Iterator[Mistake]:
        """Yield those that name no stage, or that set for one stage what is the same for all."""
        for name in dict.fromkeys([*self.by_stage, self.chosen]):
            if name is not None and name not in names:
                fix = f"write {listed(names)}" if names else "remove it, since the job has no stages"
                yield Mistake(f"no stage is called {quoted(name)}", fix, "--set")
        for name, texts in self.by_stage.items():
            for key in map(_key_of, texts):
                misplaced = _why_misplaced(key, is_last=[name] == list(names[-1:]))
                if misplaced:
                    yield Mistake(misplaced, f"set {key} instead", "--set", key=f"stages.{name}.{key}")


def sort_overrides(texts: Sequence[str]) -> SortedOverrides:
    """Tell the overrides of single stages from those of the whole job."""
    for_all = []
    by_stage: dict[str, list[str]] = {}
    chosen = None
    for text in texts:
        of_a_stage = re.fullmatch(r"\s*stages\.([^.=]+)\.(.*)", text, re.DOTALL)
        if of_a_stage:
            by_stage.setdefault(of_a_stage[1], []).append(of_a_stage[2])
        elif _key_of(text) == "stage":
            chosen = text.partition("=")[2].strip()
        else:
            for_all.append(text)
    return SortedOverrides(for_all, by_stage, chosen)


def stage_names(stages: Sequence[dict[str, Any]]) -> list[str]:
    """Name the stages. One without a name is called by its place."""
    return [str(stage.get("name") or f"stage{number}") for number, stage in enumerate(stages, 1)]


def find_stage_mistakes(stages: Sequence[dict[str, Any]]) -> Iterator[KeyMistake]:
    """Yield the bad names among the stages, and the keys that belong above them."""
    names = stage_names(stages)
    for index, (name, stage) in enumerate(zip(names, stages, strict=True)):
        if not _NAME.fullmatch(name):
            fix = "use up to 30 letters, digits, - and _"
            yield KeyMistake(("stages", index, "name"), f"{quoted(name)} can't name a stage", fix)
        elif name in names[:index]:
            yield KeyMistake(("stages", index, "name"), f"two stages are called {quoted(name)}", "rename one of them")
        for key in _written_keys(stage):
            misplaced = _why_misplaced(".".join(key), is_last=index == len(stages) - 1)
            if misplaced:
                yield KeyMistake(("stages", index, *key), misplaced, "move it above stages")


def stage_data(whole: dict[str, Any], stage: dict[str, Any], *, is_last: bool) -> dict[str, Any]:
    """Lay a stage's keys over the job's. The job's `output` is for the last stage alone."""
    left_out = {"stages"} if is_last else {"stages", "output"}
    data = deepcopy({name: value for name, value in whole.items() if name not in left_out})
    own = deepcopy({name: value for name, value in stage.items() if name != "name" and name not in SHARED_KEYS})
    _merge(data, own, "")
    return data


def stage_lines(lines: dict[Key, int], index: int) -> dict[Key, int]:
    """Give the lines of one stage's keys, as if it were a file of its own."""
    return {key[2:]: line for key, line in lines.items() if key[:2] == ("stages", index)}


def _merge(data: dict[str, Any], own: dict[str, Any], prefix: str) -> None:
    for name, value in own.items():
        key = prefix + name
        is_a_section = key in _MERGED_BY_NAME or any(other.startswith(f"{key}.") for other in job_keys())
        if is_a_section and isinstance(value, dict) and isinstance(data.get(name), dict):
            _merge(data[name], value, f"{key}.")
            continue
        data[name] = value
        alternative = ALTERNATIVES.get(key)
        if alternative and value is not None and alternative not in own:
            data.pop(alternative, None)


def _written_keys(stage: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for name, value in stage.items():
        if isinstance(value, dict) and name not in SHARED_KEYS:
            yield from ((name, inner) for inner in value)
        else:
            yield (name,)


def _why_misplaced(key: str, *, is_last: bool) -> str | None:
    if _is_within(key, SHARED_KEYS):
        return "is the same for all stages"
    if key in _OF_THE_LAST_STAGE and not is_last:
        return "is for the last stage, whose result is the pipeline's"
    return None


def _is_within(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _key_of(override: str) -> str:
    return override.partition("=")[0].strip()
