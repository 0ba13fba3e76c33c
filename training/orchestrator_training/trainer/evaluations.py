"""When the model is evaluated, and what is kept of it."""

import math
import shutil
import traceback
from typing import Any

from transformers import Trainer

from orchestrator.job.evaluations import interval_steps
from orchestrator_training.channel import Alive, AttemptSpec, Entered, Evaluated, Noted
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.connection import AgentConnection
from orchestrator_training.trainer.errors import Diverged
from orchestrator_training.trainer.inference import Interrupted
from orchestrator_training.trainer.models import load_options
from orchestrator_training.trainer.progress import PROGRESS, Progress, Scored
from orchestrator_training.trainer.scoring import Scorer
from orchestrator_training.trainer.sharding import loading_into_shards
from orchestrator_training.trainer.weights import load_weights


class Evaluator:
    """Evaluates the model when that is due, reports the scores, and keeps the best weights."""

    def __init__(self, trainer: Any, scorer: Scorer, spec: AttemptSpec, agent: AgentConnection) -> None:
        self._trainer = trainer
        self._scorer = scorer
        self._spec = spec
        self._agent = agent
        self._every_steps = interval_steps(spec.task.job, spec.task.total_steps, len(trainer.train_dataset))
        scorer.inference.must_stop = self._report_alive_and_check_stop
        scorer.judge.note = lambda text: agent.send(Noted(text=text))
        self.progress = Progress()
        if spec.start_step:
            self.progress = Progress.model_validate_json((spec.restored / PROGRESS).read_bytes())
            if self.progress.before is not None:
                agent.send(Evaluated(step=0, scores=self.progress.before.scores, again=True))
            if self.progress.best and ranks.is_first():
                (spec.restored / spec.best.name).rename(spec.best)

    @property
    def is_out_of_patience(self) -> bool:
        return self.progress.is_out_of_patience(self._spec.task.job)

    def evaluate_if_due(self, step: int) -> None:
        """Evaluate at the start and at each interval. The last step is left until its checkpoint is saved."""
        is_on_interval = self._every_steps and step % self._every_steps == 0
        if step == 0 or (is_on_interval and step < self._spec.task.total_steps):
            self.evaluate(step)
            self._agent.send(Entered(phase="training"))

    def evaluate(self, step: int, *, is_last: bool = False) -> None:
        """Score the model, unless this step has its scores. One that a notice cuts short is redone after the resume."""
        is_scored = self.progress.latest and self.progress.latest.step == step
        if is_scored or not self._scorer.has_rows:
            return
        self._agent.send(Entered(phase="evaluating"))
        job = self._spec.task.job
        # With patience, any evaluation may be that of the result.
        with_samples = step == 0 or is_last or bool(job.evaluation.patience)
        try:
            scored, margins = ranks.from_first(
                self._scorer.measure(step, self.progress.reference_margins, with_samples)
            )
            if step == 0:
                scored = self._with_tasks(scored)
        except Interrupted:
            return
        scores = scored.scores
        if not all(map(math.isfinite, scores.values())):
            advice = "try a lower train.learning_rate" if step else "the model may need train.precision: bf16"
            raise Diverged(f"the held-out scores are {scores} at step {step}; {advice}")
        self.progress = self.progress.with_scores(job, scored)
        if step == 0:
            self.progress = self.progress.but(reference_margins=tuple(margins))
        if self.progress.best and self.progress.best.step == step:
            if ranks.is_first():
                shutil.rmtree(self._spec.best, ignore_errors=True)
            self._trainer.save_model(self._spec.best)
        self._agent.send(Evaluated(step=step, scores=scores))
        # For report_to. TRL's own `log` would mix in the figures of the last training step.
        Trainer.log(self._trainer, {f"eval_{name}": score for name, score in scores.items()})

    def score_result(self) -> Scored | None:
        """Give the scores of the result, which is on the disk by now, with those of the harness's tasks."""
        job = self._spec.task.job
        scored = self.progress.of_result(job)
        if not (scored and job.evaluation.tasks):
            return scored
        self._agent.send(Entered(phase="evaluating"))
        model = self._trainer.model
        if scored.step != self._trainer.state.global_step:
            with loading_into_shards(model):
                load_weights(model, self._spec.best, load_options(self._spec))
        try:
            with_tasks = self._with_tasks(scored)
        except Exception as error:  # The training is paid for, and its result is worth more than these scores.
            traceback.print_exc()
            again = f"`orchestrate eval {self._spec.task.run_id}` tries again"
            self._agent.send(Noted(text=f"The tasks failed on the result: {error}. {again}."))
            return scored
        self._agent.send(Evaluated(step=scored.step, scores=with_tasks.scores))
        return with_tasks

    def _with_tasks(self, scored: Scored) -> Scored:
        if not self._spec.task.job.evaluation.tasks:
            return scored
        with self._scorer.evaluating():
            return scored.adding(*ranks.from_first(self._scorer.judge.run_tasks()))

    def _report_alive_and_check_stop(self) -> bool:
        self._agent.send(Alive())
        return ranks.from_first(self._agent.stop_asked)
