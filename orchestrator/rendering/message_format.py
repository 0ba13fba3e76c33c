"""The form in which a chat template wants its messages."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.data.messages import THOUGHT, Message, Messages

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
THINK_BLOCK_KEY = "typed_thought"
"""The message's key for a think block, as that stood at the start of its content."""

# An answer that was generated after an opened tag has only the closing one, at the start or the end of a line.
_THINK_BLOCK = re.compile(
    rf"\s*(?:{THINK_OPEN}|(?=(?:(?!{THINK_OPEN}).)*?(?:\n{THINK_CLOSE}|{THINK_CLOSE}\n)))(.*?){THINK_CLOSE}\s*",
    re.DOTALL,
)
_THOUGHT_ALIASES = (THOUGHT, "reasoning", "thinking")


@dataclass(frozen=True)
class MessageFormat:
    """The ways in which templates differ in the messages that they take. `ChatTemplate` finds them by trying."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    calls_without_content: bool = False
    thoughts: Literal["key", "inline"] | None = None
    """Where the template looks for a thought: under a key of the message, or in think tags in its content."""

    def prepare(self, messages: Messages, ends: Iterable[str]) -> Messages:
        """Split thoughts from their answers, link tools' results to their calls, and strip typed end tokens."""
        prepared = []
        open_calls = []
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                message = self._with_thought_apart(_without_end(message, ends))
            if "tool_calls" in message:
                # Some templates insist on an id of nine letters and digits.
                calls = message["tool_calls"]
                open_calls = [{"id": f"call{number:03d}{place:02d}", **call} for place, call in enumerate(calls)]
                message = message | {"tool_calls": list(open_calls)}
            elif message["role"] == "tool" and open_calls:
                named = [call for call in open_calls if call["id"] == message.get("tool_call_id")]
                call = (named or open_calls)[0]
                open_calls.remove(call)
                message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
            prepared.append(message)
        return prepared

    def for_template(self, message: Message) -> Message:
        """Convert a prepared message into the form that the template takes."""
        shown = {key: value for key, value in message.items() if key not in {"weight", THINK_BLOCK_KEY, THOUGHT}}
        if self.thoughts == "inline":
            shown["content"] = think_block(message) + message["content"]
        elif THOUGHT in message:
            shown |= dict.fromkeys(_THOUGHT_ALIASES, message[THOUGHT])
        if "tool_calls" in message and self.arguments_as_text:
            shown["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        if "tool_calls" in message and self.calls_without_content and not shown["content"]:
            shown["content"] = None
        elif self.content_in_parts:
            shown["content"] = [{"type": "text", "text": shown["content"]}]
        return shown

    def _with_thought_apart(self, message: Message) -> Message:
        """Move a think block out of the content. To a template that knows no thoughts, it is text like any other."""
        if not self.thoughts or THINK_CLOSE not in message["content"]:
            return message
        block = _THINK_BLOCK.match(message["content"])
        if not block:
            return message
        apart = message | {"content": message["content"][block.end() :]}
        if THOUGHT not in message and block[0].lstrip().startswith(THINK_OPEN):
            apart[THINK_BLOCK_KEY] = block[0].lstrip()
        thoughts = dict.fromkeys(filter(None, (message.get(THOUGHT), block[1].strip())))
        if thoughts:
            apart[THOUGHT] = "\n\n".join(thoughts)
        return apart


def think_block(message: Message) -> str:
    """Return a message's thought between think tags, as it was typed if it was. Empty if it has none."""
    if THINK_BLOCK_KEY in message:
        return str(message[THINK_BLOCK_KEY])
    if THOUGHT in message:
        return f"{THINK_OPEN}\n{message[THOUGHT]}\n{THINK_CLOSE}\n\n"
    return ""


def _without_end(message: Message, ends: Iterable[str]) -> Message:
    for end in ends:
        if end and message["content"].rstrip().endswith(end):
            return message | {"content": message["content"].rstrip().removesuffix(end)}
    return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
