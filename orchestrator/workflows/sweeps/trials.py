"""The settings that a sweep tries. No I/O."""

import itertools
import json
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.job.document import parse
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.spec import Sweeping, job_keys
from orchestrator.job.values import option
from orchestrator.job.variations import MOST_TRIALS, Range, read_grid

Settings = dict[str, str]
"""The job keys that one trial sets, with their values as `--set` takes them."""
GridOption = Iterable[str] | Mapping[str, Any]
"""Texts such as `lora.rank=8,16`, or a mapping such as `{"lora.rank": [8, 16]}`."""

SEED = "train.seed"
_SAME_FOR_ALL_TRIALS = ("sweep", "limits", "output", "checkpoint", "name", "secrets", "version", "tags")


def read_grid_option(grid: GridOption) -> dict[str, tuple[str, ...]]:
    """Read `--grid` into the values to try for each key."""
    if isinstance(grid, Mapping):
        return option("--grid", read_grid, dict(grid))
    texts = [grid] if isinstance(grid, str) else grid
    fix = "write it once, like lora.rank=8,16"
    values_by_key: dict[str, Any] = {}
    for text in texts:
        key, equals, typed_values = (part.strip() for part in text.partition("="))
        if key in values_by_key:
            raise BadInput(Mistake(f"{quoted(key)} is repeated", fix, "--grid"))
        if not (equals and key):
            raise BadInput(Mistake(f"{quoted(text)} is not KEY=A,B", fix, "--grid"))
        values = parse(f"[{typed_values}]", "--grid").data
        if len(values) == 1 and isinstance(values[0], list):
            values = values[0]  # The user has typed the brackets too.
        values_by_key[key] = values
    return option("--grid", read_grid, values_by_key)


def expand_trials(source: JobFile, grid: Mapping[str, tuple[str, ...]]) -> list[Settings]:
    """List the settings of each trial of a job's sweep, with `grid` added to the job's own.

    All settings get their first seed before any gets its second.
    """
    in_job = source.job.sweep
    still_random = {key: values for key, values in in_job.random.items() if key not in grid}
    wanted = in_job.but(grid={**in_job.grid, **grid}, random=still_random)
    refuse(_find_mistakes(source, wanted, grid))
    seeds = [{SEED: str(seed)} for seed in dict.fromkeys(wanted.seeds)] or [{}]
    draws = [_draw(wanted.random, number) for number in range(wanted.samples)] if wanted.random else [{}]
    count = len(seeds) * len(draws) * math.prod(map(len, wanted.grid.values()))
    if count > MOST_TRIALS:
        problem = f"that makes {count:,} trials, and a sweep has {MOST_TRIALS} at most"
        raise BadInput(mistake_at(source, grid, next(iter(grid), ""), problem, "try fewer values, or sweep.random"))
    points = [dict(zip(wanted.grid, values, strict=True)) for values in itertools.product(*wanted.grid.values())]
    return [point | draw | seed for seed in seeds for draw in draws for point in points]


def as_overrides(settings: Settings) -> list[str]:
    """Write a trial's settings as `KEY=VALUE` texts."""
    return [f"{key}={value}" for key, value in settings.items()]


def sweep_command(
    job_file: str, overrides: Iterable[str], grid: Mapping[str, tuple[str, ...]], *, rehearsal: bool
) -> tuple[str, ...]:
    """Write the command that starts a sweep, word by word."""
    words = ["orchestrate", "sweep", job_file]
    for text in overrides:
        words += ["--set", text]
    for key, values in grid.items():
        words += ["--grid", f"{key}=[{','.join(map(_as_list_item, values))}]"]
    return (*words, "--rehearse") if rehearsal else tuple(words)


def _as_list_item(value: str) -> str:
    """Quote a text that would not be read as one item of a list."""
    is_safe = value.startswith(("[", "{", '"')) or re.fullmatch(r"[\w./+-]+", value)
    return value if is_safe else json.dumps(value, ensure_ascii=False)


def mistake_at(source: JobFile, grid: Iterable[str], key: str, problem: str, fix: str) -> Mistake:
    """Make a mistake that points to where the values of `key` were given: `--grid`, or a line of the job file."""
    if key in grid:
        return Mistake(problem, fix, "--grid", key=key)
    if key in source.job.sweep.grid:
        return source.mistake(("sweep", "grid", key), problem, fix)
    if key in source.job.sweep.random:
        return source.mistake(("sweep", "random", key), problem, fix)
    if key == SEED:
        return source.mistake(("sweep", "seeds"), problem, fix)
    return source.mistake(("sweep",), problem, fix)


def _find_mistakes(source: JobFile, wanted: Sweeping, grid: Iterable[str]) -> Iterator[Mistake]:
    if not wanted.varies:
        yield Mistake("there is nothing to vary", "pass --grid KEY=A,B, or add a sweep: block", str(source.path))
    for key in dict.fromkeys((*wanted.grid, *wanted.random)):
        if key.partition(".")[0] in _SAME_FOR_ALL_TRIALS:
            yield mistake_at(source, grid, key, "is the same for all trials", "give it one value, outside the sweep")
        elif any(other.startswith(f"{key}.") for other in job_keys()):
            yield mistake_at(source, grid, key, "is a section", f"vary one of its keys, such as {key}.KEY")
        elif (key in wanted.grid and key in wanted.random) or (key == SEED and wanted.seeds):
            yield mistake_at(source, grid, key, "is varied twice", "keep one of them")


def _draw(choices_by_key: Mapping[str, tuple[str, ...] | Range], number: int) -> Settings:
    """Draw the random settings of one trial.

    Each value depends on its key and number alone, so that a sweep which is run again asks for the same.
    """
    settings = {}
    for key, choices in choices_by_key.items():
        share = random.Random(f"{key} {number}").random()
        if isinstance(choices, Range):
            settings[key] = _interpolate(choices, share)
        else:
            settings[key] = choices[int(share * len(choices))]
    return settings


def _interpolate(bounds: Range, share: float) -> str:
    """Give the value that lies `share` of the way through a range, as a whole number or to three digits."""
    is_whole = isinstance(bounds.min, int)
    low = bounds.min
    # A whole number is rounded down, and the maximum must be as likely as the others.
    high = bounds.max + 1 if is_whole else bounds.max
    value = low * (high / low) ** share if bounds.log else low + (high - low) * share
    if is_whole:
        return str(math.floor(value))
    rounded = float(f"{value:.3g}")
    return f"{min(max(rounded, low), high):.12g}"
