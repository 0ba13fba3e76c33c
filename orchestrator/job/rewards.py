"""What the checks and the trainer both know of rewards, which GRPO learns from and any method is scored by."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from orchestrator.base.errors import quoted
from orchestrator.job.values import InvalidValue, Line, pick

if TYPE_CHECKING:
    from orchestrator.job.spec import Job

BUILT_IN = ("math_answer", "exact_match", "reasoning_format", "answer_format", "json", "tool_call")
NEED_ANSWERS = ("math_answer", "exact_match", "tool_call")

_INSTRUCTIONS = {
    "reasoning_format": "Think the problem through between <reasoning> and </reasoning>. "
    "Then give only the final answer between <answer> and </answer>.",
    "answer_format": "End with the final answer between <answer> and </answer>.",
}


def system_prompt(job: "Job", *, in_think_tags: bool = False) -> str | None:
    """Return the job's system prompt for GRPO, or one that asks for the format that its rewards need.

    `in_think_tags` is for a template that opens the thought itself, which the model can only close in kind.
    """
    if job.grpo.system_prompt is not None:
        return job.grpo.system_prompt
    asked = next((text for name, text in _INSTRUCTIONS.items() if name in job.grpo.rewards), None)
    return asked.replace("reasoning>", "think>") if asked and in_think_tags else asked


def marked_answer(text: str) -> str | None:
    """Find the last answer that stands in <answer> tags, after GSM8K's ####, or in a LaTeX box."""
    for pattern in (r"(?s)<answer>((?:(?!<answer>).)*?)</answer>", r"(?m)^[^#\n]*#### *(\S.*)\s*\Z"):
        answers = re.findall(pattern, text)
        if answers:
            return str(answers[-1]).strip()
    _, box, rest = text.rpartition("\\boxed{")
    if not box:
        return None
    depth = 1
    for end, character in enumerate(rest):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return rest[:end].strip()
    return None


def final_answer(text: str) -> str:
    """Return the marked answer, or else all that follows the thought."""
    return marked_answer(text) or after_the_thought(text)


def after_the_thought(text: str) -> str:
    """Return what follows the last `</think>`, or the whole text if it has none."""
    return text.rpartition("</think>")[2]


def split_custom_reward(reward: str) -> tuple[str, str] | None:
    """Split a reward like `file.py:function` into the two. None for one that is built in."""
    file, _, function = reward.rpartition(":")
    return (file, function) if file else None


def score_name(reward: str) -> str:
    """Name the score that a reward gives. One of the user's own is called as its function is."""
    return reward.rpartition(":")[2]


def _read_reward(value: Any, info: ValidationInfo) -> Any:
    # A stored job must always open.
    if not (info.context and isinstance(value, str)):
        return value
    file, function = split_custom_reward(value) or (value, "")
    if file.strip().lower().endswith(".py"):
        if not function.strip().isidentifier():
            raise InvalidValue(f"{quoted(value)} names no function", f"write it like {file}:my_reward")
        return f"{file.strip()}:{function.strip()}"
    try:
        return pick(value, BUILT_IN)
    except InvalidValue as wrong:
        raise InvalidValue(
            f"{quoted(value)} is not a known reward", f"{wrong.fix}, or write FILE.py:FUNCTION"
        ) from None


Reward = Annotated[Line, BeforeValidator(_read_reward)]
