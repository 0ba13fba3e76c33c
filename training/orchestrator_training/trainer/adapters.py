"""Which of a model's matrices get an adapter, and how a saved adapter is put on the published class."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers.pytorch_utils import Conv1D

from orchestrator_training.trainer.published import find_backbone, is_skipped, list_towers, name_of

_PREFIX = "base_model.model."
_IN_A_LAYER = re.compile(r".*?\.\d+\.(.+)")
_ROUTERS = {"gate", "router"}
# PEFT refuses an adapter on the out_proj of these.
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def choose_targets(model: Any, targets: Sequence[str]) -> dict[str, Any]:
    """Turn a job's `lora.targets` into the settings of PEFT's config that name these matrices of the model."""
    experts = sorted(set(_stacked_experts(model)))
    modules = [target for target in targets if target not in {"all-linear", "experts"}]
    for name in _linear_layers(model):
        parts = name.split(".")
        if ("experts" if "experts" in parts else "all-linear") in targets:
            # Given only the last part of a name, PEFT would add the routed experts' matrices of that name.
            modules.append(name if experts or "experts" in parts else parts[-1])
    return {
        "target_modules": sorted(set(modules)),
        "target_parameters": experts if experts and "experts" in targets else None,
        "exclude_modules": _towers_pattern(model),
    }


def attach_adapter(model: Any, folder: Path, *, trainable: bool = False) -> Any:
    """Put a saved adapter on a model, and return PEFT's model."""
    config = PeftConfig.from_pretrained(str(folder))
    config.inference_mode = not trainable
    config.base_model_name_or_path = model.name_or_path
    if _is_of_text_class(model, load_peft_weights(str(folder), device="cpu")):
        config.exclude_modules = config.exclude_modules or _towers_pattern(model)
        if isinstance(config.target_modules, set):
            config.target_modules = {_published_name(model, name) for name in config.target_modules}
    adapted = get_peft_model(model, config)
    load_adapter_weights(adapted, folder)
    return adapted


def load_adapter_weights(adapted: Any, folder: Path) -> None:
    """Load a saved adapter's weights into PEFT's model. PEFT itself would pass over those that have no place."""
    model = adapted.get_base_model()
    weights = load_peft_weights(str(folder), device="cpu")
    if _is_of_text_class(model, weights):
        weights = {_PREFIX + _published_name(model, name.removeprefix(_PREFIX)): weights[name] for name in weights}
    unexpected = set_peft_model_state_dict(adapted, weights).unexpected_keys
    homeless = [name for name in unexpected if ".lora_" in name and not is_skipped(model, name)]
    if homeless:
        raise ValueError(f"the adapter does not fit {type(model).__name__}, which has no place for {homeless[0]}")


def _linear_layers(model: Any) -> Iterator[str]:
    """Name the linear modules of the language model's layers that can be adapted, each from its layer down."""
    for path, module in find_backbone(model).named_modules():
        in_layer = _IN_A_LAYER.fullmatch(path)
        if not in_layer or not isinstance(module, torch.nn.Linear | Conv1D):
            continue
        parts = in_layer[1].split(".")
        is_refused = parts[-1] == "out_proj" and model.config.model_type in _MAMBA_TYPES
        if not is_refused and not _ROUTERS & set(parts):
            yield in_layer[1]


def _stacked_experts(model: Any) -> Iterator[str]:
    """Name the parameters that hold one matrix for each routed expert."""
    for path, parameter in find_backbone(model).named_parameters():
        parts = path.split(".")[-2:]
        if parts[0] == "experts" and parameter.dim() == 3:
            yield ".".join(parts)


def _towers_pattern(model: Any) -> str | None:
    towers = "|".join(map(re.escape, list_towers(model)))
    return rf"({towers})(\..*)?" if towers else None


def _is_of_text_class(model: Any, weights: dict[str, Any]) -> bool:
    """Whether the adapter was trained on the text-only class that AutoModelForCausalLM makes of a multimodal model."""
    return bool(list_towers(model)) and any(name.startswith(f"{_PREFIX}model.layers.") for name in weights)


def _published_name(model: Any, name: str) -> str:
    first, _, rest = name.partition(".")
    module = {"model": find_backbone(model), "lm_head": model.get_output_embeddings()}.get(first)
    return name if module is None or not rest else f"{name_of(model, module)}.{rest}"
