"""Trains one attempt: builds the trainer, trains, evaluates and writes the result."""

import logging
import math
from contextlib import suppress
from importlib import metadata
from typing import Any

from orchestrator.job.evaluations import watched_metric
from orchestrator.job.spec import Job
from orchestrator.results.tensorboard import BOARD_FOLDER, Board
from orchestrator.store.records import EndReason
from orchestrator_training.channel import AttemptSpec, Ended, Entered, Finished, Noted, link_files
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.building import build_trainer
from orchestrator_training.trainer.connection import AgentConnection
from orchestrator_training.trainer.device import check_devices, peak_gib
from orchestrator_training.trainer.evaluations import Evaluator
from orchestrator_training.trainer.health import ALL_CUT_OFF, NO_SPREAD, History, has_no_spread, is_all_cut_off
from orchestrator_training.trainer.judging import Judge
from orchestrator_training.trainer.progress import Progress, Scored
from orchestrator_training.trainer.published import add_unloaded_weights
from orchestrator_training.trainer.result_scoring import evaluate_result
from orchestrator_training.trainer.step_callback import NoStepLeft, StepCallback

_PACKAGES = ("torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "unsloth", "vllm", "lm_eval")
# The first comes with every multiplication. The others are wrong: the reference model is loaded with those settings.
_MISLEADING_WARNINGS = {
    "bitsandbytes.autograd._functions": "inputs will be cast",
    "trl.trainer.dpo_trainer": "`model_init_kwargs` will be ignored",
    "trl.trainer.grpo_trainer": "`model_init_kwargs` will be ignored",
}


def train(spec: AttemptSpec, agent: AgentConnection) -> Ended:
    """Train until the last step or until the agent asks to stop, and return how that ended."""
    assignment = spec.assignment
    if not assignment.on_cpu:
        check_devices(assignment.gpus, ranks.local_rank())
    if spec.task.evaluates:
        return evaluate_result(spec, agent)
    ranks.join_group(spec)
    for logger, words in _MISLEADING_WARNINGS.items():
        _hide_warning(logger, words)

    def note_once(text: str) -> None:
        # After a resume, the user has been told already.
        if not spec.start_step:
            agent.send(Noted(text=text))

    trainer, scorer = build_trainer(spec, note_once)
    evaluator = Evaluator(trainer, scorer, spec, agent)
    callback = StepCallback(trainer, evaluator, spec, agent)
    trainer.add_callback(callback)
    with suppress(NoStepLeft):
        trainer.train(resume_from_checkpoint=str(spec.restored) if spec.start_step else None)
    agent.allow_stops()
    if callback.interrupted or ranks.from_first(agent.stop_asked):
        return Ended(reason=EndReason.PREEMPTED, evidence="the trainer was told to stop")
    evaluator.evaluate(trainer.state.global_step, is_last=True)
    _write_result(trainer, evaluator.progress, spec, agent)
    _report_result(trainer, evaluator, scorer.judge, spec, agent)
    ranks.wait_for_all()
    return Ended(reason=EndReason.SUCCEEDED)


def _hide_warning(logger: str, words: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: words not in record.getMessage())


def _write_result(trainer: Any, progress: Progress, spec: AttemptSpec, agent: AgentConnection) -> None:
    """Write the last weights, or under early stopping the best, and the run's curves."""
    agent.send(Entered(phase="saving"))
    step = trainer.state.global_step
    history = trainer.state.log_history
    scored = progress.of_result(spec.task.job)
    if scored is None or scored.step == step:
        trainer.save_model(spec.result)
    elif ranks.is_first():
        link_files(spec.best, spec.result)
        ending = f"Stopped early at step {step}" if step < spec.task.total_steps else "The last steps brought no gain"
        text = f"{ending}. The result has the weights of step {scored.step}, the best of its evaluations."
        agent.send(Noted(text=text))
    if ranks.is_first() and spec.task.job.tuning == "full":
        start = trainer.starting_point
        add_unloaded_weights(trainer.model, start.source, start.revision, spec.result)
    warning = _warn_of_no_learning(spec.task.job, history, progress, scored)
    if warning:
        agent.send(Noted(text=warning))
    if ranks.is_first():
        # The Trainer's history is in each checkpoint, so it covers all attempts, and no step twice.
        with Board(spec.result / BOARD_FOLDER) as board:
            board.write(entry for entry in history if "train_runtime" not in entry)


def _report_result(trainer: Any, evaluator: Evaluator, judge: Judge, spec: AttemptSpec, agent: AgentConnection) -> None:
    """Tell the agent what the result is and how it scores, and the user if another step has scored better."""
    scored = evaluator.score_result()
    before = evaluator.progress.before
    best = evaluator.progress.best
    summary = judge.summarize(before, scored).but(
        step=scored.step if scored else trainer.state.global_step,
        best_step=best.step if best else None,
        versions=_package_versions(),
    )
    if best and scored and best.step != scored.step:
        name = watched_metric(spec.task.job)
        figures = f"{name} {best.scores[name]:.4g} against {scored.scores.get(name, math.nan):.4g}"
        command = f"orchestrate fetch {spec.task.run_id} --best"
        agent.send(Noted(text=f"Step {best.step} scored better than the last: {figures}. `{command}` gets it."))
    peak = peak_gib(on_cpu=spec.assignment.on_cpu)
    agent.send(Finished(summary=summary, scores=scored.scores if scored else None, peak_gib=peak))


def _warn_of_no_learning(job: Job, history: History, progress: Progress, scored: Scored | None) -> str | None:
    """Word a warning, if the finished run shows a sign of having learned nothing."""
    if job.is_on("mask_truncated_completions") and is_all_cut_off(history):
        return f"In this run {ALL_CUT_OFF}."
    if has_no_spread(history):
        return f"In this run {NO_SPREAD}."
    if scored and progress.is_no_gain(job, scored.scores):
        return "The result scores no better on the held-out rows than the model that it started from."
    return None


def _package_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
