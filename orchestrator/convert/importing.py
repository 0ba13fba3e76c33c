"""`init --from`: writes the job that another tool's file describes."""

import os
import shlex
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.convert.converted import Converted, as_yaml
from orchestrator.convert.skypilot.reading import TaskReader
from orchestrator.convert.trainers.axolotl import read_axolotl
from orchestrator.convert.trainers.conversion import Conversion
from orchestrator.convert.trainers.llama_factory import read_llama_factory
from orchestrator.job.document import parse
from orchestrator.job.load import read_text, refuse
from orchestrator.job.other_trainers import AXOLOTL, LLAMA_FACTORY, trainer_of
from orchestrator.job.starter import SCHEMA_LINE, job_path, with_schema, write_files

_READERS = {AXOLOTL: read_axolotl, LLAMA_FACTORY: read_llama_factory}
_FOR_A_SCRIPT = (
    "Have the script save to $ORCHESTRATE_CHECKPOINT_DIR, so that it resumes, and put its result in "
    "$ORCHESTRATE_OUTPUT_DIR."
)


def init_from(
    task: str | os.PathLike[str], path: str | os.PathLike[str] = "job.yaml", *, force: bool = False
) -> Converted:
    """Write the job that a config of Axolotl or LLaMA-Factory describes, or one that runs a SkyPilot task's command.

    Raises `BadInput`, and writes nothing, if the job would train something else than the config.
    """
    task = Path(task)
    path = job_path(path)
    if path.resolve() == task.resolve():
        raise BadInput(Mistake("is the task itself", "name another file for the job", str(path)))
    text = read_text(task, "give the path of an Axolotl or LLaMA-Factory config, or of a SkyPilot task")
    document = parse(text, str(task))
    refuse(document.mistakes)
    keys = document.data if isinstance(document.data, dict) else {}
    trainer = trainer_of(keys)
    if trainer:
        conversion = Conversion(task, document.lines, path)
        _READERS[trainer](conversion.config(keys))
        job = conversion.finish()
        not_carried = conversion.not_carried
        other_files = conversion.files
        todo = conversion.todo
    else:
        reader = TaskReader(keys, task, path.absolute().parent)
        job = reader.job
        not_carried = reader.not_carried
        other_files = {}
        todo = [_FOR_A_SCRIPT]
    files = write_files(with_schema({path: as_yaml(job, SCHEMA_LINE, not_carried), **other_files}), force=force)
    command = shlex.join(["orchestrate", "check" if trainer else "plan", str(path)])
    todo.append(f"Add limits: {{budget: DOLLARS}}, and run: {command}")
    return Converted(files=tuple(map(str, files)), not_carried=tuple(not_carried), todo=tuple(todo))
