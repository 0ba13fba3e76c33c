"""Scores another run's base and result, for `orchestrate eval`. Nothing is trained."""

from transformers import TrainerState

from orchestrator.store.records import EndReason, Side
from orchestrator_training.channel import Alive, AttemptSpec, Ended, Entered, Evaluated, Finished, Noted
from orchestrator_training.trainer.connection import AgentConnection
from orchestrator_training.trainer.device import peak_gib
from orchestrator_training.trainer.finished_runs import FinishedRun
from orchestrator_training.trainer.intervals import scored_of
from orchestrator_training.trainer.judging import Judge
from orchestrator_training.trainer.progress import Scored


def evaluate_result(spec: AttemptSpec, agent: AgentConnection) -> Ended:
    """Run the job's scorers and tasks on both models. There is nothing to save, so a notice just ends the process."""
    finished = FinishedRun(spec, spec.evaluated)

    def report_alive() -> bool:
        agent.send(Alive())
        return False

    def measure(side: Side) -> tuple[Judge, Scored]:
        agent.send(Entered(phase="loading"))
        inference = finished.load(side)
        inference.must_stop = report_alive
        agent.send(Entered(phase="evaluating"))
        judge = Judge(spec, inference, finished.renderer)
        judge.note = lambda text: agent.send(Noted(text=text))
        completions = judge.answer()
        scored = scored_of(0, judge.score(completions, TrainerState())).but(answers=judge.samples(completions))
        return judge, scored.adding(*judge.run_tasks()) if spec.task.harness_tasks else scored

    _, base = measure("base")
    agent.send(Evaluated(step=0, scores=base.scores))
    judge, tuned = measure("tuned")
    peak = peak_gib(on_cpu=spec.assignment.on_cpu)
    agent.send(Finished(summary=judge.summarize(base, tuned), scores=tuned.scores, peak_gib=peak))
    return Ended(reason=EndReason.SUCCEEDED)
