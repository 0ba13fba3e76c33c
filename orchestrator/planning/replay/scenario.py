"""Scenario files, and the traces of spot availability that they name."""

import json
import math
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, ValidationError

from orchestrator.base.decoding import decode
from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.frozen import Frozen

EXAMPLE = Path(__file__).with_name("example") / "scenario.json"
LONGEST_S = 366 * 86400
SEE_THE_FORMAT = "see the format in docs/design/placement.md"

Amount = Annotated[float, Field(gt=0, le=1e12, allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, le=LONGEST_S)]
F = TypeVar("F", bound=Frozen)


class _MarketFile(Frozen):
    name: str
    usd_per_hour: Amount
    speed: Amount = 1
    trace: str | None = None


class _ScenarioFile(Frozen):
    work_s: Amount
    deadline_s: Annotated[Seconds, Field(gt=0)]
    startup_s: Seconds
    starts_s: tuple[Seconds, ...] = Field(min_length=1)
    markets: tuple[_MarketFile, ...] = Field(min_length=1)


class _Metadata(Frozen):
    gap_seconds: Annotated[Amount, Field(ge=1)]


class _TraceFile(Frozen):
    metadata: _Metadata
    data: list[float] = Field(min_length=1)


@dataclass(frozen=True)
class Market:
    name: str
    usd_per_hour: float
    speed: float
    changes_s: tuple[float, ...] | None = None
    """When its capacity comes, goes, comes and so on. None for on-demand, which is always there."""

    def has_capacity_until(self, at_s: float) -> float | None:
        if self.changes_s is None:
            return math.inf
        passed = bisect_right(self.changes_s, at_s)
        return self.changes_s[passed] if passed % 2 else None


@dataclass(frozen=True)
class Scenario:
    work_s: float
    deadline_s: float
    startup_s: float
    starts_s: tuple[float, ...]
    markets: tuple[Market, ...]


def load_scenario(path: Path) -> Scenario:
    given = _read(path, _ScenarioFile)
    names = [each.name for each in given.markets]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadInput(Mistake(f"two markets are named {quoted(twice)}", "rename one", str(path)))
    markets = tuple(
        Market(each.name, each.usd_per_hour, each.speed, _changes_s(path.parent / each.trace) if each.trace else None)
        for each in given.markets
    )
    if (least_s := given.startup_s + given.work_s / max(each.speed for each in markets)) > given.deadline_s:
        problem = f"the fastest market needs {least_s:,.0f} s, and deadline_s is {given.deadline_s:,.0f}"
        raise BadInput(Mistake(problem, "raise deadline_s, or lower work_s", str(path)))
    return Scenario(given.work_s, given.deadline_s, given.startup_s, given.starts_s, markets)


def _changes_s(path: Path) -> tuple[float, ...]:
    """There is no capacity before a trace or after it."""
    trace = _read(path, _TraceFile)
    up = [False, *(value > 0 for value in trace.data), False]
    return tuple(tick * trace.metadata.gap_seconds for tick in range(len(up) - 1) if up[tick] != up[tick + 1])


def _read(path: Path, kind: type[F]) -> F:
    try:
        return kind.model_validate(json.loads(decode(path.read_bytes(), str(path))))
    except OSError as error:
        raise BadInput(Mistake(f"can't be read: {error.strerror}", "check the path", str(path))) from None
    except json.JSONDecodeError as error:
        raise BadInput(Mistake(f"is not JSON: {error.msg}", SEE_THE_FORMAT, str(path), error.lineno)) from None
    except ValidationError as error:
        # A list whose only item is wrong is also reported as empty.
        found = [each for each in error.errors() if each["type"] != "too_short" or not each["input"]]
        problems = (f"{'.'.join(map(str, each['loc'])) or 'the file'}: {each['msg']}" for each in found[:10])
        raise BadInput([Mistake(problem, SEE_THE_FORMAT, str(path)) for problem in problems]) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(Mistake(f"can't be read: {error}", SEE_THE_FORMAT, str(path))) from None
