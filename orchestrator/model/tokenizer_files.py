"""A model's tokenizer files and configs, from its folder, the Hub or the Hub's cache."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.base.concurrency import gather_or_raise
from orchestrator.base.home import offline
from orchestrator.model.folder import SENTENCEPIECE
from orchestrator.model.lookup import Origin

_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("config.json", "generation_config.json"),
)


def tokenizer_files(origin: Origin) -> dict[str, Path]:
    """Fetch those of a model's tokenizer files and configs that can be had, and return them by name."""
    found = gather_or_raise({name: partial(_file, origin, name) for name in _NAMES})
    return {name: path for name, path in found.items() if path and path.is_file()}


def has_sentencepiece(origin: Origin) -> bool:
    """Whether a model comes with SentencePiece's own file."""
    path = _file(origin, SENTENCEPIECE)
    return bool(path and path.is_file())


def _file(origin: Origin, name: str) -> Path | None:
    if origin.source == "folder":
        return Path(origin.name, name)
    if origin.source == "bundled":  # The Hub and its cache have been asked in vain.
        return None
    if origin.source == "run":
        return None
    from huggingface_hub import hf_hub_download

    # The Hub's client lets its HTTP library's own errors through.
    with suppress(Exception):
        local = offline() or origin.source != "hub"
        return Path(hf_hub_download(origin.name, name, revision=origin.revision, local_files_only=local))
    return None
