"""What can be trained of a model whose weights are stored quantized."""

from collections.abc import Mapping
from typing import Any

DEQUANTIZED = ("mxfp4", "fp8")
"""The methods that the trainer undoes as it loads. Such a model then trains like any other."""


def method_of(config: Mapping[str, Any]) -> str | None:
    """Read from a config.json how the weights are quantized, in transformers' word for it. None if they are not."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not isinstance(settings, Mapping) or not settings:
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method", "unknown")).lower()
