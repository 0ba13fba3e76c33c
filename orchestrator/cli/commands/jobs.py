"""`init`, `schema` and `export`: write a job file, its schema, or another tool's file for it."""

from typing import Annotated

import typer

import orchestrator
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.cli.options import AsJson, Force, JobArgument, Settings, SourceOption
from orchestrator.cli.output import print_json


def init(
    path: Annotated[str, typer.Argument(help="The job file to write, or a folder for it.")] = "job.yaml",
    model: Annotated[str | None, typer.Option(help="A Hugging Face id or a folder.")] = None,
    data: Annotated[str | None, typer.Option(help="Your training data, in place of the sample.")] = None,
    task: Annotated[str | None, typer.Option(help="A ready job to start from, such as dpo or grpo-gsm8k.")] = None,
    from_task: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE", help="An Axolotl or LLaMA-Factory config, or a SkyPilot task."),
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a job file to start from.

    Example: orchestrate init --model Qwen/Qwen2.5-3B-Instruct --data tickets.jsonl
    """
    from orchestrator.cli.views.jobs import show_converted, show_new_job

    if from_task is None:
        files = orchestrator.init(path, model=model, data=data, force=force, task=task)
        show_new_job(files, as_json)
    elif model or data or task:
        raise BadInput(Mistake("takes the whole job from the file", "leave out --model, --data and --task", "--from"))
    else:
        converted = orchestrator.init_from(from_task, path, force=force)
        show_converted(converted, as_json)


def schema() -> None:
    """Print the JSON Schema of job files, for editors.

    Example: orchestrate schema > job.schema.json
    """
    print_json(orchestrator.job_schema())


def skypilot(
    job: JobArgument,
    settings: Settings = None,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Default: JOB.sky.yaml.")] = None,
    source: SourceOption = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a SkyPilot task that asks for the GPUs on which a job fits.

    Example: orchestrate export skypilot job.yaml --to task.yaml
    """
    from orchestrator.cli.views.jobs import show_converted

    converted = orchestrator.export_skypilot(job, settings or (), to=to, source=source, force=force)
    show_converted(converted, as_json)
