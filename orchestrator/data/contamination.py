"""What is known of a set's overlap with the training data. It stands beside every score on that set."""

from typing import Literal

from orchestrator.base.frozen import Frozen

Kind = Literal["benchmark", "eval", "regression", "holdout"]


class Contamination(Frozen):
    """How many of a set's questions were found in the training data."""

    name: str
    kind: Kind
    rows: int
    contaminated: int
    removed: bool
    """Whether the training rows that held them were dropped, so that scores on this set are clean."""

    def __str__(self) -> str:
        found = f"{self.contaminated:,} of {self.rows:,} ({self.contaminated / max(self.rows, 1):.2%})"
        if self.contaminated and self.removed:
            return f"{found} overlapped training rows, which were dropped"
        return f"{found} overlap the training data"
