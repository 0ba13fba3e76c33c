"""The bundle's rows as tokens, and as the datasets that TRL's trainers take."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset
from trl.trainer.dpo_trainer import DataCollatorForPreference

from orchestrator.base.wording import counted
from orchestrator.data.fields import BadRow
from orchestrator.data.rows import Row
from orchestrator.rendering.chat import opens_a_thought
from orchestrator.rendering.examples import IGNORED, Example, shared_tokens, within_length
from orchestrator.rendering.renderer import Renderer
from orchestrator_training.channel import AttemptSpec

Note = Callable[[str], None]
_ROW_NOUNS = {"train": "training row", "eval": "held-out row", "regression": "regression row"}


class Split(NamedTuple):
    """The rows of one set that are within `train.max_length`."""

    rows: list[list[Example]]
    problems: list[Row]
    """For GRPO, each row's `prompt` as text, and its `problem` for the rewards."""
    sources: list[str]
    """For held-out rows of a mix, each one's source. Otherwise the names are empty."""

    @property
    def examples(self) -> list[Example]:
        return [example for row in self.rows for example in row]


def read_rows(spec: AttemptSpec, name: str) -> Iterator[Row]:
    """Read the rows of the split of that name. One without a file has none."""
    if spec.split(name).exists():
        with spec.split(name).open("rb") as lines:
            yield from map(json.loads, lines)


def read_with_sources(spec: AttemptSpec, name: str) -> Iterator[tuple[Row, str]]:
    """Read a split's rows, each with the name of its source if it is held out of a mix."""
    counts = spec.task.eval_sources if name == "eval" else {}
    sources = chain(*(repeat(source, count) for source, count in counts.items()), repeat(""))
    blanks = _columns_of_a_mix(spec)
    for row, source in zip(read_rows(spec, name), sources, strict=False):
        yield row | {"columns": blanks | row["columns"]} if blanks and "columns" in row else row, source


def _columns_of_a_mix(spec: AttemptSpec) -> dict[str, None]:
    """Name the columns of all of GRPO's sources, since a reward takes them whichever sources a batch has."""
    job = spec.task.job
    if job.method != "grpo" or max(len(job.data.sources), len(job.data.eval_sources)) < 2:
        return {}
    rows = chain(read_rows(spec, "train"), read_rows(spec, "eval"))
    return {column: None for row in rows for column in row.get("columns", ()) if column != "answer"}


def read_split(spec: AttemptSpec, name: str, renderer: Renderer, note: Note) -> Split:
    """Render a split's rows as tokens, and `note` how many are left out for their length."""
    job = spec.task.job
    noun = _ROW_NOUNS[name]
    split = Split(rows=[], problems=[], sources=[])
    left_out = 0
    for number, (row, source) in enumerate(read_with_sources(spec, name), 1):
        try:
            rendered = renderer.render(row, answers_only=name == "regression")
        except BadRow as bad:
            raise ValueError(f"{noun} {number:,}: {bad}") from None
        examples = within_length(rendered, job)
        if name == "regression" and rendered.form == "pair":
            examples = examples[:1]
        if not examples:
            left_out += 1
            continue
        split.rows.append(examples)
        split.sources.append(source)
        if "columns" in row:
            prompt = renderer.prompt(row)
            # It travels as one text, because Arrow can't hold a column whose type differs from row to row.
            problem = json.dumps(row | {"is_thinking": opens_a_thought(prompt)})
            split.problems.append({"prompt": prompt, "problem": problem})
    if left_out and not split.rows and name != "eval":
        raise ValueError(f"no {noun} has its answer within {job.max_length} tokens; raise train.max_length")
    if left_out:
        note(f"Left out {counted(left_out, noun)} too long for train.max_length, {job.max_length:,} tokens.")
    return split


def as_dataset(split: Split, method: str) -> Any:
    """Make the dataset for a method's trainer. It holds tokens, so that no trainer renders a row in its own way."""
    if method == "grpo":
        return Dataset.from_list(split.problems)
    if method == "dpo":
        return Dataset.from_list([_pair_row(*row) for row in split.rows])
    examples = split.examples
    ids = [np.asarray(example.ids, np.int32) for example in examples]
    masks = (np.frombuffer(example.trained, bool) for example in examples)
    labels = [np.where(mask, tokens, IGNORED) for mask, tokens in zip(masks, ids, strict=True)]
    return Dataset.from_dict({"input_ids": ids, "labels": labels})


def _pair_row(chosen: Example, rejected: Example) -> Row:
    start = min(shared_tokens(chosen.ids, rejected.ids), chosen.trained.index(1), rejected.trained.index(1))
    return {
        "prompt_ids": np.asarray(chosen.ids[:start], np.int32),
        "chosen_ids": np.asarray(chosen.ids[start:], np.int32),
        "rejected_ids": np.asarray(rejected.ids[start:], np.int32),
        "trained": [chosen.trained, rejected.trained],
    }


class PairCollator(DataCollatorForPreference):  # type: ignore[misc]
    """Leaves a tool's or a user's turn inside an answer untrained. TRL would train all that follows the prompt."""

    def torch_call(self, pairs: list[Row]) -> Any:
        batch = super().torch_call(pairs)
        masks = [pair["trained"][side] for side in (0, 1) for pair in pairs]
        for completion_mask, trained in zip(batch["completion_mask"], masks, strict=True):
            completion_mask[: len(trained)] = torch.tensor(list(trained))
        return batch


class RenderedPairs:
    """Has TRL's DPO trainer take pairs that are tokens already."""

    _signature_columns: Any

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def _precompute_ref_logps(self, *arguments: Any) -> Any:
        """TRL has the first process write these for all, but into a folder of its own. So each one writes them."""
        with patch.object(Accelerator, "is_main_process", True):
            return super()._precompute_ref_logps(*arguments)  # type: ignore[misc]

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[misc]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, "trained"]))


class RenderedPrompts:
    """Has TRL's GRPO trainer take a prompt as it was rendered. Its own tokenizing would add a second start token."""

    renderer: Renderer

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return list(map(self.renderer.vocabulary.encode, prompts)), None, {}
