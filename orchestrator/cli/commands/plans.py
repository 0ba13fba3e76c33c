"""`ledger`, `offers`, `plan` and `simulate`: predict memory, prices and costs. They rent nothing."""

import os
from typing import Annotated

import typer

import orchestrator
from orchestrator.base.errors import BadInput, Mistake, NoOffer
from orchestrator.cli.options import AsJson, FormatOption, JobArgument, OutputOption, Settings, choose_format
from orchestrator.cli.output import console, print_error, print_json


def ledger(job: JobArgument, settings: Settings = None, as_json: AsJson = False) -> None:
    """Show the GPU memory that a job needs, and what would lower it.

    Example: orchestrate ledger job.yaml --set tuning=qlora
    """
    found = orchestrator.ledger(job, settings or ())
    if as_json:
        print_json(found)
    else:
        from orchestrator.cli.views.plans import show_ledger

        show_ledger(console(), found)


def offers(
    provider: Annotated[list[str] | None, typer.Option(help="Only this provider. Repeatable.")] = None,
    gpu: Annotated[list[str] | None, typer.Option(help="Only this GPU. Repeatable.")] = None,
    region: Annotated[list[str] | None, typer.Option(help="Only this region. Repeatable.")] = None,
    market: Annotated[str, typer.Option(help="spot, on_demand or any.")] = "any",
    everything: Annotated[bool, typer.Option("--all", help="Every region and size, not only the cheapest.")] = False,
    as_json: AsJson = False,
) -> None:
    """List GPU prices, lowest first.

    Example: orchestrate offers --gpu 4090 --gpu A100
    """
    found = orchestrator.offers(providers=provider or (), gpus=gpu or (), regions=region or (), market=market)
    if as_json:
        print_json(found)
    else:
        from orchestrator.cli.views.plans import show_offers

        show_offers(console(), found, everything=everything)
    if not found.offers:
        print_error(NoOffer("No offer matches. `orchestrate offers` lists what there is."))
        raise typer.Exit(NoOffer.exit_code)


def plan(
    job: JobArgument,
    settings: Settings = None,
    everything: Annotated[bool, typer.Option("--all", help="Every candidate and every rejected offer.")] = False,
    format: FormatOption = None,
    output: OutputOption = None,
    as_json: AsJson = False,
) -> None:
    """Rank the offers that fit a job, and say why the others don't.

    Example: orchestrate plan job.yaml --set resources.market=spot --output plan.html
    """
    # Nothing here multiplies matrices, and numpy would start a spinning thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    chosen_format = choose_format(format, output, as_json)
    from orchestrator.job.load import has_stages

    if has_stages(job, settings or ()):
        if everything or output or chosen_format not in {None, "json"}:
            fix = "leave --all, --format and --output out, or choose a stage with --set stage=NAME"
            raise BadInput(Mistake("has stages, whose plan is a table or --json", fix, job))
        _plan_stages(job, settings or [], as_json=chosen_format == "json")
        return
    job_plan = orchestrator.plan(job, settings or ())
    if chosen_format == "json" and not output:
        print_json(job_plan)
    elif chosen_format:
        from orchestrator.cli.views.pages import write_document

        document = orchestrator.render(job_plan, chosen_format, everything=everything)
        write_document(document, chosen_format, output)
    else:
        from orchestrator.cli.views.plans import show_plan

        show_plan(console(), job_plan, everything=everything)
    try:
        job_plan.require_candidate()
    except NoOffer as error:
        print_error(error)
        raise typer.Exit(error.exit_code) from None


def _plan_stages(job: str, settings: list[str], *, as_json: bool) -> None:
    from orchestrator.cli.views.pipelines import show_pipeline_plan

    pipeline_plan = orchestrator.pipeline_plan(job, settings)
    if as_json:
        print_json(pipeline_plan)
    else:
        show_pipeline_plan(console(), pipeline_plan)


def simulate(
    scenario: Annotated[str | None, typer.Argument(help="A scenario file. Default: a made-up example.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay recorded spot availability through the placement policy.

    Example: orchestrate simulate scenario.json --json
    """
    simulation = orchestrator.simulate(scenario)
    if as_json:
        print_json(simulation)
    else:
        from orchestrator.cli.views.plans import show_simulation

        show_simulation(console(), simulation)
