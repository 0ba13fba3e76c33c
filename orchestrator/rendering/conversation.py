"""A conversation as the prompts that the model gets and the answers that it gives, with nothing lost on the way."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.data.fields import BadRow, is_blank
from orchestrator.data.messages import THOUGHT, Message, Messages
from orchestrator.data.rows import layout_of
from orchestrator.rendering.chat import ANOTHER_TEMPLATE, ChatTemplate, Variables
from orchestrator.rendering.message_format import THINK_BLOCK_KEY

_THOUGHT_FIX = (
    f"write it into the answer between <think> and </think>, or {ANOTHER_TEMPLATE}; "
    "to leave out a column of reasoning, list it under data.ignore"
)
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", THOUGHT, THINK_BLOCK_KEY}
_SUBSTANTIAL = re.compile(r"^(?!.*(_id|_name|_reason|_effort|_tokens)$).*(reason|think|thought|analysis|tool|function)")


class Exchange(NamedTuple):
    """One turn of the model."""

    number: int
    prompt: str
    answer: str


class Transcript(NamedTuple):
    """The text of a conversation."""

    exchanges: list[Exchange]
    remainder: str = ""
    """The turns after the last answer that is trained."""


class Conversation(NamedTuple):
    """Messages that a `MessageFormat` has prepared, with the turns that the model is to give."""

    messages: Messages
    answers: tuple[int, ...]
    """The turns that the model is to give. One past the last asks for a turn that is still to be generated."""
    variables: Variables
    fields: tuple[str, ...]
    """Where each message is in the row."""


class ConversationWriter:
    """Writes out conversations, and refuses those of which the template would drop a part."""

    def __init__(self, chat: ChatTemplate) -> None:
        self._chat = chat
        self._checked_layouts: set[object] = set()

    def write(self, conversation: Conversation) -> Transcript:
        """Write out a conversation. Raises `BadRow` if the template would drop a part of it."""
        variables = {name: repr(value) if name != "tools" else "" for name, value in conversation.variables.items()}
        layout = (layout_of({"messages": conversation.messages}), conversation.answers, *variables.items())
        if layout not in self._checked_layouts:
            self._require_every_field(conversation)
            self._checked_layouts.add(layout)
        self._require_known_keys(conversation)
        transcript = self._write_unchecked(conversation)
        for number, _, answer in transcript.exchanges:
            if not answer:
                continue
            for key in ("content", THOUGHT):
                if not _contains(answer, conversation.messages[number].get(key, "")):
                    fix = f"remove the tags that it reads from the text, or {ANOTHER_TEMPLATE}"
                    raise BadRow(f"{conversation.fields[number]}.{key}", "the chat template drops a part of it", fix)
        return transcript

    def _write_unchecked(self, conversation: Conversation) -> Transcript:
        chat = self._chat
        messages, answers, variables, _ = conversation
        exchanges = []
        for number in answers:
            prompt = chat.prompt(messages[:number], variables)
            answer = ""
            if number < len(messages):
                answer = chat.answer(prompt, messages[:number], messages[number], variables)
            exchanges.append(Exchange(number, prompt, answer))
        if answers[-1] >= len(messages) - 1:
            return Transcript(exchanges)
        return Transcript(exchanges, chat.remainder(exchanges[-1].prompt, messages, variables))

    def _require_known_keys(self, conversation: Conversation) -> None:
        """Refuse thoughts, calls or tools under a key that only other templates read."""
        for message, field in zip(conversation.messages, conversation.fields, strict=True):
            for key in message.keys() - _KNOWN_KEYS:
                reading = rf"""\w(\.|\[["']|\.get\(["']){re.escape(key)}\b"""
                is_substantial = _SUBSTANTIAL.match(key) and not is_blank(message[key])
                if is_substantial and not re.search(reading, self._chat.template):
                    fix = "give it as reasoning_content, as tool_calls or as the row's tools, or remove it"
                    raise BadRow(f"{field}.{key}", "the chat template does not read this key", fix)

    def _require_every_field(self, conversation: Conversation) -> None:
        """Refuse a conversation of which the template drops a field.

        It renders a copy with a placeholder for each text, since a short text could turn up by chance.
        """
        messages = [_with_placeholders(message, number) for number, message in enumerate(conversation.messages)]
        tools = [
            {**tool, "function": tool["function"] | {"name": _placeholder(number, "tool")}}
            for number, tool in enumerate(conversation.variables.get("tools", ()))
        ]
        variables = {**conversation.variables, "tools": tools or None}
        exchanges, remainder = self._write_unchecked(conversation._replace(messages=messages, variables=variables))
        answers = {exchange.number: exchange.answer for exchange in exchanges}
        shown = exchanges[-1].prompt + remainder
        for number, message in enumerate(messages):
            for key, placeholder in _placeholders_in(message):
                # A template that drops earlier thoughts does so in use too.
                is_past_thought = key == THOUGHT and number not in answers
                if placeholder not in answers.get(number, shown) and not is_past_thought:
                    raise _dropped(f"{conversation.fields[number]}.{key}", message["role"], key)
        if any(tool["function"]["name"] not in shown for tool in tools):
            fix = f"{ANOTHER_TEMPLATE}; if the system prompt lists the tools, set data.ignore: [tools]"
            raise BadRow("tools", "the chat template can't show a list of tools", fix)


def thought_not_shown(field: str) -> BadRow:
    """Make the error for a thought that would not reach the model."""
    return BadRow(field, "the chat template can't show a thought, or is told not to think", _THOUGHT_FIX)


def _dropped(field: str, role: str, key: str) -> BadRow:
    if key == THOUGHT:
        return thought_not_shown(field)
    if key == "tool_calls":
        return BadRow(field, "the chat template can't show this tool call", ANOTHER_TEMPLATE)
    return BadRow(field, f"the chat template drops this text of the {role}", f"move it, or {ANOTHER_TEMPLATE}")


def _placeholder(number: int, what: str) -> str:
    return f"Zq{number}x{what}Z"


def _with_placeholders(message: Message, number: int) -> Message:
    copy = {key: value for key, value in message.items() if key != THINK_BLOCK_KEY}
    if message["content"].strip():
        copy["content"] = _placeholder(number, "content")
    if THOUGHT in message:
        copy[THOUGHT] = _placeholder(number, "thought")
    if "tool_calls" in message:
        copy["tool_calls"] = [
            call
            | {
                "function": {
                    "name": _placeholder(number, f"name{place}"),
                    "arguments": {"a": _placeholder(number, f"a{place}")},
                }
            }
            for place, call in enumerate(message["tool_calls"])
        ]
    return copy


def _placeholders_in(message: Message) -> Iterator[tuple[str, str]]:
    for call in message.get("tool_calls", ()):
        yield "tool_calls", call["function"]["name"]
        yield "tool_calls", call["function"]["arguments"]["a"]
    for key in (THOUGHT, "content"):
        if message.get(key, "").strip():
            yield key, message[key]


def _contains(answer: str, text: str) -> bool:
    """Whether the answer holds the text, apart from white space, which templates may change."""
    return text in answer or "".join(text.split()) in "".join(answer.split())
