"""`exec`: run a command on a run's machine."""

import sys
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.options import AsJson, RunArgument
from orchestrator.cli.output import INTERRUPTED, print_json


def exec_(
    run: RunArgument,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")],
    node: Annotated[int, typer.Option(help="Which machine of a cluster. The first is 0.")] = 0,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="End the command after this long.")] = "10m",
    as_json: AsJson = False,
) -> None:
    """Run a command on a run's machine, and exit with its code.

    It has the trainer's environment and folder, and no input. No shell reads it: for a pipe, write sh -c '...'.
    Secrets in its output are masked. Ctrl-C ends it.

    Example: orchestrate exec quickstart -- nvidia-smi
    """
    from orchestrator.job.times import read_duration
    from orchestrator.job.values import option
    from orchestrator.store.commands import MOST_OUTPUT_BYTES

    timeout_s = option("--timeout", read_duration, timeout).total_seconds()
    try:
        done = orchestrator.execute(
            run, command, node=node, timeout_s=timeout_s, on_output=None if as_json else _print_output
        )
    except KeyboardInterrupt:
        print("\nThe machine ends the command when it next reads the store. The run is not touched.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    reasons = {
        "time_limit": f"it ran for {timeout}. --timeout allows more",
        "output_limit": f"it printed more than {MOST_OUTPUT_BYTES // 2**20} MiB",
        "machine_ended": "its machine has ended",
    }
    if done.ending in reasons:
        print(f"\nThe command was cut short, because {reasons[done.ending]}.", file=sys.stderr)
    if as_json:
        print_json(done)
    raise typer.Exit(done.exit_code)


def _print_output(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)
