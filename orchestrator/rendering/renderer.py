"""Turns a row into tokens and labels."""

import json
from array import array
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any

from orchestrator.data.fields import BadRow
from orchestrator.data.messages import THOUGHT, Messages, as_messages
from orchestrator.data.rows import Row
from orchestrator.job.rewards import system_prompt
from orchestrator.job.spec import Job
from orchestrator.rendering.chat import ChatTemplate, Variables, opens_a_thought
from orchestrator.rendering.conversation import Conversation, ConversationWriter, thought_not_shown
from orchestrator.rendering.examples import Example, Rendered
from orchestrator.rendering.raw_text import RawText
from orchestrator.rendering.templates import JOINED_TEMPLATE
from orchestrator.rendering.tokenizing import tokenize
from orchestrator.rendering.vocabulary import Vocabulary

_ANSWERS = ("completion", "chosen", "rejected")


class Renderer:
    """Renders the rows of one job for one model. What can't be rendered whole raises `BadRow`."""

    def __init__(self, vocabulary: Vocabulary, template: str, job: Job, today: datetime) -> None:
        if "eos_token" in job.train.args:
            specials = {**vocabulary.specials, "eos_token": str(job.train.args["eos_token"])}
            vocabulary = replace(vocabulary, specials=specials)
        if vocabulary.eos not in vocabulary.added:
            raise BadRow(None, "the tokenizer has no end token", "name one of its own as train.args.eos_token")
        self.vocabulary = vocabulary
        self._job = job
        self.chat = ChatTemplate(template, vocabulary, today)
        self._writer = ConversationWriter(self.chat)
        self._options: Any = job.train.args.get("chat_template_kwargs") or {}
        self._ends = tuple(dict.fromkeys((self.chat.end, self.chat.call_end, vocabulary.eos, *vocabulary.stops)))
        self._raw = RawText(self.chat, vocabulary, self._ends)

    def render(self, row: Row, *, answers_only: bool = False) -> Rendered:
        """Tokenize and label a row. `answers_only` overrides `train.loss_on`, as do weights in a conversation."""
        has_weights = any("weight" in turn for turn in row.get("messages", ()))
        trains_all = self._job.train.loss_on == "all" and not (answers_only or has_weights or "chosen" in row)
        if "text" in row:
            return self._text(row["text"], trains_all)
        if "columns" in row:
            ids = array("i", self.vocabulary.encode(self.prompt(row)))
            return Rendered("prompt", [Example(ids, bytes(len(ids)))])
        names = [name for name in ("messages", *_ANSWERS) if name in row]
        if self._is_verbatim(row):
            transcripts = [self._raw.exchange(row["prompt"], row[name]) for name in names]
        else:
            transcripts = list(map(self._writer.write, self._conversations(row, names, trains_all)))
        sides = [tokenize(transcript, self.vocabulary, trains_all) for transcript in transcripts]
        if "chosen" not in row:
            return Rendered("answers", sides[0])
        for name, side in zip(names, sides, strict=True):
            if len(side) > 1:
                problem = "has several answers, which this chat template can't show as one sequence"
                raise BadRow(name, problem, "end each side after its first answer")
        return Rendered("pair", [side[0] for side in sides])

    def prompt(self, problem: Row) -> str:
        """Render the text that the model is given to answer a row of GRPO."""
        if self._is_verbatim(problem):
            return self._raw.with_start_token(problem["prompt"])
        messages = as_messages(problem["prompt"], "user")
        variables = self._variables(problem)
        fields = _fields("prompt", problem["prompt"])
        if messages[0]["role"] != "system" and system_prompt(self._job):
            is_opened = opens_a_thought(self.chat.prompt([{"role": "user", "content": "?"}], variables))
            system = system_prompt(self._job, in_think_tags=is_opened) or ""
            messages = [*as_messages(system, "system"), *messages]
            fields = ("grpo.system_prompt", *fields)
        conversation = Conversation(self._prepared(messages), (len(messages),), variables, fields)
        return self._writer.write(conversation).exchanges[0].prompt

    def stops(self, last_ids: Iterable[int]) -> list[str]:
        """List the tokens at which the result stops, its end token first, given those that its examples end in."""
        added = self.vocabulary.added
        is_taught = not {added[self.chat.end], added[self.chat.call_end]}.isdisjoint(last_ids)
        end = self.chat.end if is_taught else self.vocabulary.eos
        return list(dict.fromkeys((end, *self._ends)))

    def template_for(self, eos: str) -> str:
        """Return the template for a tokenizer with that end token, such that it renders as it did in training."""
        if eos == self.vocabulary.eos or "eos_token" not in self.chat.template:
            return self.chat.template
        trained_eos = json.dumps(self.vocabulary.eos, ensure_ascii=False)
        return "{% set eos_token = " + trained_eos + " %}\n" + self.chat.template

    def _conversations(self, row: Row, names: list[str], trains_all: bool) -> list[Conversation]:
        """Prepare the row's conversation, or the two of a pair."""
        prompt = as_messages(row.get("prompt", []), "user")
        conversations = []
        for name in names:
            messages = self._prepared(prompt + as_messages(row[name], "assistant"))
            fields = _fields("prompt", row.get("prompt", [])) + _fields(name, row[name])
            answers = self._answers(messages, len(prompt), trains_all)
            conversations.append(Conversation(messages, answers, self._variables(row), fields))
        for messages, answers, variables, fields in conversations:
            for number in answers:
                if THOUGHT in messages[number] and self.chat.message_format.thoughts:
                    thinking = self.chat.thinking(variables)
                    if thinking is None:
                        raise thought_not_shown(f"{fields[number]}.{THOUGHT}")
                    return [conversation._replace(variables=thinking) for conversation in conversations]
        return conversations

    def _answers(self, messages: Messages, first: int, trains_all: bool) -> tuple[int, ...]:
        """List the turns that get a prompt of their own. An opening turn of the assistant answers nothing."""
        numbers = [
            number
            for number, turn in enumerate(messages)
            if number >= max(first, 1) and turn["role"] == "assistant" and "weight" not in turn
        ]
        if not numbers:
            raise BadRow("messages", "has no assistant turn that follows another", "add the turn that it answers")
        if trains_all:
            # The others are trained where they stand in a later prompt.
            numbers = [number for number in numbers if number == numbers[-1] or THOUGHT in messages[number]]
        return tuple(numbers)

    def _prepared(self, messages: Messages) -> Messages:
        return self.chat.message_format.prepare(messages, self._ends)

    def _variables(self, row: Row) -> Variables:
        variables = {**self._options, **row.get("options", {})}
        if "tools" in row:
            variables["tools"] = row["tools"]
        return variables

    def _is_verbatim(self, row: Row) -> bool:
        """Whether its prompt is text that must not go through the template, as when it has been through it."""
        answers = [row[name] for name in _ANSWERS if isinstance(row.get(name), str)]
        if isinstance(row.get("prompt"), str) and "tools" not in row:
            if row.get("verbatim"):
                return True
            if self.chat.template.endswith(JOINED_TEMPLATE):
                return any(answer[0].isspace() for answer in answers)
            return self._raw.is_templated(row["prompt"], *answers[:1])
        name = "messages" if "messages" in row else "prompt"
        for turn in as_messages(row[name], "user"):
            if turn["role"] == "user" and self._raw.is_templated(turn["content"]):
                problem = "has been through the chat template already, so nothing can be put around it"
                raise BadRow(name, problem, "give the bare words, or list the row's other columns under data.ignore")
        return False

    def _text(self, text: str, trains_all: bool) -> Rendered:
        if self._raw.is_templated(text):
            transcript = self._raw.conversation(text)
            if not transcript.exchanges:
                raise BadRow("text", "is a templated conversation without an answer", "add one, or remove the row")
            return Rendered("answers", tokenize(transcript, self.vocabulary, trains_all))
        start = self.vocabulary.start
        body = self._raw.with_end_token(text, self.vocabulary.eos).removeprefix(start)
        # After a start token that is written out, some tokenizers would leave out the space that begins a text.
        start_ids = self.vocabulary.encode(start)
        ids = array("i", start_ids + self.vocabulary.encode(body))
        return Rendered("text", [Example(ids, b"\1" * len(ids))], len(start_ids))


def _fields(name: str, turns: str | Messages) -> tuple[str, ...]:
    if isinstance(turns, str):
        return (name,)
    return tuple(f"{name}[{number}]" for number in range(len(turns)))
