"""Errors that are meant for the user. Each carries the exit code of the command that meets it."""

import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass


class OrchestrateError(Exception):
    """An operation did not succeed, for a reason that the message gives."""

    exit_code = 1


@dataclass(frozen=True)
class Mistake:
    """One thing wrong with the input: what, where, and how to mend it."""

    problem: str
    fix: str
    file: str | None = None
    line: int | None = None
    key: str | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (place, self.key, self.problem) if part) + f"\n  fix: {self.fix}"


class BadInput(OrchestrateError):
    """The input is wrong, and nothing was rented."""

    exit_code = 2

    def __init__(self, mistakes: Mistake | Iterable[Mistake]) -> None:
        self.mistakes = (mistakes,) if isinstance(mistakes, Mistake) else tuple(mistakes)
        super().__init__("\n".join(map(str, self.mistakes)))


class NoOffer(OrchestrateError):
    """No offer fits the job, or none that fits can be used."""

    exit_code = 3

    def __init__(self, problem: str, fix: str = "", keys: Iterable[str] = ()) -> None:
        """`keys` are the job's settings that stand in the way."""
        super().__init__(f"{problem}\n{fix}" if fix else problem)
        self.problem, self.fix, self.keys = problem, fix, frozenset(keys)


def install_extra(name: str) -> str:
    """The fix for a missing extra."""
    return f"run: {shlex.join([sys.executable, '-m', 'pip', 'install', f'spot-orchestrator[{name}]'])}"


def quoted(value: object, limit: int = 60) -> str:
    """A user's value as it appears in a message: on one line, and short."""
    text = str(value)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


NEEDS_TRAIN_EXTRA = Mistake("training on this machine needs the train extra", install_extra("train"))
