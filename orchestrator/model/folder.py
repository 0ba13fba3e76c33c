"""A model or an adapter in a folder of the user's."""

import hashlib
import os
from pathlib import Path, PurePath

SENTENCEPIECE = "tokenizer.model"
_MODEL_SUFFIXES = {".bin", ".jinja", ".json", ".model", ".py", ".safetensors", ".tiktoken", ".txt"}
_BLOCK_BYTES = 2**16
_BLOCKS = 64


def model_files(folder: Path) -> dict[str, Path]:
    """List the files that loading the model may read, by name.

    Only those at the top count: below may be a .git with every weight again.
    """
    return {path.name: path for path in sorted(folder.iterdir()) if path.is_file() and is_model_file(path)}


def is_model_file(path: PurePath) -> bool:
    return path.suffix in _MODEL_SUFFIXES and not path.name.startswith((".", "orchestrate."))


def folder_digest(folder: Path) -> str:
    """Hash a model's files in milliseconds. Of a file over 4 MiB it reads evenly spaced blocks."""
    digest = hashlib.sha256()
    for name, path in model_files(folder).items():
        size = path.stat().st_size
        digest.update(os.fsencode(f"{name}:{size}"))
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
