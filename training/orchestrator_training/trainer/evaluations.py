"""When the model is evaluated, and what is kept of it."""

import math
import shutil
from typing import Any

from transformers import Trainer

from orchestrator.job.batching import Batching
from orchestrator_training.channel import Alive, AttemptSpec, Entered, Evaluated
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.connection import AgentConnection, Diverged
from orchestrator_training.trainer.progress import PROGRESS, Progress
from orchestrator_training.trainer.scoring import Interrupted, Scorer

EVALUATIONS_WITH_PATIENCE = 10


class Evaluator:
    def __init__(self, trainer: Any, scorer: Scorer, spec: AttemptSpec, agent: AgentConnection) -> None:
        self._trainer, self._scorer, self._spec, self._agent = trainer, scorer, spec, agent
        self._every = _interval(spec, len(trainer.train_dataset))
        scorer.must_stop = self._between_batches
        self.progress = Progress()
        if spec.start_step:
            self.progress = Progress.model_validate_json((spec.restored / PROGRESS).read_bytes())
            if self.progress.before is not None:
                agent.send(Evaluated(step=0, scores=self.progress.before, again=True))
            if self.progress.best and ranks.is_first():
                (spec.restored / spec.best.name).rename(spec.best)

    @property
    def is_out_of_patience(self) -> bool:
        return self.progress.is_out_of_patience(self._spec.task.job)

    def run_if_due(self, step: int) -> None:
        """The last step's waits for its checkpoint. One that a notice cuts short is done again after the resume."""
        if step == 0 or (self._every and step % self._every == 0 and step < self._spec.task.total_steps):
            self.run(step)
            self._agent.send(Entered(phase="training"))

    def run(self, step: int) -> None:
        if not self._scorer or (self.progress.latest and self.progress.latest.step == step):
            return
        self._agent.send(Entered(phase="evaluating"))
        try:
            scores, margins = ranks.from_first(self._scorer.measure(self.progress.reference_margins))
        except Interrupted:
            return
        if not all(map(math.isfinite, scores.values())):
            advice = "try a lower train.learning_rate" if step else "the model may need train.precision: bf16"
            raise Diverged(f"the held-out scores are {scores} at step {step}; {advice}")
        self.progress = self.progress.with_scores(self._spec.task.job, step, scores)
        if step == 0:
            self.progress = self.progress.but(reference_margins=tuple(margins))
        if self.progress.best and self.progress.best.step == step:
            if ranks.is_first():
                shutil.rmtree(self._spec.best, ignore_errors=True)
            self._trainer.save_model(self._spec.best)
        self._agent.send(Evaluated(step=step, scores=scores))
        # For report_to. TRL's own `log` would mix in the figures of the last training step.
        Trainer.log(self._trainer, {f"eval_{name}": score for name, score in scores.items()})

    def _between_batches(self) -> bool:
        self._agent.send(Alive())
        return ranks.from_first(self._agent.stop_asked)


def _interval(spec: AttemptSpec, rows: int) -> int | None:
    job, total_steps = spec.task.job, spec.task.total_steps
    args: dict[str, Any] = job.train.args
    if job.evaluation.every:
        return job.evaluation.every
    if args.get("eval_strategy") == "epoch":
        return Batching.of(job).steps_in_epoch(rows)
    if steps := args.get("eval_steps") or (args.get("eval_strategy") == "steps" and args.get("logging_steps", 10)):
        return int(math.ceil(steps * total_steps) if steps < 1 else steps)
    return math.ceil(total_steps / EVALUATIONS_WITH_PATIENCE) if job.evaluation.patience else None
