"""One thing that a check has found."""

from typing import Literal

from orchestrator.base.errors import Mistake
from orchestrator.base.frozen import Frozen

Effect = Literal["stops", "wastes", "degrades"]
Severity = Literal["error", "warning"]

_EFFECT_WORDS = {"stops": "stops the run", "wastes": "wastes the run", "degrades": "silently degrades the run"}


class Finding(Frozen):
    """A problem that a check has found: where it is, what it does to the run, and how to fix it."""

    severity: Severity
    """`launch` refuses an error, and shows a warning."""
    effect: Effect
    message: str
    fix: str
    file: str | None = None
    line: int | None = None
    key: str | None = None

    @property
    def mistake(self) -> Mistake:
        return Mistake(self.message, self.fix, self.file, self.line, self.key)

    def __str__(self) -> str:
        return f"{self.severity}, {_EFFECT_WORDS[self.effect]}: {self.mistake}"


def error(mistake: Mistake, effect: Effect = "stops") -> Finding:
    """Make a finding for which `launch` refuses the job."""
    return Finding(
        severity="error",
        effect=effect,
        message=mistake.problem,
        fix=mistake.fix,
        file=mistake.file,
        line=mistake.line,
        key=mistake.key,
    )


def warning(mistake: Mistake, effect: Effect) -> Finding:
    """Make a finding that `launch` only shows."""
    return error(mistake, effect).but(severity="warning")
