"""Commands that turn a job into another tool's file."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

import orchestrator
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import printable
from orchestrator.cli.output import (
    AsJson,
    JobArgument,
    Settings,
    print_json,
)

if TYPE_CHECKING:
    from orchestrator import Converted

Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]


def skypilot(
    job: JobArgument,
    settings: Settings = None,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Default: JOB.sky.yaml.")] = None,
    source: Annotated[str | None, typer.Option(metavar="URL", help="Where pip gets orchestrate from.")] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a SkyPilot task that asks for the GPUs on which a job fits.

    Example: orchestrate export skypilot job.yaml --to task.yaml
    """
    show_converted(orchestrator.export_skypilot(job, settings or (), to=to, source=source, force=force), as_json)


def show_converted(converted: "Converted", as_json: bool) -> None:
    if as_json:
        print_json(converted)
        return
    lost = ["Left out:", *(f"  {each}" for each in converted.left_out)] if converted.left_out else []
    print(printable("\n".join((f"Wrote {', '.join(converted.files)}.", *lost, *converted.todo))))


def init(
    path: Annotated[str, typer.Argument(help="The job file to write, or a folder for it.")] = "job.yaml",
    model: Annotated[str | None, typer.Option(help="A Hugging Face id or a folder.")] = None,
    data: Annotated[str | None, typer.Option(help="Your training data, in place of the sample.")] = None,
    task: Annotated[str | None, typer.Option(help="A ready job to start from, such as dpo or grpo-gsm8k.")] = None,
    from_task: Annotated[str | None, typer.Option("--from", metavar="FILE", help="A SkyPilot task to read.")] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a job file to start from.

    Example: orchestrate init --model Qwen/Qwen2.5-3B-Instruct --data tickets.jsonl
    """
    if from_task is not None:
        if model or data or task:
            fix = "leave out --model, --data and --task"
            raise BadInput(Mistake("takes the whole job from the task", fix, "--from"))
        return show_converted(orchestrator.init_from(from_task, path, force=force), as_json)
    written = [str(file) for file in orchestrator.init(path, model=model, data=data, force=force, task=task)]
    if as_json:
        return print_json({"files": written})
    job = shlex.quote(written[0])
    print(f"Wrote {', '.join(written)}. Next:\n  orchestrate plan {job}\n  orchestrate launch {job} --rehearse")
    return None


def schema() -> None:
    """Print the JSON Schema of job files, for editors.

    Example: orchestrate schema > job.schema.json
    """
    print_json(orchestrator.job_schema())
