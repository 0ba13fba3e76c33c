"""The tokenizer that goes with a model and with an adapter on it, and the tokens at which the result stops."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from orchestrator.rendering.vocabulary import Vocabulary, named_templates, token_ids

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


def load_tokenizer(source: str, revision: str | None, adapter: Path | None, options: dict[str, Any]) -> Any:
    """Load the model's tokenizer. An adapter's own comes first, because its run may have given it a template."""
    if adapter and (adapter / "tokenizer_config.json").exists():
        source = str(adapter)
        revision = None
    trusted = options.get("trust_remote_code")
    # vLLM brings mistral-common, with which a Mistral would get a tokenizer that has no chat template.
    return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trusted, mistral_format=False)


def read_config(name: str, source: str, revision: str | None, adapter: Path | None = None) -> dict[str, Any]:
    """Read one of a model's JSON files, or its adapter's. The result is empty if neither has one of that name."""
    if adapter and (adapter / name).exists():
        source = str(adapter)
        revision = None
    found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return dict(json.loads(Path(found).read_bytes())) if found else {}


def make_vocabulary(tokenizer: Any, configs: list[dict[str, Any]]) -> Vocabulary:
    """Wrap a tokenizer for the renderer. `configs` are the model's, which may name more tokens to stop at."""
    stop_ids = token_ids([config.get("eos_token_id") for config in configs])
    known_stop_ids = [stop_id for stop_id in stop_ids if stop_id < len(tokenizer)]
    stops = (tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(known_stop_ids))
    return Vocabulary(
        encode=lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False),
        decode=lambda ids: tokenizer.decode(list(ids), clean_up_tokenization_spaces=False),
        added={str(token): number for number, token in tokenizer.added_tokens_decoder.items()},
        specials={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        start=_start_tokens(tokenizer),
        stops=tuple(dict.fromkeys(filter(None, stops))),
        templates=named_templates(tokenizer.chat_template),
    )


def _start_tokens(tokenizer: Any) -> str:
    """The special tokens that the tokenizer puts in front of any text."""
    bare_ids = tokenizer.encode("a", add_special_tokens=False)
    if not bare_ids:
        return ""
    ids = tokenizer.encode("a")
    start_ids = ids[: ids.index(bare_ids[0])]
    return "".join(tokenizer.convert_ids_to_tokens(start_ids))


def write_stops(folder: Path, generation_config: dict[str, Any]) -> None:
    """Have a saved model or adapter stop at the tokens in `generation_config`. The first is its end token."""
    (folder / GENERATION_CONFIG).write_text(json.dumps(generation_config, indent=2))
    # An adapter must have no config.json, or transformers would take it for a whole model.
    if (folder / CONFIG).exists():
        config = json.loads((folder / CONFIG).read_bytes())
        stops = generation_config["eos_token_id"]
        for part in filter(None, (config, config.get("text_config"))):
            part["eos_token_id"] = stops if isinstance(part.get("eos_token_id"), list) else stops[0]
        (folder / CONFIG).write_text(json.dumps(config, indent=2))
