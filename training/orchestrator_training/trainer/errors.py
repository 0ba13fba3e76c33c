"""The errors that end a trainer for a known reason, and the reason for any error. It imports no torch."""

import traceback

from orchestrator.store.records import EndReason
from orchestrator_training.channel import Ended, classify_error


class Diverged(Exception):
    """Training has gone wrong, so nothing after this point is worth saving."""

    def __init__(self, message: str, *, had_nothing_to_learn: bool = False) -> None:
        super().__init__(message)
        self.had_nothing_to_learn = had_nothing_to_learn


class BadHost(Exception):
    """The machine is at fault, and another may work."""


def explain_error(error: Exception) -> Ended:
    """Make the last event of a trainer that has raised `error`."""
    reason = reason_for(error)
    lines = traceback.format_exception_only(error)
    # A library's own error for it would leave out PyTorch's figures, which `why` reads.
    if reason is EndReason.CUDA_OUT_OF_MEMORY and error.__context__:
        lines += traceback.format_exception_only(error.__context__)
    return Ended(
        reason=reason,
        evidence="".join(lines).strip(),
        had_nothing_to_learn=isinstance(error, Diverged) and error.had_nothing_to_learn,
    )


def reason_for(error: Exception) -> EndReason:
    """Tell why an attempt ends whose trainer has raised `error`."""
    if isinstance(error, Diverged):
        return EndReason.DIVERGED
    if isinstance(error, BadHost):
        return EndReason.HOST_FAULT
    return classify_error(f"\n{type(error).__name__}: {error} {error.__context__}")
