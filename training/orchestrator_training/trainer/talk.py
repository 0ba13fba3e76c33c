"""python -m orchestrator_training.trainer.talk FOLDER PARAMETERS

Answers prompts for `orchestrate try` and `chat`. FOLDER has the run's task, result and some rows, and PARAMETERS is the
model's size. It reads a `Prompt` on each line, and writes the `Piece`s of its answer.
"""

import os
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TextStreamer
from transformers.utils import logging

from orchestrator.data.fields import BadRow
from orchestrator.data.messages import THOUGHT, as_messages
from orchestrator.data.rows import Row, question_of
from orchestrator.job.spec import Precision
from orchestrator.rendering.renderer import Renderer
from orchestrator.results.examples import EXAMPLE_ROWS
from orchestrator.results.talking import Piece, Prompt
from orchestrator.store.records import Assignment, Task
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer.finished_runs import FinishedRun
from orchestrator_training.trainer.questions import Question, ask
from orchestrator_training.trainer.rows import read_rows

QUANTIZED_BYTES = 0.75
"""About what a parameter takes under QLoRA, with the layers that stay in 16 bits."""
USABLE_SHARE = 0.9


class _Streamer(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, stop_ids: list[int], send: Callable[[Piece], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._stop_ids = stop_ids
        self._send = send

    def put(self, ids: Any) -> None:
        if self.next_tokens_are_prompt or ids.item() not in self._stop_ids:
            super().put(ids)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self._send(Piece(text=text))


def as_in_training(row: Row, examples: list[Row], renderer: Renderer) -> Question:
    """Ask a bare prompt as the run's own rows ask theirs: with the system prompt, tools and options that all share."""
    first = examples[0]
    prompt = row["prompt"]
    if "text" in first and isinstance(prompt, str) and renderer.render(first).form == "text":
        ids = [*renderer.vocabulary.encode(renderer.vocabulary.start), *renderer.vocabulary.encode(prompt)]
        return Question(ids, prompt, {"answer": row.get("answer")})
    keys = [key for key in ("tools", "options", "verbatim") if key in first]
    shared = {key: first[key] for key in keys if all(example.get(key) == first[key] for example in examples)}
    openings = [as_messages(example.get("prompt", ""), "user")[:1] for example in examples]
    has_one_system = all(opening == openings[0] for opening in openings) and openings[0][0]["role"] == "system"
    if has_one_system and as_messages(prompt, "user")[0]["role"] != "system":
        prompt = [*openings[0], *as_messages(prompt, "user")]
    asked = shared | {key: row[key] for key in ("tools", "options") if key in row} | {"prompt": prompt}
    if "columns" in first:
        return ask(asked | {"answer": row.get("answer"), "columns": {}}, renderer)
    # How an answer begins can change its prompt: with a space in a base model's text, or with a thought.
    answer = first.get("completion", "")
    if isinstance(answer, str):
        asked["completion"] = " ." if answer[:1].isspace() else "."
    else:
        asked["completion"] = [{"role": "assistant", "content": "."} | ({THOUGHT: "."} if THOUGHT in answer[0] else {})]
    return ask(asked, renderer)._replace(problem={"answer": row.get("answer")})


def _make_spec(folder: Path, parameters: int) -> AttemptSpec:
    """Choose the device and the precision. Raises `MemoryError` before a model is downloaded that can't be held."""
    task = Task.model_validate_json((folder / "task.json").read_bytes())
    job = task.job.but(tuning="qlora" if task.job.tuning == "qlora" else "lora")
    needed_bytes = parameters * (QUANTIZED_BYTES if job.tuning == "qlora" else 2)
    on_cpu = not torch.cuda.is_available() or needed_bytes > USABLE_SHARE * torch.cuda.mem_get_info()[0]
    ram_bytes = psutil.virtual_memory().total
    if on_cpu and needed_bytes > USABLE_SHARE * ram_bytes:
        raise MemoryError(f"The model needs about {needed_bytes / 2**30:.0f} GiB, which this computer does not have")
    precision: Precision
    if on_cpu:
        # Many CPUs are far slower in 16 bits.
        precision = "fp32" if 4 * parameters < ram_bytes / 2 else "bf16"
    else:
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    assignment = Assignment(attempt=1, micro_batch=1, precision=precision, on_cpu=on_cpu)
    return AttemptSpec(task=task.but(job=job), assignment=assignment, folder=folder)


def _answer(prompt: Prompt, finished: FinishedRun, examples: list[Row], send: Callable[[Piece], None]) -> Piece:
    try:
        if prompt.row.keys() & {"messages", "completion", "chosen", "text"}:
            question = ask(prompt.row, finished.renderer)
        else:
            question = as_in_training(prompt.row, examples, finished.renderer)
    except BadRow as bad:
        return Piece(refusal=bad.problem)
    inference = finished.load(prompt.side)
    room = int(min(prompt.max_tokens, inference.context - len(question.ids)))
    if room < 1:
        return Piece(refusal=f"its {len(question.ids):,} tokens leave no room in the model's context")
    (ids,) = inference.generate([question.ids], room, streamer=_Streamer(inference.tokenizer, inference.stop_ids, send))
    is_cut = ids[-1] not in inference.stop_ids
    return Piece(is_last=True, shown=question.shown, expected=question.problem["answer"], is_cut=is_cut)


def main(folder: str, parameters: str) -> None:
    # Whatever a library prints must not get between the pieces.
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8", buffering=1)
    os.dup2(2, 1)
    logging.disable_progress_bar()

    def send(piece: Piece) -> None:
        print(piece.model_dump_json(), file=channel)

    try:
        spec = _make_spec(Path(folder), int(parameters))
    except MemoryError as error:
        send(Piece(failure=f"{error}. `orchestrate status` shows answers, and `eval --rent` scores it elsewhere."))
        return
    finished = FinishedRun(spec, spec.result)
    examples = [question_of(row) for row in islice(read_rows(spec, "eval"), EXAMPLE_ROWS)]
    for line in sys.stdin.buffer:
        send(_answer(Prompt.model_validate_json(line), finished, examples, send))


if __name__ == "__main__":
    main(*sys.argv[1:])
