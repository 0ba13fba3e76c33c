"""Scores the model on held-out rows.

TRL's own evaluation averages batches, so its figures move with the micro-batch, and it samples GRPO's completions.
These figures depend on the weights alone, so those from before and after a move to another machine can be compared.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from orchestrator.data.rows import Row
from orchestrator.job.batching import Batching
from orchestrator.rendering.examples import IGNORED, Example
from orchestrator.store.records import Scores
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.rows import Split
from orchestrator_training.trainer.sampler import seeded
from orchestrator_training.trainer.sharding import reshard

GRPO_ROWS = 128

T = TypeVar("T")
U = TypeVar("U")


class Interrupted(Exception):
    """The machine must save, and has no time for the rest of the evaluation."""


class Scorer:
    """Measures the trainer's model on the held-out rows and the regression set."""

    def __init__(self, trainer: Any, spec: AttemptSpec, held_out: Split, regression: Split, stops: list[int]) -> None:
        self._trainer, self._spec, self._job = trainer, spec, spec.task.job
        self._tokenizer, self._stops = trainer.processing_class, stops
        self.must_stop: Callable[[], bool] = lambda: False
        limit = self._job.evaluation.max_rows
        self._held_out: list[Any]
        if self._job.method == "grpo":
            prompts = [list(example.ids) for example in held_out.examples]
            self._held_out = self._sample(list(zip(prompts, held_out.problems, strict=True)), limit or GRPO_ROWS)
        else:
            self._held_out = [example for row in self._sample(held_out.rows, limit) for example in row]
        self._regression = [example for row in self._sample(regression.rows, limit) for example in row]

    def __bool__(self) -> bool:
        return bool(self._held_out or self._regression)

    def measure(self, reference: Sequence[float]) -> tuple[Scores, list[float]]:
        """The scores, and for DPO each pair's margin. `reference` holds the base's margins, once they are known."""
        scores: Scores = {}
        margins: list[float] = []
        self._trainer.model.eval()
        try:
            with torch.no_grad(), self._trainer.accelerator.autocast():
                if self._held_out and self._job.method == "sft":
                    scores["loss"] = self._loss(self._held_out)
                elif self._held_out and self._job.method == "dpo":
                    scores, margins = self._preferences(reference)
                elif self._held_out:
                    scores = self._rewards()
                if self._regression:
                    scores["regression_loss"] = self._loss(self._regression)
        finally:
            reshard(self._trainer.model)
            self._trainer.model.train()
        return scores, margins

    def _loss(self, examples: list[Example]) -> float:
        return -sum(self._log_probs(examples)) / sum(example.trained_count for example in examples)

    def _preferences(self, reference: Sequence[float]) -> tuple[Scores, list[float]]:
        examples = self._held_out
        sums = torch.tensor(self._log_probs(examples), dtype=torch.float64).view(-1, 2)
        means = sums / torch.tensor([example.trained_count for example in examples]).view(-1, 2)
        margins = sums[:, 0] - sums[:, 1]
        gains = margins - torch.tensor(reference, dtype=torch.float64) if reference else torch.zeros_like(margins)
        scores = {
            "loss": -torch.nn.functional.logsigmoid(self._trainer.args.beta * gains).mean().item(),
            "preference_accuracy": _share_above_zero(means[:, 0] - means[:, 1]),
            "reward_accuracy": _share_above_zero(gains),
        }
        return scores, margins.tolist()

    def _rewards(self) -> Scores:
        assignment, functions = self._spec.assignment, self._trainer.reward_funcs
        # The ledger has counted a generation batch's cache, unless vLLM holds that.
        size = assignment.micro_batch if assignment.vllm else Batching.of(self._job).generation_batch // ranks.count()
        rows = self._in_batches(self._answer_and_reward, self._held_out, size)
        weights = self._trainer.args.reward_weights or [1] * len(functions)
        scores = {"reward": fmean(sum(w * (score or 0) for w, score in zip(weights, row, strict=True)) for row in rows)}
        for function, column in zip(functions, zip(*rows, strict=True), strict=True):
            if given := [score for score in column if score is not None]:
                scores[f"reward/{function.__name__}"] = fmean(given)
        return scores

    def _answer_and_reward(self, batch: list[tuple[list[int], Row]]) -> list[tuple[float | None, ...]]:
        inputs = self._padded([ids for ids, _ in batch], "left")
        greedy = GenerationConfig(
            do_sample=False,
            repetition_penalty=1.0,
            use_cache=True,
            disable_compile=True,
            max_new_tokens=self._job.grpo.max_completion_length,
            eos_token_id=self._stops,
            pad_token_id=self._tokenizer.pad_token_id,
        )
        generated = self._trainer.model.generate(**inputs, generation_config=greedy)
        completions = [
            ids[: next((place + 1 for place, token in enumerate(ids) if token in self._stops), None)]
            for ids in generated[:, inputs["input_ids"].shape[1] :].tolist()
        ]
        texts = self._tokenizer.batch_decode(completions, skip_special_tokens=True)
        arguments = {
            "completions": texts,
            "completion_ids": completions,
            "problem": [row["problem"] for _, row in batch],
            "trainer_state": self._trainer.state,
            **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
        }
        return list(zip(*(function(**arguments) for function in self._trainer.reward_funcs), strict=True))

    def _log_probs(self, examples: list[Example]) -> list[float]:
        """Of each example's trained tokens, summed."""
        # Unsloth's models give only a batch's mean.
        unsloth = self._spec.assignment.engine == "unsloth"

        def forward(batch: list[Example]) -> list[float]:
            inputs = self._padded([list(example.ids) for example in batch], "right")
            inputs["labels"] = self._padded([example.labels for example in batch], "right", IGNORED)["input_ids"]
            if unsloth:
                return [-self._trainer.model(**inputs).loss.item() * batch[0].trained_count]
            return list(self._trainer.model(**inputs, fused_lm_head=True).log_probs.double().sum(dim=1).tolist())

        return self._in_batches(forward, examples, 1 if unsloth else self._spec.assignment.micro_batch)

    def _in_batches(self, function: Callable[[list[Any]], list[U]], items: list[Any], size: int) -> list[U]:
        """Items of like length go together. Each process takes as many batches as the others, which FSDP needs."""
        places = sorted(range(len(items)), key=lambda place: -len(items[place][0]))
        batches = [places[start : start + size] for start in range(0, len(places), size)]
        results: dict[int, U] = {}
        for first in range(0, len(batches), ranks.count()):
            if self.must_stop():
                raise Interrupted
            batch = batches[min(first + ranks.rank(), len(batches) - 1)]
            results.update(zip(batch, function([items[place] for place in batch]), strict=True))
        results = {place: result for each in ranks.all_gather(results) for place, result in each.items()}
        return [results[place] for place in range(len(items))]

    def _padded(self, rows: list[list[int]], side: str, filler: int | None = None) -> dict[str, Any]:
        filler = (self._tokenizer.pad_token_id or 0) if filler is None else filler
        tensors = [torch.tensor(row, device=self._trainer.accelerator.device) for row in rows]
        return {
            "input_ids": pad_sequence(tensors, True, filler, side),
            "attention_mask": pad_sequence([torch.ones_like(each) for each in tensors], True, 0, side),
        }

    def _sample(self, items: list[T], limit: int | None) -> list[T]:
        chosen = torch.randperm(len(items), generator=seeded(self._job.train.seed))[:limit]
        return [items[place] for place in sorted(chosen.tolist())]


def _share_above_zero(values: Any) -> float:
    """A tie counts half."""
    return float((values.sign().mean().item() + 1) / 2)
