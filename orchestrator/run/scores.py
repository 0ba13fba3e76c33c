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
    before: Scores
    """The base model's."""
    after: Scores
    """The result's, or for a run without one its latest."""
    by_step: dict[int, Scores]


def scores_of(run: Run) -> Scored:
    beats = [each.heartbeat for each in run.attempts if each.heartbeat]
    by_step = dict(sorted({step: each for beat in beats for step, each in beat.evaluations.items()}.items()))
    before = next((beat.scores_before for beat in beats if beat.scores_before), by_step.get(0, {}))
    by_step.pop(0, None)
    after = next((beat.scores_after for beat in reversed(beats) if beat.scores_after), None)
    return Scored(before, after or next(reversed(by_step.values()), {}), by_step)


def default_metric(job: Job) -> str:
    """DPO's loss is not the first choice, because it changes with beta."""
    return _OF_THE_METHOD.get(job.method, ("loss",))[0]


def metrics_of(job: Job) -> list[str]:
    """Those that our trainers measure."""
    rewards = (f"reward/{each.rpartition(':')[2]}" for each in job.grpo.rewards if job.method == "grpo")
    return [*_OF_THE_METHOD[job.method], *rewards, *["regression_loss"] * bool(job.evaluation.regression)]


def sign_of(metric: str) -> int:
    """1 if more is better."""
    return -1 if re.search(_LESS_IS_BETTER, metric.casefold()) and not metric.startswith("reward/") else 1


def yardstick(run: Run) -> str:
    """Equal for runs whose scores were measured on the same rows in the same way."""
    job = run.job
    # A length that follows the training data cuts no held-out row.
    is_whole = "train.max_length" in run.workload.defaulted and not job.train.truncate
    facts = [job.method, job.evaluation.max_rows, "auto" if is_whole else job.max_length, ",".join(job.grpo.rewards)]
    if run.workload.rows_version > 1:
        facts += [run.workload.rows_version, job.train.loss_on, run.workload.template_digest[:16]]
    return " ".join(map(str, (run.workload.eval_fingerprint[:16], *facts)))
