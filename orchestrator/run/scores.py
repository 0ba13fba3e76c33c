"""How well a run has done on its held-out rows. No I/O."""

import re
from typing import NamedTuple

from orchestrator.job.spec import Job
from orchestrator.run.run import Run
from orchestrator.store.records import Scores

_OF_THE_METHOD = {"sft": ("loss",), "dpo": ("preference_accuracy", "reward_accuracy", "loss"), "grpo": ("reward",)}

_LESS_IS_BETTER = (
    r"^loss[\W_]|(^|[\W_])(loss|perplexity|ppl|nll|cross.?entropy|bp[bc]|errors?(.rate)?|[wc]er|r?mse|map?e)$"
)


class Scored(NamedTuple):
    """A run's held-out scores before, during and after training."""

    before: Scores
    """The base model's."""
    after: Scores
    """The result's, or for a run without one its latest."""
    by_step: dict[int, Scores]


def scores_of(run: Run) -> Scored:
    """Gather the scores that a run's attempts have reported."""
    beats = [attempt.heartbeat for attempt in run.attempts if attempt.heartbeat]
    evaluations = {step: scores for beat in beats for step, scores in beat.evaluations.items()}
    by_step = dict(sorted(evaluations.items()))
    at_the_start = by_step.pop(0, {})
    latest = next(reversed(by_step.values()), {})
    before = next((beat.scores_before for beat in beats if beat.scores_before), at_the_start)
    after = next((beat.scores_after for beat in reversed(beats) if beat.scores_after), latest)
    return Scored(before, after, by_step)


def default_metric(job: Job) -> str:
    """Name the score that ranks a job's runs. For DPO it is not the loss, because that changes with beta."""
    return _OF_THE_METHOD.get(job.method, ("loss",))[0]


def metrics_of(job: Job) -> list[str]:
    """List the scores that our trainers measure for a job."""
    metrics = list(_OF_THE_METHOD[job.method])
    if job.method == "grpo":
        metrics += (f"reward/{reward.rpartition(':')[2]}" for reward in job.grpo.rewards)
    if job.evaluation.regression:
        metrics.append("regression_loss")
    return metrics


def sign_of(metric: str) -> int:
    """Return 1 if more of a metric is better, and -1 if less is."""
    return -1 if re.search(_LESS_IS_BETTER, metric.casefold()) and not metric.startswith("reward/") else 1


def yardstick(run: Run) -> str:
    """Give a key that is equal for runs whose scores were measured on the same rows in the same way."""
    job = run.job
    # A length that follows the training data cuts no held-out row.
    is_whole = "train.max_length" in run.workload.defaulted and not job.train.truncate
    facts = [job.method, job.evaluation.max_rows, "auto" if is_whole else job.max_length, ",".join(job.grpo.rewards)]
    if run.workload.rows_version > 1:
        facts += [run.workload.rows_version, job.train.loss_on, run.workload.template_digest[:16]]
    return " ".join(map(str, (run.workload.eval_fingerprint[:16], *facts)))
