"""Loads a model whole, in the class that its makers published it in, so that what is trained on it loads there."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.models.auto import modeling_auto

from orchestrator.model.quantization import DEQUANTIZED, method_of
from orchestrator_training.trainer.stored import StoredWeights, add_tensors
from orchestrator_training.trainer.tokenizers import CONFIG, GENERATION_CONFIG, read_config


def load_published(source: str, revision: str | None = None, **options: Any) -> Any:
    """Load a model with `from_pretrained`'s options. MXFP4 and FP8, which have no gradients, are dequantized."""
    config = read_config(CONFIG, source, revision)
    if method_of(config) in DEQUANTIZED:
        return _load_dequantized(source, revision, options)
    return _auto_class(config).from_pretrained(source, revision=revision, **options)


def build_empty(source: str, revision: str | None, trust_remote_code: bool | None = None) -> Any:
    """Build a model without its weights, on the meta device."""
    config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    options = {"code_revision": revision} if trust_remote_code and hasattr(config, "auto_map") else {}
    with torch.device("meta"):
        return _auto_class(config.to_dict()).from_config(config, trust_remote_code=trust_remote_code, **options)


def has_towers(source: str, revision: str | None) -> bool:
    """Whether a model is loaded in a class that takes more than text."""
    return _auto_class(read_config(CONFIG, source, revision)) is not AutoModelForCausalLM


def find_backbone(model: Any) -> Any:
    """Find the language model's embeddings and layers, without its head."""
    decoder = model.get_decoder()
    has_head = hasattr(decoder, "lm_head")
    return decoder.model if has_head and hasattr(decoder, "model") else decoder


def name_of(model: Any, module: Any) -> str:
    """Give the path of one of a model's modules."""
    return str(next(name for name, candidate in model.named_modules() if candidate is module))


def list_towers(model: Any) -> list[str]:
    """List the paths of the modules that text does not pass through: encoders of images or sound, and projectors."""
    if model.config.get_text_config() is model.config:
        return []
    path = name_of(model, find_backbone(model)).split(".")
    head = model.get_output_embeddings()
    towers = []
    for depth, step in enumerate(filter(None, path)):
        for name, child in model.get_submodule(".".join(path[:depth])).named_children():
            if name != step and child is not head:
                towers.append(".".join([*path[:depth], name]))
    return towers


def add_unloaded_weights(model: Any, source: str, revision: str | None, folder: Path) -> None:
    """Complete a saved model with what its base stores and transformers skips, such as layers that draft tokens."""
    if not model._keys_to_ignore_on_load_unexpected:
        return
    stored = StoredWeights(source, revision)
    saved = StoredWeights(str(folder), None)
    names = [name for name in stored if is_skipped(model, name) and name not in saved]
    if names and not method_of(stored.config):
        add_tensors(((name, stored[name]) for name in names), folder)


def is_skipped(model: Any, weight: str) -> bool:
    """Whether a model's class expects files to hold this weight without having a place for it."""
    return any(re.search(pattern, weight) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def _auto_class(config: dict[str, Any]) -> Any:
    """AutoModelForCausalLM refuses some multimodal models, and loads others without towers and under other names."""
    model_type = config.get("model_type")
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    text_only = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if multimodal and (not text_only or multimodal in (config.get("architectures") or [multimodal])):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


class _Unread:
    """A stored tensor that is read when transformers slices it, as it does those of a safetensors file."""

    def __init__(self, stored: StoredWeights, name: str) -> None:
        self._stored = stored
        self._name = name

    def __getitem__(self, part: Any) -> Tensor:
        return self._stored[self._name][part]


def _load_dequantized(source: str, revision: str | None, options: dict[str, Any]) -> Any:
    """transformers can dequantize too, but then it can't quantize each matrix for QLoRA as it arrives."""
    stored = StoredWeights(source, revision)
    empty = build_empty(source, revision, options.get("trust_remote_code"))
    config = type(empty.config).from_dict(stored.config)
    # transformers applies such options only to a config that it reads itself.
    overrides = {name: value for name, value in options.items() if name != "dtype" and hasattr(config, name)}
    config.update(overrides)
    options = {name: value for name, value in options.items() if name not in overrides}
    generation = read_config(GENERATION_CONFIG, source, revision)
    if options.get("dtype", "auto") == "auto":
        options["dtype"] = stored.dtype
    model = type(empty).from_pretrained(
        None,
        config=config,
        generation_config=GenerationConfig.from_dict(generation) if generation else empty.generation_config,
        state_dict={name: _Unread(stored, name) for name in stored},
        **options,
    )
    model.name_or_path = model.config.name_or_path = source
    return model
