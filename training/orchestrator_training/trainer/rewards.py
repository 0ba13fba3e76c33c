"""The rewards that GRPO learns from and that answers are scored by: the built-in ones, and the user's own."""

import asyncio
import importlib.util
import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from pathlib import Path
from time import monotonic
from typing import Any

from orchestrator.data.messages import as_messages
from orchestrator.data.rows import Row
from orchestrator.job.rewards import after_the_thought, final_answer, marked_answer, split_custom_reward

Reward = Callable[..., list[float | None]]
"""Takes `completions`, and each one's row as `problem`. None means that the reward does not apply."""

_REASONED = re.compile(r"\s*<(reasoning|think)>\s*\S.*</\1>\s*<answer>\s*\S.*</answer>\s*", re.DOTALL)
_TAGS = ("<(?:reasoning|think)>", "</(?:reasoning|think)>", "<answer>", "</answer>")


def math_answer(completion: str, answer: str) -> float | None:
    """Give 1 if the completion's answer equals the row's as mathematics, and no score if the row's is none."""
    from math_verify import verify

    expected = _as_math(answer)
    if not expected:
        return None
    return float(verify(expected, _as_math(completion)))


def exact_match(completion: str, answer: str) -> float:
    """Give 1 if the final answers are the same, apart from white space."""
    return float(final_answer(completion).split() == final_answer(answer).split())


def reasoning_format(completion: str, answer: str | None) -> float:
    """Give 1 for a thought and then an answer, each between its tags.

    Each tag alone earns an eighth, so that a model which never gets the whole form right still has a way to it.
    """
    tags_used_once = sum(len(re.findall(tag, completion)) == 1 for tag in _TAGS)
    if tags_used_once == len(_TAGS) and _REASONED.fullmatch(completion):
        return 1.0
    return tags_used_once / 8


def answer_format(completion: str, answer: str | None) -> float:
    """Give 1 if the completion marks an answer, right or wrong."""
    return float(bool(marked_answer(completion)))


def json_answer(completion: str, answer: str | None) -> float:
    """Give 1 for valid JSON. If the row's answer is JSON too, being valid earns half, and being equal the rest."""
    given = _as_json(completion)
    expected = _as_json(answer or "")
    if given is None:
        return 0
    return 1 if expected is None or given == expected else 0.5


def tool_call(completion: str, row: Row) -> float:
    """Give 1 if the completion makes the row's calls in any order, with equal arguments, and no others.

    If the row's answer calls nothing, neither may the completion. Calls are read as JSON or in Qwen's tags. Under a
    template that has another form, the text must be the template's own for those calls, which is the row's `written`.
    """
    said = after_the_thought(completion)
    expected = _calls_in(row["answer"] or "")
    tagged = _tagged_calls_in(said)
    given = tagged or _calls_in(said)
    if not expected:
        names = [tool["function"]["name"] for tool in row.get("tools", ())]
        unasked = [name for name in names if name not in (row["answer"] or "")]
        return float(not given and not any(_is_called(name, said) for name in unasked))
    written = after_the_thought(row.get("written", ""))
    if tagged:
        # Tags hold text, so a number can't be told from a string of digits.
        expected = _tagged_calls_in(written) or [(name, _as_tagged(arguments)) for name, arguments in expected]
    elif written and (_tagged_calls_in(written) or not _calls_in(written)):
        return float(said.split() == written.split())
    return float(len(given) == len(expected) and all(given.count(call) == expected.count(call) for call in expected))


def _tagged_calls_in(text: str) -> list[tuple[str, Any]]:
    """List the calls that are written as `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""
    return [
        (name, _as_tagged(dict(re.findall(r"(?s)<parameter=([^<>]+)>(.*?)</parameter>", body))))
        for name, body in re.findall(r"(?s)<function=([^<>]+)>(.*?)</function>", text)
    ]


def _as_tagged(arguments: Any) -> Any:
    """Give arguments as they are read from tags: objects and arrays as such, and all else as text."""
    if not isinstance(arguments, dict):
        return arguments
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    words = {"True": "true", "False": "false", "None": "null"}
    return {key: _as_json(text) or words.get(text.strip(), text.strip()) for key, text in texts.items()}


def _is_called(name: str, text: str) -> bool:
    """Whether the name stands against the markup or the brackets of a call, and not as a word in a sentence."""
    return bool(re.search(rf"""[=>.:"\]]{re.escape(name)}\b|\b{re.escape(name)}[(\[{{<]""", text))


def _calls_in(text: str) -> list[tuple[str, Any]]:
    """List the name and the arguments of each call that stands in a text as a JSON object."""
    calls = []
    start = text.find("{")
    while start >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            value, end = {}, start + 1
        arguments = next((value[key] for key in ("arguments", "parameters") if key in value), None)
        if isinstance(value.get("name"), str) and arguments is not None:
            calls.append((value["name"], _as_json(arguments) if isinstance(arguments, str) else arguments))
        else:
            end = start + 1  # A call may lie within it.
        start = text.find("{", end)
    return calls


_BUILT_IN: dict[str, Callable[[str, Any], float | None]] = {
    "math_answer": math_answer,
    "exact_match": exact_match,
    "reasoning_format": reasoning_format,
    "answer_format": answer_format,
    "json": json_answer,
}


def load_rewards(names: Iterable[str], user_code: Path) -> list[Reward]:
    """Load each reward by its name: a built-in one, or `file.py:function` in the user's code."""
    rewards = []
    for name in names:
        own = split_custom_reward(name)
        if own:
            file, function = own
            rewards.append(_load_own(user_code / file, function))
        else:
            rewards.append(_load_built_in(name))
    return rewards


class RewardTimer:
    """Adds up the time that is spent in some rewards, during which the GPU waits."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, reward: Reward) -> Reward:
        @wraps(reward)
        def timed(*arguments: Any, **options: Any) -> list[float | None]:
            began_at = monotonic()
            scores = reward(*arguments, **options)
            self.seconds += monotonic() - began_at
            return scores

        return timed


def _load_built_in(name: str) -> Reward:
    def reward(completions: list[str], problem: list[str], **_: Any) -> list[float | None]:
        scores: list[float | None] = []
        for completion, row in zip(completions, map(json.loads, problem), strict=True):
            # A thought that the prompt has opened is a part of the completion's form.
            opening = "<think>" if row.get("is_thinking") else ""
            if name == "tool_call":
                scores.append(tool_call(completion, row))
            else:
                scores.append(_BUILT_IN[name](opening + completion, row["answer"]))
        return scores

    reward.__name__ = name
    return reward


def _load_own(path: Path, name: str) -> Reward:
    """Wrap a user's function, to call it as TRL would on their own file: text for text, messages for messages."""
    function = getattr(_import_file(path), name)
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def reward(completions: list[str], problem: list[str], **from_trl: Any) -> list[float | None]:
        rows = [json.loads(row) for row in problem]
        columns = {column for row in rows for column in row["columns"]}
        arguments = {
            **{column: [row["columns"].get(column) for row in rows] for column in columns},
            "answer": [row["columns"].get("answer", row["answer"]) for row in rows],
            **from_trl,
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                text if isinstance(row["prompt"], str) else as_messages(text, "assistant")
                for text, row in zip(completions, rows, strict=True)
            ],
        }
        scores = function(**{key: value for key, value in arguments.items() if takes_all or key in parameters})
        if inspect.iscoroutine(scores):
            scores = _event_loop().run_until_complete(scores)
        return _check_scores(name, scores, len(rows))

    reward.__name__ = name
    return reward


def _check_scores(name: str, scores: Any, expected: int) -> list[float | None]:
    try:
        checked = [None if score is None else float(score) for score in scores]
    except (TypeError, ValueError):
        checked = []
    if len(checked) != expected or not all(math.isfinite(score or 0) for score in checked):
        raise ValueError(f"the reward {name} must return a number for each of {expected} completions: {scores!r:.200}")
    return checked


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The one loop for all calls, because a client or a semaphore of the user's stays with the first that it meets."""
    return asyncio.new_event_loop()


@cache
def _import_file(path: Path) -> Any:
    # Its neighbours come last, so that a json.py of the user's can't replace a library.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"reward_{path.stem}", path)
    assert spec and spec.loader, "it is a .py file"  # noqa: PT018
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _as_math(text: str) -> Any:
    from math_verify import parse

    marked = marked_answer(text)
    # math-verify finds LaTeX only between delimiters, and would read a sentence between them as a product.
    bare = after_the_thought(text).strip() if marked is None else marked
    if "$" not in bare and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", bare):
        return parse(f"\\boxed{{{bare}}}")
    return parse(bare)


def _as_json(text: str) -> Any:
    """Read a text's answer as a JSON object or array. Returns None if it is neither."""
    tagged = re.findall(r"(?s)<answer>(.*?)</answer>", text)
    answer = tagged[-1] if tagged else after_the_thought(text)
    unfenced = re.sub(r"(?s)^```(?:json)?(.*)```$", r"\1", answer.strip())
    try:
        value = json.loads(unfenced)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
