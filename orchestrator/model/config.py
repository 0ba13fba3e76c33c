"""Reads the sizes in a config.json, which go by many names."""

from collections.abc import Mapping
from typing import Any

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
# A nested config is saved without the values that equal its class's defaults in transformers.
_NESTED_DEFAULTS = {
    "gemma3_text": {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "sliding_window": 4096,
    },
    "llama": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 32000,
    },
}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the settings of the language model, which a model with towers has in a config of their own."""
    text = next((config[name] for name in _TEXT_CONFIGS if isinstance(config.get(name), Mapping)), None)
    if not text:
        return config
    family = str(text.get("model_type", config.get("model_type")))
    return {**_NESTED_DEFAULTS.get(family, {}), **config, **text}


def read_size(config: Mapping[str, Any], *names: str, default: int | None = None) -> int:
    """Read the first of these sizes that is set; of one for each layer, the largest. Raises `ValueError` for none."""
    value = next((config[name] for name in names if config.get(name)), default)
    if isinstance(value, list) and all(isinstance(width, int) for width in value):
        value = max(value)
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"it gives no usable {names[0]}")
    return value
