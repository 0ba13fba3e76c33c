"""When a job is evaluated, by which scores and on how many rows. The trainer does it, and the planner prices it."""

import math
import re
from pathlib import PurePosixPath
from typing import Any

from orchestrator.job.batching import Batching
from orchestrator.job.rewards import score_name
from orchestrator.job.spec import Job

ANSWERED_ROWS = 128
"""How many held-out prompts are answered, unless the job says."""
EVALUATIONS_WITH_PATIENCE = 10
"""How many evaluations a run with early stopping has, unless the job sets their interval."""
SAMPLE_TOKENS = 64
"""The length of an answer that is only shown."""
SHARDED_SAMPLE_TOKENS = 16
"""The same under FSDP, which gathers the whole model for each token."""
ANSWER_ROOM = 1.5
"""An answer that is scored may be this many times as long as the longest that is expected."""
MOST_ANSWERS_AT_ONCE = 64
LEAST_ANSWER_BATCH_TOKENS = 4096
SAMPLE_BATCH_TOKENS = 512

_OF_THE_METHOD = {"sft": ("loss",), "dpo": ("preference_accuracy", "reward_accuracy", "loss"), "grpo": ("reward",)}
_LESS_IS_BETTER = (
    r"^loss[\W_]|/(bits_per_byte|brier_score|ter)$|"
    r"(^|[\W_])(loss|perplexity|ppl|nll|cross.?entropy|bp[bc]|errors?(.rate)?|[wc]er|r?mse|map?e)$"
)


def interval_steps(job: Job, total_steps: int, rows: int) -> int | None:
    """Give the steps between two evaluations, by the job's own key or else by transformers' arguments."""
    args: dict[str, Any] = job.train.args
    if job.evaluation.every:
        return job.evaluation.every
    if args.get("eval_strategy") == "epoch":
        return Batching.of(job).steps_in_epoch(rows)
    steps = args.get("eval_steps")
    if not steps and args.get("eval_strategy") == "steps":
        steps = args.get("logging_steps", 10)
    if steps:
        # transformers takes a number below 1 as a share of the run.
        return int(math.ceil(steps * total_steps) if steps < 1 else steps)
    if job.evaluation.patience:
        return math.ceil(total_steps / EVALUATIONS_WITH_PATIENCE)
    return None


def keeps_best(job: Job) -> bool:
    """Whether the job is evaluated along the way, and so has a best step to keep."""
    return interval_steps(job, total_steps=1, rows=1) is not None


def answer_tokens(job: Job, longest_expected: float, *, sharded: bool = False) -> int:
    """Give the most tokens that the model may write in answer to a held-out prompt."""
    if job.method == "grpo":
        return job.grpo.max_completion_length
    if job.evaluation.max_answer_tokens:
        return job.evaluation.max_answer_tokens
    if job.evaluation.scorers:
        return max(math.ceil(ANSWER_ROOM * longest_expected), SAMPLE_TOKENS)
    return min(SHARDED_SAMPLE_TOKENS if sharded else SAMPLE_TOKENS, job.max_length)


def answered_rows(job: Job) -> int:
    """Give the most held-out prompts that an evaluation answers."""
    if job.method == "grpo" or job.evaluation.scorers:
        return job.evaluation.max_rows or ANSWERED_ROWS
    return job.evaluation.samples


def answer_batch_tokens(job: Job, micro_batch_tokens: int) -> int:
    """Give the tokens, of prompts and answers, that are worked on at once. A longer row goes by itself."""
    if job.evaluation.scorers or job.evaluation.tasks:
        return max(micro_batch_tokens, LEAST_ANSWER_BATCH_TOKENS)
    return SAMPLE_BATCH_TOKENS


def is_task_file(task: str) -> bool:
    """Whether an entry of `evaluation.tasks` is a file of the user's, and no name that the harness knows."""
    return task.lower().endswith((".yaml", ".yml"))


def task_name(task: str) -> str:
    """Name the score that a task gives. One of the user's own is called as its file is."""
    return PurePosixPath(task.replace("\\", "/")).stem if is_task_file(task) else task


def watched_metric(job: Job) -> str:
    """Name the score that decides which of a run's steps is the best."""
    return job.evaluation.metric or ("reward" if job.method == "grpo" else "loss")


def default_metric(job: Job) -> str:
    """Name the score that ranks a job's runs. For DPO it is not the loss, because that changes with beta."""
    return job.evaluation.metric or _OF_THE_METHOD.get(job.method, ("loss",))[0]


def metrics_of(job: Job) -> list[str]:
    """List the scores that our trainers measure for a job. A task may give more, which are named `TASK/...`."""
    of_any_method = dict.fromkeys(name for names in _OF_THE_METHOD.values() for name in names)
    metrics = list(_OF_THE_METHOD.get(job.method, of_any_method))
    if job.method in {"grpo", "auto"}:
        metrics += (f"reward/{score_name(reward)}" for reward in job.grpo.rewards)
    scorers = list(map(score_name, job.evaluation.scorers))
    of_sources = {source_metric(source, name): None for source in job.data.scored_sources for name in metrics + scorers}
    if job.evaluation.regression:
        metrics.append("regression_loss")
    return [*metrics, *scorers, *map(task_name, job.evaluation.tasks), *of_sources]


def source_metric(source: str, metric: str) -> str:
    """Name a score on the held-out rows of one source of a mix."""
    return f"source/{source}/{metric}"


def split_source(metric: str) -> tuple[str, str]:
    """Split a score's name into its source, which is empty for a score over all rows, and the rest."""
    match = re.fullmatch(r"source/([^/]+)/(.+)", metric)
    return (match[1], match[2]) if match else ("", metric)


def is_of_a_task(job: Job, metric: str) -> bool:
    """Whether one of the job's tasks gives this score."""
    return metric.partition("/")[0] in map(task_name, job.evaluation.tasks)


def sign_of(metric: str) -> int:
    """Return 1 if more of a metric is better, and -1 if less is."""
    _, metric = split_source(metric)
    return -1 if re.search(_LESS_IS_BETTER, metric.casefold()) and not metric.startswith("reward/") else 1
