"""Scores the model on held-out rows.

TRL's own evaluation averages batches, so its figures move with the micro-batch, and it samples GRPO's completions.
These figures depend on the weights alone, so those from before and after a move to another machine can be compared.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from orchestrator.job.batching import Batching
from orchestrator.job.cutting import cut_step
from orchestrator.rendering.examples import IGNORED, Example
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.inference import Inference, longest_first
from orchestrator_training.trainer.intervals import Estimate, ratio_of, scored_of, share_of
from orchestrator_training.trainer.judging import Judge
from orchestrator_training.trainer.progress import Scored
from orchestrator_training.trainer.questions import shuffled_places
from orchestrator_training.trainer.rows import Split
from orchestrator_training.trainer.sharding import reshard
from orchestrator_training.trainer.sources import by_source, means_by_source


class Measured(NamedTuple):
    """What one evaluation has found."""

    scored: Scored
    margins: list[float]
    """For DPO, by how much the model prefers each held-out pair's chosen answer."""


class Scorer:
    """Measures the trainer's model on the held-out rows and the regression set."""

    def __init__(
        self, trainer: Any, spec: AttemptSpec, held_out: Split, regression: Split, stop_ids: list[int]
    ) -> None:
        self._trainer = trainer
        self._spec = spec
        self._job = spec.task.job
        self.inference = Inference(trainer.model, trainer.processing_class, stop_ids, spec)
        self.judge = Judge(spec, self.inference, trainer.renderer)
        self._held_out, self._sources = ([], []) if self._job.method == "grpo" else self._sample(held_out)
        self._regression, _ = self._sample(regression)

    @property
    def has_rows(self) -> bool:
        return bool(self._held_out or self._regression or self.judge.questions or self._job.evaluation.tasks)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Take the model out of training for a while."""
        self.inference.model = self._trainer.model
        self._trainer.model.eval()
        try:
            with torch.no_grad(), self._trainer.accelerator.autocast():
                yield
        finally:
            reshard(self._trainer.model)
            self._trainer.model.train()

    def measure(self, step: int, reference: Sequence[float], with_samples: bool) -> Measured:
        """Score the model. `reference` holds the base's margins, once they are known. Raises `Interrupted`."""
        estimates: dict[str, Estimate] = {}
        margins: list[float] = []
        completions: list[list[int]] = []
        with self.evaluating():
            if self._held_out and self._job.method == "sft":
                estimates = by_source("loss", ratio_of, self._sources, *self._losses(self._held_out))
            elif self._held_out:
                estimates, margins = self._preferences(reference)
            if self._job.method == "grpo" and self.judge.questions:
                completions = self._complete()
                estimates = self._rewards(completions)
            elif with_samples or self._job.evaluation.scorers:
                completions = self.judge.answer()
            if self._regression:
                estimates["regression_loss"] = ratio_of(*self._losses(self._regression))
        estimates |= self.judge.score(completions, self._trainer.state)
        return Measured(scored_of(step, estimates).but(answers=self.judge.samples(completions)), margins)

    def _losses(self, examples: list[Example]) -> tuple[list[float], list[int]]:
        """Give each example's summed loss, and its trained tokens."""
        losses = [-log_prob for log_prob in self._log_probs(examples)]
        return losses, [example.trained_count for example in examples]

    def _preferences(self, reference: Sequence[float]) -> tuple[dict[str, Estimate], list[float]]:
        examples = self._held_out
        sums = torch.tensor(self._log_probs(examples), dtype=torch.float64).view(-1, 2)
        means = sums / torch.tensor([example.trained_count for example in examples]).view(-1, 2)
        margins = sums[:, 0] - sums[:, 1]
        gains = margins - torch.tensor(reference, dtype=torch.float64) if reference else torch.zeros_like(margins)
        losses = -torch.nn.functional.logsigmoid(self._trainer.args.beta * gains)
        sources = self._sources[::2]
        estimates = {
            **by_source("loss", ratio_of, sources, losses.tolist(), [1] * len(losses)),
            **by_source("preference_accuracy", share_of, sources, _above_zero(means[:, 0] - means[:, 1])),
            **by_source("reward_accuracy", share_of, sources, _above_zero(gains)),
        }
        return estimates, margins.tolist()

    def _complete(self) -> list[list[int]]:
        """Answer GRPO's held-out prompts. The ledger has counted a generation batch's cache, unless vLLM holds that."""
        prompts = [question.ids for question in self.judge.questions]
        if self._spec.assignment.vllm:
            batches = longest_first(prompts, self._trainer.vllm_batch_size)
            return self.inference.in_batches(self._trainer.answer_with_vllm, prompts, batches)
        rows = Batching.of(self._job).generation_batch // ranks.world_size()
        return self.inference.answer(prompts, self._job.grpo.max_completion_length, rows=rows)

    def _rewards(self, completions: list[list[int]]) -> dict[str, Estimate]:
        functions = self._trainer.reward_funcs
        rows = self.judge.apply(functions, completions, self._trainer.state)
        weights = self._trainer.args.reward_weights or [1] * len(functions)
        totals = [sum(weight * (score or 0) for weight, score in zip(weights, row, strict=True)) for row in rows]
        sources = [question.source for question in self.judge.questions]
        estimates = means_by_source("reward", sources, totals)
        for function, column in zip(functions, zip(*rows, strict=True), strict=True):
            estimates |= means_by_source(f"reward/{function.__name__}", sources, column)
        return estimates

    def _log_probs(self, examples: list[Example]) -> list[float]:
        """Sum the log-probabilities of each example's trained tokens."""
        assignment = self._spec.assignment
        # Unsloth's models give only a batch's mean.
        unsloth = assignment.engine == "unsloth"

        def forward(batch: list[Example]) -> list[float]:
            inputs = self.inference.padded([example.ids for example in batch], "right")
            labels = self.inference.padded([example.labels for example in batch], "right", IGNORED)
            inputs["labels"] = labels["input_ids"]
            if unsloth:
                return [-self._trainer.model(**inputs).loss.item() * batch[0].trained_count]
            return list(self._trainer.model(**inputs, fused_lm_head=True).log_probs.double().sum(dim=1).tolist())

        if assignment.micro_batch_tokens:
            lengths = [[len(example.ids)] for example in examples]
            cuts = cut_step([lengths], assignment.micro_batch_tokens, "flattened" if assignment.flattened else "padded")
            batches = [cut[0].tolist() for cut in cuts]
        else:
            batches = longest_first([example.ids for example in examples], 1 if unsloth else assignment.micro_batch)
        return self.inference.in_batches(forward, examples, batches)

    def _sample(self, split: Split) -> tuple[list[Example], list[str]]:
        """Draw the examples that are scored, and give the source of each."""
        places = sorted(shuffled_places(split.sources, self._job.train.seed)[: self._job.evaluation.max_rows])
        examples = [example for place in places for example in split.rows[place]]
        return examples, [split.sources[place] for place in places for _ in split.rows[place]]


def _above_zero(values: Any) -> list[float]:
    """Give 1 for each value that is above zero, and 0 for one below. A tie counts half."""
    return list(((values.sign() + 1) / 2).tolist())
