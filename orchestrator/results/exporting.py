"""Writes a finished run's GGUF file and Modelfile on this computer."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast, get_args

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.job.gguf import USUAL_GGUF, WRITTEN_BY_CONVERTER, GgufType, export_bytes
from orchestrator.job.values import InvalidValue, pick
from orchestrator.model.folder import SENTENCEPIECE
from orchestrator.planning.checks.gguf import find_unconvertible
from orchestrator.planning.memory.host import STORED_BYTES
from orchestrator.planning.memory.parameters import FP32, GIB
from orchestrator.results.converting import MODELFILE, gguf_command, gguf_name
from orchestrator.results.delivery import download_gguf
from orchestrator.results.programs import QUANTIZER, find_missing_program, own_tools
from orchestrator.results.whole_model import get_whole_model, last_line, require_train_extra, require_trained_model
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.manifests import DamagedFolder
from orchestrator.store.opening import open_store
from orchestrator.store.records import Task
from orchestrator.store.run_store import MODEL, RunStore

Say = Callable[[str], None]
"""Is told each step of long work, as a sentence."""


class Exported(Frozen):
    """The files that `export gguf` has written."""

    id: str
    quantization: GgufType
    files: tuple[str, ...]
    """The GGUF file, and the Modelfile beside it."""


def export_run(run: Run, folder: Path, typed_quantization: str | None, *, force: bool, say: Say) -> Exported:
    """Put the run's GGUF file and Modelfile into `folder`. Nothing there is touched until both are whole."""
    quantization = _choose_quantization(run, typed_quantization)
    require_trained_model(run)
    names = (gguf_name(quantization), MODELFILE)
    try:
        taken = [name for name in names if (folder / name).exists()]
        if taken and not force:
            raise BadInput(Mistake(f"{folder / taken[0]} exists", "choose another folder with --to, or pass --force"))
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".exporting-") as scratch:
            made = get_gguf(run, open_store(run.store_url), quantization, Path(scratch), say)
            for name in names:
                (made / name).replace(folder / name)
    except (DamagedFolder, OSError) as error:
        raise OrchestrateError(f"Run {run.id} was not exported: {error}.") from None
    return Exported(id=run.id, quantization=quantization, files=tuple(str(folder / name) for name in names))


def _choose_quantization(run: Run, typed: str | None) -> GgufType:
    if typed is None:
        return run.job.output.gguf or USUAL_GGUF
    try:
        return cast(GgufType, pick(typed, get_args(GgufType)))
    except InvalidValue as wrong:
        raise BadInput(Mistake(wrong.problem, wrong.fix, key="--quantization")) from None


def get_gguf(run: Run, store: Store, quantization: GgufType, scratch: Path, say: Say) -> Path:
    """Return a folder in `scratch` with both files: those that the machine has stored, or else new ones."""
    folder = scratch / "gguf"
    if quantization == run.job.output.gguf and download_gguf(run, store, folder):
        return folder
    return convert_here(run, store, quantization, scratch, say)


def convert_here(run: Run, store: Store, quantization: GgufType, scratch: Path, say: Say) -> Path:
    """Convert the result in `scratch`, and return the folder there that has both files."""
    folder = scratch / "gguf"
    scratch.mkdir(exist_ok=True)
    _refuse_what_would_fail(run, quantization, scratch)
    say("Getting the result as a whole model.")
    model = get_whole_model(run, store, scratch)
    task = RunStore(store).task()
    base = _find_base_tokenizer(task, store, scratch)
    run_export_step(run, gguf_command(task, base, model, folder, quantization, own_tools()), say)
    return folder


def _refuse_what_would_fail(run: Run, quantization: GgufType, scratch: Path) -> None:
    """Raise `BadInput` for what can be known before minutes are spent."""
    model = run.workload.model
    assert model, "our trainer has trained one"
    mistake = find_unconvertible(model)
    if not mistake and quantization not in WRITTEN_BY_CONVERTER:
        mistake = find_missing_program(QUANTIZER)
    if mistake:
        raise BadInput(mistake)
    require_train_extra("converting")
    parameters = model.shape.parameters
    model_bytes = parameters * (FP32 if run.job.tuning == "full" else STORED_BYTES)
    needed_gib = (model_bytes + export_bytes(parameters, quantization)) / GIB
    free_gib = shutil.disk_usage(scratch).free / GIB
    if free_gib < needed_gib:
        problem = f"converting needs {needed_gib:.1f} GiB in {scratch.parent}, which has {free_gib:.1f} GiB free"
        raise BadInput(Mistake(problem, "make room, or set output.gguf in the job, for the machine to convert it"))


def _find_base_tokenizer(task: Task, store: Store, scratch: Path) -> str:
    """Give the Hub id or the folder that has the base's SentencePiece file, if it has one."""
    if not task.model_in_bundle and (not task.model_digest or Path(task.model).is_dir()):
        return task.model
    folder = scratch / "base"
    folder.mkdir(exist_ok=True)
    store.get_file(f"{MODEL}files/{SENTENCEPIECE}", folder / SENTENCEPIECE)
    return str(folder)


def run_export_step(run: Run, command: Sequence[str], say: Say) -> None:
    """Run one of our programs around llama.cpp, which names its steps on stdout and its failure on stderr."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace", process_group=0
        )
        with process:
            try:
                for line in process.stdout or ():
                    say(line.rstrip())
            except BaseException:
                # Its converter or its compilers would go on writing to a folder that is being removed.
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()
                raise
        if process.returncode:
            errors.seek(0)
            cause = last_line(run, errors.read()) or f"The export ended with status {process.returncode}."
            raise OrchestrateError(cause)
