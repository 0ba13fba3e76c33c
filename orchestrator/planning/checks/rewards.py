"""Finds rewards that would stop a run, that can never give a number, or that one constant answer would earn."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from orchestrator.base.errors import quoted
from orchestrator.base.masking import Masker
from orchestrator.data.dataset import Dataset
from orchestrator.data.rows import Row
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.job.rewards import NEED_ANSWERS, final_answer, own_reward
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.rendering.census import Census
from orchestrator.rendering.chat import opens_a_thought

SAMPLE_ROWS = 1000
PROBE_S = 60
ONE_ANSWER_SHARE = 0.8
MOST_UNREADABLE = 0.1
SHORTEST_THOUGHT = 512
_CONSTANTS = ("", "42", "yes", "{}", "<reasoning>Let me think.</reasoning><answer>42</answer>", "I don't know. " * 20)
_NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?", re.ASCII)


def check_rewards(source: JobFile, dataset: Dataset, census: Census | None, notes: list[str]) -> Iterator[Finding]:
    job, rows = source.job, list(dataset.train.spread(SAMPLE_ROWS))
    answers = [final_answer(row["answer"]) for row in rows if row["answer"]]
    constant: dict[str, str] = {}
    for reward in job.grpo.rewards:
        if own_reward(reward) or (reward == "math_answer" and not all(map(_NUMBER.fullmatch, answers))):
            verdict = _probe(source, reward, rows)
            if "skipped" in verdict:
                notes.append(f"The reward {reward} was not tried: {verdict['skipped']}.")
            yield from _in_the_verdict(source, reward, verdict)
            if own_reward(reward) and verdict.get("constant") is not None:
                constant[reward] = verdict["constant"]
        if reward in NEED_ANSWERS or (reward == "json" and any(answer.startswith(("{", "[")) for answer in answers)):
            ((commonest, count),) = Counter(answers).most_common(1)
            if count >= ONE_ANSWER_SHARE * len(rows):
                constant[reward] = commonest
        elif not own_reward(reward):
            constant[reward] = _CONSTANTS[3] if reward == "json" else _CONSTANTS[4]
    # A reward for the form is fine beside one for the content.
    for reward, text in constant.items():
        if len(constant) == len(job.grpo.rewards) or reward in NEED_ANSWERS:
            problem = (
                f"{reward} is earned by answering {quoted(text)} to every prompt, and the model can learn just that"
            )
            fix = "vary the answers" if reward in NEED_ANSWERS else "add a reward that checks the answer"
            yield warning(source.mistake("grpo.rewards", problem, fix), "degrades")
    is_short = job.grpo.max_completion_length < SHORTEST_THOUGHT
    if census and is_short and opens_a_thought(census.renderer.prompt(rows[0])):
        problem = "is short for a model that thinks first, and a completion that is cut off teaches nothing"
        yield warning(source.mistake("grpo.max_completion_length", problem, "raise it, such as to 2048"), "wastes")


def _in_the_verdict(source: JobFile, reward: str, verdict: dict[str, Any]) -> Iterator[Finding]:
    if "error" in verdict:
        problem = f"{reward} fails on a made-up completion: {verdict['error']}"
        mistake = source.mistake("grpo.rewards", problem, "have it return a number for any text")
        # A file or a program that it misses here may be on the machine.
        may_work_there = verdict.get("is_of_the_system") and (source.job.setup or source.job.image)
        yield warning(mistake, "stops") if may_work_there else error(mistake)
    unscored = verdict.get("unscored_share", 0)
    if reward == "math_answer" and unscored > MOST_UNREADABLE:
        amount = "no answer can" if unscored == 1 else f"{unscored:.0%} of the answers can't"
        problem = f"{amount} be read as maths, so math_answer gives those rows no number"
        mistake = source.mistake("grpo.rewards", problem, "use exact_match, or correct data.columns.completion")
        yield error(mistake, "wastes") if unscored == 1 else warning(mistake, "wastes")
    elif unscored == 1:
        problem = f"{reward} never gives a number: it returned None for every row and every completion that was tried"
        yield error(source.mistake("grpo.rewards", problem, "have it return 0 for a wrong completion"), "wastes")


def _probe(source: JobFile, reward: str, rows: list[Row]) -> dict[str, Any]:
    """The reward runs in a process of its own, which may hang or crash."""
    file, function = own_reward(reward) or ("", "")
    path = resolve(file, source.folder)
    name = f"{path.name}:{function}" if file else reward
    request = {"folder": str(path.parent), "reward": name, "rows": rows, "constants": _CONSTANTS}
    command = [sys.executable, "-P", "-B", "-m", "orchestrator_training.trainer.probe"]
    try:
        done = subprocess.run(
            command,
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_S,
            check=True,
            cwd=resolve(source.job.workdir or ".", source.folder),
            env={**os.environ, **source.job.env},
        )
        return dict(json.loads(Masker(os.environ, source.job.secrets)(done.stdout.splitlines()[-1])))
    except subprocess.TimeoutExpired:
        return {"skipped": f"it took over {PROBE_S} seconds"}
    except (subprocess.CalledProcessError, ValueError, IndexError):
        return {"error": "it ended the process"}
