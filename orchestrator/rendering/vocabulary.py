"""What the renderer needs to know of a model's tokenizer."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class NoTokenizer(Exception):
    """The tokenizer can't be had on this computer. The machine may still be able to load it."""


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, from its files or as transformers has loaded it."""

    encode: Callable[[str], list[int]]
    """Adds no token of its own."""
    decode: Callable[[Sequence[int]], str]
    added: Mapping[str, int]
    """The tokens that are never split, such as those that mark a turn."""
    specials: Mapping[str, str]
    """`eos_token` and its like, which a chat template may read."""
    start: str
    """What the tokenizer puts before any text."""
    stops: tuple[str, ...]
    """The tokens at which the model is set to stop."""
    templates: Mapping[str, str]
    """The model's own chat templates, by name."""
    falls_back_to_bytes: bool = False
    """Whether its file has a token for each byte that no other covers, as SentencePiece's have."""

    @property
    def eos(self) -> str:
        return self.specials.get("eos_token", "")


def read_vocabulary(files: Mapping[str, Path]) -> Vocabulary:
    """Read a tokenizer from tokenizer.json and the configs beside it. Raises `NoTokenizer`."""
    from tokenizers import AddedToken, Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(files["tokenizer.json"]))
        config = _read(files, "special_tokens_map.json") | _read(files, "tokenizer_config.json")
        stop_ids = [_read(files, name).get("eos_token_id") for name in ("generation_config.json", "config.json")]
        templates = read_templates(files)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise NoTokenizer(f"the tokenizer can't be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    specials = {name: _content(token) for name, token in config.items() if name.endswith("_token") and _content(token)}
    # As transformers does, add the tokens that only the config names.
    named = [*map(_content, config.get("added_tokens_decoder", {}).values()), *specials.values()]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in named if token not in known])
    stops = [tokenizer.id_to_token(number) for number in token_ids(stop_ids)]
    if "eos_token" not in specials and any(stops):  # Older configs leave it to their tokenizer's class.
        specials["eos_token"] = next(filter(None, stops))
    sample = tokenizer.encode("a")
    return Vocabulary(
        encode=lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        decode=lambda ids: tokenizer.decode(list(ids), skip_special_tokens=False),
        added={token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()},
        specials=specials,
        start="".join(sample.tokens[: [*sample.special_tokens_mask, 0].index(0)]),
        stops=tuple(dict.fromkeys(filter(None, (specials.get("eos_token"), *stops)))),
        templates=templates,
        falls_back_to_bytes=tokenizer.token_to_id("<0x00>") is not None,
    )


def read_templates(files: Mapping[str, Path]) -> dict[str, str]:
    """Read a model's chat templates by name, from its .jinja file or else from its tokenizer's config."""
    if "chat_template.jinja" in files:
        return {"default": files["chat_template.jinja"].read_text("utf-8")}
    return named_templates(_read(files, "tokenizer_config.json").get("chat_template"))


def named_templates(templates: Any) -> dict[str, str]:
    """Turn a tokenizer's `chat_template`, which holds none, one or several, into templates by name."""
    if isinstance(templates, list):
        return {template["name"]: template["template"] for template in templates}
    if isinstance(templates, str):
        return {"default": templates}
    return dict(templates or {})


def token_ids(settings: Sequence[Any]) -> list[int]:
    """List the token ids in settings that are each an id, a list of ids or nothing."""
    listed = [setting if isinstance(setting, list) else [setting] for setting in settings]
    return [number for numbers in listed for number in numbers if isinstance(number, int) and number >= 0]


def _read(files: Mapping[str, Path], name: str) -> dict[str, Any]:
    return dict(json.loads(files[name].read_bytes())) if name in files else {}


def _content(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
