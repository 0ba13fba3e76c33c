"""Trying a run's result, and scoring it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.control.clients import Clients
from orchestrator.control.requests import RecordScores
from orchestrator.job.overrides import Overrides
from orchestrator.results.talking import ANSWER_TOKENS, Chat, Tryout, as_row, open_model, read_prompts, try_rows
from orchestrator.run.scores import paired_scores
from orchestrator.run.status import RunStatus, status_of
from orchestrator.store.records import ScorePair, utc_now
from orchestrator.submit.evaluating import start_evaluation
from orchestrator.submit.launching import Review


class Scorecard(Frozen):
    """All the scores of a run's base and of its result."""

    id: str
    scores: dict[str, ScorePair]
    measured_by: str | None
    """The run that has just measured some of them, if one was needed."""


def try_prompts(
    run: str,
    prompts: Sequence[str] = (),
    *,
    file: str | os.PathLike[str] | None = None,
    system: str | None = None,
    max_tokens: int = ANSWER_TOKENS,
) -> Tryout:
    """Have the base and the result answer `prompts` and the rows of `file`, on this computer."""
    _, found = Clients().find(run, for_a_result=True)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    rows = [as_row(prompt, system) for prompt in prompts]
    if file:
        rows += read_prompts(found.job, os.fspath(file), system)
    if not rows:
        raise BadInput(Mistake("there is no prompt", f'write orchestrate try {found.id} "PROMPT", or pass --file ROWS'))
    return try_rows(found, rows, max_tokens)


@contextmanager
def chat(run: str, *, base: bool = False, system: str | None = None, max_tokens: int = ANSWER_TOKENS) -> Iterator[Chat]:
    """Hold a conversation with the result, or with its `base`, on this computer: `with chat(run) as model`."""
    _, found = Clients().find(run, for_a_result=True)
    with open_model(found) as model:
        yield Chat(model, "base" if base else "tuned", system, max_tokens)


def evaluate(
    run: str,
    overrides: Overrides = (),
    *,
    scorers: Sequence[str] = (),
    tasks: Sequence[str] = (),
    rent: bool = False,
    rehearse: bool = False,
    review: Review | None = None,
    follow: Callable[[RunStatus], object] | None = None,
) -> Scorecard:
    """Score the base and the result, here or with `rent` on a rented machine, and wait. The run keeps the scores.

    Without `scorers` and `tasks`, only those of the job's own that are missing are measured. If `run` is an evaluation
    that was left to go on, this waits for it. `follow` is given the evaluation once it has started.
    """
    client, found = Clients().find(run, for_a_result=True)
    if found.workload.evaluates:
        evaluation = found
        client, found = Clients().find(found.workload.evaluates)
    else:
        started = start_evaluation(found, scorers, tasks, overrides, rent=rent, rehearsal=rehearse, review=review)
        if started is None:
            return Scorecard(id=found.id, scores=paired_scores(found), measured_by=None)
        evaluation = started
    if follow:
        follow(status_of(evaluation, utc_now()))
    for latest in Clients().choose(evaluation.remote).follow(evaluation.id):
        evaluation = latest
    if evaluation.state != "succeeded":
        problem = f"The evaluation has not succeeded: {evaluation.message or evaluation.state}"
        raise OrchestrateError(f"{problem}\n`orchestrate why {evaluation.id}` has the evidence.")
    scores = paired_scores(evaluation)
    client.submit(RecordScores(run=found.id, scores=scores))
    return Scorecard(id=found.id, scores=paired_scores(found) | scores, measured_by=evaluation.id)
