"""Finds rewards that would stop a run, that can never give a number, or that one constant answer would earn."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.base.errors import quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.data.dataset import Dataset
from orchestrator.data.rows import Row
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.job.rewards import NEED_ANSWERS, final_answer, split_custom_reward
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.rendering.chat import opens_a_thought
from orchestrator.rendering.token_sample import TokenSample

SAMPLE_ROWS = 1000
PROBE_TIMEOUT_S = 60
ONE_ANSWER_SHARE = 0.8
"""If this share of the rows have the same answer, a model can earn the reward by always giving it."""
MAX_UNREADABLE_SHARE = 0.1
"""If `math_answer` can't read more of the answers, the user is warned."""
MIN_THINKING_TOKENS = 512
_EMPTY_JSON = "{}"
_WELL_FORMED_ANSWER = "<reasoning>Let me think.</reasoning><answer>42</answer>"
_CONSTANT_ANSWERS = ("", "42", "yes", _EMPTY_JSON, _WELL_FORMED_ANSWER, "I don't know. " * 20)
_NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?", re.ASCII)


class RewardCheck(NamedTuple):
    """What is wrong with a job's rewards, and which of them could not be tried."""

    findings: list[Finding]
    notes: list[str]


class _ProbeResult(Frozen):
    """What `orchestrator_training.trainer.probe` prints after it has tried a reward."""

    skipped: str | None = None
    """Why the reward could not be tried."""
    error: str | None = None
    is_of_the_system: bool = False
    """Whether that error is an `OSError`."""
    unscored_share: float = 0
    constant: str | None = None
    """A text that earns the reward whatever the prompt."""


def check_rewards(source: JobFile, dataset: Dataset, token_sample: TokenSample | None) -> RewardCheck:
    """Try the rewards of a GRPO job on a sample of its rows."""
    job = source.job
    rows = list(dataset.train.spread(SAMPLE_ROWS))
    answers = [final_answer(row["answer"]) for row in rows if row["answer"]]
    findings: list[Finding] = []
    notes = []
    constant_answers: dict[str, str] = {}
    for reward in job.grpo.rewards:
        result = _ProbeResult()
        if split_custom_reward(reward) or (reward == "math_answer" and not all(map(_NUMBER.fullmatch, answers))):
            result = probe_reward(source, reward, rows)
        if result.skipped is not None:
            notes.append(f"The reward {reward} was not tried: {result.skipped}.")
        findings += check_probe_result(source, "grpo.rewards", reward, result)
        constant = result.constant if split_custom_reward(reward) else _constant_answer_for(reward, answers, len(rows))
        if constant is not None:
            constant_answers[reward] = constant
    findings += _report_constant_answers(source, constant_answers)
    is_short = job.grpo.max_completion_length < MIN_THINKING_TOKENS
    if token_sample and is_short and opens_a_thought(token_sample.renderer.prompt(rows[0])):
        problem = "is short for a model that thinks first, and a completion that is cut off teaches nothing"
        mistake = source.mistake("grpo.max_completion_length", problem, "raise it, such as to 2048")
        findings.append(warning(mistake, "wastes"))
    return RewardCheck(findings, notes)


def _constant_answer_for(reward: str, answers: list[str], rows: int) -> str | None:
    """Find a text that earns a built-in reward on nearly every row, if there is one."""
    compares_json = reward == "json" and any(answer.startswith(("{", "[")) for answer in answers)
    if reward in NEED_ANSWERS or compares_json:
        commonest, count = Counter(answers).most_common(1)[0]
        return commonest if count >= ONE_ANSWER_SHARE * rows else None
    # The others look only at the form.
    return _EMPTY_JSON if reward == "json" else _WELL_FORMED_ANSWER


def _report_constant_answers(source: JobFile, constant_answers: dict[str, str]) -> Iterator[Finding]:
    """Warn of rewards that a constant answer earns. A reward for the form is fine beside one for the content."""
    earns_all = len(constant_answers) == len(source.job.grpo.rewards)
    for reward, text in constant_answers.items():
        problem = f"{reward} is earned by answering {quoted(text)} to every prompt, and the model can learn just that"
        if reward in NEED_ANSWERS:
            yield warning(source.mistake("grpo.rewards", problem, "vary the answers"), "degrades")
        elif earns_all:
            yield warning(source.mistake("grpo.rewards", problem, "add a reward that checks the answer"), "degrades")


def check_probe_result(source: JobFile, key: str, reward: str, result: _ProbeResult) -> Iterator[Finding]:
    """Report a reward that has failed or never given a number. `key` is where the job names it."""
    if result.error is not None:
        problem = f"{reward} fails on a made-up completion: {result.error}"
        mistake = source.mistake(key, problem, "have it return a number for any text")
        # A file or a program that it misses here may be on the machine.
        may_work_there = result.is_of_the_system and (source.job.setup or source.job.image)
        yield warning(mistake, "stops") if may_work_there else error(mistake)
    never_scores = result.unscored_share == 1
    if reward == "math_answer" and result.unscored_share > MAX_UNREADABLE_SHARE:
        amount = "no answer can" if never_scores else f"{result.unscored_share:.0%} of the answers can't"
        problem = f"{amount} be read as maths, so math_answer gives those rows no number"
        mistake = source.mistake(key, problem, "use exact_match, or correct data.columns.completion")
        yield error(mistake, "wastes") if never_scores else warning(mistake, "wastes")
    elif never_scores:
        problem = f"{reward} never gives a number: it returned None for every row and every completion that was tried"
        yield error(source.mistake(key, problem, "have it return 0 for a wrong completion"), "wastes")


def probe_reward(source: JobFile, reward: str, rows: list[Row]) -> _ProbeResult:
    """Try a reward in a process of its own, since it may hang or crash."""
    file, function = split_custom_reward(reward) or ("", "")
    path = resolve(file, source.folder)
    name = f"{path.name}:{function}" if file else reward
    request = {"folder": str(path.parent), "reward": name, "rows": rows, "constants": _CONSTANT_ANSWERS}
    command = [sys.executable, "-P", "-B", "-m", "orchestrator_training.trainer.probe"]
    try:
        process = subprocess.run(
            command,
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_TIMEOUT_S,
            check=True,
            cwd=resolve(source.job.workdir or ".", source.folder),
            env={**os.environ, **source.job.env},
        )
        mask = Masker(os.environ, source.job.secrets)
        last_line = process.stdout.splitlines()[-1]
        return _ProbeResult.model_validate(json.loads(mask(last_line)))
    except subprocess.TimeoutExpired:
        return _ProbeResult(skipped=f"it took over {PROBE_TIMEOUT_S} seconds")
    except (subprocess.CalledProcessError, ValueError, IndexError):
        return _ProbeResult(error="it ended the process")
