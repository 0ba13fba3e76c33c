"""Reads the names and the sizes of a model's tensors from its safetensors headers, without the weights."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.base.home import home
from orchestrator.model.checkpoint import read_weights
from orchestrator.model.packing import StoredTensor
from orchestrator.model.shape import Shape
from orchestrator.model.weights import Weights

_SINGLE_FILES = ("adapter_model.safetensors", "model.safetensors")
_INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
"""A safetensors file begins with the length of its header."""


def find_damage(folder: Path) -> str | None:
    """Say what keeps the safetensors files of a model or an adapter from loading, as far as their headers show."""
    names = [name for name in _SINGLE_FILES if (folder / name).exists()][:1]
    if not names and ((folder / _INDEX).exists() or any(folder.glob("model-*-of-*.safetensors"))):
        try:
            names = sorted(set(map(str, json.loads((folder / _INDEX).read_bytes())["weight_map"].values())))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return f"{folder / _INDEX} is missing or damaged"
    return next(filter(None, (_damage_of(folder / name) for name in names)), None)


def _damage_of(path: Path) -> str | None:
    from huggingface_hub import parse_local_safetensors_file_metadata

    if not path.is_file():
        return f"{path} is missing"
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES)
    if start == b"version ":
        return f"{path} is a Git LFS pointer, and not the weights"
    try:
        tensors = parse_local_safetensors_file_metadata(path).tensors.values()
        data_bytes = max((tensor.data_offsets[1] for tensor in tensors), default=0)
        expected = _LENGTH_BYTES + int.from_bytes(start, "little") + data_bytes
    except Exception:  # On a damaged header, the library fails with whatever its parsing runs into.
        return f"{path} has no usable safetensors header"
    size = path.stat().st_size
    return None if size == expected else f"{path} has {size:,} bytes, and its header describes {expected:,}"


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
