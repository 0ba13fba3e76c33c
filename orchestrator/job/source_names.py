"""The names by which the sources of a mix are shown, scored and changed with `--set`."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from orchestrator.base.errors import quoted
from orchestrator.job.values import InvalidValue, read_line

_HUB_DATASET = re.compile(r"hf://datasets/[^/]+/([^/@]+)")


def read_source_name(value: Any) -> str:
    """Read a name that can stand in a dotted key and in the name of a score."""
    text = read_line(value)
    if not re.fullmatch(r"[\w-]{1,60}", text):
        raise InvalidValue(f"{quoted(text)} can't name a source", "use up to 60 letters, digits, _ and -")
    return text


def source_names(names_and_paths: Iterable[tuple[str | None, str]]) -> list[str]:
    """Give each source its own name, or else one from its path that no other has."""
    sources = list(names_and_paths)
    taken = {name for name, _ in sources if name}
    names = []
    for name, path in sources:
        stem = _name_in(path)
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        names.append(name or next(candidate for candidate in candidates if candidate not in taken))
        taken.add(names[-1])
    return names


def _name_in(path: str) -> str:
    """Take a dataset's name on the Hub, or the last part of a path that is more than a pattern and an ending."""
    on_the_hub = _HUB_DATASET.match(path)
    parts = [on_the_hub[1]] if on_the_hub else [part.partition(".")[0] for part in re.split(r"[/\\]", path)]
    words = [re.sub(r"\W+", "-", part).strip("-_")[:50] for part in parts]
    return next(filter(None, reversed(words)), "data")
