"""What a checkpoint holds beside the Trainer's own files."""

from orchestrator.base.frozen import Frozen
from orchestrator.job.spec import Job
from orchestrator.store.records import Scores

PROGRESS = "progress.json"


class Scored(Frozen):
    """The scores of one step's weights."""

    step: int
    scores: Scores


class Progress(Frozen):
    """The evaluations so far, and what a resume is checked against."""

    weights_sha256: str = ""
    learning_rate: float = 0
    before: Scores | None = None
    """The scores of step 0."""
    reference_margins: tuple[float, ...] = ()
    """By how much the base prefers each held-out pair's chosen answer."""
    latest: Scored | None = None
    best: Scored | None = None
    """Kept only for early stopping, and then with its weights."""
    misses: int = 0
    """How many evaluations in a row have not beaten `best`."""

    def with_scores(self, job: Job, step: int, scores: Scores) -> "Progress":
        """Return the progress after one more evaluation."""
        scored = Scored(step=step, scores=scores)
        progress = self.but(latest=scored)
        if step == 0:
            return progress.but(before=scores)
        if job.evaluation.patience is None or _watched_score(job) not in scores:
            return progress
        if self.best is None or _gain(job, self.best.scores, scores) > job.evaluation.min_delta:
            return progress.but(best=scored, misses=0)
        return progress.but(misses=self.misses + 1)

    def is_out_of_patience(self, job: Job) -> bool:
        """Whether early stopping ends the run."""
        return job.evaluation.patience is not None and self.misses >= job.evaluation.patience

    def is_no_gain(self, job: Job, scores: Scores) -> bool:
        """Whether `scores` are known to be no better than those before training."""
        if not self.before or _watched_score(job) not in scores:
            return False
        return _gain(job, self.before, scores) <= 0


def _watched_score(job: Job) -> str:
    return "reward" if job.method == "grpo" else "loss"


def _gain(job: Job, earlier: Scores, later: Scores) -> float:
    """By how much the watched score has got better: a reward by rising, and a loss by falling."""
    name = _watched_score(job)
    rise = later[name] - earlier[name]
    return rise if name == "reward" else -rise
