"""This computer, on which rehearsals run too."""

from orchestrator_providers.local.provider import Local

__all__ = ["Local"]
