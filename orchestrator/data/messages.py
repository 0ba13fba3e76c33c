"""Brings the turns of a conversation, in any common dialect, into one form.

A message has a `role` and a text as `content`. The assistant's may also have `reasoning_content`, `tool_calls` whose
arguments are an object, and `weight: 0`. Other keys are kept, since a chat template may read them.
"""

import json
import re
from typing import Any

from orchestrator.base.errors import quoted
from orchestrator.data.columns import MEDIA, THOUGHT_KEYS
from orchestrator.data.fields import BadRow, as_text, is_blank, structured, text_or_json, with_numbers

Message = dict[str, Any]
Messages = list[Message]

THOUGHT = "reasoning_content"

_TURNS = re.compile(
    r"""\[\s*\{\s*(?=["'](role|from|content|value)["']).*?["'](role|from)["']\s*:\s*"""
    r"""["'](system|developer|user|assistant|human|gpt)["'].*\]\s*\Z""",
    re.DOTALL,
)
_THOUGHT_AND_CALL = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response", "ipython"), "tool"),
}
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")
_BESIDE_ARGUMENTS = ("name", "id", "call_id", "type", "index", "description")
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_EXAMPLE_CONVERSATION = '[{"role": "user", "content": "..."}]'
_EXAMPLE_CALL = '{"name": "find", "arguments": {"city": "Oslo"}}'
_EXAMPLE_TOOL = '[{"type": "function", "function": {"name": "find", "parameters": {...}}}]'


def as_messages(turns: str | Messages, role: str) -> Messages:
    """Make a text into a conversation of one turn in that role, and leave messages as they are."""
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def holds_turns(text: str) -> bool:
    """Whether the text is a list of messages as JSON, which is how a CSV cell holds one."""
    return text[:1] == "[" and bool(_TURNS.match(text))


def read_messages(turns: Any, field: str) -> Messages:
    """Read a conversation, given as a list or as JSON text. Raises `BadRow`."""
    if isinstance(turns, str):
        turns = structured(turns, field, _EXAMPLE_CONVERSATION)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(field, "is not a list of messages", f"write it like {_EXAMPLE_CONVERSATION}")
    messages: Messages = []
    for number, turn in enumerate(turns):
        if {"human", "assistant"} == turn.keys():  # ms-swift keeps a whole exchange in one object.
            messages += read_history([[turn["human"], turn["assistant"]]], field)
            continue
        results, turn = _split_tool_results(turn)
        messages += [read_message(result, f"{field}[{number}]") for result in results]
        if results and not turn["content"]:
            continue
        message = read_message(turn, f"{field}[{number}]")
        previous = messages[-1] if messages else {}
        is_bare_call = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
        if is_bare_call and previous.get("role") == "assistant" and "weight" not in previous:
            # ShareGPT and ms-swift give each call a turn of its own.
            previous["tool_calls"] = previous.get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _split_tool_results(turn: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Split a turn into tools' results and the rest. Anthropic's format gives results as parts of the user's turn."""
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    found = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_result"]
    if not found:
        return [], turn
    results = [
        {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content")} for part in found
    ]
    return results, turn | {"content": [part for part in parts if part not in found]}


def read_history(history: Any, field: str) -> Messages:
    """Read earlier exchanges, given as pairs of a question and its answer, or as messages."""
    example = '[["question", "answer"]]'
    if isinstance(history, str):
        history = structured(history, field, example)
    if not isinstance(history, list):
        raise BadRow(field, "is not a list of earlier turns", f"write it like {example}")
    if all(isinstance(turn, dict) for turn in history):
        return read_messages(history, field)
    messages = []
    for number, pair in enumerate(history):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow(f"{field}[{number}]", "is not a question and its answer", f"write it like {example}")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": as_text(text, f"{field}[{number}]")})
    return messages


def read_tools(tools: Any, field: str) -> list[dict[str, Any]]:
    """Read a list of tools into the form that chat templates take, which is OpenAI's present one."""
    tools = structured(tools, field, _EXAMPLE_TOOL)
    found = []
    for tool in _as_list(tools):
        tool = structured(tool, field, _EXAMPLE_TOOL)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(field, "holds a tool without a name", f"write it like {_EXAMPLE_TOOL}")
        function = {key: value for key, value in function.items() if value is not None and key != "type"}
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        found.append({"type": "function", "function": function})
    return found


def read_message(turn: dict[str, Any], field: str) -> Message:
    """Read one turn into the form that this module describes. Raises `BadRow`."""
    turn = {key.casefold(): value for key, value in turn.items() if value is not None}
    given = turn.pop("role", None) or turn.pop("from", "")
    role = ROLES.get(str(given).strip().casefold())
    if role is None:
        raise BadRow(f"{field}.role", f"{quoted(given)} is not a known role", "use system, user, assistant or tool")
    for key in MEDIA:
        if not is_blank(turn.pop(key, None)):
            raise BadRow(f"{field}.{key}", "pictures, video and sound aren't supported", "remove it, or the row")
    content = turn.pop("content", turn.pop("value", None))
    thoughts = [turn.pop(key, None) for key in THOUGHT_KEYS]
    blocks = [block for key in ("reasoning_details", "thinking_blocks") for block in _as_blocks(turn.pop(key, []))]
    if all(map(is_blank, thoughts)):  # The blocks repeat a thought that is given as text too.
        thoughts = [block.get("text") or block.get("thinking") or block.get("summary") for block in blocks]
    calls = [turn.pop(key, None) for key in ("tool_calls", "tool_call", "function_call")]
    weight = _pop_weight(turn, field)
    if role == "call":
        both = _THOUGHT_AND_CALL.match(content) if isinstance(content, str) else None
        if both:
            thoughts.append(both[1].strip())
            content = both[2]
        calls.append(content)
        role = "assistant"
        content = ""
    if isinstance(content, list) and _holds_parts(content, role):
        content = _join_parts(content, f"{field}.content", thoughts, calls)
    elif role == "tool" and content is not None:
        content = text_or_json(content, f"{field}.content")
    extras = _thought_and_calls(thoughts, calls, field)
    if extras and role != "assistant":
        raise BadRow(f"{field}.{next(iter(extras))}", f"is in a turn of the {role}", "move it to the assistant's")
    if not content and ("refusal" in turn or extras):
        content = turn.pop("refusal", "")
    if role == "assistant" and weight == 0:
        extras["weight"] = 0
    return {"role": role, "content": as_text(content, f"{field}.content"), **with_numbers(turn), **extras}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_blocks(blocks: Any) -> list[dict[str, Any]]:
    return [block if isinstance(block, dict) else {"text": block} for block in _as_list(blocks)]


def _pop_weight(turn: dict[str, Any], field: str) -> int:
    """Take out of a turn the keys that say whether to train on it, and return 0 or 1."""
    weight = 1
    for key in WEIGHT_KEYS:
        given = str(turn.pop(key, 1))
        if given.casefold() not in _WEIGHTS:
            raise BadRow(f"{field}.{key}", f"is {quoted(given)}, and a turn is trained or not", "write 0 or 1")
        weight *= _WEIGHTS[given.casefold()]
    return weight


def _holds_parts(content: list[Any], role: str) -> bool:
    """Whether the content is a list of typed parts. A tool's result may be a list of its own."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    if role == "tool":
        return bool(kinds) and all(kind in ("text", *MEDIA) for kind in kinds)
    return all(kinds)


def _join_parts(parts: list[dict[str, Any]], field: str, thoughts: list[Any], calls: list[Any]) -> str:
    """Join the text of the parts. Thoughts and calls among them are added to those lists."""
    text = ""
    for number, part in enumerate(parts):
        kind = part["type"]
        if kind in ("text", "input_text", "output_text", "refusal"):
            text += as_text(part.get("text", part.get("refusal", part.get("value"))), f"{field}[{number}]")
        elif kind in THOUGHT_KEYS:
            thoughts.append(as_text(part.get(kind, part.get("text", part.get("value"))), f"{field}[{number}]"))
        elif kind == "tool_call" and "value" in part:
            calls.append(part["value"])
        elif kind == "tool_use":
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
        else:
            problem = f"is of the type {quoted(kind)}; only text is supported, and no pictures, video or sound"
            raise BadRow(f"{field}[{number}]", problem, "remove it, or the row")
    return text


def _thought_and_calls(thoughts: list[Any], calls: list[Any], field: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    texts = [as_text(thought, f"{field}.reasoning") for thought in thoughts if not is_blank(thought)]
    if texts:
        found[THOUGHT] = "\n\n".join(dict.fromkeys(texts))
    for given in calls:
        if not is_blank(given):
            given = structured(given, f"{field}.tool_calls", _EXAMPLE_CALL)
            for call in _as_list(given):
                found.setdefault("tool_calls", []).append(_read_call(call, f"{field}.tool_calls"))
    return found


def _read_call(call: Any, field: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(field, "holds a call without a name", f"write it like {_EXAMPLE_CALL}")
    given = {key: value for key, value in function.items() if key not in _BESIDE_ARGUMENTS and value is not None}
    if len(given) > 1 or not given.keys() <= {"arguments", "parameters", "args", "input"}:
        raise BadRow(field, f"holds a call with the keys {quoted(', '.join(given))}", f"write it like {_EXAMPLE_CALL}")
    arguments = next(iter(given.values()), None)
    arguments = {} if is_blank(arguments) else structured(arguments, f"{field}.arguments", '{"city": "Oslo"}')
    if not isinstance(arguments, dict):
        raise BadRow(f"{field}.arguments", "is not an object", 'write it like {"city": "Oslo"}')
    as_text(json.dumps(arguments, ensure_ascii=False), f"{field}.arguments")
    normalised = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        return {"id": str(call["id"]), **normalised}
    return normalised
