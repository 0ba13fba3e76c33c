"""Rows as questions to a model: each prompt in the very tokens of training, and what the answer should be."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from orchestrator.data.messages import as_messages
from orchestrator.data.rows import Row, answer_in, question_of
from orchestrator.job.spec import Job
from orchestrator.rendering.chat import opens_a_thought
from orchestrator.rendering.renderer import Renderer
from orchestrator_training.trainer.sampler import seeded_generator

TEXT_PROMPT_TOKENS = 64
"""Of plain text, the model is given this many tokens to go on from, or the first half."""


class Question(NamedTuple):
    """One prompt for the model."""

    ids: list[int]
    shown: str
    """Its last turn, for a person to read."""
    problem: Row
    """What a reward gets: the `prompt`, the `answer` if there is one, and GRPO's other `columns`."""
    answer_ids: Sequence[int] = ()
    """That answer as it would be trained, without its stop token."""
    source: str = ""
    """Its source, if it is held out of a mix."""


def choose_questions(rows: Iterable[tuple[Row, str]], renderer: Renderer, job: Job, count: int) -> list[Question]:
    """Draw that many of the rows whose prompt is within `train.max_length`. A job always draws the same.

    Each row comes with the name of its source.
    """
    listed = list(rows)
    drawn = (listed[place] for place in shuffled_places([source for _, source in listed], job.train.seed))
    questions = (ask(row, renderer)._replace(source=source) for row, source in drawn)
    return list(islice((question for question in questions if 0 < len(question.ids) <= job.max_length), count))


def shuffled_places(sources: Sequence[str], seed: int) -> list[int]:
    """Shuffle the numbers of rows that have these sources. One of each comes first, so that no sample misses it."""
    places = torch.randperm(len(sources), generator=seeded_generator(seed)).tolist()
    firsts = set({sources[place]: place for place in reversed(places)}.values())
    return sorted(places, key=lambda place: place not in firsts)


def ask(row: Row, renderer: Renderer) -> Question:
    """Turn a row of any shape into a question. Raises `BadRow` if the chat template refuses it."""
    decode = renderer.vocabulary.decode
    row = question_of(row)
    if "columns" in row:
        prompt = renderer.prompt(row)
        problem = row | {"is_thinking": opens_a_thought(prompt)}
        return Question(list(renderer.vocabulary.encode(prompt)), _last_turn(row), problem)
    rendered = renderer.render(row, answers_only=True)
    ids, trained = rendered.examples[-1]
    if rendered.form == "text":
        start = min(max(len(ids) // 2, 1), TEXT_PROMPT_TOKENS)
        end = min(len(ids) - 1, start + TEXT_PROMPT_TOKENS)
    else:
        end = trained.rindex(1)  # The stop token is no part of the answer's text.
        start = trained.rfind(0, 0, end) + 1
    prompt = decode(ids[:start])
    if "text" in row:
        row = {"prompt": prompt.removeprefix(renderer.vocabulary.start), "completion": decode(ids[start:end])}
    problem = {
        **{key: row[key] for key in ("prompt", "tools") if key in row},
        "answer": answer_in(as_messages(row["completion"], "assistant")[0]),
        "columns": {},
        "is_thinking": opens_a_thought(prompt),
    }
    return Question(list(ids[:start]), _last_turn(row), problem, ids[start:end])


def _last_turn(row: Row) -> str:
    return str(as_messages(row["prompt"], "user")[-1]["content"])
