"""Progress and exact resume for a script of your own that uses transformers' Trainer, or one of TRL's.

    from orchestrator_training.callback import attach

    attach(trainer)

Outside a run it does nothing. It runs on the script's Python, so it needs transformers and nothing else of ours.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint


def attach(trainer: Any) -> Any:
    """Have `trainer.train()` report its steps, save when orchestrate asks, and resume. Returns the trainer."""
    if "ORCHESTRATE_CHANNEL" not in os.environ:
        return trainer
    folder = os.environ["ORCHESTRATE_CHECKPOINT_DIR"]
    train = trainer.train
    make_sampler = trainer._get_train_sampler
    if trainer.is_world_process_zero():
        marker = Path(os.environ["ORCHESTRATE_CHANNEL"], "attached")
        if marker.exists():
            raise RuntimeError("a run can attach one trainer only, or the second would resume from the first")
        marker.touch()
    restored = get_last_checkpoint(folder)
    state = json.loads(Path(restored, "trainer_state.json").read_bytes()) if restored else {}

    def resume(resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if restored and trainer.accelerator.scaler is None:
            Path(restored, "scaler.pt").unlink(missing_ok=True)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = None
        return train(restored or resume_from_checkpoint, *arguments, **options)

    def sampler_at_this_epoch(*arguments: Any) -> Any:
        sampler = make_sampler(*arguments)
        # GRPO's sampler draws each epoch's order from one generator, which a resume would start afresh.
        if hasattr(sampler, "mini_repeat_count") and sampler.shuffle:
            for _ in range(int(state.get("epoch") or 0)):
                torch.randperm(sampler.num_samples, generator=sampler.generator)
        return sampler

    trainer.train = resume
    trainer._get_train_sampler = sampler_at_this_epoch
    trainer._get_output_dir = lambda trial=None: folder
    trainer.add_callback(_AgentCallback(trainer, state.get("global_step")))
    return trainer


class _AgentCallback(TrainerCallback):  # type: ignore[misc]
    """Reports to the agent, and saves or stops when it asks. They speak through the files of one folder."""

    def __init__(self, trainer: Any, restored_step: int | None) -> None:
        self._trainer = trainer
        self._restored_step = restored_step
        self._channel = Path(os.environ["ORCHESTRATE_CHANNEL"])
        self._save_steps = int(os.environ["ORCHESTRATE_SAVE_STEPS"])
        self._pause_at = int(os.environ["ORCHESTRATE_PAUSE_AT"])
        self._is_save_wanted = False
        self._is_stopping = False
        self._began_at = time.monotonic()
        self._step_s = 0.0
        self._saved_folders: list[Path] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._restored_step not in (None, state.global_step):
            raise RuntimeError(f"the trainer resumed at step {state.global_step}, not at {self._restored_step}")
        self._send(kind="entered", phase="training")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        self._step_s = time.monotonic() - self._began_at
        self._report(state, {})
        while step == self._pause_at and not (self._channel / "stop").exists():
            time.sleep(0.01)
        if step >= state.max_steps:
            return
        # All processes must decide alike, whichever of them has seen a request.
        flags = torch.tensor([float((self._channel / name).exists()) for name in ("stop", "save")], device=args.device)
        stop, save = map(bool, self._trainer.accelerator.reduce(flags, "sum").tolist())
        is_due = self._save_steps > 0 and step % self._save_steps == 0
        self._is_save_wanted |= stop or save or control.should_save or is_due
        # GRPO's unused completions are in no checkpoint, so a save waits for the end of their cycle.
        cycle = (getattr(args, "steps_per_generation", None) or 1) * getattr(args, "num_iterations", 1)
        control.should_save = self._is_save_wanted and step * args.gradient_accumulation_steps % cycle == 0
        self._is_stopping = stop and control.should_save
        if self._is_stopping:
            control.should_evaluate = control.should_evaluate and args.metric_for_best_model is not None

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._send(kind="alive")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        numbers = {name: value for name, value in (logs or {}).items() if isinstance(value, (int, float))}
        self._report(state, {name: value for name, value in numbers.items() if math.isfinite(value)})

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        self._is_save_wanted = False
        (self._channel / "save").unlink(missing_ok=True)
        if self._is_stopping:
            self._send(kind="ended", reason="preempted")
            # Were train() to return, or the status 0, the script or the shell would go on with a half-trained model.
            raise SystemExit(os.EX_TEMPFAIL)
        # The script did not ask for all these checkpoints, so it may have no limit on them.
        self._saved_folders.append(Path(os.environ["ORCHESTRATE_CHECKPOINT_DIR"], f"checkpoint-{state.global_step}"))
        if args.save_total_limit is None and state.is_world_process_zero:
            for folder in self._saved_folders[:-2]:
                if str(folder) != state.best_model_checkpoint:
                    shutil.rmtree(folder, ignore_errors=True)

    def _report(self, state: Any, metrics: dict[str, float]) -> None:
        figures = {"seconds": self._step_s, "metrics": metrics}
        if torch.cuda.is_available():
            figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        self._send(kind="stepped", step=state.global_step, total_steps=state.max_steps, **figures)

    def _send(self, **event: Any) -> None:
        if self._trainer.is_world_process_zero():
            with (self._channel / "events").open("a") as events:
                events.write(json.dumps(event) + "\n")
