"""Whether the pinned llama.cpp can convert a model, by its architecture and its tokenizer."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from orchestrator.base.errors import Mistake
from orchestrator.model.lookup import Model
from orchestrator.model.tokenizer_files import has_sentencepiece
from orchestrator.planning.checks.finding import Finding, error
from orchestrator.planning.examine import ExaminedJob
from orchestrator.rendering.vocabulary import Vocabulary

HASH_DIGITS = 12


@cache
def converter_table() -> dict[str, Any]:
    """Read what the converter knows. training/converter_table.py writes it."""
    return dict(json.loads(files(__package__).joinpath("converter.json").read_text("utf-8")))


def check_gguf(examined: ExaminedJob) -> Iterator[Finding]:
    """Refuse `output.gguf` for a model that would train, and then not convert."""
    model = examined.workload.model
    if not (model and examined.source.job.output.gguf):
        return
    vocabulary = examined.token_sample.renderer.vocabulary if examined.token_sample else None
    mistake = find_unconvertible(model, vocabulary)
    if mistake:
        yield error(examined.source.mistake("output.gguf", mistake.problem, f"remove it, or {mistake.fix}"))


def find_unconvertible(model: Model, vocabulary: Vocabulary | None = None) -> Mistake | None:
    """Say why the converter would refuse a model, or return None if nothing shows that it would."""
    table = converter_table()
    architecture = model.architecture or table["families"].get(model.shape.family, model.shape.family)
    if architecture not in table["architectures"]:
        return Mistake(f"llama.cpp can't convert the architecture {architecture}", "train another model")
    if model.quantization:
        return Mistake(f"{model.name} is stored quantized, and so would its merge be", "train the unquantized model")
    if vocabulary and architecture in table["by_tokenizer_hash"] and not _is_known(model, vocabulary):
        return Mistake(f"llama.cpp does not know how the tokenizer of {model.name} splits text", "train another model")
    return None


def _is_known(model: Model, vocabulary: Vocabulary) -> bool:
    """Tell a tokenizer as the converter does, by the hash of the tokens that it gives one text."""
    # Tokens for single bytes mark SentencePiece's kind, which needs no rule for splitting.
    if vocabulary.falls_back_to_bytes:
        return True
    table = converter_table()
    ids = vocabulary.encode(table["probe"])
    with_start = vocabulary.encode(vocabulary.start) + ids
    spellings = (ids, with_start, with_start + vocabulary.encode(vocabulary.eos))
    hashes = {hashlib.sha256(str(spelling).encode()).hexdigest()[:HASH_DIGITS] for spelling in spellings}
    return not hashes.isdisjoint(table["tokenizer_hashes"]) or has_sentencepiece(model)
