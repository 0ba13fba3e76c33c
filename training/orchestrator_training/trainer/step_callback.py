"""Reports each step, and decides when the Trainer saves and stops.

It does both only between optimizer steps. A checkpoint from the middle of an accumulation does not resume
exactly, which is why transformers' own SIGTERM handling is not used.
"""

import math
import shutil
from time import monotonic
from typing import Any

from transformers import TrainerCallback, set_seed

from orchestrator.job.batching import Batching
from orchestrator.store.records import ResumeReceipt
from orchestrator_training.channel import Alive, AttemptSpec, Entered, Resumed, Saved, Stepped, link_files
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.connection import AgentConnection
from orchestrator_training.trainer.device import peak_gib
from orchestrator_training.trainer.evaluations import Evaluator
from orchestrator_training.trainer.health import check_health
from orchestrator_training.trainer.progress import PROGRESS
from orchestrator_training.trainer.sampler import derive_seed
from orchestrator_training.trainer.sharding import share_held
from orchestrator_training.trainer.weights import hash_weights

MAX_SPARE_GIB = 1.0
"""Up to this size, each GRPO cycle's start is kept on disk as a spare for a notice. A larger model ends its cycle."""


class NoStepLeft(Exception):
    """Leaves the Trainer before its loop. Asked to resume a finished run, it would take one more step."""


class StepCallback(TrainerCallback):  # type: ignore[misc]
    """Connects the Trainer's loop to the agent and to the evaluator."""

    def __init__(self, trainer: Any, evaluator: Evaluator, spec: AttemptSpec, agent: AgentConnection) -> None:
        self.interrupted = False
        """Whether training has stopped because the agent asked."""
        self._trainer = trainer
        self._evaluator = evaluator
        self._spec = spec
        self._agent = agent
        self._batching = Batching.of(spec.task.job)
        self._keeps_spare = self._batching.cycle_steps > 1 and spec.assignment.terms.predicted_gib <= MAX_SPARE_GIB
        self._unreported_save: Saved | None = None
        self._is_save_wanted = False
        self._began_at = monotonic()
        """When the step or the save that is under way began."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        # A resume that quietly started afresh would train to the end, and waste the run.
        if step != self._spec.start_step:
            raise RuntimeError(f"the trainer resumed at step {step}, not at {self._spec.start_step}")
        if ranks.world_size() > 1:
            print(f"This process holds {share_held(self._trainer.model):.0%} of the weights.")
        if step:
            self._agent.send(Resumed(receipt=self._verify_resume(step)))
        self._evaluator.evaluate_if_due(step)
        if self._is_finished(step):
            raise NoStepLeft
        self._agent.send(Entered(phase="training"))
        self._agent.defer_stops()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # So nothing that came before, such as an evaluation or a resume, has a say in dropout or in sampling.
        set_seed(derive_seed(args.seed, state.global_step, ranks.rank()))
        self._began_at = monotonic()
        self._trainer.reward_timer.seconds = 0

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._agent.send(Alive())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        step = state.global_step
        masks_cut_off = getattr(args, "mask_truncated_completions", False)
        check_health(state.log_history, fp16=args.fp16, masks_cut_off=masks_cut_off)
        metrics = {
            name: value for name, value in logs.items() if isinstance(value, int | float) and math.isfinite(value)
        }
        peak = peak_gib(on_cpu=self._spec.assignment.on_cpu)
        seconds = monotonic() - self._began_at
        rewards_s = self._trainer.reward_timer.seconds
        self._agent.send(Stepped(step=step, seconds=seconds, metrics=metrics, peak_gib=peak, rewards_s=rewards_s))
        if step == self._spec.pause_at and ranks.is_first():
            self._agent.wait_for_stop()
        self._evaluator.evaluate_if_due(step)
        self._decide_save_and_stop(step, control)

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        folder = self._spec.checkpoint(state.global_step)
        progress = self._evaluator.progress.but(weights_sha256=hash_weights(model), learning_rate=self._learning_rate())
        if ranks.is_first():
            (folder / PROGRESS).write_text(progress.model_dump_json())
            if progress.best:
                link_files(self._spec.best, folder / self._spec.best.name)
            if self._unreported_save:
                shutil.rmtree(self._spec.checkpoint(self._unreported_save.step))
        self._unreported_save = Saved(step=state.global_step, seconds=monotonic() - self._began_at)
        if self._is_save_wanted:
            self._report_save()
        self._agent.send(Entered(phase="training"))

    def _decide_save_and_stop(self, step: int, control: Any) -> None:
        # The flags are read once, so that the trainer can't stop at a step that it did not save.
        stop_asked, save_asked = ranks.from_first((self._agent.stop_asked, self._agent.save_asked))
        is_finished = self._is_finished(step)
        every_steps = self._spec.assignment.every.steps
        if stop_asked or save_asked or is_finished or (every_steps and step % every_steps == 0):
            self._is_save_wanted = True
        # Completions that wait to be trained on are in no checkpoint, so only the start of a cycle can be resumed.
        if step % self._batching.cycle_steps == 0 or is_finished:
            control.should_save = self._is_save_wanted or self._keeps_spare
            self.interrupted = stop_asked
        elif stop_asked and self._keeps_spare:
            self._report_save()
            self.interrupted = True
        if control.should_save:
            self._began_at = monotonic()
            self._agent.send(Entered(phase="saving"))
        if self.interrupted or is_finished:
            control.should_training_stop = True

    def _report_save(self) -> None:
        """Hand the newest checkpoint to the agent, for its upload."""
        if self._unreported_save:
            self._agent.send(self._unreported_save)
        self._unreported_save = None
        self._is_save_wanted = False
        self._agent.save_asked = False

    def _is_finished(self, step: int) -> bool:
        return step >= self._spec.task.total_steps or self._evaluator.is_out_of_patience

    def _verify_resume(self, step: int) -> ResumeReceipt:
        """Check that the weights and the learning rate in memory are those that were saved."""
        saved = self._evaluator.progress
        weights_sha256 = hash_weights(self._trainer.model)
        if weights_sha256 != saved.weights_sha256:
            raise RuntimeError(f"the weights in memory are not those saved at step {step}")
        rate = self._learning_rate()
        if step == self._spec.task.inherited_step:
            saved = saved.but(learning_rate=rate)
        if step < self._spec.task.total_steps and rate != saved.learning_rate:
            raise RuntimeError(f"the learning rate is {rate}, and was {saved.learning_rate} at step {step}")
        epoch, rows = self._batching.position(step, len(self._trainer.train_dataset))
        return ResumeReceipt(
            step=step, weights_sha256=weights_sha256, learning_rate=saved.learning_rate, epoch=epoch + 1, rows_done=rows
        )

    def _learning_rate(self) -> float:
        return float(self._trainer.optimizer.param_groups[0]["lr"])
