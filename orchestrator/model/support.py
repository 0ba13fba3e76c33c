"""Which types of model each engine's pinned libraries train. training/model_table.py writes the tables."""

from functools import cache
from importlib.resources import files
from typing import Literal

from orchestrator.base.frozen import Frozen
from orchestrator.job.spec import Engine


class ModelSupport(Frozen):
    """What transformers has for one type of model."""

    can: tuple[Literal["sdpa", "flash", "flex", "checkpointing"], ...] = ()
    """Its kinds of attention beside eager, and whether it can recompute activations."""
    needs: tuple[str, ...] = ()
    """The packages without which it can't be built."""
    kernels: tuple[str, ...] = ()
    """The packages whose kernels it uses, if they are there, for layers that carry a state along the row."""


class EngineSupport(Frozen):
    """What the libraries in one engine's lock file have."""

    transformers: str
    """Its version."""
    packages: frozenset[str]
    hub_kernels: dict[str, str]
    """For each version of flash attention, the Hub's repository that has it compiled."""
    trackers: tuple[str, ...]
    models: dict[str, ModelSupport | None]
    """By the `model_type` of config.json. None for a type that loads, and that is no decoder for TRL to train."""


@cache
def engine_support(engine: Engine) -> EngineSupport:
    """Read the table of an engine. With vLLM it has the same transformers."""
    return EngineSupport.model_validate_json(files(__package__).joinpath(f"support_{engine}.json").read_bytes())


def model_support(engine: Engine, model_type: str) -> ModelSupport:
    """Look up a type of model. Of one that the engine does not train, nothing is known."""
    return engine_support(engine).models.get(model_type) or ModelSupport()
