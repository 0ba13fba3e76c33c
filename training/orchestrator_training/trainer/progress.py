"""What a checkpoint holds beside the Trainer's own files."""

from orchestrator.base.frozen import Frozen
from orchestrator.job.spec import Job
from orchestrator.store.records import Scores

PROGRESS = "progress.json"


class Scored(Frozen):
    step: int
    scores: Scores


class Progress(Frozen):
    weights_sha256: str = ""
    learning_rate: float = 0
    before: Scores | None = None
    reference_margins: tuple[float, ...] = ()
    """By how much the base prefers each held-out pair's chosen answer."""
    latest: Scored | None = None
    best: Scored | None = None
    """Kept only for early stopping, and then with its weights."""
    misses: int = 0

    def with_scores(self, job: Job, step: int, scores: Scores) -> "Progress":
        progress = self.but(latest=(scored := Scored(step=step, scores=scores)))
        if step == 0:
            return progress.but(before=scores)
        name, sign = _watched(job)
        if job.evaluation.patience is None or name not in scores:
            return progress
        if self.best is None or sign * (scores[name] - self.best.scores[name]) > job.evaluation.min_delta:
            return progress.but(best=scored, misses=0)
        return progress.but(misses=self.misses + 1)

    def is_out_of_patience(self, job: Job) -> bool:
        return job.evaluation.patience is not None and self.misses >= job.evaluation.patience

    def is_no_gain(self, job: Job, scores: Scores) -> bool:
        name, sign = _watched(job)
        return bool(self.before and name in scores and sign * (scores[name] - self.before[name]) <= 0)


def _watched(job: Job) -> tuple[str, int]:
    """The score that counts, and the direction in which it gets better."""
    return ("reward", 1) if job.method == "grpo" else ("loss", -1)
