"""Which of a model's matrices get an adapter, and how a saved adapter is put on the published class."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers.pytorch_utils import Conv1D

from orchestrator_training.trainer.published import find_backbone, is_skipped, list_towers, name_of

_PREFIX = "base_model.model."
_CONVERT_TARGETS = "peft.utils.transformers_weight_conversion.convert_peft_config_for_transformers"
_IN_A_LAYER = re.compile(r".*?\.\d+\.(.+)")
# Gemma 3n's altup routes between residual streams, and reads its matrices without calling their modules.
_ROUTERS = {"altup", "gate", "router"}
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
        "exclude_modules": _outside_language_model(model),
    }


def read_adapter_config(model: Any, folder: Path) -> Any:
    """Read a saved adapter's config, with its targets named as this model has them."""
    config = PeftConfig.from_pretrained(str(folder))
    config.base_model_name_or_path = model.name_or_path
    if _is_of_text_class(model, load_peft_weights(str(folder), device="cpu")):
        config.exclude_modules = config.exclude_modules or _outside_language_model(model)
        if isinstance(config.target_modules, set):
            config.target_modules = {_published_name(model, name) for name in config.target_modules}
    return config


def attach_adapter(model: Any, folder: Path, *, trainable: bool = False) -> Any:
    """Put a saved adapter on a model, and return PEFT's model."""
    config = read_adapter_config(model, folder)
    config.inference_mode = not trainable
    adapted = get_peft_model(model, config)
    load_adapter_weights(adapted, folder)
    # TRL adds a copy as DPO's reference. PEFT would take the layers that are adapted by now for routed experts.
    adapted.add_adapter = patch(_CONVERT_TARGETS, lambda *_, **__: None)(adapted.add_adapter)
    return adapted


def load_adapter_weights(adapted: Any, folder: Path, adapter_name: str = "default") -> None:
    """Load a saved adapter's weights into PEFT's model. PEFT itself would pass over those that have no place."""
    model = adapted.get_base_model()
    weights = load_peft_weights(str(folder), device="cpu")
    if _is_of_text_class(model, weights):
        weights = {_PREFIX + _published_name(model, name.removeprefix(_PREFIX)): weights[name] for name in weights}
    unexpected = set_peft_model_state_dict(adapted, weights, adapter_name).unexpected_keys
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


def _outside_language_model(model: Any) -> str | None:
    """Give a pattern for the modules that get no adapter, if the model has towers.

    It names what it is not, so that PEFT refuses the adapter on a text-only class. Given the towers' names, it would
    load none of its weights there, and only warn.
    """
    if not list_towers(model):
        return None
    backbone = re.escape(name_of(model, find_backbone(model)))
    head = re.escape(name_of(model, model.get_output_embeddings()))
    return rf"(?!{backbone}\.|{head}$).*"


def _is_of_text_class(model: Any, weights: dict[str, Any]) -> bool:
    """Whether the adapter was trained on the text-only class that AutoModelForCausalLM makes of a multimodal model."""
    return bool(list_towers(model)) and any(name.startswith(f"{_PREFIX}model.layers.") for name in weights)


def _published_name(model: Any, name: str) -> str:
    first, _, rest = name.partition(".")
    module = {"model": find_backbone(model), "lm_head": model.get_output_embeddings()}.get(first)
    return name if module is None or not rest else f"{name_of(model, module)}.{rest}"
