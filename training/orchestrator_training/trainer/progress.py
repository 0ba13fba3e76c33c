"""What a checkpoint holds beside the Trainer's own files."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from orchestrator.base.frozen import Frozen
from orchestrator.job.evaluations import keeps_best, sign_of, watched_metric
from orchestrator.job.spec import Job
from orchestrator.store.records import Intervals, Scores

PROGRESS = "progress.json"


class Scored(Frozen):
    """The scores of one step's weights."""

    step: int
    scores: Scores
    intervals: Intervals = Field(default_factory=dict)
    answers: tuple[str, ...] = ()
    """To the first of the held-out questions, as samples."""

    def adding(self, scores: Scores, intervals: Intervals) -> "Scored":
        return self.but(scores=self.scores | scores, intervals=self.intervals | intervals)


def _from_bare_scores(before: Any) -> Any:
    """A run of the first release, which may be trained further, has stored only the scores."""
    return {"step": 0, "scores": before} if isinstance(before, dict) and "scores" not in before else before


class Progress(Frozen):
    """The evaluations so far, and what a resume is checked against."""

    weights_sha256: str = ""
    learning_rate: float = 0
    before: Annotated[Scored | None, BeforeValidator(_from_bare_scores)] = None
    """The scores of step 0."""
    reference_margins: tuple[float, ...] = ()
    """By how much the base prefers each held-out pair's chosen answer."""
    latest: Scored | None = None
    best: Scored | None = None
    """Kept, with its weights, if there are evaluations along the way."""
    misses: int = 0
    """How many evaluations in a row have not beaten `best`."""

    def with_scores(self, job: Job, scored: Scored) -> "Progress":
        """Return the progress after one more evaluation."""
        progress = self.but(latest=scored)
        if scored.step == 0:
            return progress.but(before=scored)
        if not keeps_best(job) or watched_metric(job) not in scored.scores:
            return progress
        if self.best is None or _gain(job, self.best.scores, scored.scores) > job.evaluation.min_delta:
            return progress.but(best=scored, misses=0)
        return progress.but(misses=self.misses + 1)

    def of_result(self, job: Job) -> Scored | None:
        """Give the scores of the weights that the run returns: the best under early stopping, and else the last."""
        return self.best if self.best and job.evaluation.patience else self.latest

    def is_out_of_patience(self, job: Job) -> bool:
        """Whether early stopping ends the run."""
        return job.evaluation.patience is not None and self.misses >= job.evaluation.patience

    def is_no_gain(self, job: Job, scores: Scores) -> bool:
        """Whether `scores` are known to be no better than those before training."""
        if not self.before or watched_metric(job) not in scores.keys() & self.before.scores.keys():
            return False
        return _gain(job, self.before.scores, scores) <= 0


def _gain(job: Job, earlier: Scores, later: Scores) -> float:
    """By how much the watched score has got better: a reward by rising, and a loss by falling."""
    name = watched_metric(job)
    return sign_of(name) * (later[name] - earlier[name])
