"""The job's `lora` settings in PEFT's terms, and what PEFT and TRL leave undone for them."""

from pathlib import Path
from typing import Any

from orchestrator.job.spec import Lora
from orchestrator_training.trainer.adapters import load_adapter_weights

_REFERENCE = "ref"
"""TRL's name for its frozen copy of the adapter that training starts from."""


def peft_settings(lora: Lora, model: Any) -> dict[str, Any]:
    """Give the arguments that PEFT's `LoraConfig` and Unsloth's `get_peft_model` share."""
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    return {
        "r": lora.rank,
        "lora_alpha": lora.resolved_alpha,
        "lora_dropout": lora.dropout,
        "modules_to_save": list(lora.train_fully or ()) or None,
        # Otherwise they would be trained as two copies, and the result would have another architecture.
        "ensure_weight_tying": is_tied and len(lora.whole_tables) == 2,
        "use_dora": lora.dora,
        "use_rslora": lora.rslora,
    }


def complete_adapter(model: Any, starting_adapter: Path | None, dtype: Any) -> None:
    """Make the model that TRL has built compute in `dtype`, and its reference equal the adapter that it starts from."""
    embeddings = model.get_input_embeddings()
    if embeddings.weight.requires_grad:
        # Trained weights are fp32, which every layer's input would then be too.
        embeddings.register_forward_hook(lambda _module, _inputs, embedded: embedded.to(dtype))
    for module in model.modules():
        if getattr(module, "lora_magnitude_vector", None):
            # On a quantized matrix, PEFT leaves DoRA's result in fp32, and with it every later activation.
            module.register_forward_hook(lambda _module, _inputs, scaled: scaled.to(dtype))
    if starting_adapter and _REFERENCE in model.peft_config:
        # TRL's copy misses an adapter on the embeddings.
        load_adapter_weights(model, starting_adapter, _REFERENCE)
