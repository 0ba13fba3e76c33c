"""Brings a record of any common shape into one of five: text, prompt and completion, messages, a pair or a problem."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from orchestrator.base.errors import quoted
from orchestrator.base.wording import listed
from orchestrator.data.columns import (
    BAD_LABELS,
    ColumnKeys,
    find_columns,
    flatten,
    is_column,
    refuse_unread,
    refuse_untrainable,
)
from orchestrator.data.fields import BadRow, Record, filled_text, is_blank, structured, text_or_json, with_numbers
from orchestrator.data.messages import (
    THOUGHT,
    Message,
    Messages,
    as_messages,
    holds_turns,
    read_history,
    read_message,
    read_messages,
    read_tools,
)

Row = dict[str, Any]
Turns = str | Messages

_CONTEXT_COLUMNS = {"system", "history", "tools", "options"}
_COLUMNS_BY_KIND = {
    "chosen": {"instruction", "prompt", "context", "input", "messages", "chosen", "rejected", *_CONTEXT_COLUMNS},
    "messages": {"messages", "reasoning", *_CONTEXT_COLUMNS},
    "completion": {"instruction", "prompt", "context", "input", "completion", "reasoning", *_CONTEXT_COLUMNS},
    "text": {"text"},
}


class _Pair(NamedTuple):
    prompt: Turns
    chosen: Turns
    rejected: Turns


def normalise(record: Any, columns: Mapping[Any, str]) -> tuple[Row, set[str]]:
    """Turn a record into a row. Returns the row, and the record's columns that are not in it.

    `columns` gives the user's name for any of ours. Raises `BadRow`.
    """
    if not isinstance(record, dict):
        raise BadRow(None, "the row is not an object", 'write it like {"prompt": "...", "completion": "..."}')
    record = flatten(record, columns)
    names = find_columns(record, columns)
    if "rejected" in names and "chosen" not in names and "completion" in names and "completion" not in columns:
        names["chosen"] = names.pop("completion")
    row = _build_row(record, names, columns)
    kind = kind_of(row)
    refuse_untrainable(record, names, () if kind == "text" else BAD_LABELS)
    for column in columns:
        if column in names and column not in _COLUMNS_BY_KIND[kind]:
            raise BadRow(columns[column], f"would not be trained on as {column}", "correct data.columns")
    taken = {key for column, key in names.items() if column in _COLUMNS_BY_KIND[kind]}
    if kind != "text":
        # A pair's sides may bring a prompt of their own, and a prompt wins over messages.
        doubtful = [key for key in record if key not in taken or (kind == "chosen" and key in _prompt_keys(names))]
        if columns.keys() & {"prompt", "messages"}:  # The job has said which of them is meant.
            doubtful = [key for key in doubtful if not is_column(key)]
        refuse_unread(record, doubtful, _texts_of(row))
    taken |= {name.partition(".")[0] for name in taken}
    return row, {key for key, value in record.items() if key not in taken and value and not is_blank(value)}


def as_problem(record: Any, columns: Mapping[Any, str], *, is_trained: bool = True) -> Row:
    """Turn a record into a row for GRPO: a prompt, its answer if any, and the other columns for the rewards."""
    if not isinstance(record, dict):
        raise BadRow(None, "the row is not an object", 'write it like {"prompt": "...", "answer": "..."}')
    record = flatten(record, columns)
    names = find_columns(record, columns)
    prompt: Turns
    answer = None
    if "messages" in names:
        prompt = read_messages(record[names["messages"]], names["messages"])
        if len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            answer = answer_in(prompt.pop())
    elif "prompt" in names or "text" in names:
        prompt = _with_input(_read_turns(record, names.get("prompt") or names["text"]), record, names)
    else:
        raise _missing("prompt")
    if "completion" in names:
        answer = _as_answer(record[names["completion"]], names["completion"])
    others = with_numbers({key: value for key, value in record.items() if key not in _prompt_keys(names)})
    row = {"prompt": _with_system_and_history(prompt, record, names), "answer": answer or None, "columns": others}
    if not is_trained:
        return row
    # Rewards get the other columns, and may read a label as a class.
    refuse_untrainable(record, names, {"false"} if answer else ())
    if "messages" in names:
        refuse_unread(
            record, [names[column] for column in ("prompt", "context", "input") if column in names], _texts_of(row)
        )
    return row | _tools_and_options(record, names)


def question_of(row: Row) -> Row:
    """Cut a row down to a prompt and the one answer that follows it, so that a model can be asked for that.

    Of a pair it is the chosen one. Of several turns it is the first that calls a tool, or else the last.
    """
    if "text" in row or "columns" in row:
        return row
    context = {key: value for key, value in row.items() if key not in {"messages", "chosen", "rejected"}}
    answer = row.get("messages") or row["chosen" if "chosen" in row else "completion"]
    if isinstance(answer, str):
        return context | {"completion": answer}
    prompt = as_messages(row.get("prompt", []), "user")
    turns = prompt + answer
    trained = [
        number
        for number, turn in enumerate(turns)
        if number >= len(prompt) and turn["role"] == "assistant" and "weight" not in turn
    ]
    number = next((number for number in trained if number and "tool_calls" in turns[number]), trained[-1])
    return context | {"prompt": turns[:number], "completion": [turns[number]]}


def kind_of(row: Row) -> str:
    """Name a row's shape by the column that marks it."""
    return next(kind for kind in ("chosen", "messages", "completion", "text", "prompt") if kind in row)


def as_conversation(row: Row) -> Row:
    """Give a row of a prompt and its answers as messages, so that it equals the same row in another shape."""
    if "text" in row or "messages" in row or row.get("verbatim"):
        return row
    prompt = as_messages(row["prompt"], "user")
    if "completion" not in row:
        sides = {name: as_messages(row[name], "assistant") for name in ("chosen", "rejected") if name in row}
        return row | {"prompt": prompt} | sides
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    others = {name: value for name, value in row.items() if name not in {"prompt", "completion"}}
    return {"messages": context + as_messages(row["completion"], "assistant"), **others}


def layout_of(row: Row) -> tuple[Any, ...]:
    """Describe what a row is made of, without its texts."""
    layout: list[Any] = list(row)
    for name, turns in row.items():
        if isinstance(turns, list) and name != "tools":
            layout.append(name)
            layout += [(turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ())), *turn) for turn in turns]
    return tuple(layout)


def parts_of(row: Row) -> list[str]:
    """List a row's texts: its question, then each of its answers, and last its system prompt."""
    if "text" in row:
        return [row["text"], ""]
    if isinstance(row.get("completion"), str):
        return [row["prompt"], row["completion"], ""]
    turns = as_messages(row.get("messages") or row["prompt"], "user")
    answers = [row[name] for name in ("completion", "answer", "chosen", "rejected") if row.get(name)]
    sides = [
        [turn for turn in turns if turn["role"] == "user"],
        [turn for turn in turns if turn["role"] not in {"user", "system"}],
        *(as_messages(answer, "assistant") for answer in answers),
        [turn for turn in turns if turn["role"] == "system"],
    ]
    return ["\n".join(map(_turn_text, side)) for side in sides]


def _missing(column: str) -> BadRow:
    return BadRow(column, "is missing", f"add it, or name its column under data.columns.{column}")


def _prompt_keys(names: ColumnKeys) -> list[str]:
    return [names[column] for column in ("prompt", "messages") if column in names]


def _texts_of(row: Row) -> Iterator[str]:
    for name in ("messages", "prompt", "completion", "chosen", "rejected"):
        yield from map(_turn_text, as_messages(row.get(name, ""), "user"))


def _turn_text(turn: Message) -> str:
    functions = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return "\n".join(filter(None, (turn.get(THOUGHT), turn["content"], *functions)))


def _as_answer(value: Any, field: str) -> str:
    if isinstance(value, list) and value and isinstance(value[-1], dict) and "role" in value[-1]:
        return answer_in(read_message(value[-1], field))
    return text_or_json(value, field).strip()


def answer_in(turn: Message) -> str:
    """Return the text that a reward compares with. Calls are given as JSON."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    if not functions:
        return str(turn["content"])
    return json.dumps(functions[0] if len(functions) == 1 else functions, ensure_ascii=False)


def _build_row(record: Record, names: ColumnKeys, columns: Mapping[Any, str]) -> Row:
    wants_one_answer = "completion" in columns or "messages" in columns
    if "rejected" in names and (("chosen" in names and "completion" not in columns) or not wants_one_answer):
        row = _pair_row(record, names)
    elif "messages" in names:
        row = _conversation_row(record, names)
    elif "prompt" in names and "completion" in names:
        row = _completion_row(record, names)
    elif "text" in names:
        row = {"text": filled_text(record, names["text"])}
    elif "chosen" in names:
        raise BadRow("rejected", "is missing", f"add it, or for SFT set data.columns.completion: {names['chosen']}")
    elif "prompt" in names:
        fix = "add it, or name its column under data.columns.completion"
        raise BadRow("completion", "is missing", f"{fix}; to learn from rewards instead, give grpo.rewards")
    elif "completion" in names:
        raise _missing("prompt")
    else:
        found = listed(map(quoted, list(record)[:8]), "and") if record else "none"
        fix = "say which is which, such as data: {columns: {prompt: COLUMN, completion: COLUMN}}"
        raise BadRow(None, f"no column is known; the row has {found}", fix)
    if "text" in row:
        return row
    return row | _tools_and_options(record, names)


def _conversation_row(record: Record, names: ColumnKeys) -> Row:
    field = names["messages"]
    messages = read_messages(record[field], field)
    if len(messages) == 1 and messages[0].keys() == {"role", "content"} and messages[0]["role"] == "assistant":
        return {"text": filled_text(messages[0], "content")}  # ms-swift's form for pretraining
    if messages[-1]["role"] != "assistant" and "completion" in names:
        names["prompt"] = names.pop("messages")
        return _completion_row(record, names)
    messages = _with_thought(messages, record, names)
    _require_an_answer(messages, field)
    return {"messages": _with_system_and_history(messages, record, names)}


def _completion_row(record: Record, names: ColumnKeys) -> Row:
    prompt = _read_turns(record, names["prompt"])
    completion = _read_turns(record, names["completion"])
    opening = _opening(completion)
    if opening and _turn_text(opening[-1]).strip() == _turn_text(as_messages(prompt, "user")[-1]).strip():
        prompt = _merge_opening(prompt, opening)
        completion = completion[len(opening) :]
    prompt = _with_system_and_history(_with_input(prompt, record, names), record, names)
    if isinstance(prompt, str) and isinstance(completion, str) and "reasoning" not in names:
        return {"prompt": prompt, "completion": completion}
    completion = _with_thought(as_messages(completion, "assistant"), record, names)
    _require_an_answer(completion, names["completion"])
    return {"prompt": as_messages(prompt, "user"), "completion": completion}


def _pair_row(record: Record, names: ColumnKeys) -> Row:
    """Build a row of a prompt and two answers, all three as text or all three as messages."""
    field = names.get("prompt") or names.get("messages")
    prompt = _read_turns(record, field) if field else ""
    rejected = _read_turns(record, names["rejected"])
    chosen: Turns
    if "chosen" in names:
        chosen = _read_turns(record, names["chosen"])
    elif isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        # In ms-swift's form the conversation ends in the chosen answer.
        is_whole = as_messages(rejected, "assistant")[0]["role"] != "assistant"
        if is_whole:
            chosen = prompt
            prompt = ""
        else:
            chosen = prompt[-1:]
            prompt = prompt[:-1]
    else:
        raise _missing("chosen")
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        return _verbatim_pair_row(chosen, rejected)
    prompt, chosen, rejected = _move_shared_turns(prompt, chosen, rejected)
    if not prompt:
        raise _missing("prompt")
    prompt = _with_system_and_history(_with_input(prompt, record, names), record, names)
    if all(isinstance(part, str) for part in (prompt, chosen, rejected)):
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    sides = {"chosen": as_messages(chosen, "assistant"), "rejected": as_messages(rejected, "assistant")}
    for name, side in sides.items():
        _require_an_answer(side, names.get(name, "messages"), may_be_empty=True)
        if side[0]["role"] != "assistant":
            problem = "has another prompt than the other side, so the two answers can't be compared"
            raise BadRow(names.get(name, "messages"), problem, "give both the same turns before the answer")
    return {"prompt": as_messages(prompt, "user"), **sides}


def _move_shared_turns(prompt: Turns, chosen: Turns, rejected: Turns) -> _Pair:
    """Move the turns before the answers into the prompt. A side is often the whole conversation."""
    if isinstance(chosen, str) or isinstance(rejected, str):
        chosen_opening = _opening(chosen)
        rejected_opening = _opening(rejected)
        prompt = _merge_opening(prompt, chosen_opening or rejected_opening)
        return _Pair(prompt, chosen[len(chosen_opening) :], rejected[len(rejected_opening) :])
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return _Pair(_merge_opening(prompt, chosen[:shared]), chosen[shared:], rejected[shared:])


def _opening(answer: Turns) -> Messages:
    """Return the turns before the last, if the answer is a whole conversation."""
    if isinstance(answer, list) and answer[0]["role"] != "assistant":
        return answer[:-1]
    return []


def _merge_opening(prompt: Turns, opening: Messages) -> Turns:
    """Merge the prompt with the turns that an answer brings, which mostly repeat it."""
    if not (prompt and opening):
        return prompt or opening
    turns = as_messages(prompt, "user")
    if opening[0]["role"] == "assistant":
        return turns + opening
    if turns[0]["role"] == "system" and opening[0]["role"] != "system":
        return [turns[0], *opening]
    return opening


def _verbatim_pair_row(chosen: str, rejected: str) -> Row:
    """Split two texts into their common start and the answers. They must not go through a chat template."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    start = re.match(r"(?s).*\n(Assistant|AI|Bot):(?=\s)", common) or re.match(r"(?s).*\S(?=\s)", common)
    if not start:
        raise _missing("prompt")
    return {"prompt": start[0], "chosen": chosen[start.end() :], "rejected": rejected[start.end() :], "verbatim": True}


def _require_an_answer(messages: Messages, field: str, *, may_be_empty: bool = False) -> None:
    answers = [turn for turn in messages if turn["role"] == "assistant" and "weight" not in turn]
    if not any(may_be_empty or _turn_text(answer).strip() for answer in answers):
        raise BadRow(field, "has no assistant turn to learn from", "add one whose weight is not 0, or remove the row")


def _read_turns(record: Record, field: str) -> Turns:
    value = record[field]
    if isinstance(value, dict) and {"role", "from"} & value.keys():
        return [read_message(value, field)]
    if isinstance(value, list) or (isinstance(value, str) and holds_turns(value)):
        return read_messages(value, field)
    return filled_text(record, field)


def _with_input(prompt: Turns, record: Record, names: ColumnKeys) -> Turns:
    """Add the material that a prompt refers to, at the end of the user's last turn."""
    fields = [names[column] for column in ("context", "input") if column in names]
    material = "".join(f"\n\n{text_or_json(record[field], field)}" for field in fields)
    if isinstance(prompt, str):
        if "instruction" in names:
            prompt = f"{filled_text(record, names['instruction'])}\n\n{prompt}"
        return prompt + material
    if not material:
        return prompt
    if prompt[-1]["role"] != "user":
        return [*prompt, {"role": "user", "content": material.removeprefix("\n\n")}]
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + material}]


def _with_system_and_history(turns: Turns, record: Record, names: ColumnKeys) -> Turns:
    """Add the system prompt and the earlier turns that have columns of their own. Those turns are not trained."""
    if "system" not in names and "history" not in names:
        return turns
    turns = as_messages(turns, "user")
    if "history" in names:
        history = read_history(record[names["history"]], names["history"])
        history = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in history]
        start = 1 if turns[0]["role"] == "system" else 0
        turns = [*turns[:start], *history, *turns[start:]]
    if "system" not in names:
        return turns
    system = filled_text(record, names["system"])
    if turns[0]["role"] != "system":
        return [*as_messages(system, "system"), *turns]
    if system.strip() not in turns[0]["content"]:
        fix = f"keep one of them, or set data.ignore: [{names['system']}]"
        raise BadRow(names["system"], "differs from the system prompt among the messages", fix)
    return turns


def _with_thought(messages: Messages, record: Record, names: ColumnKeys) -> Messages:
    """Add a column of reasoning to the last answer, unless that repeats it."""
    if "reasoning" not in names:
        return messages
    field = names["reasoning"]
    thought = text_or_json(record[field], field)
    last = messages[-1]
    if thought.strip() in _turn_text(last):
        return messages
    if last["role"] != "assistant" or THOUGHT in last:
        fix = f"put it into its turn as reasoning_content, or set data.ignore: [{field}]"
        raise BadRow(field, "belongs to no answer of the row", fix)
    return [*messages[:-1], last | {THOUGHT: thought}]


def _tools_and_options(record: Record, names: ColumnKeys) -> Row:
    row: Row = {}
    if "tools" in names:
        row["tools"] = read_tools(record[names["tools"]], names["tools"])
    if "options" in names:
        example = '{"enable_thinking": false}'
        row["options"] = structured(record[names["options"]], names["options"], example)
        if not isinstance(row["options"], dict):
            raise BadRow(names["options"], "is not an object", f"write it like {example}")
    return row
