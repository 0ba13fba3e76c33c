"""Which of a record's columns holds what, and the columns that change its meaning in a way that we can't train."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from orchestrator.base.errors import quoted
from orchestrator.data.fields import BadRow, Record, is_blank, structured

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_MAIN_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction", "problem", "query", "input"),
    "completion": ("completion", "answer", "response", "output", "solution"),
    "system": ("system", "system_prompt"),
    "chosen": ("chosen", "preferred_output", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
    "text": ("text",),
}
_EXTRA_COLUMNS = {
    "history": ("history", "chat_history", "conversation_history"),
    "reasoning": (*THOUGHT_KEYS, "cot", "complex_cot", "chain_of_thought"),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
}
ALIASES = _MAIN_COLUMNS | _EXTRA_COLUMNS
LABELS = ("label", "kto_tag")
MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
PARENTS = ("parent", "parent_id", "parentid", "parent_message_id", "reply_to", "in_reply_to")

_MAIN_NAMES = {alias for aliases in _MAIN_COLUMNS.values() for alias in aliases}
_READ_BY_VALUE = {
    *LABELS,
    *MEDIA,
    *PARENTS,
    *(alias for aliases in _EXTRA_COLUMNS.values() for alias in aliases),
    "context",
    "weight",
}
_BELONG_TO_A_PROMPT = {*_READ_BY_VALUE, *_MAIN_COLUMNS["system"], "input"}
_QUESTION_NAMES = {
    *_MAIN_COLUMNS["prompt"],
    *_MAIN_COLUMNS["messages"],
    *_EXTRA_COLUMNS["history"],
    *_EXTRA_COLUMNS["reasoning"],
    "context",
    "documents",
}
_OPTIONAL_COLUMNS = {"system", "input", "history", "reasoning", "tools"}
_REASONING_MODES = {"on", "off", "true", "false", "none", "low", "medium", "high"}
BAD_LABELS = {"false", "0", "0.0", "-1", "no", "bad", "rejected", "undesirable"}

ColumnKeys = dict[str, str]
"""The record's key for each of our columns that it has."""


@lru_cache(4096)
def folded(name: str) -> str:
    """Fold a column's name, so that `System Prompt` and `system_prompt` are one name."""
    return "_".join(name.casefold().replace("-", " ").split())


def is_column(name: str) -> bool:
    """Whether the name is one of those for a main column, such as a prompt or a completion."""
    return folded(name) in _MAIN_NAMES


def is_part_of_the_question(name: str) -> bool:
    """Whether a column of this name holds something that the model must be given."""
    return folded(name) in {*_QUESTION_NAMES, "text"}


def is_read_by_value(name: str) -> bool:
    """Whether two records with this column can differ in shape, though both hold plain text."""
    return _unnumbered(name) in _READ_BY_VALUE


@lru_cache(4096)
def _unnumbered(name: str) -> str:
    """Fold a name and drop the number at its end, since `image_1` is an image."""
    return re.sub(r"_?\d+$", "", folded(name))


def flatten(record: Record, columns: Mapping[Any, str]) -> Record:
    """Bring nested columns to the top: those that `columns` names, and those of OpenAI's preference format."""
    request = record.get("input")
    if isinstance(request, str) and request.startswith('{"messages":'):
        request = structured(request, "input", '{"messages": [...]}')
    if isinstance(request, dict) and "messages" in request:
        record = {key: value for key, value in record.items() if key != "input"} | request
    for column, name in columns.items():
        if "." in name and name not in record:
            record = record | {name: _nested_value(record, name)}
            parent = _nested_value(record, name.rpartition(".")[0])
            # What stands beside a nested prompt belongs to it.
            if column in {"messages", "prompt"} and isinstance(parent, dict):
                beside = {key: value for key, value in parent.items() if folded(key) in _BELONG_TO_A_PROMPT}
                record = {key: value for key, value in beside.items() if value != record[name]} | record
    return record


def _nested_value(value: Any, dotted_name: str) -> Any:
    for name in dotted_name.split("."):
        try:
            if isinstance(value, str):
                value = json.loads(value, parse_int=str, parse_float=str)
            if isinstance(value, list):
                value = value[int(name)]
            else:
                value = {folded(key): child for key, child in value.items()}[folded(name)]
        except (ValueError, LookupError, AttributeError):
            return None
    return value


def find_columns(record: Record, columns: Mapping[Any, str]) -> ColumnKeys:
    """Find the record's key for each of our columns that it has. `columns` gives the user's name for any of ours."""
    keys = {folded(key): key for key, value in record.items() if value is not None}
    names: ColumnKeys = {}
    for column, user_name in columns.items():
        key = user_name if record.get(user_name) is not None else keys.get(folded(user_name))
        if key is not None:
            names[column] = key
        elif column not in _OPTIONAL_COLUMNS:
            raise BadRow(user_name, "is missing", f"add it, or correct data.columns.{column}")
    if "text" in names:
        return names
    names_prompt_or_completion = "prompt" in columns or "completion" in columns
    for column, aliases in ALIASES.items():
        if column in names or (column == "messages" and names_prompt_or_completion):
            continue
        free = [keys[alias] for alias in aliases if alias in keys and keys[alias] not in names.values()]
        if free:
            names[column] = free[0]
    if "completion" in names and "prompt" not in names and "text" in names:
        names["prompt"] = names.pop("text")
    names |= _find_context_columns(record, names, columns)
    return {column: key for column, key in names.items() if not _is_unset(column, record[key])}


def _find_context_columns(record: Record, names: ColumnKeys, columns: Mapping[Any, str]) -> ColumnKeys:
    """Find the material that a prompt refers to, which Alpaca, Dolly and SQuAD keep in a column of its own."""
    free = {folded(key): key for key, value in record.items() if value is not None and key not in names.values()}
    found: ColumnKeys = {name: free[name] for name in ("context", "input") if name in free and "input" not in columns}
    if "prompt" not in names or "prompt" in columns:
        return found
    prompt = record[names["prompt"]]
    if not (isinstance(prompt, str) and names.keys() & {"completion", "chosen"}):
        return found
    if "instruction" in free and str(record[free["instruction"]]).strip() not in prompt:
        found["instruction"] = free["instruction"]
    # Alpaca's own `text` is the whole example once more.
    has_text = folded(names["prompt"]) == "instruction" and "text" in names and "input" not in found | names
    if has_text and prompt.strip() not in str(record[names["text"]]):
        found["input"] = names["text"]
    return found


def _is_unset(column: str, value: Any) -> bool:
    if column == "input":  # An empty list can be what a task is about.
        return isinstance(value, str) and not value.strip()
    if column == "reasoning" and str(value).casefold() in _REASONING_MODES:
        return True
    return column in {"context", "options", "instruction", *_OPTIONAL_COLUMNS} and is_blank(value)


def refuse_untrainable(record: Record, names: ColumnKeys, bad_labels: Collection[str]) -> None:
    """Raise `BadRow` for a column without which the row would teach something else than it says."""
    for key, value in record.items():
        name = _unnumbered(key)
        if name not in _READ_BY_VALUE or is_blank(value) or key in names.values():
            continue
        way_out = f"if the row stands without it, set data.ignore: [{key}]"
        if name in MEDIA:
            raise BadRow(key, "pictures, video and sound aren't supported", f"remove the row, or {way_out}")
        if name in PARENTS:
            problem = "links the row to a parent message, so it is only a part of a conversation"
            raise BadRow(key, problem, f"join each thread into one row of messages, or {way_out}")
        if folded(key) in {*LABELS, "weight"} and str(value).strip().casefold() in bad_labels:
            problem = f"is {quoted(value)}, which may mark the answer as one that must not be learnt"
            fix = "if so, remove such rows, or pair them as chosen and rejected"
            raise BadRow(key, problem, f"{fix}; if it means something else, set data.ignore: [{key}]")


def refuse_unread(record: Record, keys: Iterable[str], texts: Iterable[str]) -> None:
    """Raise `BadRow` if one of `keys` is a part of what is asked, and says something that the row's `texts` don't."""
    question_keys = [
        key for key in keys if folded(key) in _QUESTION_NAMES and str(record[key]).casefold() not in _REASONING_MODES
    ]
    if not question_keys:
        return
    said = "".join("".join(texts).split())
    for key in question_keys:
        if not is_blank(record[key]) and any("".join(text.split()) not in said for text in _texts_in(record[key])):
            fix = f"put it into the row's turns, name it under data.columns, or set data.ignore: [{key}]"
            raise BadRow(key, "would not reach the model, since a row of this shape has no place for it", fix)


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list):
        return [text for child in value for text in _texts_in(child)]
    if isinstance(value, dict) and {"role", "from"} & value.keys():
        return _texts_in(value.get("content") or value.get("value") or "")
    if isinstance(value, dict) and "text" in value:
        return [str(value["text"])]
    return [str(value)]
