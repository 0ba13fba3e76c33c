"""The errors that end a trainer for a known reason, and the reason for any error. It imports no torch."""

from orchestrator.store.records import EndReason
from orchestrator_training.channel import classify_error


class Diverged(Exception):
    """Training has gone wrong, so nothing after this point is worth saving."""


class BadHost(Exception):
    """The machine is at fault, and another may work."""


def reason_for(error: Exception) -> EndReason:
    """Tell why an attempt ends whose trainer has raised `error`."""
    if isinstance(error, Diverged):
        return EndReason.DIVERGED
    if isinstance(error, BadHost):
        return EndReason.HOST_FAULT
    return classify_error(f"\n{type(error).__name__}: {error} {error.__context__}")
