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
from orchestrator_training.trainer.evaluations import Evaluator
from orchestrator_training.trainer.health import check_health
from orchestrator_training.trainer.peak import peak_gib
from orchestrator_training.trainer.progress import PROGRESS
from orchestrator_training.trainer.sampler import seed_of
from orchestrator_training.trainer.sharding import share_held
from orchestrator_training.trainer.weights import weights_hash

STANDBY_GIB = 1.0
"""Up to this size, each GRPO cycle's start is kept on disk for a notice. A larger model finishes its cycle."""


class NoStepLeft(Exception):
    """Asked to resume a finished run, the Trainer would take one more step."""


class StepCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, evaluator: Evaluator, spec: AttemptSpec, agent: AgentConnection) -> None:
        self.interrupted = False
        self._trainer, self._evaluator, self._spec, self._agent = trainer, evaluator, spec, agent
        self._batching = Batching.of(spec.task.job)
        self._keeps_standby = self._batching.cycle_steps > 1 and spec.assignment.terms.predicted_gib <= STANDBY_GIB
        self._standby: Saved | None = None
        self._wanted = False
        self._began_at = monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A resume that quietly started afresh would train to the end, and waste the run.
        if (step := state.global_step) != self._spec.start_step:
            raise RuntimeError(f"the trainer resumed at step {step}, not at {self._spec.start_step}")
        if ranks.count() > 1:
            print(f"This process holds {share_held(self._trainer.model):.0%} of the weights.")
        if step:
            self._agent.send(Resumed(receipt=self._receipt(step)))
        self._evaluator.run_if_due(step)
        if self._is_over(step):
            raise NoStepLeft
        self._agent.send(Entered(phase="training"))
        self._agent.defer_stops()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # So nothing that came before, such as an evaluation or a resume, has a say in dropout or in sampling.
        set_seed(seed_of(args.seed, state.global_step, ranks.rank()))
        self._began_at = monotonic()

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
        self._agent.send(Stepped(step=step, seconds=monotonic() - self._began_at, metrics=metrics, peak_gib=peak))
        if step == self._spec.pause_at and ranks.is_first():
            self._agent.wait_for_agent()
        self._evaluator.run_if_due(step)
        self._decide(step, control)

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        folder = self._spec.checkpoint(state.global_step)
        progress = self._evaluator.progress.but(weights_sha256=weights_hash(model), learning_rate=self._rate())
        if ranks.is_first():
            (folder / PROGRESS).write_text(progress.model_dump_json())
            if progress.best:
                link_files(self._spec.best, folder / self._spec.best.name)
            if self._standby:
                shutil.rmtree(self._spec.checkpoint(self._standby.step))
        self._standby = Saved(step=state.global_step, seconds=monotonic() - self._began_at)
        if self._wanted:
            self._hand_over()
        self._agent.send(Entered(phase="training"))

    def _decide(self, step: int, control: Any) -> None:
        # The flags are read once, so that the trainer can't stop at a step that it did not save.
        stop, save = ranks.from_first((self._agent.stop_asked, self._agent.save_asked))
        every = self._spec.assignment.every.steps
        self._wanted |= stop or save or self._is_over(step) or bool(every and step % every == 0)
        # Completions that wait to be trained on are in no checkpoint, so only the start of a cycle can be resumed.
        if step % self._batching.cycle_steps == 0 or self._is_over(step):
            control.should_save = self._wanted or self._keeps_standby
            self.interrupted = stop
        elif stop and self._keeps_standby:
            self._hand_over()
            self.interrupted = True
        if control.should_save:
            self._began_at = monotonic()
            self._agent.send(Entered(phase="saving"))
        control.should_training_stop |= self.interrupted or self._is_over(step)

    def _hand_over(self) -> None:
        if self._standby:
            self._agent.send(self._standby)
        self._standby, self._wanted, self._agent.save_asked = None, False, False

    def _is_over(self, step: int) -> bool:
        return step >= self._spec.task.total_steps or self._evaluator.is_out_of_patience

    def _receipt(self, step: int) -> ResumeReceipt:
        saved, weights = self._evaluator.progress, weights_hash(self._trainer.model)
        if weights != saved.weights_sha256:
            raise RuntimeError(f"the weights in memory are not those saved at step {step}")
        if step < self._spec.task.total_steps and self._rate() != saved.learning_rate:
            raise RuntimeError(f"the learning rate is {self._rate()}, and was {saved.learning_rate} at step {step}")
        epoch, rows = self._batching.position(step, len(self._trainer.train_dataset))
        return ResumeReceipt(
            step=step, weights_sha256=weights, learning_rate=saved.learning_rate, epoch=epoch + 1, rows_done=rows
        )

    def _rate(self) -> float:
        return float(self._trainer.optimizer.param_groups[0]["lr"])
