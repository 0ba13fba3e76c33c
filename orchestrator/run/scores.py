"""How well a run has done on its held-out rows. No I/O."""

from typing import NamedTuple

from orchestrator.job.evaluations import default_metric as default_metric
from orchestrator.job.evaluations import is_of_a_task, split_source
from orchestrator.job.evaluations import metrics_of as metrics_of
from orchestrator.job.evaluations import sign_of as sign_of
from orchestrator.run.run import Run
from orchestrator.store.records import ScorePair, Scores, Summary


class Scored(NamedTuple):
    """A run's held-out scores before, during and after training."""

    before: Scores
    """The base model's."""
    after: Scores
    """The result's, or for a run without one its latest."""
    by_step: dict[int, Scores]


def scores_of(run: Run) -> Scored:
    """Gather the scores that a run's attempts have reported, and those that `eval` has added."""
    beats = [attempt.heartbeat for attempt in run.attempts if attempt.heartbeat]
    evaluations = {step: scores for beat in beats for step, scores in beat.evaluations.items()}
    by_step = dict(sorted(evaluations.items()))
    at_the_start = by_step.pop(0, {})
    latest = next(reversed(by_step.values()), {})
    before = next((beat.scores_before for beat in beats if beat.scores_before), at_the_start)
    after = next((beat.scores_after for beat in reversed(beats) if beat.scores_after), latest)
    before = before | {name: pair.base for name, pair in run.later_scores.items() if pair.base is not None}
    after = after | {name: pair.tuned for name, pair in run.later_scores.items() if pair.tuned is not None}
    return Scored(before, after, by_step)


def summary_of(run: Run) -> Summary | None:
    """Find what the run's machine has said of its result."""
    beats = (attempt.heartbeat for attempt in reversed(run.attempts) if attempt.heartbeat)
    return next((beat.summary for beat in beats if beat.summary), None)


def paired_scores(run: Run) -> dict[str, ScorePair]:
    """Give each score of the base beside that of the result, with their intervals."""
    scored = scores_of(run)
    summary = summary_of(run) or Summary(step=0, versions={})
    pairs = {
        name: ScorePair(
            base=scored.before.get(name),
            tuned=scored.after.get(name),
            base_interval=summary.intervals_before.get(name),
            tuned_interval=summary.intervals_after.get(name),
            is_benchmark=is_of_a_task(run.job, name),
        )
        for name in scored.before | scored.after
    }
    return pairs | run.later_scores


def is_dpo_loss(run: Run, metric: str) -> bool:
    """Whether this score of a run is DPO's loss, which has only its name in common with the loss of SFT."""
    return run.job.method == "dpo" and split_source(metric)[1] == "loss"


def yardstick(run: Run) -> str:
    """Give a key that is equal for runs whose scores were measured on the same rows in the same way."""
    job = run.job
    # A length that follows the training data cuts no held-out row.
    is_whole = "train.max_length" in run.workload.defaulted and not job.train.truncate
    facts = [job.method, job.evaluation.max_rows, "auto" if is_whole else job.max_length, ",".join(job.grpo.rewards)]
    if run.workload.rows_version > 1:
        facts += [run.workload.rows_version, job.train.loss_on, run.workload.template_digest[:16]]
    if job.evaluation.tasks:
        facts += [job.evaluation.task_rows, job.evaluation.task_length, job.evaluation.tasks_as_chat]
    return " ".join(map(str, (run.workload.eval_fingerprint[:16], *facts)))
