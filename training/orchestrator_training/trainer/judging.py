"""Judges a model by what it writes: its answers to held-out prompts, and the tasks of lm-evaluation-harness."""

import json
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.job.evaluations import MOST_ANSWERS_AT_ONCE, answer_tokens, answered_rows
from orchestrator.rendering.renderer import Renderer
from orchestrator.store.records import Answer, Intervals, Scores, Summary
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer.inference import Inference, Interrupted, longest_first
from orchestrator_training.trainer.intervals import Estimate, scored_of
from orchestrator_training.trainer.progress import Scored
from orchestrator_training.trainer.questions import choose_questions
from orchestrator_training.trainer.rewards import Reward, load_rewards
from orchestrator_training.trainer.rows import read_with_sources
from orchestrator_training.trainer.sources import means_by_source

SHOWN_CHARACTERS = 600
"""A sample's texts are cut to this length, since they travel in the heartbeat."""
SAMPLE_LIMIT_S = 20
"""How long a batch of answers that are only shown may take, unless the job has set their length."""
CUT = "…"

Completions = list[list[int]]


class Judge:
    """Asks the same held-out questions at each evaluation, and scores the answers."""

    def __init__(self, spec: AttemptSpec, inference: Inference, renderer: Renderer) -> None:
        self._spec = spec
        self._job = job = spec.task.job
        self._inference = inference
        self._renderer = renderer
        self._scorers = load_rewards(spec.task.scorers, spec.user_code)
        self.note: Callable[[str], None] = print
        self.questions = choose_questions(read_with_sources(spec, "eval"), renderer, job, answered_rows(job))
        longest = min(max((len(question.answer_ids) for question in self.questions), default=0), job.max_length)
        self._answer_tokens = answer_tokens(job, longest, sharded=spec.assignment.sharded)
        self._cut_off = 0
        """How many of the latest answers that were scored had not ended."""

    def answer(self) -> Completions:
        """Have the model answer the questions. If they are only samples, a failure costs nothing but them."""
        prompts = [question.ids for question in self.questions]
        limit_s = None if self._scorers or self._job.evaluation.max_answer_tokens else SAMPLE_LIMIT_S
        try:
            return self._inference.answer(prompts, self._answer_tokens, limit_s=limit_s)
        except Exception as error:
            if self._scorers or isinstance(error, Interrupted):
                raise
            traceback.print_exc()
            self.note(f"There are no sample answers, because the model failed to generate: {error}")
            self.questions = []
            return []

    def score(self, completions: Completions, state: Any) -> dict[str, Estimate]:
        """Give each scorer's mean over the answers that it applies to. `state` is the Trainer's, as TRL passes it."""
        if not (self._scorers and completions):
            return {}
        self._cut_off = sum(not self._has_ended(ids) for ids in completions)
        columns = zip(*self.apply(self._scorers, completions, state), strict=True)
        estimates: dict[str, Estimate] = {}
        for scorer, column in zip(self._scorers, columns, strict=True):
            estimates |= means_by_source(scorer.__name__, [question.source for question in self.questions], column)
        return estimates

    def apply(self, rewards: Sequence[Reward], completions: Completions, state: Any) -> list[tuple[float | None, ...]]:
        """Give what each of the rewards makes of each answer."""
        text_of = self._inference.text_of

        def reward(places: list[int]) -> list[tuple[float | None, ...]]:
            questions = [self.questions[place] for place in places]
            arguments = {
                "completions": [text_of(completions[place]) for place in places],
                "completion_ids": [completions[place] for place in places],
                "problem": [json.dumps(asked.problem | {"written": text_of(asked.answer_ids)}) for asked in questions],
                "trainer_state": state,
                **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
            }
            return list(zip(*(function(**arguments) for function in rewards), strict=True))

        # A function of the user's may be slow or paid for, so each process takes its share, and shows that it is alive.
        batches = longest_first(completions, MOST_ANSWERS_AT_ONCE // 4)
        return self._inference.in_batches(reward, range(len(completions)), batches)

    def samples(self, completions: Completions) -> tuple[str, ...]:
        """Give the texts of the answers that are kept to be shown."""
        kept = completions[: self._job.evaluation.samples]
        texts = (self._inference.text_of(ids).strip() + ("" if self._has_ended(ids) else CUT) for ids in kept)
        return tuple(map(_shortened, texts))

    def run_tasks(self) -> tuple[Scores, Intervals]:
        """Run the job's tasks of lm-evaluation-harness, which is installed only for a job that has some."""
        from orchestrator_training.trainer.harness import run_tasks

        scored = scored_of(0, run_tasks(self._spec, self._inference, self._renderer, self.note))
        return scored.scores, scored.intervals

    def summarize(self, base: Scored | None, tuned: Scored | None) -> Summary:
        """Put the base's and the result's intervals and samples side by side, and warn of answers that were cut."""
        if self._cut_off:
            key = "grpo.max_completion_length" if self._job.method == "grpo" else "evaluation.max_answer_tokens"
            cut = f"{self._cut_off} of {len(self.questions)} answers were cut off at {self._answer_tokens} tokens"
            self.note(f"In the last evaluation, {cut} and scored as they were. {key} sets that limit.")
        if not (base and tuned):
            return Summary(step=0, versions={})
        answers = tuple(
            Answer(
                prompt=_shortened(question.shown),
                base=of_base,
                tuned=of_tuned,
                expected=question.problem["answer"] and _shortened(question.problem["answer"]),
            )
            for question, of_base, of_tuned in zip(self.questions, base.answers, tuned.answers, strict=False)
        )
        intervals = {"intervals_before": base.intervals, "intervals_after": tuned.intervals}
        return Summary(step=0, versions={}).but(answers=answers, **intervals)

    def _has_ended(self, ids: list[int]) -> bool:
        return bool(ids) and ids[-1] in self._inference.stop_ids


def _shortened(text: str) -> str:
    """Cut out the middle of a long text. A question is as often at the end of a prompt as at its start."""
    if len(text) <= SHOWN_CHARACTERS:
        return text
    return f"{text[: SHOWN_CHARACTERS // 2]} {CUT} {text[-SHOWN_CHARACTERS // 2 :]}"
