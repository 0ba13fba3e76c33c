"""Tiny random models of the classes that their makers publish, stored as the published ones are.

Each has every kind of layer that its family has, and windows shorter than the tests' rows.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.jobs import ROWS
from tests.support.tiny_model import build_tokenizer

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
VOCABULARY = 128
"""The tokenizer has fewer words. As in the published models, the ids that stand for images are among the rest."""


class Family(NamedTuple):
    """A model type of transformers, and the sizes of a tiny one."""

    title: str
    architecture: str
    config: dict[str, Any]
    ignored_weights: tuple[str, ...] = ()
    """Stored in the published files, and not loaded by transformers: the layers for speculative decoding."""

    @property
    def has_towers(self) -> bool:
        return "vision_config" in self.config

    @property
    def has_experts(self) -> bool:
        return any("experts" in key for key in self.config.get("text_config", self.config))

    @property
    def recipes(self) -> list["Recipe"]:
        """What the tests train of it. Together they have each method and each tuning."""
        recipes = [Recipe("sft", "lora"), Recipe("grpo", "qlora"), Recipe("dpo", "full")]
        return [*recipes, Recipe("dpo", "lora", "all-linear,experts")] if self.has_experts else recipes


class Recipe(NamedTuple):
    method: str
    tuning: str
    targets: str = "all-linear"


_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 2,
}
_DENSE = _TEXT | {"intermediate_size": 128, "head_dim": 16}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 4,
    "layer_types": 2 * _WINDOWS["layer_types"],
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 30.0,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 16}
_QWEN_IDS = {"image_token_id": 124, "video_token_id": 125, "vision_start_token_id": 126, "vision_end_token_id": 127}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA4_TOWERS = {
    "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    "image_token_id": 125,
    "video_token_id": 126,
    "audio_token_id": 127,
}

FAMILIES = {
    "qwen3_5": Family(
        "Qwen3.5",
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _DENSE | _QWEN3_5, "vision_config": _QWEN3_TOWER, **_QWEN_IDS},
        ("mtp.fc.weight",),
    ),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE",
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": _TEXT | _QWEN3_5 | _ROUTING | {"num_experts": 4, "shared_expert_intermediate_size": 64},
            "vision_config": _QWEN3_TOWER,
            **_QWEN_IDS,
        },
        ("mtp.fc.weight",),
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": _DENSE | _QWEN_ROPE,
            "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
            **_QWEN_IDS,
        },
    ),
    "qwen2_5_vl": Family(
        "Qwen2.5-VL",
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": _TEXT | _QWEN_ROPE | {"intermediate_size": 128},
            "vision_config": _QWEN_TOWER | {"patch_size": 4, "fullatt_block_indexes": [0]},
            **_QWEN_IDS,
        },
    ),
    "gemma3": Family(
        "Gemma 3",
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _DENSE | _WINDOWS,
            "vision_config": _TOWER | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": 127,
        },
    ),
    "gemma4": Family(
        "Gemma 4",
        "Gemma4ForConditionalGeneration",
        {
            "text_config": _DENSE | _SHARED_KEYS | {"global_head_dim": 32, "use_double_wide_mlp": True},
            "audio_config": {
                "hidden_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "output_proj_dims": 32,
            },
            **_GEMMA4_TOWERS,
        },
    ),
    "gemma4_moe": Family(
        "Gemma 4 MoE",
        "Gemma4ForConditionalGeneration",
        {
            "text_config": _DENSE
            | _WINDOWS
            | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
            **_GEMMA4_TOWERS,
        },
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "GptOssForCausalLM",
        _DENSE | _WINDOWS | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "mistral3": Family(
        "Mistral 3",
        "Mistral3ForConditionalGeneration",
        {
            "text_config": _DENSE | {"model_type": "mistral"},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 16, "patch_size": 4},
            "image_token_index": 127,
            "tie_word_embeddings": False,
        },
    ),
    "llama4": Family(
        "Llama 4",
        "Llama4ForConditionalGeneration",
        {
            "text_config": _DENSE
            | {"intermediate_size_mlp": 128, "num_local_experts": 4, "interleave_moe_layer_step": 2}
            | {"no_rope_layer_interval": 2, "attention_chunk_size": 4},
            "vision_config": _TOWER
            | {"image_size": 16, "patch_size": 4, "intermediate_size": 128}
            | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
            "image_token_index": 127,
        },
    ),
    "glm4_moe": Family(
        "GLM-4 MoE",
        "Glm4MoeForCausalLM",
        _DENSE | _ROUTING | {"n_routed_experts": 4},
        ("model.layers.46.eh_proj.weight",),
    ),
    "granitemoehybrid": Family(
        "Granite 4 H",
        "GraniteMoeHybridForCausalLM",
        _TEXT
        | {"intermediate_size": 32, "shared_intermediate_size": 64, "num_local_experts": 4, "logits_scaling": 2.0}
        | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_head": 16}
        | {"mamba_d_state": 16, "mamba_chunk_size": 8},
    ),
    "nemotron_h": Family(
        "Nemotron-H",
        "NemotronHForCausalLM",
        {name: value for name, value in _DENSE.items() if name != "num_hidden_layers"}
        | _ROUTING
        | {"hybrid_override_pattern": "ME*-", "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 64}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 8},
    ),
}

QUANTIZED = {
    "MXFP4": ("gpt_oss", "mxfp4", None),
    "FP8 in blocks": ("glm4_moe", "fp8", [16, 32]),
    "FP8 by tensor": ("mistral3", "fp8", None),
}
"""For each format that is dequantized: the family that it is tested with, and the arguments of `store_quantized`."""


def published_class(name: str) -> Any:
    import transformers

    return getattr(transformers, FAMILIES[name].architecture)


def build_family(name: str, folder: Path, dtype: str = "float32") -> Path:
    """Save a tiny model of one of `FAMILIES` in `folder`, with a tokenizer for the rows of `Bench`."""
    import copy

    import torch
    from safetensors.torch import load_file, save_file

    family = FAMILIES[name]
    words = sorted({word for row in ROWS for text in row.values() for word in text.split()})
    tokenizer = build_tokenizer(words)
    # Added tokens stay whole in the tokenizer class that some families insist on.
    tokenizer.add_tokens(["<user>", "<assistant>", *words])
    tokenizer.save_pretrained(folder)
    model_class = published_class(name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(family.config)))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    if family.ignored_weights:
        weights = load_file(folder / "model.safetensors")
        weights |= {weight: torch.randn(64, 128, dtype=model.dtype) for weight in family.ignored_weights}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if family.has_towers:
        for file in PROCESSOR_FILES:
            (folder / file).write_text(json.dumps({"stands_for": file}))
    return folder


def stored_tensors(folder: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def logits_of(model: Any) -> Any:
    import torch

    return model(input_ids=torch.tensor([[4, 7, 9, 10, 11, 12, 8]])).logits.detach()


def store_quantized(folder: Path, method: str, block: list[int] | None = None) -> Path:
    """Quantize the model in `folder` as gpt-oss (mxfp4), Qwen (fp8 with a `block`) or Ministral (fp8) is published."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, weight in list(weights.items()):
        if method == "mxfp4" and weight.dim() == 3:
            experts, inputs, outputs = weights.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            weights[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(120, 123, groups, generator=generator, dtype=torch.uint8)
        elif method == "fp8" and name.endswith("_proj.weight") and "vision" not in name:
            grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)] if block else []
            weights[name] = (weight * 128).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = (torch.rand(grid, generator=generator) + 0.5) / 128
            if not block:
                weights[name.replace(".weight", ".activation_scale")] = torch.ones(())
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings: dict[str, Any] = {"quant_method": method}
    if method == "fp8":
        settings |= {"weight_block_size": block, "activation_scheme": "dynamic" if block else "static"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder
