"""Puts prompts to a run's base and to its result, on this computer. A process of its own holds the model."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.base.progress import progress_scope, report
from orchestrator.job.paths import matching_files
from orchestrator.job.spec import Job
from orchestrator.results.delivery import result_prefixes
from orchestrator.results.examples import download_examples
from orchestrator.results.whole_model import get_base_model, last_line, require_train_extra, require_trained_model
from orchestrator.run.run import Run
from orchestrator.store.manifests import DamagedFolder, download_folder
from orchestrator.store.opening import open_store
from orchestrator.store.records import Answer, Side
from orchestrator.store.run_store import ADAPTER, RunStore

ANSWER_TOKENS = 256
CUT = "…"
"""It ends an answer that has reached its limit."""
_ANSWER_COLUMNS = ("completion", "reasoning", "chosen", "rejected")


class Prompt(Frozen):
    """A request to the process that holds the model."""

    side: Side
    row: dict[str, Any]
    """A row of any shape, or only its `prompt`."""
    max_tokens: int


class Piece(Frozen):
    """A part of its reply. The last has no text, and says the rest."""

    text: str = ""
    is_last: bool = False
    is_cut: bool = False
    shown: str = ""
    expected: str | None = None
    refusal: str = ""
    """What is wrong with the prompt."""
    failure: str = ""
    """Why no prompt can be answered."""


class Tryout(Frozen):
    """What a run's base and its result say to some prompts."""

    id: str
    answers: tuple[Answer, ...]


class ModelProcess:
    """Speaks to the process that holds the model."""

    def __init__(self, run: Run, process: "subprocess.Popen[bytes]", errors: IO[bytes]) -> None:
        self._run = run
        self._process = process
        self._errors = errors

    def ask(self, prompt: Prompt, on_text: Callable[[str], None] | None = None) -> Piece:
        """Return the last piece with the whole text. Raises `BadInput` for a prompt that the model can't be given."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies, "both are pipes"  # noqa: PT018
        with suppress(BrokenPipeError):
            requests.write(prompt.model_dump_json().encode() + b"\n")
            requests.flush()
        text = ""
        for piece in map(Piece.model_validate_json, replies):
            if piece.failure:
                raise OrchestrateError(piece.failure)
            if piece.refusal:
                raise BadInput(Mistake(f"the model can't be given this prompt: {piece.refusal}", "change it"))
            if piece.is_last:
                return piece.but(text=text)
            text += piece.text
            if on_text:
                on_text(piece.text)
        status = self._process.wait()
        self._errors.seek(0)
        cause = last_line(self._run, self._errors.read().decode(errors="replace"))
        raise OrchestrateError(f"The process that holds the model ended with status {status}: {cause}")


class Chat:
    """A conversation with a model, which remembers its turns."""

    def __init__(self, model: ModelProcess, side: Side, system: str | None, max_tokens: int) -> None:
        self._model = model
        self._prompt = Prompt(side=side, row={}, max_tokens=max_tokens)
        self._system = system
        self.turns: list[dict[str, str]] = []

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """Add the user's turn, and return the model's. `on_text` gets its pieces as they come."""
        turn = {"role": "user", "content": text}
        row = as_row([*self.turns, turn] if self.turns else text, self._system)
        reply = self._model.ask(self._prompt.but(row=row), on_text)
        if reply.is_cut and on_text:
            on_text(CUT)
        self.turns += [turn, {"role": "assistant", "content": reply.text.strip()}]
        return reply.text.strip()


def as_row(prompt: str | list[dict[str, str]], system: str | None) -> dict[str, Any]:
    """Make a row of typed words, or of the turns so far."""
    words = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if not words.strip() or re.search("[\ud800-\udfff]", words + (system or "")):
        raise BadInput(Mistake("a prompt is empty, or is not UTF-8", "type some text"))
    if not system:
        return {"prompt": prompt}
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"prompt": [{"role": "system", "content": system}, *turns]}


def read_prompts(job: Job, typed: str, system: str | None) -> list[dict[str, Any]]:
    """Read a data file's rows, which may have the job's columns or any others, and need no answers."""
    from orchestrator.data.reading import RowReader, read_other_set
    from orchestrator.data.row_file import Rows
    from orchestrator.data.sets import refuse_rows

    paths = matching_files(typed, Path.cwd())
    if not paths:
        raise BadInput(Mistake(f"no file matches {quoted(typed)}", "correct the path", "--file"))
    if system:
        raise BadInput(Mistake("is for typed prompts", "give the rows a system column", "--system"))
    mistakes: list[Mistake] = []
    row_file = read_other_set(paths, job.data, mistakes, questions_only=False)
    if mistakes or job.method == "grpo":
        of_the_prompt = {column: name for column, name in job.data.columns.items() if column not in _ANSWER_COLUMNS}
        for columns in (job.data.columns, of_the_prompt, {}):
            reader = RowReader(job.data.but(columns=columns), rewards=())
            row_file = reader.read(paths)
            if not reader.mistakes:
                break
        refuse_rows(reader.mistakes)
    return list(Rows(row_file))


def try_rows(run: Run, rows: Sequence[dict[str, Any]], max_tokens: int) -> Tryout:
    """Have the base answer all rows, and then the result, so that only one of them is in memory."""
    replies: dict[Side, list[Piece]] = {"base": [], "tuned": []}
    with open_model(run) as model, progress_scope():
        for side, of_side in replies.items():
            for row in rows:
                report("Answering", sum(map(len, replies.values())) / (2 * len(rows)))
                of_side.append(model.ask(Prompt(side=side, row=row, max_tokens=max_tokens)))
    answers = (
        Answer(prompt=base.shown, base=_text_of(base), tuned=_text_of(tuned), expected=base.expected)
        for base, tuned in zip(replies["base"], replies["tuned"], strict=True)
    )
    return Tryout(id=run.id, answers=tuple(answers))


@contextmanager
def open_model(run: Run) -> Iterator[ModelProcess]:
    """Get a finished run's weights from its store, and start a process that answers with them or with its base."""
    require_trained_model(run)
    require_train_extra("running a model")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home(), prefix="trying-")))
        try:
            _download(run, folder)
        except (DamagedFolder, OSError) as error:
            raise OrchestrateError(f"The result of run {run.id} can't be read: {error}.") from None
        errors = stack.enter_context((folder / "errors").open("w+b"))
        parameters = run.workload.shape.parameters if run.workload.shape else 0
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator_training.trainer.talk", str(folder), str(parameters)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env={"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ},
        )
        stack.enter_context(suppress(BrokenPipeError))
        stack.enter_context(process)
        stack.callback(process.kill)
        yield ModelProcess(run, process, errors)


def _download(run: Run, folder: Path) -> None:
    """Fill `folder` as a machine's is: with the task, the weights, and rows that show how the model was asked."""
    store = open_store(run.store_url)
    task = RunStore(store).task()
    task = task.but(model=get_base_model(run, task, store, folder))
    (folder / "task.json").write_text(task.model_dump_json(), "utf-8")
    download_folder(store, result_prefixes(run, store)[-1], folder / "result", run.fingerprint)
    if task.adapter and task.adapter.in_bundle:
        download_folder(store, ADAPTER, folder / "adapter", run.fingerprint)
    if not download_examples(run, store, folder / "eval.jsonl"):
        raise DamagedFolder("its rows are missing")


def _text_of(reply: Piece) -> str:
    return reply.text.strip() + (CUT if reply.is_cut else "")
