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

# Made-up turns, with texts that can be found again in what a template writes.
_QUESTION_TEXT = "Zq1asked"
_ANSWER_TEXT = "Zq2said"
_THOUGHT_TEXT = "Zq3mused"
_ARGUMENT_TEXT = "Zq4value"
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
        self.template = template
        self._vocabulary = vocabulary
        self._today = today
        self._markers = [token for token in vocabulary.added if token.strip()]
        self._thinking: dict[str, Variables | None] = {}
        self.message_format = MessageFormat()
        self._find_content_form()
        self._replace_an_unknown_end()
        self.end = self._find_end(_ANSWER, _ANSWER_TEXT, _QUESTION) or vocabulary.eos
        """The token at which the model stops after an answer."""
        self._find_call_form()
        self.call_end = self._find_end(_CALL, _ARGUMENT_TEXT, {"role": "tool", "content": _QUESTION_TEXT}) or self.end
        """The token at which it stops after calling a tool."""
        self._find_thought_form()
        self.prompt_ending = self.prompt([_QUESTION], {}).partition(_QUESTION_TEXT)[2]
        """What follows the user's words in a prompt."""
        after_question = self._try_render([_QUESTION, _ANSWER]).partition(_QUESTION_TEXT)[2]
        self.answer_opening = _common_prefix(self.prompt_ending, after_question)
        """The part of that which stays when the answer is there."""
        after_answer = self._try_render([_QUESTION, _ANSWER, _QUESTION]).partition(_ANSWER_TEXT)[2]
        self.next_question = after_answer.partition(_QUESTION_TEXT)[0]
        """What stands between an answer and the user's next words."""
        self.beginnings = self._find_beginnings()
        """The first characters of a conversation, without and with a system prompt."""

    def prompt(self, messages: Messages, variables: Variables) -> str:
        """Render the messages as the prompt for the model's next turn."""
        return self._render(messages, variables, as_prompt=True)

    def answer(self, prompt: str, earlier: Messages, turn: Message, variables: Variables) -> str:
        """Render what follows `prompt`, up to and with the token at which the model stops."""
        block = ""
        if self.message_format.thoughts == "inline":
            # Many of these templates strip a think block, also from the last turn.
            block = think_block(turn)
            turn = {key: turn[key] for key in turn if key not in {THOUGHT, THINK_BLOCK_KEY}}
        text = self._continuation(prompt, earlier, turn, variables)
        closes_a_thought = prompt.rstrip().endswith(THINK_CLOSE)
        if block or closes_a_thought:
            text = _EMPTY_THOUGHT.sub("", text)
        if not closes_a_thought:
            text = block + text
        if opens_a_thought(prompt):
            repeated_opening = rf"\A\s*{THINK_OPEN}"
            if prompt.endswith("\n"):
                repeated_opening += r"\n?"
            text = re.sub(repeated_opening, "", text)
            if THINK_CLOSE not in text:
                text = f"\n{THINK_CLOSE}\n\n{text}"
        end = self.call_end if "tool_calls" in turn else self.end
        if end not in text:
            return text + end
        return text[: text.rindex(end) + len(end)]

    def remainder(self, prompt: str, messages: Messages, variables: Variables) -> str:
        """Render the turns after the answer to `prompt`, as the template shows a finished conversation."""
        whole = self._render(messages, variables, as_prompt=False)
        start = len(_common_prefix(prompt, whole))
        ends = [whole.index(end, start) + len(end) for end in (self.end, self.call_end) if end in whole[start:]]
        return whole[min(ends, default=start) :]

    def thinking(self, variables: Variables) -> Variables | None:
        """Add to `variables` what the template needs to let the model think. None if nothing would."""
        options = {name: value for name, value in variables.items() if name != "tools"}
        key = json.dumps(options, sort_keys=True)
        if key not in self._thinking:
            choices = (options, _THINKING_ON | options)
            self._thinking[key] = next((choice for choice in choices if self._lets_think(choice)), None)
        found = self._thinking[key]
        return None if found is None else {**found, **variables}

    def has_marker(self, text: str) -> bool:
        """Whether the text holds one of the tokenizer's added tokens, such as those that mark a turn."""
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

    def _find_beginnings(self) -> tuple[str, ...]:
        beginnings = []
        for system in ([], [{"role": "system", "content": _QUESTION_TEXT}]):
            before_words = self._try_render([*system, _QUESTION]).partition(_QUESTION_TEXT)[0]
            beginning = before_words.removeprefix(self._vocabulary.start).lstrip()[:BEGINNING_CHARACTERS]
            if beginning:
                beginnings.append(beginning)
        return tuple(beginnings)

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
        """Put the model's own end token in the place of one that it lacks.

        A borrowed template may end a turn with such a token, and the model can't stop at a row of its pieces.
        """
        closing = self._closing(_ANSWER, _ANSWER_TEXT)
        tags = _TAG.findall(closing)
        if tags and self._vocabulary.eos and not self.has_marker(closing):
            self.template = self.template.replace(tags[-1], self._vocabulary.eos)

    def _closing(self, turn: Message, last_words: str) -> str:
        """Return what the template writes after a last turn. A few then open another, whether asked to or not."""
        whole = self._try_render([_QUESTION, turn])
        closing = whole.partition(last_words)[2]
        if whole == self._try_render([_QUESTION, turn], as_prompt=True):
            opening = self._try_render([_QUESTION]).partition(_QUESTION_TEXT)[2]
            ends = [closing.index(token) + len(token) for token in self._markers if token in closing]
            if closing and closing == opening and ends:
                return closing[: min(ends)]
        return closing

    def _find_end(self, turn: Message, last_words: str, following: Message) -> str | None:
        """Find the token at which the model stops after such a turn."""
        stops = self._vocabulary.stops
        closing = self._closing(turn, last_words)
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
        if known:
            return known[0]
        return max(closers, key=closing.rindex, default=None)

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
    """Whether the prompt ends in an opened think tag, so that the model begins by thinking."""
    return prompt.rstrip().endswith(THINK_OPEN)


def _common_prefix(prompt: str, whole: str) -> str:
    """Return the start that both share. It does not end inside a tag, as between `<think>` and `</think>`."""
    if whole.startswith(prompt):
        return prompt
    return re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
