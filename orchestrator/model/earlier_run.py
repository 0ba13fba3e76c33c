"""A run's result as the model that another run starts from."""

from orchestrator.base.frozen import Frozen

PREFIX = "run:"
"""Before a run's id, where a model or an adapter is named."""


class EarlierRun(Frozen):
    """The run whose result a model is, and what has to be known of that result before it is at hand."""

    id: str
    merged: bool = False
    """Whether its merged model is meant, and not its adapter."""
    has_base: bool = False
    """Whether its bundle holds the base of its adapter."""
    chat_template: str | None = None
    """The one that it was trained with, if that is not the first model's own."""
