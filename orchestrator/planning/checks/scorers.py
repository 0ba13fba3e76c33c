"""Finds scorers that would stop a run, or have nothing to score."""

from collections.abc import Iterable, Iterator

from orchestrator.data.messages import as_messages
from orchestrator.data.rows import Row, answer_in, question_of
from orchestrator.job.load import JobFile
from orchestrator.job.rewards import NEED_ANSWERS, split_custom_reward
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.checks.rewards import RewardCheck, check_probe_result, probe_reward

KEY = "evaluation.scorers"


def check_scorers(source: JobFile, held_out: Iterable[Row]) -> RewardCheck:
    """Try a job's scorers on a sample of its held-out rows."""
    scorers = source.job.evaluation.scorers
    rows = list(map(question_of, held_out))
    if not rows:
        mistake = source.mistake(KEY, "no row is held out to be answered", "raise data.holdout, or give data.eval")
        return RewardCheck([error(mistake)], [])
    if all("text" in row for row in rows):
        problem = "the rows are text, so the model is asked to go on from the start of each, or from its last prompt"
        return RewardCheck([warning(source.mistake(KEY, problem, "give rows of a prompt and an answer"), "wastes")], [])
    problems = [_as_problem(row) for row in rows if "text" not in row]
    findings = list(_check_answers(source, problems))
    notes = []
    for scorer in scorers:
        if split_custom_reward(scorer) or (scorer == "math_answer" and not findings):
            result = probe_reward(source, scorer, problems)
            findings += check_probe_result(source, KEY, scorer, result)
            if result.skipped is not None:
                notes.append(f"The scorer {scorer} was not tried: {result.skipped}.")
    return RewardCheck(findings, notes)


def _as_problem(row: Row) -> Row:
    if "columns" in row:
        return row
    return row | {"answer": answer_in(as_messages(row["completion"], "assistant")[0]), "columns": {}}


def _check_answers(source: JobFile, problems: list[Row]) -> Iterator[Finding]:
    scorers = source.job.evaluation.scorers
    needing = [scorer for scorer in scorers if scorer in NEED_ANSWERS]
    if needing and any(problem["answer"] is None for problem in problems):
        fix = "add it, or name its column under data.columns.completion"
        yield error(source.mistake(KEY, f"{needing[0]} needs an answer, which some held-out rows lack", fix))
    elif "tool_call" in scorers and not any('"name"' in problem["answer"] for problem in problems):
        problem = "no held-out answer calls a tool, so tool_call only shows that the model calls none"
        yield warning(source.mistake(KEY, problem, "give the calls as tool_calls of the assistant's turns"), "wastes")
