"""How a model's weights are stored quantized, and which model they were made from."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.base.frozen import Frozen
from orchestrator.base.hub_ids import REPO_ID

DEQUANTIZED = ("mxfp4", "fp8")
"""The methods that the trainer undoes as it loads. Such a model then trains like any other."""
BITSANDBYTES = "bitsandbytes"

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)


class Quantized(Frozen):
    """What is known of a model that is stored quantized."""

    method: str
    in_8_bits: bool = False
    """Whether bitsandbytes has stored it in 8 bits, and not in 4."""
    made_from: str | None = None
    """The Hub id that its card gives as `base_model`."""


def method_of(config: Mapping[str, Any]) -> str | None:
    """Read from a config.json how the weights are quantized, in transformers' word for it. None if they are not."""
    settings = _settings(config)
    if not settings:
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BITSANDBYTES
    return str(settings.get("quant_method", "an unknown format")).lower()


def read_quantized(config: Mapping[str, Any], card: Path | None) -> Quantized | None:
    """Describe a model's quantization by its config.json and its README.md. None if it has none."""
    method = method_of(config)
    if method is None:
        return None
    in_8_bits = bool(_settings(config).get("load_in_8bit"))
    return Quantized(method=method, in_8_bits=in_8_bits, made_from=card and _base_model(card))


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and isinstance(part.get("quantization_config"), Mapping):
            return dict(part["quantization_config"])
    return {}


def _base_model(card: Path) -> str | None:
    """Read the one model that a card names as its base, unless it says that it was trained or merged from that."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        front_matter = _FRONT_MATTER.match(card.read_text("utf-8"))
        keys = YAML(typ="safe").load(front_matter[1]) if front_matter else None
    except (OSError, ValueError, YAMLError):
        return None
    if not isinstance(keys, dict) or keys.get("base_model_relation", "quantized") != "quantized":
        return None
    base = keys.get("base_model")
    if isinstance(base, list) and len(base) == 1:
        base = base[0]
    return base if isinstance(base, str) and REPO_ID.fullmatch(base) else None
