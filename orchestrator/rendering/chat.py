"""The text that a model is given at each of its turns, and the text that it must then produce.

No template is known by name. What one does with a call, a thought or the end of a turn is found by rendering made-up
turns. A prompt is always the template's own, since that is what the model sees when it is used.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from itertools import product
from typing import Any

from orchestrator.data.fields import BadRow
from orchestrator.data.messages import THOUGHT, Message, Messages
from orchestrator.rendering.message_format import THINK_BLOCK_KEY, THINK_CLOSE, THINK_OPEN, MessageFormat, think_block
from orchestrator.rendering.templates import compile_template
from orchestrator.rendering.vocabulary import Vocabulary

Variables = Mapping[str, Any]
"""What a template reads beside the messages, such as `tools`."""

ANOTHER_TEMPLATE = "choose a model, or a chat_template, that has a place for it"

BEGINNING_CHARACTERS = 12

_QUESTION_TEXT, _ANSWER_TEXT, _THOUGHT_TEXT, _ARGUMENT_TEXT = "Zq1asked", "Zq2said", "Zq3mused", "Zq4value"
_QUESTION = {"role": "user", "content": _QUESTION_TEXT}
_ANSWER = {"role": "assistant", "content": _ANSWER_TEXT}
_FUNCTION = {"name": "find", "arguments": {"city": _ARGUMENT_TEXT}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00100", "type": "function", "function": _FUNCTION}],
}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_EMPTY_THOUGHT = re.compile(rf"\A\s*(?:{THINK_OPEN})?\s*{THINK_CLOSE}\s*")
_TAG = re.compile(r"<[^<>\s]+>")


class ChatTemplate:
    """A chat template together with the tokenizer that it is used with. Raises `BadRow` if it can't show an answer."""

    def __init__(self, template: str, vocabulary: Vocabulary, today: datetime) -> None:
        self.template, self._vocabulary, self._today = template, vocabulary, today
        self._markers = [token for token in vocabulary.added if token.strip()]
        self._thinking: dict[str, Variables | None] = {}
        self.message_format = MessageFormat()
        self._find_content_form()
        self._replace_an_unknown_end()
        self.end = self._find_end(_ANSWER, _ANSWER_TEXT, _QUESTION) or vocabulary.eos
        self._find_call_form()
        self.call_end = self._find_end(_CALL, _ARGUMENT_TEXT, {"role": "tool", "content": _QUESTION_TEXT}) or self.end
        self._find_thought_form()
        self.prompt_ending = self.prompt([_QUESTION], {}).partition(_QUESTION_TEXT)[2]
        """What follows the user's words in a prompt."""
        self.answer_opening = _common_prefix(
            self.prompt_ending, self._try_render([_QUESTION, _ANSWER]).partition(_QUESTION_TEXT)[2]
        )
        """The part of that which stays when the answer is there."""
        self.next_question = (
            self._try_render([_QUESTION, _ANSWER, _QUESTION]).partition(_ANSWER_TEXT)[2].partition(_QUESTION_TEXT)[0]
        )
        """What stands between an answer and the user's next words."""
        starts = (
            self._try_render([*system, _QUESTION]) for system in ([], [{"role": "system", "content": _QUESTION_TEXT}])
        )
        starts = (
            start.partition(_QUESTION_TEXT)[0].removeprefix(vocabulary.start).lstrip()[:BEGINNING_CHARACTERS]
            for start in starts
        )
        self.beginnings = tuple(filter(None, starts))
        """The first characters of a conversation."""

    def prompt(self, messages: Messages, variables: Variables) -> str:
        return self._render(messages, variables, as_prompt=True)

    def answer(self, prompt: str, earlier: Messages, turn: Message, variables: Variables) -> str:
        """What follows `prompt`, up to and with the token at which the model stops."""
        block = ""
        if self.message_format.thoughts == "inline":
            # Many of these templates strip a think block, also from the last turn.
            block, turn = think_block(turn), {key: turn[key] for key in turn if key not in {THOUGHT, THINK_BLOCK_KEY}}
        text = self._continuation(prompt, earlier, turn, variables)
        if block or prompt.rstrip().endswith(THINK_CLOSE):
            text = _EMPTY_THOUGHT.sub("", text)
        if not prompt.rstrip().endswith(THINK_CLOSE):
            text = block + text
        if opens_a_thought(prompt):
            text = re.sub(rf"\A\s*{THINK_OPEN}" + r"\n?" * prompt.endswith("\n"), "", text)
            if THINK_CLOSE not in text:
                text = f"\n{THINK_CLOSE}\n\n{text}"
        end = self.call_end if "tool_calls" in turn else self.end
        return text[: text.rindex(end) + len(end)] if end in text else text + end

    def remainder(self, prompt: str, messages: Messages, variables: Variables) -> str:
        """The turns after the answer to `prompt`, as the template shows a finished conversation."""
        whole = self._render(messages, variables, as_prompt=False)
        start = len(_common_prefix(prompt, whole))
        ends = [whole.index(end, start) + len(end) for end in (self.end, self.call_end) if end in whole[start:]]
        return whole[min(ends, default=start) :]

    def thinking(self, variables: Variables) -> Variables | None:
        """`variables` with what the template needs to let the model think, or None if nothing would."""
        options = {name: value for name, value in variables.items() if name != "tools"}
        key = json.dumps(options, sort_keys=True)
        if key not in self._thinking:
            choices = (options, _THINKING_ON | options)
            self._thinking[key] = next((choice for choice in choices if self._lets_think(choice)), None)
        found = self._thinking[key]
        return None if found is None else {**found, **variables}

    def has_marker(self, text: str) -> bool:
        return any(token in text for token in self._markers)

    def _continuation(self, prompt: str, earlier: Messages, turn: Message, variables: Variables) -> str:
        whole = self._render([*earlier, turn], variables, as_prompt=False)
        shared = _common_prefix(prompt, whole)
        if len(prompt) - len(shared) > len(self.prompt_ending) and earlier != [_QUESTION]:
            # The template rewrites earlier turns once the answer is there, such as by moving the system prompt.
            return self._continuation(self.prompt([_QUESTION], variables), [_QUESTION], turn, variables)
        return whole[len(shared) :]

    def _render(self, messages: Messages, variables: Variables, *, as_prompt: bool) -> str:
        known = {**self._vocabulary.specials, "tools": None, "documents": None, "strftime_now": self._today.strftime}
        asked = {
            "messages": [self.message_format.for_template(message) for message in messages],
            "add_generation_prompt": as_prompt,
        }
        try:
            return compile_template(self.template).render({**known, **variables, **asked})
        except Exception as error:  # A template is a program, and can raise anything.
            fix = "change the row's turns, or choose a model or a chat_template that allows them"
            raise BadRow(None, f"the chat template refuses this row: {error}", fix) from None

    def _try_render(self, messages: Messages, variables: Variables | None = None, *, as_prompt: bool = False) -> str:
        try:
            return self._render(messages, variables or {}, as_prompt=as_prompt)
        except BadRow:
            return ""

    def _find_content_form(self) -> None:
        for in_parts in (False, True):
            self.message_format = MessageFormat(content_in_parts=in_parts)
            text = self._try_render([_QUESTION, _ANSWER])
            if _QUESTION_TEXT in text and _ANSWER_TEXT in text:
                return
        self.message_format = MessageFormat()
        self._render([_QUESTION, _ANSWER], {}, as_prompt=False)
        raise BadRow(None, "the chat template does not show a question and its answer", "choose another chat_template")

    def _replace_an_unknown_end(self) -> None:
        """A borrowed template may end a turn with a token that this model lacks. It can't stop at a row of pieces."""
        closing = self._closing(_ANSWER, _ANSWER_TEXT)
        tags = _TAG.findall(closing)
        if tags and self._vocabulary.eos and not self.has_marker(closing):
            self.template = self.template.replace(tags[-1], self._vocabulary.eos)

    def _closing(self, turn: Message, last_words: str) -> str:
        """What the template writes after a last turn. A few then open another, whether asked to or not."""
        whole = self._try_render([_QUESTION, turn])
        closing = whole.partition(last_words)[2]
        if whole == self._try_render([_QUESTION, turn], as_prompt=True):
            opening = self._try_render([_QUESTION]).partition(_QUESTION_TEXT)[2]
            ends = [closing.index(token) + len(token) for token in self._markers if token in closing]
            if closing and closing == opening and ends:
                return closing[: min(ends)]
        return closing

    def _find_end(self, turn: Message, last_words: str, following: Message) -> str | None:
        """The token at which the model stops after such a turn."""
        stops, closing = self._vocabulary.stops, self._closing(turn, last_words)
        going_on = self._try_render([_QUESTION, turn, following]).partition(last_words)[2]
        lasting = _common_prefix(closing, going_on)
        if turn is _ANSWER and self.has_marker(lasting):
            closing = lasting  # What only the last turn has, after that, closes the whole text.
        closers = sorted((token for token in self._markers if token in closing), key=closing.index)
        if turn is _CALL and self.end in closers:
            return self.end
        known = [token for token in closers if token in stops]
        # Some models close no turn, and stop at the token that opens the next.
        known += [token for token in stops if going_on.removeprefix(closing).lstrip().startswith(token)]
        return next(iter(known), max(closers, key=closing.rindex, default=None))

    def _find_call_form(self) -> None:
        usual = self.message_format
        for without_content, as_text in product((False, True), repeat=2):
            self.message_format = replace(usual, calls_without_content=without_content, arguments_as_text=as_text)
            text = self._try_render([_QUESTION, _CALL])
            # Python's spelling of the object is no JSON, and one with backslashes was quoted twice.
            if (
                _ARGUMENT_TEXT in text
                and str(_FUNCTION["arguments"]) not in text
                and f'\\"{_ARGUMENT_TEXT}' not in text
            ):
                return
        self.message_format = usual

    def _find_thought_form(self) -> None:
        turns = [_QUESTION, _ANSWER | {THOUGHT: _THOUGHT_TEXT}]
        if any(_THOUGHT_TEXT in self._try_render(turns, options) for options in ({}, _THINKING_ON)):
            self.message_format = replace(self.message_format, thoughts="key")
        elif THINK_OPEN in self.template or THINK_CLOSE in self.template:
            self.message_format = replace(self.message_format, thoughts="inline")

    def _lets_think(self, options: Variables) -> bool:
        prompt = self._try_render([_QUESTION], options, as_prompt=True).rstrip()
        if self.message_format.thoughts == "inline":
            return not prompt.endswith(THINK_CLOSE)
        whole = self._try_render([_QUESTION, _ANSWER | {THOUGHT: _THOUGHT_TEXT}], options)
        return whole.startswith(prompt) and _THOUGHT_TEXT in whole


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_OPEN)


def _common_prefix(prompt: str, whole: str) -> str:
    """It does not end inside a tag, as it would between `<think>` and `</think>`."""
    if whole.startswith(prompt):
        return prompt
    return re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
