"""The trained weights, on disk and in memory."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.adapters import load_adapter_weights
from orchestrator_training.trainer.published import load_published
from orchestrator_training.trainer.sharding import gather_tensor, reshard


def hash_weights(model: Any) -> str:
    """Return the SHA-256 of the trained tensors, as they are in memory."""
    reshard(model)
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        tensor = gather_tensor(parameter)
        if tensor is not None:
            digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy())
    return ranks.from_first(digest.hexdigest())


def save_weights(model: Any, folder: Path, *, with_embeddings: bool) -> None:
    """Save the weights for PEFT or transformers. A reference adapter is left out, as each attempt builds it anew."""
    reshard(model)
    has_adapter = isinstance(model, PeftModel)
    gathered: dict[int, Any] = {}
    state = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad or with_embeddings or not has_adapter:
            # A tied head must stay the same tensor as the embeddings.
            if id(tensor) not in gathered:
                gathered[id(tensor)] = gather_tensor(tensor.detach())
            state[name] = gathered[id(tensor)]
    if not ranks.is_first():
        return
    if has_adapter:
        model.save_pretrained(
            folder, state_dict=state, selected_adapters=["default"], save_embedding_layers=with_embeddings
        )
        (folder / "README.md").unlink(missing_ok=True)
        return
    # The Trainer turns the cache off, which would make the result slow to generate with.
    use_cache = getattr(model.config, "use_cache", True)
    model.config.use_cache = True
    model.save_pretrained(folder, state_dict=state)
    model.config.use_cache = use_cache


def load_weights(model: Any, folder: Path, options: dict[str, Any]) -> None:
    """Load what `save_weights` has written into a model that is in memory."""
    if isinstance(model, PeftModel):
        load_adapter_weights(model, folder)
    else:
        # Some models are stored under other names than they have in memory, which only this way in undoes.
        trusted = options.get("trust_remote_code")
        saved = load_published(str(folder), dtype=torch.float32, trust_remote_code=trusted)
        model.load_state_dict(saved.state_dict())
