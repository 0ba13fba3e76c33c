"""How many evaluations a run has left, and how long one takes."""

import math

from orchestrator.catalog.offer import Offer
from orchestrator.job.batching import sides
from orchestrator.job.evaluations import (
    ANSWERED_ROWS,
    MOST_ANSWERS_AT_ONCE,
    answer_batch_tokens,
    answer_tokens,
    answered_rows,
    interval_steps,
)
from orchestrator.job.spec import Job
from orchestrator.model.shape import Shape
from orchestrator.planning.placement.fit import Fit
from orchestrator.planning.placement.lengths import SPREADS, Lengths
from orchestrator.planning.placement.speed import ASSUMED_GBIT_S, answering_seconds, generation_seconds, scoring_seconds
from orchestrator.planning.placement.workload import Workload

# Assumed, not measured. The harness downloads a task's questions on the machine, so the planner never sees them.
HARNESS_START_S = 30
TASK_START_S = 3
TASK_PROMPT_TOKENS = 512
TASK_ANSWER_TOKENS = 256
"""The harness's own limit, unless a task sets another."""
TASK_CHOICES = 4
GPU_LINK_BYTES_PER_S = 25e9
"""About what PCIe 4.0 carries over 16 lanes."""


def evaluation_seconds(workload: Workload, shape: Shape, offer: Offer, fit: Fit) -> float:
    """Predict the time of one evaluation. Its rows are taken to be as long as those that are trained on."""
    job = workload.sized_job
    limit = job.evaluation.max_rows
    regression_rows = min(workload.regression_rows, limit or workload.regression_rows)
    held_out_rows = _held_out_rows(workload)
    if not (regression_rows or held_out_rows):
        return 0
    where = job, shape, workload.known_lengths, offer, fit
    if job.method == "grpo":
        return answering_seconds(*where, held_out_rows) + scoring_seconds(*where, regression_rows)
    seconds = 0 if workload.evaluates else scoring_seconds(*where, held_out_rows + regression_rows)
    if _answers_each_time(job):
        seconds += _held_out_answers_seconds(workload, shape, offer, fit)
    return seconds


def review_seconds(workload: Workload, shape: Shape, offer: Offer, fit: Fit) -> float:
    """Predict the time of what only the base and the result go through: the samples and the harness's tasks."""
    job = workload.sized_job
    seconds = 0.0
    if job.method != "grpo" and not _answers_each_time(job):
        seconds += _held_out_answers_seconds(workload, shape, offer, fit)
    if not workload.task_sizes:
        return seconds
    answered = sum(size.answered for size in workload.task_sizes)
    ranked = sum(size.ranked for size in workload.task_sizes)
    rows = job.evaluation.task_rows
    prompt_length = min(TASK_PROMPT_TOKENS, job.evaluation.task_length)
    seconds += HARNESS_START_S + TASK_START_S * (answered + ranked)
    seconds += _reading_seconds(job, shape, offer, fit, ranked * rows * TASK_CHOICES, prompt_length)
    return seconds + _answers_seconds(job, shape, offer, fit, answered * rows, prompt_length, TASK_ANSWER_TOKENS)


def _answers_each_time(job: Job) -> bool:
    """With patience, any evaluation may be that of the result."""
    return bool(job.evaluation.scorers or job.evaluation.patience)


def _held_out_answers_seconds(workload: Workload, shape: Shape, offer: Offer, fit: Fit) -> float:
    job = workload.sized_job
    lengths = workload.known_lengths
    longest_row = min((lengths.mean + SPREADS * lengths.deviation) / sides(job), job.max_length)
    answer_length = answer_tokens(job, longest_row * lengths.trained_share, sharded=fit.sharded)
    prompt_length = lengths.mean / sides(job) * (1 - lengths.trained_share)
    prompts = min(_held_out_rows(workload), answered_rows(job))
    return _answers_seconds(job, shape, offer, fit, prompts, prompt_length, answer_length)


def _answers_seconds(
    job: Job, shape: Shape, offer: Offer, fit: Fit, prompts: int, prompt_length: float, answer_length: int
) -> float:
    """Predict how long transformers takes to answer prompts. Some answer of each batch is taken to reach the limit."""
    if not prompts:
        return 0
    fitting = int(answer_batch_tokens(job, fit.micro_batch_tokens) // (prompt_length + answer_length))
    rows = min(max(fitting, 1), MOST_ANSWERS_AT_ONCE, prompts)
    as_grpo = job.but(method="grpo", train=job.train.but(batch_size=rows))
    as_grpo = as_grpo.changed("grpo.max_completion_length", answer_length)
    one_gpu = fit._replace(gpus_used=1, vllm=False)
    round_s = generation_seconds(as_grpo, shape, Lengths(mean=prompt_length), offer, one_gpu)
    if fit.sharded:
        between_nodes = 1e9 / 8 * (offer.network_gbit_s or ASSUMED_GBIT_S)
        bytes_per_s = between_nodes if job.resources.nodes > 1 else GPU_LINK_BYTES_PER_S
        round_s += answer_length * 2 * shape.parameters / bytes_per_s
    rounds = math.ceil(prompts / (rows * fit.gpus_used))
    return rounds * round_s + _reading_seconds(job, shape, offer, fit, prompts, prompt_length)


def _reading_seconds(job: Job, shape: Shape, offer: Offer, fit: Fit, rows: int, length: float) -> float:
    """Predict the time of one forward pass over rows of that length."""
    return scoring_seconds(job.but(method="sft"), shape, Lengths(mean=max(length, 1)), offer, fit, rows)


def evaluations_between(workload: Workload, steps_done: int) -> int:
    """Count the evaluations after this step and before the last."""
    total_steps = workload.total_steps
    every = interval_steps(workload.job, total_steps, workload.train_rows)
    if not every or steps_done >= total_steps:
        return 0
    return (total_steps - 1) // every - steps_done // every


def _held_out_rows(workload: Workload) -> int:
    """Count the held-out rows that are scored. Data that is not at hand is taken to reach any limit."""
    job = workload.job
    limit = job.evaluation.max_rows
    if job.method == "grpo":
        limit = limit or ANSWERED_ROWS
    if workload.train_rows:
        return min(workload.eval_rows, limit or workload.eval_rows)
    if limit and (job.data.eval or job.holdout):
        return limit
    return 0
