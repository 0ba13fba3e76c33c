"""Runs tasks of lm-evaluation-harness on a model that is in memory.

The harness makes the prompts and scores the replies. Our own batches do the computing, since its `HFLM` knows nothing
of the ledger, of a notice, or of the other processes.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import cache
from numbers import Real
from statistics import fmean
from typing import Any
from unittest.mock import patch

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from orchestrator.job.evaluations import is_task_file, sign_of, task_name
from orchestrator.rendering.renderer import Renderer
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer.inference import Inference
from orchestrator_training.trainer.intervals import Estimate, Z, mean_of

BOOTSTRAP_DRAWS = 1000


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Answers the harness's three kinds of request."""

    tokenizer_name = "orchestrate"

    def __init__(self, spec: AttemptSpec, inference: Inference, renderer: Renderer) -> None:
        super().__init__()
        self.tokenizer = inference.tokenizer
        self.cut_prompts = 0
        self._inference = inference
        self._renderer = renderer
        self._options: Any = spec.task.job.train.args.get("chat_template_kwargs") or {}
        self._length = int(min(spec.task.job.evaluation.task_length, inference.context))

    @property
    def eot_token_id(self) -> int:
        return self._renderer.vocabulary.added[self._renderer.vocabulary.eos]

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else int(start)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        vocabulary = self._renderer.vocabulary
        has_start = bool(vocabulary.start) and string.startswith(vocabulary.start)
        adds_start = add_special_tokens is not False and not has_start
        return [*(vocabulary.encode(vocabulary.start) if adds_start else ()), *vocabulary.encode(string)]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self._renderer.chat.prompt(chat_history, self._options)
        return self._renderer.chat.prompt(chat_history[:-1], self._options) + chat_history[-1]["content"]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        self.cut_prompts += sum(len(context) + len(continuation) > self._length + 1 for context, continuation in pairs)
        return self._inference.weigh(pairs, self._length)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            windows = get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self._length, 1)
            weights = self._inference.weigh(list(map(make_disjoint_window, windows)), self._length)
            totals.append(sum(log_prob for log_prob, _ in weights))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        places_by_limits = defaultdict(list)
        for place, request in enumerate(requests):
            settings = normalize_gen_kwargs(request.args[1])
            tokens = min(settings["max_gen_toks"], self._length // 2)
            places_by_limits[tokens, tuple(filter(None, settings["until"]))].append(place)
        texts = {}
        for (tokens, until), places in places_by_limits.items():
            prompts = [self.tok_encode(requests[place].args[0]) for place in places]
            room = self._length - tokens
            self.cut_prompts += sum(len(prompt) > room for prompt in prompts)
            answers = self._inference.answer([prompt[-room:] for prompt in prompts], tokens, until=until)
            for place, ids in zip(places, answers, strict=True):
                texts[place] = postprocess_generated_text(self._inference.text_of(ids), list(until), None)
        return [texts[place] for place in range(len(requests))]


def run_tasks(
    spec: AttemptSpec, inference: Inference, renderer: Renderer, note: Callable[[str], None]
) -> dict[str, Estimate]:
    """Run each of the job's tasks, and name their scores."""
    evaluation = spec.task.job.evaluation
    estimates: dict[str, Estimate] = {}
    for task in spec.task.harness_tasks:
        model = HarnessModel(spec, inference, renderer)
        path = spec.user_code / task
        is_own = is_task_file(task)
        # The harness looks for a task's data in the working folder, and ours is sent along from beside its file.
        with chdir(path.parent if is_own else spec.user_code):
            results = _evaluate(model, str(path) if is_own else task, evaluation.task_rows, evaluation.tasks_as_chat)
        estimates |= _name_scores(task_name(task), results)
        if model.cut_prompts:
            note(f"{model.cut_prompts:,} prompts of {task} lost their start, to stay within evaluation.task_length.")
    return estimates


def _evaluate(model: HarnessModel, task: str, rows: int, as_chat: bool) -> dict[str, Any]:
    manager = TaskManager(include_defaults=False) if is_task_file(task) else _known_tasks()
    # Each process needs the results, and the harness would give them to a machine's first alone.
    # It would also fork a worker for each core, and wait for ever on one that has inherited a handler of SIGTERM.
    with patch.dict(os.environ, LOCAL_RANK="0", DISABLE_MULTIPROC="1"):
        results = simple_evaluate(
            model,
            tasks=[task],
            task_manager=manager,
            limit=rows,
            apply_chat_template=as_chat,
            bootstrap_iters=BOOTSTRAP_DRAWS,
        )
    return dict(results)


@cache
def _known_tasks() -> Any:
    """Read the harness's thousands of task files, once."""
    return TaskManager()


def _name_scores(name: str, results: dict[str, Any]) -> dict[str, Estimate]:
    """Give the first score of which more is better the task's own name, and each other one `NAME/METRIC`."""
    members = {member for group in results["group_subtasks"].values() for member in group}
    scored = [task for task in results["results"] if any(_metrics_of(task, results))]
    # A group that has no score of its own, or a tag, is given by its members.
    tops = [task for task in scored if task not in members] or scored
    estimates = {}
    for task in tops:
        for metric, variant, estimate in _metrics_of(task, results):
            is_less_better = results["higher_is_better"].get(task, {}).get(metric) is False
            parts = [name, task if len(tops) > 1 else "", "" if variant == "none" else variant, metric]
            full_name = "/".join(filter(None, parts))
            if is_less_better and sign_of(full_name) > 0:
                full_name += "_error"
            is_headline = len(tops) == 1 and not is_less_better and name not in estimates
            estimates[name if is_headline else full_name] = estimate
    return estimates


def _metrics_of(task: str, results: dict[str, Any]) -> Iterator[tuple[str, str, Estimate]]:
    """Yield each metric of a task, the filter that its answers went through, and its estimate."""
    figures = results["results"][task]
    for key, value in figures.items():
        metric, _, variant = key.partition(",")
        if not variant or metric.endswith("_stderr") or not _is_number(value):
            continue
        rows = [row.get(metric) for row in results["samples"].get(task, ()) if row["filter"] == variant]
        error = figures.get(f"{metric}_stderr,{variant}")
        if rows and all(map(_is_number, rows)) and math.isclose(fmean(rows), value):
            yield metric, variant, mean_of(list(map(float, rows)))
        elif _is_number(error):
            yield metric, variant, Estimate(float(value), (float(value - Z * error), float(value + Z * error)))
        else:
            yield metric, variant, Estimate(float(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
