"""An adapter's settings, which both trainers hand to PEFT."""

import re

from orchestrator.base.errors import quoted
from orchestrator.convert.trainers.conversion import Config
from orchestrator.convert.trainers.paths import model_path

_USUAL_LAYERS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}
_STACKS = ("model", "model.language_model", "language_model.model", "model.text_model")
_BLOCKS_TRIED = range(128)


def carry_lora(config: Config, keys: dict[str, str], *, rank: int | None, alpha: int | None, dropout: float) -> None:
    """Carry over an adapter's size and kind. `keys` has the config's names for ours, and the rest its defaults."""
    config.carry_number(keys["rank"], "lora.rank", rank)
    config.carry_number(keys["alpha"], "lora.alpha", alpha)
    config.carry_number(keys["dropout"], "lora.dropout", dropout or None)
    for name in ("dora", "rslora"):
        if config.switch(keys[name]):
            config.put(keys[name], f"lora.{name}", value=True)
    config.put(keys["train_fully"], "lora.train_fully", config.names(keys["train_fully"]) or None)


def go_on_from(config: Config, key: str) -> None:
    """Make the adapter that the config trains further the job's model. It brings its own base and settings."""
    folders = config.names(key)
    if len(folders) > 1:
        config.refuse(key, "stacks several adapters", "merge all but the last into the model")
    elif folders:
        config.put(key, "model", model_path(config.conversion, folders[0]))
        for name in ("rank", "alpha", "targets", "train_fully", "dora", "rslora"):
            config.put(key, f"lora.{name}", None)


def layers_matching(config: Config, key: str, pattern: str) -> list[str]:
    """List the layers of the language model that a regular expression names in every block.

    The model is not at hand, so it is tried on the usual paths, and on those that its own words make.
    """
    try:
        expression = re.compile(pattern)
    except re.error as error:
        config.refuse(key, f"is no regular expression: {error}", "list the layers by name")
        return []
    words = list(dict.fromkeys(re.findall(r"(?<![\\\w])[A-Za-z]\w+", pattern)))[:30]
    layers = []
    for parent in dict.fromkeys((*_USUAL_LAYERS, *words)):
        takes_any = any(_blocks_matched(expression, f"{parent}.anything"))
        for name in (*_USUAL_LAYERS.get(parent, ()), *(() if takes_any else words)):
            matched = _blocks_matched(expression, f"{parent}.{name}")
            if all(matched):
                layers.append(name)
            elif any(matched):
                config.refuse(key, "adapts only some of the model's blocks", "list the layers by name, for all blocks")
                return []
    if not layers:
        config.refuse(key, f"it is not known which layers {quoted(pattern)} means", "list the layers by name")
    return list(dict.fromkeys(layers))


def _blocks_matched(expression: re.Pattern[str], layer: str) -> list[bool]:
    return [
        any(expression.fullmatch(f"{stack}.layers.{block}.{layer}") for stack in _STACKS) for block in _BLOCKS_TRIED
    ]
