"""Reads the names and the sizes of a model's tensors from its safetensors headers, without the weights."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.base.home import home
from orchestrator.model.checkpoint import read_weights
from orchestrator.model.packing import StoredTensor
from orchestrator.model.shape import Shape
from orchestrator.model.weights import Weights


def weights_in_folder(folder: Path, config: Mapping[str, Any], shape: Shape) -> Weights | None:
    """Read the headers in a folder, or in a snapshot of the Hub's cache. None if it has none that can be used."""
    if not any(folder.glob("*.safetensors")):
        return None
    from huggingface_hub import get_local_safetensors_metadata

    # On a damaged header, the library fails with whatever its parsing runs into.
    with suppress(Exception):
        return read_weights(_tensors(get_local_safetensors_metadata(folder)), config, shape)
    return None


def weights_on_hub(name: str, commit: str, config: Mapping[str, Any], shape: Shape) -> Weights | None:
    """Ask the Hub for the first bytes of each file, and remember the result. None if it does not give them."""
    from huggingface_hub import get_safetensors_metadata

    try:
        weights = read_weights(_tensors(get_safetensors_metadata(name, revision=commit)), config, shape)
    except Exception:  # The Hub's client lets its HTTP library's own errors through.
        return None
    with suppress(OSError):
        path = _remembered_path(name, commit)
        path.parent.mkdir(exist_ok=True)
        path.write_text(weights.model_dump_json())
    return weights


def remembered_weights(name: str, commit: str) -> Weights | None:
    """Give what the Hub has said of this commit before, if it was asked."""
    with suppress(OSError, ValueError):
        return Weights.model_validate_json(_remembered_path(name, commit).read_bytes())
    return None


def _remembered_path(name: str, commit: str) -> Path:
    return home() / "shapes" / f"{name.replace('/', '--')}@{commit}.json"


def _tensors(metadata: Any) -> dict[str, StoredTensor]:
    files = metadata.files_metadata.values()
    return {name: StoredTensor(info.dtype, tuple(info.shape)) for file in files for name, info in file.tensors.items()}
