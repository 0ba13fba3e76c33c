"""Carries out an order: builds the trainer, trains, evaluates and writes the result."""

import logging
from contextlib import suppress
from importlib import metadata

from orchestrator.results.tensorboard import BOARD_FOLDER, Board
from orchestrator.store.records import EndReason, Summary
from orchestrator_training.channel import AttemptSpec, Ended, Entered, Finished, Noted, link_files
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.building import build_trainer
from orchestrator_training.trainer.connection import AgentConnection
from orchestrator_training.trainer.device import check_devices
from orchestrator_training.trainer.evaluations import Evaluator
from orchestrator_training.trainer.health import ALL_CUT_OFF, NO_SPREAD, has_no_spread, is_all_cut_off
from orchestrator_training.trainer.peak import peak_gib
from orchestrator_training.trainer.step_callback import NoStepLeft, StepCallback

_PACKAGES = ("torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "unsloth", "vllm")
# The first comes with every multiplication. The others are wrong: the reference model is loaded with those settings.
_MISLEADING = {
    "bitsandbytes.autograd._functions": "inputs will be cast",
    "trl.trainer.dpo_trainer": "`model_init_kwargs` will be ignored",
    "trl.trainer.grpo_trainer": "`model_init_kwargs` will be ignored",
}


def train(spec: AttemptSpec, agent: AgentConnection) -> Ended:
    assignment = spec.assignment
    if not assignment.on_cpu:
        check_devices(assignment.gpus, ranks.local_rank())
    ranks.join(spec)
    for name, words in _MISLEADING.items():
        logging.getLogger(name).addFilter(lambda record, words=words: words not in record.getMessage())  # type: ignore[misc]
    trainer, scorer = build_trainer(spec, lambda text: None if spec.start_step else agent.send(Noted(text=text)))
    evaluator = Evaluator(trainer, scorer, spec, agent)
    trainer.add_callback(callback := StepCallback(trainer, evaluator, spec, agent))
    with suppress(NoStepLeft):
        trainer.train(resume_from_checkpoint=str(spec.restored) if spec.start_step else None)
    agent.allow_stops()
    if callback.interrupted or ranks.from_first(agent.stop_asked):
        return Ended(reason=EndReason.PREEMPTED, evidence="the trainer was told to stop")
    step = trainer.state.global_step
    evaluator.run(step)
    agent.send(Entered(phase="saving"))
    scored = evaluator.progress.best or evaluator.progress.latest
    if scored is None or scored.step == step:
        trainer.save_model(spec.result)
    elif ranks.is_first():
        link_files(spec.best, spec.result)
        ending = f"Stopped early at step {step}" if step < spec.task.total_steps else "The last steps brought no gain"
        agent.send(
            Noted(text=f"{ending}. The result has the weights of step {scored.step}, the best of its evaluations.")
        )
    if spec.task.job.is_on("mask_truncated_completions") and is_all_cut_off(trainer.state.log_history):
        agent.send(Noted(text=f"In this run {ALL_CUT_OFF}."))
    elif has_no_spread(trainer.state.log_history):
        agent.send(Noted(text=f"In this run {NO_SPREAD}."))
    elif scored and evaluator.progress.is_no_gain(spec.task.job, scored.scores):
        agent.send(Noted(text="The result scores no better on the held-out rows than the model that it started from."))
    if ranks.is_first():
        # The Trainer's history is in each checkpoint, so it covers all attempts, and no step twice.
        with Board(spec.result / BOARD_FOLDER) as board:
            board.write(entry for entry in trainer.state.log_history if "train_runtime" not in entry)
    summary = Summary(step=scored.step if scored else step, versions=_versions())
    peak = peak_gib(on_cpu=assignment.on_cpu)
    agent.send(Finished(summary=summary, scores=scored.scores if scored else None, peak_gib=peak))
    ranks.wait_for_all()
    return Ended(reason=EndReason.SUCCEEDED)


def _versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
